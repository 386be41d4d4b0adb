"""Decide whether a version may replace another at the limit, so that interleaved versions do not evict each other."""

from collections.abc import Collection

import msgspec

from trimtab.monitor.version import ModelVersion

MAX_VERSION_COUNT = 8
IDLE_REQUEST_COUNT = 2_000  # A version that served none of the model's last 2,000 requests has been replaced.
RETURN_TIMEOUT_SECONDS = 3_600.0
_MIN_IDLE_SECONDS = 60.0  # Guards send blocks, so a serving version can be absent from thousands of requests.
_MIN_IDLE_GAP_COUNT = 20  # In a version's mean gaps between requests. A random gap is so long once in e**20.
_MAX_NAME_COUNT = 64


class VersionLimit(msgspec.Struct):
    """Times are epoch seconds. Each collection holds the latest _MAX_NAME_COUNT versions."""

    evicted_names: list[str] = []
    refused_at: dict[str, float] = {}  # The last prediction of each version that is served but not monitored.

    def select_replaced_version(
        self, name: str, versions: Collection[ModelVersion], prediction_count: int, now: float
    ) -> ModelVersion | None:
        """Return the version that the one called `name` may evict, or None if all `versions` are still serving.

        A version that returns after its eviction shows that pauses are normal, so it needs a longer one.
        """

        def is_idle(version: ModelVersion) -> bool:
            idle_count = prediction_count - version.last_prediction_count
            idle_seconds = abs(now - version.last_prediction_time)
            if name in self.evicted_names:
                return idle_count >= IDLE_REQUEST_COUNT and idle_seconds >= RETURN_TIMEOUT_SECONDS
            lifetime_count = version.last_prediction_count - version.first_prediction_count
            mean_gap = max(lifetime_count / max(version.serving.request_count, 1), 1)
            min_idle_count = min(_MIN_IDLE_GAP_COUNT * mean_gap, IDLE_REQUEST_COUNT)
            return idle_count >= min_idle_count and idle_seconds >= _MIN_IDLE_SECONDS

        return min(filter(is_idle, versions), key=lambda version: version.last_prediction_count, default=None)

    def record_eviction(self, name: str) -> None:
        self.evicted_names = [*self.evicted_names, name][-_MAX_NAME_COUNT:]

    def record_refusal(self, name: str, now: float) -> None:
        self.refused_at.pop(name, None)
        self.refused_at[name] = now
        if len(self.refused_at) > _MAX_NAME_COUNT:
            del self.refused_at[next(iter(self.refused_at))]
