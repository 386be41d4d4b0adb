"""Select the conformal scores, and the quantile levels, from which an adaptive interval's bounds are computed."""

import numpy as np

from trimtab.calibration.quantiles import compute_conformal_quantile
from trimtab.columnar.table import Array

# Window lengths, as multiples of `ModelContext.conformal_row_count`.
_LONG_WINDOW_FACTOR, _SHORT_WINDOW_FACTOR = 4, 0.25
# A window replaces a longer one whose interval score on it is this many times its own.
_MAX_LOSS_RATIO, _MAX_SHORT_LOSS_RATIO = 1.2, 1.5
_MAX_CORRECTION_SHARE = 0.3  # Of the distance from the median to the uncorrected bound.
_LATEST_ROW_COUNT = 250


def select_window(scores: Array, weights: Array, row_count: int, miss_rate: float, current_score: float) -> int:
    """Return how many of the latest `scores` to use: many while their distribution is stable, and few after a change.

    `current_score` is that of a typical recent residual under the forecast for the next request.
    """
    window_rows = _LONG_WINDOW_FACTOR * row_count
    bounds = _compute_bounds(scores[-window_rows:], weights[-window_rows:], miss_rate)
    for factor, max_loss_ratio in ((1, _MAX_LOSS_RATIO), (_SHORT_WINDOW_FACTOR, _MAX_SHORT_LOSS_RATIO)):
        latest = slice(-int(factor * row_count), None)
        low, high = latest_bounds = _compute_bounds(scores[latest], weights[latest], miss_rate)
        loss, latest_loss = (
            weights[latest] @ (upper - lower + np.abs(scores[latest] - scores[latest].clip(lower, upper)) / miss_rate)
            for lower, upper in (bounds, latest_bounds)
        )
        # After a shift, the scores of the requests that were in flight all lie on one side. The forecast has since
        # followed that shift, so bounds from those scores alone would follow it twice.
        is_centered = low <= current_score <= high
        # The short window only ends a widening: a few misses would make it widen the interval too far.
        is_permitted = factor == 1 or high - low < bounds[1] - bounds[0]
        if loss > max_loss_ratio * latest_loss and is_centered and is_permitted:
            window_rows, bounds = -latest.start, latest_bounds
    return window_rows


def limit_level(scores: Array, weights: Array, corrected_level: float, miss_rate: float) -> float:
    """Lower `corrected_level`, so that its quantile is near the uncorrected one or within the latest `scores`.

    Adaptive conformal inference makes up for the misses of a burst over thousands of later labels. Without this
    limit, it would do so with the largest score in the window.
    """
    bound = compute_conformal_quantile(scores, weights, 1 - miss_rate)
    second_largest = np.sort(scores[-_LATEST_ROW_COUNT:])[-2:][0]
    max_score = max(bound + _MAX_CORRECTION_SHARE * (bound - np.sort(scores)[len(scores) // 2]), second_largest)
    max_level = weights[scores <= max_score].sum(dtype=float) / weights.sum(dtype=float) / (1 + 1 / len(scores))
    return float(min(corrected_level, max(max_level, 1 - miss_rate)))


def _compute_bounds(scores: Array, weights: Array, miss_rate: float) -> tuple[float, float]:
    level = 1 - miss_rate
    return -compute_conformal_quantile(-scores, weights, level), compute_conformal_quantile(scores, weights, level)
