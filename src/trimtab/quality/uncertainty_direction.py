"""Test whether the `uncertainty` that a service reports falls as its errors rise, as a confidence does."""

import numpy as np
from scipy.stats import rankdata

from trimtab.columnar.table import Array
from trimtab.settings import Settings

_MIN_CORRELATION, _MIN_Z_SCORE = 0.08, 4.0
_MAX_ROW_COUNT = 2_000


def describe_reversed_uncertainty(settings: Settings, uncertainties: Array, residuals: Array) -> str | None:
    """Return a message if the Spearman correlation with the absolute residuals contradicts `invert_uncertainty`.

    `uncertainties` are as reported, oldest first. A row with NaN in either array is ignored.
    """
    indices = np.flatnonzero(~np.isnan(uncertainties) & ~np.isnan(residuals))[-_MAX_ROW_COUNT:]
    values = np.array([uncertainties[indices], np.abs(residuals[indices])])
    if not len(indices) or (values == values[:, :1]).all(axis=1).any():
        return None
    correlation = float(np.corrcoef(rankdata(values, axis=1))[0, 1])
    limit = max(_MIN_CORRELATION, _MIN_Z_SCORE / np.sqrt(len(indices) - 1))
    evidence = f"(rank correlation {correlation:.2f} over {len(indices):,} labels)"
    if settings.invert_uncertainty and correlation > limit:
        return f"Errors rise with `uncertainty` {evidence}, so it is not a confidence. Remove invert_uncertainty."
    if not settings.invert_uncertainty and correlation < -limit:
        return f"Errors fall as `uncertainty` rises {evidence}, so it is a confidence. Set invert_uncertainty = true."
    return None
