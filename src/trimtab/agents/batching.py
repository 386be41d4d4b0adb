"""Rate limits on the batches that a worker decodes and monitors.

Each batch has a fixed cost of milliseconds, however few rows it has. A worker therefore limits its batches per second
and shares them equally among its models, and a low-traffic model's events wait for that model's next batch. A model
that reaches the flush threshold does not wait, because its rows cost more than the fixed cost.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import inf

import msgspec

_MAX_BATCH_INTERVAL_SECONDS = 30.0
ACTIVE_SECONDS = 2 * _MAX_BATCH_INTERVAL_SECONDS  # A model or topic with an event this recent shares the rate limit.
_MAX_PENDING_LOAD = 50_000
_BYTES_PER_LOAD_UNIT = 1_000
_IDLE_MODEL_BATCH_COST = 0.03  # The fraction of a batch that a model costs when none of a topic's records is for it.

type _TopicGroup = frozenset[str]


def compute_load(row_count: int, byte_count: int) -> int:
    """Return the load of pending data, in rows. Large rows count for more, so that it is bounded in bytes too."""
    return row_count + byte_count // _BYTES_PER_LOAD_UNIT


class RateLimit(msgspec.Struct, frozen=True):
    """A worker's limit on batches per second. A pending load of `flush_threshold` is processed without waiting."""

    batches_per_second: float
    flush_threshold: int

    def get_interval_seconds(self, active_model_count: float) -> float:
        """Return the time between two batches of one model, when `active_model_count` models share the limit."""
        return min(active_model_count / self.batches_per_second, _MAX_BATCH_INTERVAL_SECONDS)


DECODE_RATE_LIMIT = RateLimit(batches_per_second=80, flush_threshold=500)  # A batch is one model's rows of one topic.
MONITOR_RATE_LIMIT = RateLimit(batches_per_second=20, flush_threshold=1_000)


class TopicScheduler:
    """Selects the topics to decode under DECODE_RATE_LIMIT. It takes a list of source topics for each model.

    Topics that share a model form a group and are decoded together, so that the model's rows can be sorted by time.
    """

    def __init__(self, topics_by_model: Sequence[Sequence[str]]) -> None:
        self._group_by_topic: dict[str, _TopicGroup] = {}
        for topics in topics_by_model:
            group = frozenset(topics).union(*[self._group_by_topic.get(topic, ()) for topic in topics])
            self._group_by_topic |= dict.fromkeys(group, group)
        # A subscription is one model's use of one topic.
        self._subscription_counts = Counter(
            self._group_by_topic[topic] for topics in topics_by_model for topic in topics
        )
        self._decoded_at: dict[_TopicGroup, float] = {}

    def select_due_topics(self, pending_loads: Mapping[str, int], now: float) -> list[str]:
        """Return the topics of `pending_loads` to decode at `now` (monotonic seconds), and record them as decoded."""
        group_loads: Counter[_TopicGroup] = Counter()
        for topic, load in pending_loads.items():
            group_loads[self._group_by_topic[topic]] += load
        active_group_count = max(sum(now - decoded_at < ACTIVE_SECONDS for decoded_at in self._decoded_at.values()), 1)
        due_groups = set()
        for group, load in group_loads.items():
            subscription_count = self._subscription_counts[group]
            batch_cost = min(subscription_count, load + _IDLE_MODEL_BATCH_COST * subscription_count)
            interval_seconds = DECODE_RATE_LIMIT.get_interval_seconds(active_group_count * batch_cost)
            flush_threshold = min(DECODE_RATE_LIMIT.flush_threshold * subscription_count, _MAX_PENDING_LOAD)
            if load >= flush_threshold or now - self._decoded_at.get(group, -inf) >= interval_seconds:
                due_groups.add(group)
        self._decoded_at |= dict.fromkeys(due_groups, now)
        return [topic for topic in pending_loads if self._group_by_topic[topic] in due_groups]
