"""The part of a model's error that depends on the hour of the day and of the week."""

from functools import cached_property
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from trimtab.columnar.table import Array

SECONDS_PER_HOUR = 3_600.0
HOURS_PER_WEEK = 168

type Factor = Annotated[float, msgspec.Meta(gt=0)]


class Adjustment(NamedTuple):
    """How one hour changes the estimates of an estimator's components."""

    error_factor: Factor = 1.0
    shift: float = 0.0  # Of the center of the residual bounds, in multiples of their width.
    width_factor: Factor = 1.0

    def convert_margin(self, margin: float | None, sign: int) -> float | None:
        """Return the margin that gives the same bound from unadjusted estimates. `sign` is -1 for the lower bound."""
        return None if margin is None else self.width_factor * (margin + 0.5) + sign * self.shift - 0.5

    def convert_class_floor(self, floor: float | None) -> float | None:
        """Return the floor that gives the same class sets from unadjusted estimates.

        A floor below 0.5 decides on the other classes, whose probabilities are proportional to the expected error. A
        higher one decides on the predicted class.
        """
        if floor is None:
            return None
        return floor / self.error_factor if floor < 0.5 else 1 - (1 - floor) / self.error_factor


class WeeklyProfile(msgspec.Struct, frozen=True, dict=True):
    # The index is the Unix time in whole hours, modulo HOURS_PER_WEEK.
    adjustments: Annotated[list[Adjustment], msgspec.Meta(min_length=HOURS_PER_WEEK, max_length=HOURS_PER_WEEK)]

    @cached_property
    def _adjustment_matrix(self) -> Array:
        return np.array([*self.adjustments, Adjustment()])

    def get_adjustment(self, time: float) -> Adjustment:
        """Return the adjustment at the Unix `time`, or a neutral one if it is not finite."""
        hour = time // SECONDS_PER_HOUR % HOURS_PER_WEEK
        return self.adjustments[int(hour)] if hour == hour else Adjustment()

    def get_adjustments(self, times: Array) -> Array:
        """Return `get_adjustment` for each of `times`, as a (field, row) matrix."""
        with np.errstate(invalid="ignore"):
            hours = times // SECONDS_PER_HOUR % HOURS_PER_WEEK
        return self._adjustment_matrix[np.where(np.isnan(hours), -1, hours).astype(int)].T
