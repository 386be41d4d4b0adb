"""Compute a request's verdict from a policy, with rate control."""
