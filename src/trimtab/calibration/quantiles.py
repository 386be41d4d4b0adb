"""Weighted quantiles and shares."""

import numpy as np

from trimtab.columnar.table import Array

_ROUNDING_TOLERANCE = 1e-9


def compute_conformal_quantile(scores: Array, weights: Array, level: float) -> float:
    """Return the split conformal quantile, in which the next row counts as one more score above all others.

    If there are too few scores for `level`, this returns the largest score, not infinity. See `has_enough_rows`.
    """
    order = scores.argsort()
    cumulative_weights = weights[order].cumsum(dtype=float)
    target_weight = level * cumulative_weights[-1] * (1 + 1 / len(scores)) * (1 - _ROUNDING_TOLERANCE)
    return float(scores[order[min(cumulative_weights.searchsorted(target_weight), len(scores) - 1)]])


def compute_group_conformal_quantiles(groups: Array, scores: Array, weights: Array, levels: Array) -> Array:
    """Return `compute_conformal_quantile` for each group at its entry of `levels`, or NaN if it has no scores."""
    order = np.lexsort((scores, groups))
    counts, group_weights = np.bincount(groups, minlength=len(levels)), np.bincount(groups, weights, len(levels))
    target_weights = levels * group_weights * (1 + 1 / np.maximum(counts, 1)) * (1 - _ROUNDING_TOLERANCE)
    indices = weights[order].cumsum(dtype=float).searchsorted(group_weights.cumsum() - group_weights + target_weights)
    indices = indices.clip(counts.cumsum() - counts, counts.cumsum() - 1)
    return np.where(counts > 0, scores[order[indices]], np.nan)


def has_enough_rows(row_count: int, miss_rate: float) -> bool:
    """Whether the conformal quantile at 1 - `miss_rate` is finite."""
    return (row_count + 1) * miss_rate >= 1 - _ROUNDING_TOLERANCE


def compute_group_quantiles(
    groups: Array, sorted_values: Array, weights: Array, levels: tuple[float, ...], group_count: int
) -> list[Array]:
    """Return, for each level, each group's weighted quantile under each weighting, as a (weighting, group) matrix.

    `groups` holds each value's group index, and `weights` is a (weighting, value) matrix. A group without values gets
    the quantile of all values, without weights.
    """
    order = groups.astype(np.int16).argsort(kind="stable")
    sizes = np.bincount(groups, minlength=group_count)
    ends = sizes.cumsum()
    cumulative_weights = np.cumulative_sum(weights.take(order, axis=1), axis=1, include_initial=True)
    start_weights, end_weights = cumulative_weights[:, ends - sizes], cumulative_weights[:, ends]
    quantiles = []
    for level in levels:
        targets = start_weights + level * (end_weights - start_weights)
        indices = np.array([*map(np.searchsorted, cumulative_weights, targets)]).clip(ends - sizes + 1, ends) - 1
        quantiles.append(sorted_values[np.where(sizes, order[indices], int(level * (len(order) - 1)))])
    return quantiles


def compute_decay_weights(row_count: int, half_life_rows: float) -> Array:
    """Return exponentially decaying weights, oldest row first. The last row has weight 1."""
    return np.exp2(np.arange(1 - row_count, 1) / half_life_rows)


def compute_weighted_share(values: Array, weights: Array) -> float | None:
    """Return the weighted mean of `values`, or None if the weights sum to 0."""
    total_weight = weights.sum(dtype=float)
    return float((values * weights).sum(dtype=float) / total_weight) if total_weight else None
