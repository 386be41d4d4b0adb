"""Kafka client options, TLS and SASL."""
