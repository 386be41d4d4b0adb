"""When a monitor updates. Both event time and event count pace it, so that its cost does not grow with traffic."""

import msgspec
import numpy as np

from trimtab.columnar.table import Array
from trimtab.protocol.policy import POLICY_DELAY_SECONDS

# An update is due as soon as any of these four conditions holds.
_FAST_EVENT_COUNT = 50  # 1. This many events, and POLICY_DELAY_SECONDS or _CATCH_UP_SECONDS.
_SLOW_EVENT_COUNT, _SLOW_SECONDS = 20, 10.0  # 2. This many events and seconds.
_MIN_BURST_EVENT_COUNT, _MAX_BURST_EVENT_COUNT = 250, 5_000  # 3. A quarter of all earlier events, within these bounds.
_IDLE_SECONDS = 1.0  # 4. This long without an event, or five times as long if no event is pending.
_CATCH_UP_SECONDS = 1.0
_CLOCK_RESET_SECONDS = 60.0  # Event time that steps back further than this is treated as a reset clock.


class UpdateSchedule(msgspec.Struct):
    """Times are epoch seconds."""

    event_time: float = 0.0
    idle_seconds: float = 0.0  # Added by ticks since the last event.
    updated_at: float = 0.0
    pending_event_count: int = 0  # Since the last update.
    event_count: int = 0
    high_watermark: float = 0.0  # The latest event time of any update since the last clock reset.

    @property
    def now(self) -> float:
        return self.event_time + self.idle_seconds

    def count_events_until_due(
        self, times: Array, single_update_seconds: float = 0.0, is_catching_up: bool = False
    ) -> int | None:
        """Return how many of the sorted event `times` make the next update due, or None if all of them do not.

        If they span less than `single_update_seconds` and are within the burst limit, it is due after the last one.
        """
        quarter_count = (self.event_count - self.pending_event_count) // 4
        burst_count = min(max(quarter_count, _MIN_BURST_EVENT_COUNT), _MAX_BURST_EVENT_COUNT)
        fits_one_update = len(times) <= burst_count and times[-1] - times[0] < single_update_seconds
        if fits_one_update and times[-1] >= self.updated_at + POLICY_DELAY_SECONDS:
            return len(times)
        # Several workers decode the same seconds of a backlog. The high watermark gives those one series of updates.
        fast_interval_seconds = _CATCH_UP_SECONDS if is_catching_up else POLICY_DELAY_SECONDS
        conditions = (
            (_FAST_EVENT_COUNT, max(self.updated_at, self.high_watermark) + fast_interval_seconds),
            (_SLOW_EVENT_COUNT, self.updated_at + _SLOW_SECONDS),
            (burst_count, -np.inf),
        )
        due_counts = []
        for min_event_count, earliest_time in conditions:
            count = max(min_event_count - self.pending_event_count, 1)
            if times[0] > self.updated_at - _CLOCK_RESET_SECONDS:  # After a clock reset, waiting for the time stalls.
                count = max(count, int(times.searchsorted(earliest_time)) + 1)
            if count <= len(times):
                due_counts.append(count)
        return min(due_counts, default=None)

    def add_events(self, times: Array) -> None:
        self.event_time, self.idle_seconds = float(times[-1]), 0.0
        self.pending_event_count += len(times)
        self.event_count += len(times)

    def add_idle_time(self, elapsed_seconds: float) -> bool:
        """Return whether an update is due."""
        self.idle_seconds += elapsed_seconds
        interval_seconds = _IDLE_SECONDS if self.pending_event_count else 5 * _IDLE_SECONDS
        return self.idle_seconds >= _IDLE_SECONDS and abs(self.now - self.updated_at) >= interval_seconds

    def mark_updated(self) -> None:
        self.updated_at, self.pending_event_count = self.now, 0
        if not self.high_watermark - _CLOCK_RESET_SECONDS < self.event_time < self.high_watermark:
            self.high_watermark = self.event_time
