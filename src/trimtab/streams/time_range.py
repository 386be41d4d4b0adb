"""A range of event time."""

from math import inf

import msgspec

from trimtab.columnar.table import Array


class TimeRange(msgspec.Struct, frozen=True):
    """Epoch seconds from `since`, up to but not including `until`."""

    since: float = -inf
    until: float = inf

    def contains_times(self, times: Array) -> Array:
        return (times >= self.since) & (times < self.until)
