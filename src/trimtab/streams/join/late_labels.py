"""Tell labels that arrive after `label_window` from labels whose ids match no prediction."""

import msgspec
import numpy as np

from trimtab.columnar.hashing import mix_bits
from trimtab.columnar.table import Array

_SAMPLE_SIZE = 2_000


class LateLabels(msgspec.Struct):
    """A sample of expired predictions, and the labels that matched it since the last join. Times are epoch seconds.

    A prediction stays in the sample with a probability inversely proportional to its age, so any delay can match.
    """

    keys: Array = msgspec.field(default_factory=lambda: np.empty(0, np.uint64))  # Sorted.
    times: Array = msgspec.field(default_factory=lambda: np.empty(0))
    first_arrival_time: float | None = None  # None if no late label has arrived since the last join.
    delay_seconds: float = 0.0  # Of the latest late label.

    def add_expired_predictions(self, keys: Array, times: Array) -> None:
        keys, times = np.concatenate([self.keys, keys]), np.concatenate([self.times, times])
        if len(keys) > _SAMPLE_SIZE:
            priorities = (mix_bits(keys) + 0.5) * (times.max() - times + np.ptp(times[len(self.times) :]) + 1)
            kept_indices = np.argpartition(priorities, _SAMPLE_SIZE)[:_SAMPLE_SIZE]
            keys, times = keys[kept_indices], times[kept_indices]
        order = keys.argsort(kind="stable")
        self.keys, self.times = keys[order], times[order]

    def add_labels(self, keys: Array, times: Array) -> None:
        if not len(self.keys):
            return
        positions = np.minimum(self.keys.searchsorted(keys), len(self.keys) - 1)
        if len(late_indices := np.flatnonzero(self.keys[positions] == keys)):
            self.delay_seconds = float(times[late_indices[-1]] - self.times[positions[late_indices[-1]]])
            if self.first_arrival_time is None:
                self.first_arrival_time = float(times[late_indices[0]])
