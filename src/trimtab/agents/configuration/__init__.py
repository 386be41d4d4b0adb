"""The configuration that a group of workers shares through Kafka."""
