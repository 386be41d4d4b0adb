"""An asymptotic confidence sequence with Robbins' normal mixture boundary, for serially correlated data.

Its intervals hold at all sample sizes together, so a caller may look as often as it likes and stop at any time.
"""

from math import log, sqrt

import numpy as np
from scipy.special import ndtr, stdtrit

from trimtab.columnar.table import Array

# The boundary is lowest at about 8 times this count. It is high below it, where few labels may hide a correlation.
_MIXTURE_LABEL_COUNT = 3_000
_MAX_AUTOCORRELATION = 0.9
_MIN_DEGREES_OF_FREEDOM = 3.0


def compute_boundary(label_count: int, error_rate: float) -> float:
    """Return the two-sided boundary in standard errors. For an `error_rate` of 0.05, it is at least 3.04."""
    ratio = label_count / _MIXTURE_LABEL_COUNT
    return sqrt((1 + 1 / ratio) * (log(1 + ratio) - 2 * log(error_rate)))


def compute_radii(jackknife_values: Array, max_influences: Array, label_count: int, error_rate: float) -> Array:
    """Return the half-width of each statistic's interval, or NaN if an input is NaN.

    `jackknife_values` is blocks by statistics: the value without each block of consecutive requests. The variance is
    corrected for the blocks' lag-1 autocorrelation, as for an AR(1) process, and Student's t allows for its error.
    `max_influences` is the most by which one request changes each statistic. As in Bernstein's inequality, its term
    covers skewed and rare errors, whose variance a sample underestimates.
    """
    block_count, boundary = len(jackknife_values), compute_boundary(label_count, error_rate)
    deviations = jackknife_values - jackknife_values.mean(axis=0)
    sums_of_squares = (deviations**2).sum(axis=0)
    correlations = (deviations[1:] * deviations[:-1]).sum(axis=0) / np.maximum(sums_of_squares, 1e-300)
    correlations += (1 + 4 * correlations) / block_count  # Kendall's correction of the estimate's bias.
    correlations = correlations.clip(0, _MAX_AUTOCORRELATION)
    inflations = (1 + correlations) / (1 - correlations)
    standard_errors = np.sqrt(sums_of_squares * (block_count - 1) / block_count * inflations)
    degrees_of_freedom = np.maximum((block_count - 1) / inflations, _MIN_DEGREES_OF_FREEDOM)
    return np.asarray(
        -stdtrit(degrees_of_freedom, ndtr(-boundary)) * standard_errors + boundary**2 / 3 * max_influences
    )
