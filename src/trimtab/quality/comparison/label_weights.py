"""Inverse propensity weights, for requests whose verdict changes their probability of getting a label."""

from typing import NamedTuple

import numpy as np
from scipy.special import pdtr

from trimtab.calibration.label_rates import MAX_LABEL_RATE_RATIO
from trimtab.columnar.table import Array

_MIN_UNOBSERVED_SHARE = 0.01  # A smaller share of requests without labels is ignored.
_SIGNIFICANCE_LEVEL = 0.01


class LabelWeights(NamedTuple):
    weights: Array  # 0 for a row that is left out. The others have a mean of 1.
    unobserved_share: float = 0.0  # Of the rows, in strata that get too few labels to represent them.
    awaits_labels: bool = False  # A stratum has no label, but too few rows to show that it never gets any.


def compute_stratum_weights(strata: Array, is_labeled: Array, row_weights: Array) -> LabelWeights:
    """A stratum is unobserved if its label rate is significantly below the mean by MAX_LABEL_RATE_RATIO."""
    if not (row_weights * is_labeled).any():
        return LabelWeights(np.zeros(len(strata)))
    label_counts = np.bincount(strata, is_labeled)
    min_label_counts = np.bincount(strata) * is_labeled.mean() / MAX_LABEL_RATE_RATIO
    is_rare = label_counts < min_label_counts
    is_significant = bool(pdtr(label_counts[is_rare].sum(), min_label_counts[is_rare].sum()) < _SIGNIFICANCE_LEVEL)
    totals, labeled_totals = np.bincount(strata, row_weights), np.bincount(strata, row_weights * is_labeled)
    is_left_out = (labeled_totals == 0) | (is_rare & is_significant)
    weights = row_weights * is_labeled * (totals / np.where(is_left_out, np.inf, labeled_totals))[strata]
    if (share := float(totals[is_left_out].sum() / totals.sum())) < _MIN_UNOBSERVED_SHARE:
        return LabelWeights(normalize_weights(weights))
    return LabelWeights(normalize_weights(weights), share * is_significant, awaits_labels=not is_significant)


def normalize_weights(weights: Array) -> Array:
    """Scale `weights` so that the positive ones have a mean of 1."""
    return np.asarray(weights * np.count_nonzero(weights) / (weights.sum() or 1))
