"""Merges a model's partitions in event time order, so that a backlog is processed in the order of its events."""

import numpy as np

from trimtab.columnar.table import Array
from trimtab.protocol.blocks import Labels, Partition, Predictions
from trimtab.streams.clock import StreamClock

_MAX_BUFFERED_ROWS = 5_000  # A partition with more buffered rows than this is paused.


class ReorderBuffer[Table: (Predictions, Labels)]:
    """Buffers the rows of one table until the watermark reaches their release time.

    A row's release time, in seconds since 1970, is the running maximum of the event times in its partition, with
    outliers corrected. It never decreases within a partition, so a partition's rows are released in offset order.
    """

    def __init__(self) -> None:
        self._rows: Table | None = None  # Sorted by release time, so that a release copies none of them.
        self._release_times = np.empty(0)
        self._indices_by_partition: dict[Partition, Array] = {}
        self._clocks: dict[Partition, StreamClock] = {}

    def add_rows(self, rows: Table) -> None:
        assert rows.origin is not None
        release_times, latest_times = np.empty(len(rows)), self.get_latest_times()
        for partition, indices in rows.origin.group_by_partition().items():
            clock = self._clocks.setdefault(partition, StreamClock())
            running_maximum = np.maximum.accumulate(clock.add_timestamps(rows.time[indices]))
            release_times[indices] = np.maximum(running_maximum, latest_times.get(partition, -np.inf))
        all_rows = rows if self._rows is None else rows.concat([self._rows, rows])
        all_times = np.concatenate([self._release_times, release_times])
        order = all_times.argsort(kind="stable")
        self._rows, self._release_times = all_rows[order], all_times[order]
        assert self._rows.origin is not None
        self._indices_by_partition = self._rows.origin.group_by_partition()

    def get_latest_times(self) -> dict[Partition, float]:
        """Return the release time of the last buffered row of each partition that has one."""
        return {
            partition: float(self._release_times[indices[-1]])
            for partition, indices in self._indices_by_partition.items()
        }

    def release_rows(self, watermark: float) -> Table | None:
        """Remove and return the rows with a release time up to `watermark`, sorted by it. Returns None if none has."""
        rows, row_count = self._rows, int(self._release_times.searchsorted(watermark, "right"))
        if rows is None or not row_count:
            return None
        self._release_times = self._release_times[row_count:]
        self._indices_by_partition = {
            partition: indices[indices.searchsorted(row_count) :] - row_count
            for partition, indices in self._indices_by_partition.items()
            if indices[-1] >= row_count
        }
        released_rows, self._rows = (rows, None) if row_count == len(rows) else (rows[:row_count], rows[row_count:])
        return released_rows

    def get_partitions_to_pause(self) -> set[Partition]:
        return {
            partition for partition, indices in self._indices_by_partition.items() if len(indices) > _MAX_BUFFERED_ROWS
        }

    def get_first_buffered_offsets(self) -> dict[Partition, int]:
        if not (origin := self._rows.origin if self._rows else None):
            return {}
        return {partition: int(origin.offset[indices[0]]) for partition, indices in self._indices_by_partition.items()}
