"""Where one window of metrics ends and the next begins. Times are epoch seconds."""

from typing import NamedTuple, Self

import numpy as np

from trimtab.columnar.table import Array
from trimtab.settings import Settings, parse_duration

_DAY_SECONDS = 86_400.0
_DEFAULT_ROW_COUNT = 2_000
_LOW_TRAFFIC_ROW_COUNT = 200  # Enough for a default window that has lasted a day.
_DEFAULT_DURATIONS_SECONDS = (60.0, 300.0, 900.0, 3_600.0, 21_600.0, _DAY_SECONDS)
_MAX_WINDOWS_PER_LABEL_DELAY = 24


class WindowRule(NamedTuple):
    """A window ends with the prediction that meets one of `limits`, or else at a multiple of `period_seconds`."""

    limits: tuple[tuple[int, float], ...] = ()  # Pairs of a minimum row count and a minimum duration in seconds.
    period_seconds: float | None = None

    @classmethod
    def from_settings(cls, settings: Settings, label_delay_seconds: float) -> Self:
        """The default duration grows with `label_delay_seconds`, so that few windows wait for their labels."""
        if row_count := settings.metrics_window_rows:
            return cls(limits=((row_count, -np.inf),))
        if settings.metrics_window is not None:
            return cls(period_seconds=parse_duration(str(settings.metrics_window)))
        min_seconds = label_delay_seconds / _MAX_WINDOWS_PER_LABEL_DELAY
        seconds = next((seconds for seconds in _DEFAULT_DURATIONS_SECONDS if seconds >= min_seconds), _DAY_SECONDS)
        return cls(limits=((_DEFAULT_ROW_COUNT, seconds), (_LOW_TRAFFIC_ROW_COUNT, _DAY_SECONDS)))

    def is_complete(self, row_count: int, start: float, end: float) -> bool:
        return any(row_count >= min_count and end >= start + seconds for min_count, seconds in self.limits)

    def is_outside_period(self, opened_at: float, time: float) -> bool:
        """Return whether `time` is after the period of `opened_at`, or so far before it that the clock was reset."""
        if self.period_seconds is None:
            return False
        earliest_time = opened_at - max(self.period_seconds, _DAY_SECONDS)
        return not earliest_time <= time < _get_period_end(opened_at, self.period_seconds)

    def find_boundary(self, row_count: int, start: float, opened_at: float, times: Array) -> int | None:
        """Return the index of the first of the sorted `times` that completes the window or is outside its period.

        The window has `row_count` predictions. The earliest is at `start`, and the first arrived at `opened_at`.
        """
        if self.period_seconds is None:
            start = min(start, float(times[0]))
            index = min(
                max(min_count - row_count - 1, int(times.searchsorted(start + seconds)))
                for min_count, seconds in self.limits
            )
        elif self.is_outside_period(opened_at, float(times[0])):
            index = 0
        else:
            index = int(times.searchsorted(_get_period_end(opened_at, self.period_seconds)))
        return index if index < len(times) else None


def _get_period_end(time: float, period_seconds: float) -> float:
    return (time // period_seconds + 1) * period_seconds
