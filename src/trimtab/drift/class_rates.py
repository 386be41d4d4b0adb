"""A Poisson CUSUM test of each predicted class's share. A rare class can multiply or vanish with a tiny distance."""

from typing import NamedTuple, Self

import msgspec
import numpy as np
from scipy.special import gammaincinv

from trimtab.columnar.table import Array
from trimtab.detection.profile import split_windows

_THRESHOLD_NATS, _MAX_INCREMENT_NATS = 15.0, 5.0  # So an alarm needs three windows.
# These two are by direction: a rise, then a fall. The test's break-even points are 1.44 and 0.54 times its null share.
_MIN_NULL_RATIOS = np.array([[1.5], [0.5]])  # Of the null share to the reference's share.
_ALARM_RATIOS = np.array([[2.0], [0.25]])  # Of the alarm share to the null share.
_BOUND_ERROR_RATE = 1e-3  # The probability that any class's true share is beyond its null share.
_PERIOD_WINDOW_COUNTS = (1, 4, 16)  # The lengths of the periods of the reference whose shares count as normal.
_DECAY_PER_WINDOW = 0.8


class ClassRateChange(NamedTuple):
    class_index: int
    share: float
    reference_share: float


class ClassRateTest(msgspec.Struct, kw_only=True):
    """The arrays after `reference_shares` are directions by classes."""

    reference_shares: Array
    null_shares: Array  # The most extreme shares that are consistent with the reference.
    unseen_null_share: float  # For the rise of a class that the reference lacks.
    statistics: Array
    is_in_alarm: Array  # From when a statistic reaches the threshold until it returns to 0.
    # Exponentially decayed counts since each statistic left 0: of the class, and of all rows.
    class_counts: Array
    row_counts: Array

    @classmethod
    def from_reference(cls, class_indices: Array, class_count: int) -> Self:
        """`class_indices` are the reference's predictions, in time order. They must be valid, and not empty."""
        counts = np.array([np.bincount(window, minlength=class_count) for window in split_windows(class_indices)])
        error_rate, shares = _BOUND_ERROR_RATE / class_count, counts.sum(axis=0) / len(class_indices)
        lower_bounds, upper_bounds = _compute_share_bounds(counts.sum(axis=0, keepdims=True), error_rate)
        highest, lowest = upper_bounds[0], lower_bounds[0]
        cumulative_counts = np.cumulative_sum(counts, axis=0, include_initial=True)
        for length in (length for length in _PERIOD_WINDOW_COUNTS if length < len(counts)):
            period_counts = cumulative_counts[length:] - cumulative_counts[:-length]
            lower_bounds, upper_bounds = _compute_share_bounds(period_counts, _BOUND_ERROR_RATE)
            # A period whose share certainly differs from the overall one is part of a normal cycle.
            period_shares = period_counts / period_counts.sum(axis=1, keepdims=True)
            highest = np.maximum(highest, np.where(lower_bounds > shares, period_shares, 0).max(axis=0))
            lowest = np.minimum(lowest, np.where(upper_bounds < shares, period_shares, 1).min(axis=0))
        rise_floors, fall_ceilings = _MIN_NULL_RATIOS * shares
        zeros = np.zeros((2, class_count))
        return cls(
            reference_shares=shares,
            null_shares=np.array([np.maximum(highest, rise_floors), np.minimum(lowest, fall_ceilings)]),
            unseen_null_share=float(-np.log(error_rate) / len(class_indices)),
            statistics=zeros,
            is_in_alarm=zeros > 0,
            class_counts=zeros,
            row_counts=zeros,
        )

    def create_successor(self) -> Self:
        """Return the same test with no evidence."""
        zeros = np.zeros(self.statistics.shape)
        return msgspec.structs.replace(self, statistics=zeros, is_in_alarm=zeros > 0)

    def update_statistics(self, counts: Array) -> ClassRateChange | None:
        """Add one window's count of each class. Returns the class in alarm whose share has changed most."""
        self._extend_classes(len(counts))
        row_count = counts.sum()
        increments = counts * np.log(_ALARM_RATIOS) - row_count * self.null_shares * (_ALARM_RATIOS - 1)
        decays = _DECAY_PER_WINDOW * (self.statistics > 0)
        self.class_counts, self.row_counts = decays * self.class_counts + counts, decays * self.row_counts + row_count
        self.statistics = (self.statistics + np.minimum(increments, _MAX_INCREMENT_NATS)).clip(0, _THRESHOLD_NATS)
        self.is_in_alarm = (self.statistics >= _THRESHOLD_NATS) | (self.is_in_alarm & (self.statistics > 0))
        if not self.is_in_alarm.any():
            return None
        shares = self.class_counts / np.maximum(self.row_counts, 1)
        changes = np.where(self.is_in_alarm, np.abs(shares - self.reference_shares), -1)
        direction, index = divmod(int(changes.argmax()), len(counts))
        return ClassRateChange(index, float(shares[direction, index]), float(self.reference_shares[index]))

    def _extend_classes(self, class_count: int) -> None:
        if new_count := class_count - len(self.reference_shares):
            self.reference_shares = np.pad(self.reference_shares, (0, new_count))
            self.null_shares = np.hstack([self.null_shares, np.tile([[self.unseen_null_share], [0]], new_count)])
            for name in ("statistics", "is_in_alarm", "class_counts", "row_counts"):
                setattr(self, name, np.pad(getattr(self, name), ((0, 0), (0, new_count))))


def _compute_share_bounds(counts: Array, error_rate: float) -> tuple[Array, Array]:
    """Return the exact Poisson lower and upper bounds of each share. `counts` are periods by classes."""
    values, inverse = np.unique(counts, return_inverse=True)  # The quantile function is slow, and most counts repeat.
    lower_counts = np.where(values > 0, gammaincinv(np.maximum(values, 1), error_rate), 0)
    upper_counts, row_counts = gammaincinv(values + 1, 1 - error_rate), counts.sum(axis=1, keepdims=True)
    return lower_counts[inverse] / row_counts, upper_counts[inverse] / row_counts
