"""A guard's connection to Kafka: opening it, reopening it after a fork, and closing it."""

from threading import Lock
from typing import Any, Self, override

from trimtab.guard.channel import GuardChannel
from trimtab.guard.kafka_thread import KafkaThread
from trimtab.guard.policy_holder import PolicyHolder
from trimtab.guard.process import OPEN_GUARDS, register_guard
from trimtab.guard.telemetry import TelemetryQueue
from trimtab.protocol.policy import FeatureNaming
from trimtab.protocol.topics import Topics

# A forked child keeps these for ever. Garbage collection of their clients would close the parent's connections.
_INHERITED_THREADS: list[KafkaThread | None] = []


class GuardLifecycle(PolicyHolder):
    """Adds the telemetry queue and the Kafka thread. It reports nothing until `_enable_reporting` is called.

    In a forked child `_needs_reconnect` is True, and the first request must call `_reconnect_after_fork`. Like
    `PolicyHolder`, this is a base class so that `Guard.check` reads its state with one attribute lookup.
    """

    def __init__(self, model: str, version: str, explicit_naming: FeatureNaming) -> None:
        super().__init__(model, version, explicit_naming)
        self._telemetry = TelemetryQueue(model, version)
        self._is_reporting = False
        self._queue_size = 0  # It is 0 again after `close`, so that later events count as dropped.
        self._kafka_thread: KafkaThread | None = None
        self._needs_reconnect = False
        self._reconnect_lock = Lock()

    def close(self, timeout: float = 10.0) -> None:
        """Send the queued events. Those that are still unsent after `timeout` seconds count as dropped."""
        if self in OPEN_GUARDS:
            OPEN_GUARDS.discard(self)
            self._queue_size = 0
            if self._kafka_thread and not self._needs_reconnect:
                self._kafka_thread.close(timeout)
                self._save_policy()
            self._needs_reconnect = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _enable_reporting(self, queue_size: int) -> None:
        self._is_reporting, self._queue_size = True, queue_size

    def _open_connection(self, client_options: dict[str, Any], topics: Topics) -> None:
        """Connect in the background. `client_options` are keywords for kafka-python's clients."""
        self._client_options, self._topics = client_options, topics
        self._start_kafka_thread()

    def _start_kafka_thread(self) -> None:
        channel = GuardChannel(self._telemetry, self._subscription, self._refresh_policy)
        self._kafka_thread = KafkaThread(self._client_options, self._topics, channel)
        self._kafka_thread.start()
        register_guard(self)

    @override
    def _reset_after_fork(self) -> None:
        """Leave the queued events and the sockets to the parent."""
        _INHERITED_THREADS.append(self._kafka_thread)
        super()._reset_after_fork()
        self._telemetry = TelemetryQueue(self.model, self.version)
        self._reconnect_lock = Lock()
        self._needs_reconnect = True

    def _reconnect_after_fork(self) -> None:
        with self._reconnect_lock:
            if self._needs_reconnect:
                self._start_kafka_thread()
                self._needs_reconnect = False
