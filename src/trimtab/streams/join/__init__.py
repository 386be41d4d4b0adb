"""Join predictions with labels, and requests with responses."""
