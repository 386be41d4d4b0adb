"""A CUSUM test for a sustained rise in the share of bad outcomes."""

import msgspec
import numpy as np

from trimtab.columnar.table import Array

CUSUM_THRESHOLD = 3.0  # Reached after 6 windows at `alarm_share`, or 3 at MAX_CUSUM_INCREMENT.
MAX_CUSUM_INCREMENT = 1.0  # So that no single window can reach the threshold.
_WINDOWS_TO_RECOVER = 15
_MAX_RESOLVED_PERIODS = 8
# The late rows to ignore, for each row that a resolved period had. More indicate a clock that was set back.
_LATE_ROWS_PER_ROW = 4


class ResolvedPeriod(msgspec.Struct):
    """A past period of degradation, in epoch seconds. Late labels or a lagging worker may deliver more of its rows."""

    start: float
    end: float
    late_rows_remaining: int

    def claim_late_rows(self, timestamps: Array) -> Array:
        """Return which `timestamps` belong to this period, and deduct them from `late_rows_remaining`."""
        is_late = (self.start <= timestamps) & (timestamps < self.end) & (self.late_rows_remaining > 0)
        self.late_rows_remaining -= int(is_late.sum())
        return is_late


def select_counted_rows(periods: list[ResolvedPeriod], timestamps: Array, weights: Array) -> Array:
    """Return which rows have a weight and are not claimed as late by one of `periods`."""
    is_counted = weights > 0
    for period in periods:
        is_counted &= ~period.claim_late_rows(timestamps)
    return is_counted


def add_resolved_period(
    periods: list[ResolvedPeriod], start: float, end: float, row_count: int
) -> list[ResolvedPeriod]:
    """Return `periods` with a new one that had `row_count` rows, and without the oldest if there are too many."""
    return [*periods, ResolvedPeriod(start, end, _LATE_ROWS_PER_ROW * row_count)][-_MAX_RESOLVED_PERIODS:]


class CusumDetector(msgspec.Struct):
    """Tests a baseline share of bad outcomes against a higher alarm share, one window at a time."""

    statistic: float = 0.0  # From 0 to CUSUM_THRESHOLD.
    started_at: float = 0.0  # When `statistic` last left 0, in epoch seconds.
    is_sustained: bool = False  # The alarm state.
    recent_shares: list[float] = []  # One for each of the latest windows.
    row_count: int = 0  # Since `started_at`.
    resolved_periods: list[ResolvedPeriod] = []

    def update_statistic(
        self,
        is_bad: Array,
        *,
        baseline_share: float,
        alarm_share: float,
        timestamps: Array,
        weights: Array,
        min_duration_seconds: float,
    ) -> None:
        """Add one window. The arrays have one entry for each row, and `timestamps` are those of the predictions."""
        window_row_count, is_counted = len(weights), select_counted_rows(self.resolved_periods, timestamps, weights)
        if not is_counted.any():
            return
        weights = weights[is_counted]
        share = float(np.average(is_bad[is_counted], weights=weights))
        window_start, window_end = np.quantile(timestamps[is_counted], [0.05, 0.95]).tolist()
        if not self.statistic and not self.is_sustained:
            self.started_at, self.row_count = window_start, 0
        self.row_count += window_row_count

        def normalize_mean(shares: list[float]) -> float:
            """Map `baseline_share` to 0 and `alarm_share` to 1."""
            return (sum(shares) / len(shares) - baseline_share) / max(alarm_share - baseline_share, 1e-9)

        # Kish's effective sample size, as a fraction: a window that a few large weights dominate counts less.
        effective_fraction = float(weights.sum() ** 2 / (weights**2).sum() / window_row_count)
        increment = effective_fraction * min(normalize_mean([share]) - 0.5, MAX_CUSUM_INCREMENT)
        self.statistic = min(max(self.statistic + increment, 0.0), CUSUM_THRESHOLD)
        shares = self.recent_shares = [*self.recent_shares, share][-_WINDOWS_TO_RECOVER:]
        if self.is_at_threshold and window_end - self.started_at >= min_duration_seconds:
            self.is_sustained = True
        elif not self.statistic and len(shares) == _WINDOWS_TO_RECOVER and normalize_mean(shares) <= 0.25:
            if self.is_sustained:
                self.resolved_periods = add_resolved_period(
                    self.resolved_periods, self.started_at, window_start, self.row_count
                )
            self.is_sustained = False

    @property
    def is_at_threshold(self) -> bool:
        return self.statistic >= CUSUM_THRESHOLD

    @property
    def recent_share(self) -> float:
        """The mean share of bad outcomes in the last three windows."""
        return float(np.mean(self.recent_shares[-3:]))
