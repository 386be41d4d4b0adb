"""A stream's idle timeout, learned from its earlier pauses."""

import msgspec
import numpy as np

from trimtab.columnar.table import Array

_MIN_TIMEOUT_SECONDS = 300.0
_RETENTION_SECONDS = 15 * 86_400.0  # Includes two weekends.
_MAX_PAUSE_COUNT = 4
_MIN_PAUSE_SECONDS = _MIN_TIMEOUT_SECONDS / 4
_STEP_TOLERANCE = 0.2  # Two steps are between the same clocks if their ends agree to this fraction of the step.


class PauseHistory(msgspec.Struct):
    """The longest recent gaps between a stream's events. A step between two hosts' clocks is not a gap."""

    last_timestamp: float | None = None
    longest_pauses: list[tuple[float, float]] = []  # (duration in seconds, end time), in ascending order.
    high_watermark: float | None = None  # The latest timestamp so far.

    def add_timestamps(self, timestamps: Array) -> None:
        """`timestamps` are epoch seconds, in ascending order."""
        first_timestamp, high_watermark = float(timestamps[0]), self.high_watermark
        previous_timestamp = first_timestamp if self.last_timestamp is None else self.last_timestamp
        if first_timestamp - previous_timestamp < -_MIN_PAUSE_SECONDS:
            self._cancel_pause(first_timestamp, previous_timestamp)
        self.last_timestamp = float(timestamps[-1])
        self.high_watermark = (
            self.last_timestamp if high_watermark is None else max(high_watermark, self.last_timestamp)
        )
        if self.last_timestamp - min(first_timestamp, previous_timestamp) <= _MIN_PAUSE_SECONDS:
            return  # No gap is longer than the span of all.
        gaps = np.diff(timestamps, prepend=previous_timestamp)
        if high_watermark is not None and gaps.max() > _MIN_PAUSE_SECONDS:
            advances = timestamps - high_watermark  # After a return to the latest clock, its own gap counts.
            gaps = np.where(np.abs(advances) < _STEP_TOLERANCE * gaps, advances, gaps)
        if (pause_indices := np.flatnonzero(gaps > _MIN_PAUSE_SECONDS)).size:
            retained = [
                pause for pause in self.longest_pauses if abs(self.last_timestamp - pause[1]) < _RETENTION_SECONDS
            ]
            new_pauses = zip(gaps[pause_indices].tolist(), timestamps[pause_indices].tolist(), strict=True)
            self.longest_pauses = sorted([*retained, *new_pauses])[-_MAX_PAUSE_COUNT:]

    def _cancel_pause(self, start: float, end: float) -> None:
        """Remove the pause that a step back, from `end` to `start`, reverses."""
        self.longest_pauses = [
            (duration, ended_at)
            for duration, ended_at in self.longest_pauses
            if max(abs(ended_at - duration - start), abs(ended_at - end)) > _STEP_TOLERANCE * duration
        ]

    def get_timeout_seconds(self, *, includes_longest: bool) -> float:
        """Return twice the longest pause, or else twice the second longest, since the longest may be an outage."""
        pauses = self.longest_pauses[-1:] if includes_longest else self.longest_pauses[-2:-1]
        return max(_MIN_TIMEOUT_SECONDS, 2 * pauses[0][0] if pauses else 0)
