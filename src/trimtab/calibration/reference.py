"""The reference: rows from a period when the model performed well."""

from typing import Self

import msgspec
import numpy as np

from trimtab.streams.rows import Rows, create_empty_rows, sample_evenly

WINDOW_ROW_COUNT = 200  # Rows that detectors evaluate together, in the reference and in live traffic.
MIN_REFERENCE_ROWS = 1_000
_PROVISIONAL_SECONDS = 86_400.0
_MAX_WINDOW_COUNT = 40


class WindowSample(msgspec.Struct):
    """An evenly spaced sample of whole windows. It keeps the variation between windows, which shuffling would hide."""

    rows: Rows = msgspec.field(default_factory=create_empty_rows)
    offered_count: int = 0
    stride: int = 1  # One of this many offered windows is kept. It doubles whenever the sample is full.

    @classmethod
    def from_rows(cls, rows: Rows) -> Self:
        if len(rows) <= _MAX_WINDOW_COUNT * WINDOW_ROW_COUNT:
            return cls(rows)
        starts = np.linspace(0, len(rows) - WINDOW_ROW_COUNT, _MAX_WINDOW_COUNT).astype(int)
        return cls(rows[(starts[:, None] + np.arange(WINDOW_ROW_COUNT)).ravel()])

    def offer_window(self, window: Rows) -> bool:
        """Return whether `window` was added to the sample."""
        self.offered_count += 1
        if (self.offered_count - 1) % self.stride:
            return False
        self.rows = Rows.concat([self.rows, window[sample_evenly(len(window), WINDOW_ROW_COUNT)]])
        if len(self.rows) > _MAX_WINDOW_COUNT * WINDOW_ROW_COUNT:
            self.rows = self.rows[np.arange(len(self.rows)) // WINDOW_ROW_COUNT % 2 == 0]
            self.stride *= 2
        return True


class Reference(msgspec.Struct):
    """The rows of a file, or of the first day of live traffic.

    Inputs and labeled rows are sampled separately, because labels arrive late or never.
    """

    inputs: WindowSample = msgspec.field(default_factory=WindowSample)
    labeled: WindowSample = msgspec.field(default_factory=WindowSample)
    has_final_inputs: bool = False
    has_final_labels: bool = False
    started_at: float | None = None  # The event time of the first live window, in seconds.

    def add_input_window(self, window: Rows) -> bool:
        """Return whether the reference changed."""
        self.has_final_inputs = self.has_final_inputs or self._check_completion(window, self.inputs)
        return not self.has_final_inputs and self.inputs.offer_window(window)

    def add_labeled_window(self, window: Rows) -> bool:
        """Return whether the reference changed."""
        self.has_final_labels = self.has_final_labels or self._check_completion(window, self.labeled)
        return not self.has_final_labels and self.labeled.offer_window(window)

    def _check_completion(self, window: Rows, sample: WindowSample) -> bool:
        """Return whether `sample` has enough rows and the provisional period is over. The first call starts it."""
        window_time = float(np.median(window.time))
        if self.started_at is None or window_time < self.started_at:  # The first host's clock may have been ahead.
            self.started_at = window_time
        return window_time - self.started_at > _PROVISIONAL_SECONDS and len(sample.rows) >= 2 * MIN_REFERENCE_ROWS
