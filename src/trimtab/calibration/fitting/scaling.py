"""Feature scaling that is robust to outliers and missing values."""

import numpy as np

from trimtab.columnar.table import Array

_NORMAL_RANGE_DEVIATIONS = 4.65  # From the 1st to the 99th percentile of a normal distribution.
_CONSTANT_DEVIATION_SHARE = 0.01  # For a constant feature, the relative change that counts as one deviation.


def fit_robust_scaler(numbers: Array) -> tuple[Array, Array]:
    """Return each column's median, and the factor that gives it a standard deviation of about 1."""
    sorted_numbers, present_counts = np.sort(numbers, axis=0), (~np.isnan(numbers)).sum(axis=0)

    def get_quantiles(level: float, rank_offset: int = 0) -> Array:
        ranks = (np.round(level * (present_counts - 1)).astype(int) + rank_offset).clip(0, len(numbers) - 1)
        return np.asarray(np.nan_to_num(sorted_numbers[ranks, np.arange(numbers.shape[1])]))

    medians = get_quantiles(0.5)
    deviations = (get_quantiles(0.99) - get_quantiles(0.01)) / _NORMAL_RANGE_DEVIATIONS
    # A rare flag differs from its median in under 1% of rows. Its range, without two values at each end, is used.
    deviations = np.where(deviations > 0, deviations, get_quantiles(1, -2) - get_quantiles(0, 2))
    constant_deviations = _CONSTANT_DEVIATION_SHARE * np.where(medians == 0, 1, np.abs(medians))
    deviations = np.where(deviations > 0, deviations, constant_deviations)
    return medians, 1 / np.maximum(deviations, 1e-6 * np.abs(medians) + 1e-30)
