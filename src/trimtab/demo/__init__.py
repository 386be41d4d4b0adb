"""`trimtab demo`: a simulated service, a real worker, and a terminal view of their topics and metrics."""
