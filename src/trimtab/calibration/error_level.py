"""Forecast how large the next errors are, relative to the estimator's expected errors."""

import numpy as np

from trimtab.calibration.residual_forecast import EwmaRegression, count_known_labels
from trimtab.columnar.table import Array
from trimtab.streams.rows import Rows

_MAX_ERROR_RATIO = 10.0
# The threshold follows the forecast only in part, since `max_rejection` limits the rejections during a burst.
_LEVEL_EXPONENT = 0.7
_MIN_LEVEL = 0.2


def fit_error_level(rows: Rows, residuals: Array, known_counts: Array) -> EwmaRegression | None:
    """Return None if the errors of `rows` do not predict later ones."""
    regression = EwmaRegression.fit_series(_compute_error_ratios(rows, residuals), known_counts, _MAX_ERROR_RATIO)
    return regression if any(regression.coefficients) else None


def compute_score_scales(regression: EwmaRegression, rows: Rows, residuals: Array, request_times: Array) -> Array:
    """Return the error level that the latest labeled `rows` forecast at each of `request_times`, over that for now."""
    levels = regression.forecast_values(_compute_error_ratios(rows, residuals)) / regression.mean
    levels = np.maximum(levels, _MIN_LEVEL) ** _LEVEL_EXPONENT
    return np.asarray(levels[count_known_labels(rows.labeled_at, request_times)] / levels[-1])


def _compute_error_ratios(rows: Rows, residuals: Array) -> Array:
    """The ratio is 1 for a row without an expected error."""
    ratios = np.ones(len(rows))
    return np.asarray(np.divide(np.abs(residuals), rows.expected_error, ratios, where=rows.expected_error > 0))
