"""A Poisson CUSUM test of an event's observed count against its expected count.

It tests the alarm ratio against that ratio's 0.4th power. At a true ratio of 1, the chance that a statistic reaches
h nats falls as exp(-2h). At 15 nats that is 1e-13 for each event and window, so even a million events together stay
within `WINDOWS_PER_FALSE_ALARM`. Correlated errors and an imperfect expectation use up the margin.
"""

from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from trimtab.calibration.reference import WINDOW_ROW_COUNT
from trimtab.columnar.table import Array
from trimtab.quality.cusum import CUSUM_THRESHOLD, MAX_CUSUM_INCREMENT
from trimtab.quality.expectation.events import Event, EventCounts

_NATS_PER_UNIT = 5.0
_NULL_EXPONENT = 0.4
# An alarm ends after 15 to 100 normal windows of 200 rows, depending on how much evidence each has. For a smaller
# window these bounds shrink with the square root of its size, so that a slow model's alerts do not flap.
_MIN_RECOVERY_INCREMENT, _MAX_RECOVERY_INCREMENT = 0.04, 0.27
_RECOVERY_THRESHOLD = 4.0


class WindowSpan(msgspec.Struct, frozen=True):
    """The prediction times of a window's rows, in epoch seconds."""

    start: float
    end: float
    row_count: int
    min_duration_seconds: float  # From `started_at` to an alarm.


class PoissonCusum(msgspec.Struct):
    """One event's test. Statistics are log-likelihood ratios, in units of _NATS_PER_UNIT."""

    statistic: float = 0.0  # From 0 to CUSUM_THRESHOLD.
    started_at: float = 0.0  # When `statistic` last left 0.
    is_sustained: bool = False  # The alarm state.
    recovery_statistic: float = 0.0  # The opposite test, which runs during an alarm.

    @property
    def is_at_threshold(self) -> bool:
        return self.statistic >= CUSUM_THRESHOLD

    def add_increment(self, increment: float, span: WindowSpan) -> None:
        if not self.statistic and not self.is_sustained:
            self.started_at = span.start
        self.statistic = min(max(self.statistic + min(increment, MAX_CUSUM_INCREMENT), 0.0), CUSUM_THRESHOLD)
        if self.is_at_threshold and span.end - self.started_at >= span.min_duration_seconds:
            self.is_sustained, self.recovery_statistic = True, 0.0
        elif self.is_sustained:
            if increment > 0:
                self.recovery_statistic = max(self.recovery_statistic - increment, 0.0)
            else:
                scale = min(span.row_count / WINDOW_ROW_COUNT, 1) ** 0.5
                self.recovery_statistic += min(
                    max(-increment, scale * _MIN_RECOVERY_INCREMENT), scale * _MAX_RECOVERY_INCREMENT
                )
            if self.recovery_statistic >= _RECOVERY_THRESHOLD:
                self.is_sustained, self.statistic, self.recovery_statistic = False, 0.0, 0.0


def compute_increments(observed: Array, expected: Array, alarm_ratios: Array) -> Array:
    """Return each event's log-likelihood ratio for one window, in units of _NATS_PER_UNIT."""
    null_ratios = alarm_ratios**_NULL_EXPONENT
    return (observed * np.log(alarm_ratios / null_ratios) - expected * (alarm_ratios - null_ratios)) / _NATS_PER_UNIT


def compute_event_increments(counts: EventCounts) -> tuple[list[Event], Array]:
    """Return all events of `counts`, with the joint ones last, and their increments."""
    alarm_ratios = np.array([event.alarm_ratio for event in counts.events])
    increments = compute_increments(counts.observed, counts.expected, alarm_ratios)
    joint_increments = [increments[first] + increments[second] for _, first, second in counts.joint_events]
    events = [*counts.events, *[event for event, *_ in counts.joint_events]]
    return events, np.concatenate([increments, joint_increments])


def update_cusums(
    cusums: dict[str, PoissonCusum],
    keys: Sequence[str],
    indices_by_key: Mapping[str, int],
    increments: Array,
    span: WindowSpan,
) -> dict[str, PoissonCusum]:
    """Apply one increment for each of `keys`. Only tests that are above 0 or in alarm are stored."""
    positive = {keys[index]: PoissonCusum() for index in np.flatnonzero(increments > 0).tolist()}
    updated = {}
    for key, cusum in (positive | cusums).items():
        if (index := indices_by_key.get(key)) is not None:
            cusum.add_increment(float(increments[index]), span)
            if cusum.statistic or cusum.is_sustained:
                updated[key] = cusum
    return updated
