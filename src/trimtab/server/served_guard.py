"""A `Guard` that takes validated events, and shares its Kafka thread with the server's other guards."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trimtab.columnar.table import Array
from trimtab.guard.batches import MIN_VECTORIZED_ROW_COUNT, RequestBatch
from trimtab.guard.cache import PolicyCache
from trimtab.guard.channel import GuardChannel
from trimtab.guard.guard import Guard
from trimtab.guard.subscription import PolicySubscription
from trimtab.protocol.verdict import Verdict
from trimtab.server.events import FailureEvent, FallbackEvent, LabelEvent, PredictionEvent, build_request_batch
from trimtab.server.queue_budget import BudgetedQueue, QueueBudget
from trimtab.streams.decoding.outcomes import parse_outcomes

_QUEUE_SIZE = 100_000
_CHECK_KEYWORDS = ("probabilities", "uncertainty", "embedding", "attributions", "decision", "context")


class ServedGuard(Guard):
    """Only the event loop may call the methods that take events. Call `reserve_capacity` before each."""

    def __init__(
        self, model: str, version: str, subscription: PolicySubscription, cache: PolicyCache, budget: QueueBudget
    ) -> None:
        self._timestamp: Any = 0.0  # Of the event that is being processed.
        super().__init__(model, None, version=version, clock=lambda: self._timestamp)
        self._telemetry, self._subscription, self._budget = BudgetedQueue(model, version, budget), subscription, budget
        self._enable_reporting(_QUEUE_SIZE)
        self._open_cache(cache)
        self.channel = GuardChannel(self._telemetry, subscription, self._refresh_policy)
        self.used_at = 0.0  # On the monotonic clock.

    @property
    def has_policy(self) -> bool:
        return self._policy is not None

    def reserve_capacity(self, byte_count: int) -> None:
        """If the budget has no room for `byte_count`, the next events get verdicts, but are dropped and counted."""
        self._queue_size = _QUEUE_SIZE if self._budget.reserve_bytes(self._telemetry, byte_count) else 0

    def save_policy(self) -> None:
        self._save_policy()

    def check_events(self, events: Sequence[PredictionEvent]) -> list[Verdict]:
        for event in events:
            event.resolve_prediction(self._naming)
        verdicts = None
        if len(events) >= MIN_VECTORIZED_ROW_COUNT:
            timestamps = np.array([event.timestamp for event in events])
            verdicts = self.check_block(build_request_batch(events, _CHECK_KEYWORDS), timestamps)
        verdicts = verdicts or list(map(self._check_event, events))
        for event in events:
            if event.fallback:
                cost: Any = event.fallback.cost or 0.0
                self.fallback(event.id, answer=event.fallback.answer, cost=cost)
        return verdicts

    def check_block(self, batch: RequestBatch, timestamps: Array | float) -> list[Verdict] | None:
        """Return None, and record nothing, if `check_many` would evaluate `batch` row by row."""
        return self._check_vectorized(batch, lambda: timestamps)

    def report_failures(self, events: Sequence[FailureEvent]) -> list[Verdict]:
        verdicts = []
        for event in events:
            self._timestamp = event.timestamp
            error = TimeoutError() if event.reason == "model_timeout" else Exception()
            verdicts.append(self.failure(event.id, event.features, error))
        return verdicts

    def report_labels(self, events: Sequence[LabelEvent]) -> None:
        labels, _ = parse_outcomes([event.label for event in events], self._naming.classes)
        for event, label in zip(events, labels, strict=True):
            self._timestamp = event.timestamp
            self.label(event.id, label)

    def report_fallbacks(self, events: Sequence[FallbackEvent]) -> None:
        for event in events:
            self.fallback(event.id, answer=event.answer, cost=event.cost or 0.0)

    def _check_event(self, event: PredictionEvent) -> Verdict:
        self._timestamp = event.timestamp
        return self.check(
            event.id,
            event.features,
            event.prediction,
            probabilities=event.probabilities,
            uncertainty=event.uncertainty,
            embedding=event.embedding,
            attributions=event.attributions,
            decision=event.decision,
            context=event.context,
        )
