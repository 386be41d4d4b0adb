"""Resource management for microservices, based on Sinan."""
