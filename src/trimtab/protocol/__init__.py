"""What crosses Kafka: blocks, policies, verdicts and topic names."""
