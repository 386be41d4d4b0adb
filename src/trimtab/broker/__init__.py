"""Kafka I/O outside the worker's loop: topic administration and readers."""
