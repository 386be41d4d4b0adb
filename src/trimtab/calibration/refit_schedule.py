"""When to refit the error estimator: soon after its estimates stop matching the labels, and otherwise rarely."""

import msgspec
import numpy as np

from trimtab.calibration.context import ModelContext
from trimtab.calibration.fitting.fitter import MIN_LABEL_COUNT
from trimtab.calibration.label_rates import compute_label_weights
from trimtab.calibration.prediction_sets import get_set_method
from trimtab.columnar.table import Array
from trimtab.streams.rows import Rows

_REFIT_LABEL_COUNT = 250
_UNBIASED_REFIT_LABEL_COUNT = 1_000  # Applies while the estimates match the observed errors.
_UNCOVERED_REFIT_LABEL_COUNT = 50  # Low, because requests with such inputs are rejected until the refit.
_MAX_BIAS_STANDARD_ERRORS = 2.0
_BATCH_COUNT = 10
_MIN_INTERVAL_SECONDS = 5.0
_WARMUP_FIT_COUNT = 8  # Until there are more fits than this, the minimum interval does not apply.
# Applies while the estimates match the observed errors, and new labels have replaced the whole calibration set.
_HIGH_TRAFFIC_INTERVAL_SECONDS = 20.0
# At this label rate, the cost of a refit is negligible.
_LOW_TRAFFIC_LABEL_COUNT, _LOW_TRAFFIC_INTERVAL_SECONDS = 20, 60.0
# A refit keeps the centroids and the trees' splits, unless one of these is reached:
_FULL_FIT_LABEL_COUNT = 2_000  # Since the last full fit.
_FULL_FIT_UNCOVERED_SHARE = 0.04  # Of the new labels.
_FULL_FIT_ERROR_RATIO = 1.5  # Of their errors to the expected errors.
CHANGE_ERROR_RATIO = 1.75  # From this ratio on, the refit does not use the long-term sample for the leaves.


class RefitSchedule(msgspec.Struct):
    """What has happened since the last fit. `Calibrator` inherits these fields, because checkpoints store them flat."""

    fitted_at: float | None = None  # Event time, in seconds.
    labels_since_fit: int = 0
    uncovered_labels_since_fit: int = 0
    needs_refit: bool = False  # Requests a refit regardless of the label counts.
    labels_since_full_fit: int = 0

    def count_labels(self, rows: Rows) -> None:
        self.labels_since_fit += len(rows)
        self.labels_since_full_fit += len(rows)
        self.uncovered_labels_since_fit += int(rows.is_uncovered.sum())

    def record_fit(self, now: float) -> None:
        self.fitted_at, self.needs_refit = now, False
        self.labels_since_fit = self.uncovered_labels_since_fit = 0

    def is_refit_due(
        self, context: ModelContext, now: float, labeled_rows: Rows, label_rate_ratio: float, fit_count: int
    ) -> bool:
        """Decide for an estimator that has been fitted before. `labeled_rows` is the whole calibration set."""
        label_count, elapsed_seconds = self.labels_since_fit, abs(now - (self.fitted_at or 0))
        if self.fitted_at is not None and elapsed_seconds < _MIN_INTERVAL_SECONDS and fit_count > _WARMUP_FIT_COUNT:
            return False
        if self.needs_refit or self.uncovered_labels_since_fit >= _UNCOVERED_REFIT_LABEL_COUNT:
            return True
        if len(labeled_rows) < context.capacity:  # Until the set is full, refit each time that it grows by half.
            has_grown = label_count >= min(_REFIT_LABEL_COUNT, max(len(labeled_rows) // 3, MIN_LABEL_COUNT // 2))
            return has_grown or self._has_enough_label_weight(context, now, labeled_rows, label_rate_ratio)
        if label_count >= _UNBIASED_REFIT_LABEL_COUNT:
            if label_count < context.capacity or elapsed_seconds >= _HIGH_TRAFFIC_INTERVAL_SECONDS:
                return True
            # With this many labels even a negligible bias is significant, so the limit is doubled.
            return _has_biased_estimates(context, labeled_rows[-label_count:], 2 * _MAX_BIAS_STANDARD_ERRORS)
        if label_count >= _REFIT_LABEL_COUNT or self._has_enough_label_weight(
            context, now, labeled_rows, label_rate_ratio
        ):
            return _has_biased_estimates(context, labeled_rows[-label_count:], _MAX_BIAS_STANDARD_ERRORS)
        return False

    def is_full_fit_due(self, labeled_count: int, error_ratio: float) -> bool:
        """Decide for a refit that is due. `error_ratio` is `compute_error_ratio` of the labels since the last fit."""
        return (
            self.needs_refit
            or self.labels_since_full_fit >= min(_FULL_FIT_LABEL_COUNT, labeled_count // 2)
            or self.uncovered_labels_since_fit >= _FULL_FIT_UNCOVERED_SHARE * self.labels_since_fit
            or error_ratio >= _FULL_FIT_ERROR_RATIO
        )

    def _has_enough_label_weight(
        self, context: ModelContext, now: float, labeled_rows: Rows, label_rate_ratio: float
    ) -> bool:
        """Whether a few slow labels have the share of the set's weight that _REFIT_LABEL_COUNT have in a full set.

        That happens if the set is small, or if each label represents many requests, as those from `audit` do.
        """
        if self.labels_since_fit < _LOW_TRAFFIC_LABEL_COUNT:
            return False
        if self.fitted_at is None or abs(now - self.fitted_at) < _LOW_TRAFFIC_INTERVAL_SECONDS:
            return False
        weights = compute_label_weights(labeled_rows, label_rate_ratio)
        return bool(weights[-self.labels_since_fit :].sum() * context.capacity >= weights.sum() * _REFIT_LABEL_COUNT)


def compute_error_ratio(context: ModelContext, rows: Rows, weights: Array) -> float:
    """Return the errors of `rows` divided by their stored expected errors, or 1 if those are missing or 0."""
    expected_error = float(weights @ rows.expected_error)
    return float(weights @ np.abs(context.compute_residuals(rows))) / expected_error if expected_error > 0 else 1.0


def _has_biased_estimates(context: ModelContext, rows: Rows, max_standard_errors: float) -> bool:
    """Test whether the residuals differ from the stored estimates, in location or in magnitude.

    Errors come in runs, which a refit cannot follow. Unless it is large, a difference in magnitude must therefore be
    significant among batches of rows.
    """
    residuals = context.compute_residuals(rows)
    excess_errors = np.abs(residuals) - rows.expected_error
    if compute_error_ratio(context, rows, rows.weight) < _FULL_FIT_ERROR_RATIO:
        excess_errors = excess_errors[len(rows) % _BATCH_COUNT :].reshape(_BATCH_COUNT, -1).mean(axis=1)
    statistics = [excess_errors, *get_set_method(context.task).compute_bound_deviations(rows, residuals)]
    # A missing estimate makes the mean NaN, which counts as biased.
    return not all(
        abs(values.mean()) <= max_standard_errors * values.std(ddof=1) / np.sqrt(len(values)) for values in statistics
    )
