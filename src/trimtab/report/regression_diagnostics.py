"""A regression's predictions against its labels, and the distribution of its errors. Both are binned."""

import msgspec
import numpy as np

from trimtab.columnar.table import Array
from trimtab.streams.rows import Rows

MIN_LABEL_COUNT = 30
_DENSITY_BIN_COUNT, _ERROR_BIN_COUNT, _MAX_GROUP_COUNT = 48, 41, 20
_AXIS_QUANTILES = (0.005, 0.995)  # So that one corrupt value does not compress the axes.
_MIN_LOGARITHMIC_RATIO = 10.0  # Of the end of the axes to the median label.


class PredictionDensity(msgspec.Struct, frozen=True, kw_only=True):
    """The last four arrays have one entry for each quantile group of the predictions, and are its medians."""

    bin_edges: Array  # Of both axes.
    is_logarithmic: bool
    counts: Array  # Label bins by prediction bins.
    hidden_share: float  # Of the rows, which are outside the axes.
    predictions: Array
    labels: Array
    lower_bounds: Array  # These two are of the served intervals. NaN if the group has none.
    upper_bounds: Array


class ErrorDistribution(msgspec.Struct, frozen=True, kw_only=True):
    """An error is the prediction minus the label. The outer bins include all errors beyond them."""

    bin_edges: Array
    shares: Array
    reference_shares: Array | None


def compute_prediction_density(rows: Rows) -> PredictionDensity:
    """`rows` have numeric predictions and labels, and there are at least MIN_LABEL_COUNT."""
    quantiles = np.quantile([rows.prediction, rows.label], _AXIS_QUANTILES, axis=1, method="nearest")
    low, high = float(quantiles.min()), float(quantiles.max())
    is_logarithmic = low > 0 and high > _MIN_LOGARITHMIC_RATIO * max(float(np.median(rows.label)), low)
    bin_edges = (np.geomspace if is_logarithmic else np.linspace)(*_widen_range(low, high), _DENSITY_BIN_COUNT + 1)
    counts = np.histogram2d(rows.label, rows.prediction, [bin_edges, bin_edges])[0]
    group_count = min(len(rows) // MIN_LABEL_COUNT, _MAX_GROUP_COUNT)
    groups = np.array_split(rows.prediction.argsort(kind="stable"), group_count)
    predictions, labels, lower_bounds, upper_bounds = (
        np.array([_compute_finite_median(column[indices]) for indices in groups])
        for column in (rows.prediction, rows.label, rows.lower, rows.upper)
    )
    return PredictionDensity(
        bin_edges=bin_edges,
        is_logarithmic=is_logarithmic,
        counts=counts,
        hidden_share=float(1 - counts.sum() / len(rows)),
        predictions=predictions,
        labels=labels,
        lower_bounds=lower_bounds,
        upper_bounds=upper_bounds,
    )


def compute_error_distribution(rows: Rows, reference_rows: Rows) -> ErrorDistribution:
    """Both tables have numeric predictions and labels. `reference_rows` may be empty."""
    errors = [table.prediction - table.label for table in (rows, reference_rows) if len(table) >= MIN_LABEL_COUNT]
    quantiles = np.array([np.quantile(values, (0.01, 0.99), method="nearest") for values in errors])
    low, high = _widen_range(min(float(quantiles.min()), 0), max(float(quantiles.max()), 0))
    bin_edges = np.linspace(low, high, _ERROR_BIN_COUNT + 1)
    shares, *reference_shares = (np.histogram(values.clip(low, high), bin_edges)[0] / len(values) for values in errors)
    return ErrorDistribution(bin_edges=bin_edges, shares=shares, reference_shares=next(iter(reference_shares), None))


def _widen_range(low: float, high: float) -> tuple[float, float]:
    """Return a range that is wide enough for distinct bin edges."""
    if high - low > 1e-9 * abs(high):
        return low, high
    margin = abs(high) / 100 or 1.0
    return low - margin, high + margin


def _compute_finite_median(values: Array) -> float:
    finite_values = values[np.isfinite(values)]
    return float(np.median(finite_values)) if len(finite_values) else np.nan
