"""The guard's Kafka producer. kafka-python is slow to import, so this module is imported lazily."""

from collections.abc import Callable

from kafka import KafkaProducer


class Producer(KafkaProducer):  # type: ignore[misc]
    def _cleanup_factory(self) -> Callable[[], None]:
        """Disable kafka-python's exit handler, which would close the producer before the last events are sent."""
        return lambda: None
