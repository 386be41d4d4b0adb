"""A sliding window of rows, with their scores under the current estimator."""

import numpy as np

from trimtab.columnar.table import Array, Table
from trimtab.streams.rows import Rows


class RollingSet(Table):
    """Rows in order of arrival, oldest first."""

    score: Array  # The uncertainty, or NaN if the row has not been scored.
    distance: Array  # From the nearest centroid, in its radii. Above 1, the input is uncovered.
    rows: Rows

    @classmethod
    def from_unscored(cls, rows: Rows) -> RollingSet:
        return cls(np.full(len(rows), np.nan), np.zeros(len(rows)), rows)

    def append_rows(self, newer: RollingSet, capacity: int) -> RollingSet:
        """Return a new set with the last `capacity` rows of both."""
        retained_count = capacity - len(newer)
        return RollingSet.concat([self[-retained_count:], newer]) if retained_count > 0 else newer[-capacity:]

    def get_evicted_rows(self, newer: RollingSet, capacity: int) -> RollingSet:
        """Return the rows of this set that `append_rows` drops."""
        return self[: max(len(self) + len(newer) - capacity, 0)]


def create_empty_set() -> RollingSet:
    return RollingSet.from_unscored(Rows.create_empty(0))
