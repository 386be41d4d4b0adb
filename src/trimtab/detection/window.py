"""A tumbling window that closes on both a row count and a duration."""

import msgspec

from trimtab.calibration.reference import WINDOW_ROW_COUNT
from trimtab.streams.rows import Rows, sample_evenly

_MAX_ROW_COUNT = 1_000
_MAX_CHUNK_COUNT = 32


class Window(msgspec.Struct):
    """Keeps an even sample of at most 1,000 rows, so that the cost of evaluating it does not grow with traffic."""

    chunks: list[Rows] = []
    row_count: int = 0  # Before sampling.
    opened_at: float = 0.0

    def add_rows(self, rows: Rows, now: float) -> None:
        if not self.row_count:
            self.opened_at = now
        self.row_count += len(rows)
        self.chunks.append(rows[sample_evenly(len(rows), _MAX_ROW_COUNT)])
        if len(self.chunks) > _MAX_CHUNK_COUNT:
            self.chunks = [self._sample_rows()]

    def close_if_full(self, now: float, min_seconds: float, min_row_count: int = WINDOW_ROW_COUNT) -> Rows | None:
        """Return the rows and start a new window, if this one has `min_row_count` rows and spans `min_seconds`."""
        if self.row_count < min_row_count or abs(now - self.opened_at) < min_seconds:
            return None
        rows = self._sample_rows()
        self.chunks, self.row_count = [], 0
        return rows

    def _sample_rows(self) -> Rows:
        rows = Rows.concat(self.chunks)
        return rows[sample_evenly(len(rows), _MAX_ROW_COUNT)]
