"""The data that error estimators are fitted to."""

from functools import cached_property

import msgspec
import numpy as np

from trimtab.calibration.prediction_sets import get_set_method
from trimtab.calibration.prediction_sets.base import SortedResiduals
from trimtab.columnar.table import Array
from trimtab.estimators.curve import Estimate
from trimtab.estimators.tasks import Task

# Of the typical error. Conformal margins are multiples of an interval's width, so no width may be 0.
_MARGIN_SHARE = 0.02
_MAX_RESIDUAL_FACTOR = 100  # Times the 90th percentile of the nonzero absolute residuals.


class TrainingSet(msgspec.Struct, frozen=True, dict=True, kw_only=True):
    """Labeled rows, oldest first."""

    task: Task
    vectors: Array  # (row, input), as `Estimator.build_vectors` returns them. NaN is a missing value.
    residuals: Array
    weights: Array
    tail_probability: float  # The miss rate on each side of an interval.
    seed: int
    invert_uncertainty: bool = False  # Errors fall as the reported uncertainty in `vectors` rises.

    @cached_property
    def typical_error(self) -> float:
        """The weighted mean absolute residual. It is never 0."""
        return float(np.average(np.abs(self.residuals), weights=self.weights)) or 1e-9

    @property
    def margin(self) -> float:
        """The amount by which residual bounds are widened on each side, in the residual's unit."""
        return _MARGIN_SHARE * self.typical_error

    @cached_property
    def _sorted_residuals(self) -> SortedResiduals:
        order = self.residuals.argsort()
        return SortedResiduals(order, self.residuals[order], self.weights[None, order])

    def summarize_groups(self, groups: Array, group_count: int) -> Array:
        """Return one row for each group: its mean absolute residual, and its low and high residual bound.

        `groups` holds each training row's group index.
        """
        group_weights = np.maximum(np.bincount(groups, self.weights, group_count), 1e-300)
        mean_errors = np.bincount(groups, self.weights * np.abs(self.residuals), group_count) / group_weights
        (low,), (high,) = get_set_method(self.task).compute_residual_bounds(
            self._sorted_residuals, groups, group_count, self.tail_probability, self.margin
        )
        return np.column_stack([mean_errors, low, high])

    def compute_calibrated_loss(self, estimates: Array) -> float:
        """Return the task's loss of the (row, 3) matrix `estimates`, with margins that calibrate its bounds.

        Conformal margins correct a shift or a scale that all bounds share, so following one earns an estimator nothing.
        """
        expected_errors, low, high = estimates.T
        widths, tail = np.maximum(high - low, 1e-30), self.tail_probability
        scores = np.sort((self.residuals - low) / widths)
        tail_count = int(tail * len(scores))
        bounds = low[:, None] + widths[:, None] * scores[[tail_count, -1 - tail_count]]
        return self.task.compute_loss(np.column_stack([expected_errors, bounds]), self.residuals, self.weights, tail)

    def summarize_all_rows(self) -> Estimate:
        mean_error, low, high = self.summarize_groups(np.zeros(len(self.residuals), int), 1)[0].tolist()
        return mean_error, low, high


def clip_outliers(residuals: Array) -> Array:
    """Clip extreme residuals, so that one wrong label cannot dominate every mean."""
    errors = np.abs(residuals)
    if not errors.any():
        return residuals
    limit = _MAX_RESIDUAL_FACTOR * np.quantile(errors[errors > 0], 0.9)
    return np.asarray(residuals.clip(-limit, limit))
