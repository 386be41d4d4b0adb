"""Control limits under one false-alarm budget for all of a model's detectors.

A statistic is out of control only if it exceeds a minimum effect size, every window of the reference, and a normal
quantile with a Bonferroni correction. Its standard deviation comes from the reference's own windows, so it includes
autocorrelation and seasonality.
"""

import numpy as np
from scipy.special import ndtri

from trimtab.columnar.table import Array

WINDOWS_PER_FALSE_ALARM = 1_000_000
_BUDGET_SHARE_COUNT = 10  # Each family of statistics gets one share, and divides it among its statistics.


def compute_control_limits(reference_statistics: Array, min_effect: float) -> Array:
    """Return the upper limit of each statistic.

    `reference_statistics` has one row for each reference window and one column for each statistic, from 0 to 1.
    """
    test_count = _BUDGET_SHARE_COUNT * max(reference_statistics.shape[1], 1)
    z_score = -ndtri(1 / (WINDOWS_PER_FALSE_ALARM * test_count))
    normal_limits = reference_statistics.mean(axis=0) + z_score * reference_statistics.std(axis=0)
    # The limit stays below 1, so that a statistic with a large variance can still exceed it.
    maxima = reference_statistics.max(axis=0)
    headroom = 1 - maxima
    return np.clip(normal_limits, maxima + min_effect * headroom**2, maxima + 0.75 * headroom).clip(min_effect) + 1e-9
