"""The estimates in the leaves of a forest whose splits are given."""

import numpy as np
from scipy.sparse import csc_array

from trimtab.calibration.fitting.training_set import TrainingSet
from trimtab.calibration.prediction_sets import get_set_method
from trimtab.calibration.prediction_sets.base import SortedResiduals
from trimtab.columnar.table import Array
from trimtab.estimators.forest import MAX_LEAF_COUNT

_IN_BAG_WEIGHT = 1e-6  # Not 0, because a row may be in every tree's sample.
# Bounds are widened by these shares of the leaf's error and of the typical error. Conformal margins are multiples of an
# interval's width, so no width may be 0.
_LEAF_MARGIN_SHARE, _TYPICAL_MARGIN_SHARE = 0.02, 0.0005


def compute_leaf_errors(training_set: TrainingSet, row_leaves: Array, weights: Array) -> tuple[Array, Array]:
    """Return each leaf's mean absolute residual and its total weight, as (weighting, tree, leaf) arrays.

    `row_leaves` is the result of `Forest.find_leaves`, and `weights` is a (weighting, row) matrix. A leaf without rows
    gets the typical error.
    """
    tree_count, row_count = row_leaves.shape
    indices = _flatten_leaf_indices(row_leaves).T.ravel()
    membership = csc_array(
        (np.ones(len(indices)), indices, tree_count * np.arange(row_count + 1)),
        (tree_count * MAX_LEAF_COUNT, row_count),
    )
    sums = membership @ np.vstack([weights, weights * np.abs(training_set.residuals)]).T
    leaf_weights, error_sums = sums.T.reshape(2, len(weights), tree_count, MAX_LEAF_COUNT)
    errors = np.full(leaf_weights.shape, training_set.typical_error)
    return np.divide(error_sums, leaf_weights, errors, where=leaf_weights > 0), leaf_weights


def compute_leaf_estimates(training_set: TrainingSet, row_leaves: Array, leaf_errors: Array, weights: Array) -> Array:
    """Add residual bounds under `weights` to the result of `compute_leaf_errors`, as a last axis of length 3."""
    order = training_set.residuals.argsort()
    residuals = SortedResiduals(order, training_set.residuals[order], weights[:, order])
    margins = _LEAF_MARGIN_SHARE * leaf_errors + _TYPICAL_MARGIN_SHARE * training_set.typical_error
    estimates, method = np.empty((*leaf_errors.shape, 3)), get_set_method(training_set.task)
    estimates[..., 0] = leaf_errors
    for tree_index, leaves in enumerate(row_leaves):
        estimates[:, tree_index, :, 1], estimates[:, tree_index, :, 2] = method.compute_residual_bounds(
            residuals, leaves, MAX_LEAF_COUNT, training_set.tail_probability, margins[:, tree_index]
        )
    return estimates


def select_leaf_values(leaf_values: Array, row_leaves: Array) -> Array:
    """Return the entries of the (tree, leaf, ...) array `leaf_values` for each row, as a (tree, row, ...) array."""
    return leaf_values.reshape(-1, *leaf_values.shape[2:]).take(_flatten_leaf_indices(row_leaves), axis=0)


def _flatten_leaf_indices(row_leaves: Array) -> Array:
    return np.asarray(row_leaves + MAX_LEAF_COUNT * np.arange(len(row_leaves))[:, None])


def compute_held_out_errors(
    errors: Array, weights: Array, row_leaves: Array, is_in_bag: Array, leaf_errors: Array, leaf_weights: Array
) -> Array:
    """Return each row's out-of-bag mean of its leaves' leave-one-out mean errors."""
    means, other_weights = (select_leaf_values(values, row_leaves) for values in (leaf_errors, leaf_weights))
    other_weights -= weights
    # A row that is alone in its leaf keeps the leaf's mean.
    corrections = np.divide(weights, other_weights, np.zeros(means.shape), where=other_weights > 1e-9 * weights)
    tree_weights = np.where(is_in_bag, _IN_BAG_WEIGHT, 1.0)
    return np.maximum(np.average(means + (means - errors) * corrections, 0, tree_weights), 0)
