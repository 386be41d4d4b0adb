"""Extremely randomized trees that predict the mean of a residual and its mean absolute deviation."""

import numpy as np
from sklearn import config_context
from sklearn.tree import ExtraTreeRegressor

from trimtab.calibration.fitting.forest import build_forest, flatten_tree
from trimtab.columnar.table import Array
from trimtab.estimators.forest import MAX_LEAF_COUNT, Forest

MEAN_INDEX, DEVIATION_INDEX = 0, 1  # Columns of `Forest.predict_block`.
_TREE_COUNT = 12
_MIN_LEAF_ROW_COUNT = 10
_RECENT_ROW_COUNT = 4_000
_CLIPPED_ROW_COUNT = 4  # At each end of each input.


def fit_residual_forest(
    inputs: Array, split_targets: Array, residuals: Array, weights: Array, rng: np.random.Generator
) -> Forest:
    """Rows are oldest first. Half of the trees use the latest rows, to follow drift, and half use all, to lower noise.

    Each tree chooses its splits for `split_targets`, on at most _RECENT_ROW_COUNT rows.
    """
    inputs, input_indices = _prepare_inputs(inputs)
    has_missing_values, splits_by_tree, values_by_tree = bool(np.isnan(inputs).any()), [], []
    for tree_index in range(_TREE_COUNT):
        start = max(len(inputs) - _RECENT_ROW_COUNT, 0) if tree_index % 2 else 0
        sample = start + rng.permutation(len(inputs) - start)[:_RECENT_ROW_COUNT]
        regressor = ExtraTreeRegressor(
            max_leaf_nodes=MAX_LEAF_COUNT, min_samples_leaf=_MIN_LEAF_ROW_COUNT, random_state=int(rng.integers(2**31))
        )
        with config_context(skip_parameter_validation=True):  # Without `check_input`, trees do not detect NaN.
            tree = regressor.fit(inputs[sample], split_targets[sample], check_input=has_missing_values).tree_
        leaf_by_node, splits = flatten_tree(tree, input_indices)
        splits_by_tree.append(splits)
        values_by_tree.append(
            _summarize_leaves(leaf_by_node[tree.apply(inputs[start:])], residuals[start:], weights[start:])
        )
    return build_forest(splits_by_tree, values_by_tree)


def _summarize_leaves(row_leaves: Array, residuals: Array, weights: Array) -> Array:
    """Return the three values that a `Forest` holds for each leaf. The last is not used."""
    leaf_weights = np.bincount(row_leaves, weights)
    means = np.bincount(row_leaves, weights * residuals) / leaf_weights
    deviations = np.bincount(row_leaves, weights * np.abs(residuals - means[row_leaves])) / leaf_weights
    return np.column_stack([means, deviations, np.zeros(len(means))])


def _prepare_inputs(inputs: Array) -> tuple[Array, Array]:
    """Return the columns that have values, and their indices. Outliers are clipped, as thresholds are uniform draws."""
    present_counts = (~np.isnan(inputs)).sum(axis=0)
    input_indices = np.flatnonzero(present_counts)
    inputs, present_counts = inputs[:, input_indices], present_counts[input_indices]
    sorted_values, columns = np.sort(inputs, axis=0), np.arange(len(input_indices))
    clipped_counts = np.minimum(_CLIPPED_ROW_COUNT, present_counts // 4)
    low, high = sorted_values[clipped_counts, columns], sorted_values[present_counts - 1 - clipped_counts, columns]
    return np.ascontiguousarray(inputs.clip(low, high)), input_indices
