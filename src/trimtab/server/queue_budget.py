"""A limit in bytes on the queues of all guards together. A guard's own limit counts only its own events."""

from threading import Lock
from typing import override

from trimtab.guard.telemetry import TelemetryQueue
from trimtab.protocol.blocks import Block
from trimtab.protocol.policy import FeatureNaming

MAX_QUEUED_BYTES = 32 * 2**20  # Of request bodies. Their Python objects take several times as much.


class QueueBudget:
    """The bytes that each queue holds. The event loop reserves them, and the Kafka thread releases them."""

    def __init__(self, max_bytes: int = MAX_QUEUED_BYTES) -> None:
        self._max_bytes = max_bytes
        self._total_bytes = 0
        self._bytes_by_queue: dict[TelemetryQueue, int] = {}
        self._lock = Lock()

    @property
    def used_share(self) -> float:
        return self._total_bytes / self._max_bytes

    def reserve_bytes(self, queue: TelemetryQueue, byte_count: int) -> bool:
        """Return False if the budget is exhausted.

        A queue within an equal share may exceed it, up to twice its size, so that one model cannot starve the others.
        """
        with self._lock:
            queue_bytes, total_bytes = self._bytes_by_queue.get(queue, 0) + byte_count, self._total_bytes + byte_count
            is_within_share = queue_bytes * (len(self._bytes_by_queue) + 1) <= self._max_bytes
            if total_bytes > self._max_bytes * (2 if is_within_share else 1):
                return False
            self._bytes_by_queue[queue], self._total_bytes = queue_bytes, total_bytes
            return True

    def release_bytes(self, queue: TelemetryQueue, remaining_share: float = 0.0) -> None:
        """Release all but `remaining_share` of the bytes that `queue` has reserved."""
        with self._lock:
            queue_bytes = self._bytes_by_queue.pop(queue, 0)
            if remaining_bytes := int(queue_bytes * remaining_share):
                self._bytes_by_queue[queue] = remaining_bytes
            self._total_bytes -= queue_bytes - remaining_bytes


class BudgetedQueue(TelemetryQueue):
    """Releases its bytes in proportion to the events that are drained."""

    def __init__(self, model: str, version: str, budget: QueueBudget) -> None:
        super().__init__(model, version)
        self._budget = budget

    @override
    def drain_block(self, naming: FeatureNaming) -> Block | None:
        if block := super().drain_block(naming):
            remaining_count = len(self)
            self._budget.release_bytes(self, remaining_count / max(remaining_count + block.count_events(), 1))
        return block
