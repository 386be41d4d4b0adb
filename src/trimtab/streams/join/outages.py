"""The periods during which no labels arrived."""

import msgspec
import numpy as np

from trimtab.columnar.table import Array


class LabelOutages(msgspec.Struct):
    """Disjoint periods in ascending order, as pairs of epoch seconds."""

    periods: list[tuple[float, float]] = []

    def add_period(self, start: float, end: float) -> None:
        """Add a period, merged with those that end after `start`."""
        while self.periods and self.periods[-1][1] >= start:
            previous_start, previous_end = self.periods.pop()
            start, end = min(start, previous_start), max(end, previous_end)
        self.periods.append((start, end))

    def discard_before(self, time: float) -> None:
        self.periods = [period for period in self.periods if period[1] >= time]

    def contains_times(self, times: Array) -> Array:
        return np.asarray(np.ravel(self.periods).searchsorted(times) % 2 == 1)
