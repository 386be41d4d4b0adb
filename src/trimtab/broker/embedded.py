"""A broker inside this process: librdkafka's mock cluster. It is for the demo and quick tests only."""

from collections.abc import Iterator
from contextlib import contextmanager

from confluent_kafka import Producer


@contextmanager
def start_embedded_broker() -> Iterator[str]:
    """Yield the broker's loopback `host:port`. It creates topics on first use, and retains about 5 MiB a partition."""
    client = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    try:
        (broker,) = client.list_topics(timeout=10).brokers.values()
        yield f"{broker.host}:{broker.port}"
    finally:
        client.close()
