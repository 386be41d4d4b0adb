"""Predictions, labels and decisions as one float each, equal exactly when the values are equal."""

import numpy as np

from trimtab.columnar.table import Array

# A number is stored as itself. The category with code c is stored as (c + 1) times this, above any real number.
CATEGORY_OUTCOME_UNIT = 1e100


def get_numeric_outcomes(outcomes: Array) -> Array:
    """Return `outcomes` with NaN in place of each category."""
    return np.where(outcomes >= CATEGORY_OUTCOME_UNIT, np.nan, outcomes)
