"""`trimtab serve`: the guard over HTTP."""
