"""The estimator `learned`: a quantile regression forest of extremely randomized trees."""

from typing import Any, NamedTuple, override

import numpy as np
from sklearn import config_context
from sklearn.tree import ExtraTreeRegressor

from trimtab.calibration.fitting.candidate import Candidate, FitResult
from trimtab.calibration.fitting.leaves import compute_held_out_errors, compute_leaf_errors, compute_leaf_estimates
from trimtab.calibration.fitting.training_set import TrainingSet
from trimtab.columnar.table import Array
from trimtab.estimators.forest import MAX_LEAF_COUNT, MAX_LEAF_VALUE, Forest
from trimtab.estimators.inputs import DISTANCE_INDEX

_TREE_COUNT = 16
_MIN_LEAF_ROWS = 6
# Each tree is fitted to the smaller share of the rows, or to up to the larger share to reach _MIN_SAMPLE_ROWS.
_MIN_SAMPLE_SHARE, _MAX_SAMPLE_SHARE = 0.3, 0.7
_MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS = 500, 2_400
_CLIPPED_ROW_COUNT = 4  # At each end of an input. One outlier would make most random thresholds useless.
_KNOT_COUNT = 33


class Split(NamedTuple):
    """A tree's inner node. It separates the leaves `first_leaf:middle_leaf` from `middle_leaf:end_leaf`."""

    input_index: int
    threshold: float
    missing_left: bool
    first_leaf: int
    middle_leaf: int
    end_leaf: int


class Warp(NamedTuple):
    """An increasing, piecewise linear function of one input."""

    knots: Array
    warped_knots: Array


class ForestCandidate(Candidate):
    """Each tree chooses its splits on a weighted sample, and its leaves summarize the residuals of all rows."""

    @override
    def fit_component(self, training_set: TrainingSet) -> FitResult:
        forest, is_in_bag = grow_trees(training_set)
        row_leaves, weights = forest.find_leaves(training_set.vectors), training_set.weights
        leaf_errors, leaf_weights = compute_leaf_errors(training_set, row_leaves, weights[None])
        (estimates,) = compute_leaf_estimates(training_set, row_leaves, leaf_errors, weights[None])
        held_out_errors = compute_held_out_errors(
            np.abs(training_set.residuals), weights, row_leaves, is_in_bag, leaf_errors[0], leaf_weights[0]
        )
        return FitResult(fill_leaves(forest, estimates), held_out_errors)

    @override
    def estimate_latency(self, input_count: int, max_row_count: int) -> float:
        return 1.5 + 0.12 * input_count


def grow_trees(training_set: TrainingSet) -> tuple[Forest, Array]:
    """Return a forest whose leaves are 0, and a (tree, row) mask of the rows on which each tree chose its splits."""
    rng, weights, row_count = np.random.default_rng(training_set.seed), training_set.weights, len(training_set.weights)
    inputs, input_indices, warps = _warp_inputs(training_set.vectors)
    has_missing_values = bool(np.isnan(inputs).any())
    targets = training_set.task.build_split_targets(training_set.residuals, training_set.typical_error)
    sample_size = int(max(_MIN_SAMPLE_SHARE * row_count, min(_MIN_SAMPLE_ROWS, _MAX_SAMPLE_SHARE * row_count)))
    sample_size = min(sample_size, _MAX_SAMPLE_ROWS)
    trees, is_in_bag = [], np.zeros((_TREE_COUNT, row_count), bool)
    for is_sampled in is_in_bag:
        sample = np.argpartition(rng.exponential(size=row_count) / weights, sample_size)[:sample_size]
        is_sampled[sample] = True
        regressor = ExtraTreeRegressor(
            max_leaf_nodes=MAX_LEAF_COUNT, min_samples_leaf=_MIN_LEAF_ROWS, random_state=int(rng.integers(2**31))
        )
        with config_context(skip_parameter_validation=True):  # Without `check_input`, trees do not detect NaN.
            trees.append(regressor.fit(inputs[sample], targets[sample], check_input=has_missing_values).tree_)
    thresholds = _unwarp_thresholds(
        np.concatenate([tree.threshold for tree in trees]), np.concatenate([tree.feature for tree in trees]), warps
    )
    thresholds_by_tree = np.split(thresholds, np.cumsum([tree.node_count for tree in trees[:-1]]))
    splits_by_tree = [
        flatten_tree(tree, input_indices, values)[1] for tree, values in zip(trees, thresholds_by_tree, strict=True)
    ]
    return build_forest(splits_by_tree, [np.zeros((tree.n_leaves, 3)) for tree in trees]), is_in_bag


def flatten_tree(tree: Any, input_indices: Array, node_thresholds: Array | None = None) -> tuple[Array, list[Split]]:
    """Number the leaves of a scikit-learn `tree_` from left to right. Return each node's leaf number, and the splits.

    `input_indices` maps the tree's feature indices to indices in the estimator's input vector. `node_thresholds`
    replace the tree's own.
    """
    left_children, right_children = tree.children_left.tolist(), tree.children_right.tolist()
    thresholds = _convert_thresholds(tree.threshold if node_thresholds is None else node_thresholds).tolist()
    features, missing_left = tree.feature.tolist(), tree.missing_go_to_left.tolist()
    leaf_by_node, splits = np.zeros(tree.node_count, int), []

    def visit_node(node: int, first_leaf: int) -> int:
        """Return the next unused leaf number."""
        if left_children[node] < 0:
            leaf_by_node[node] = first_leaf
            return first_leaf + 1
        middle_leaf = visit_node(left_children[node], first_leaf)
        end_leaf = visit_node(right_children[node], middle_leaf)
        input_index = int(input_indices[features[node]])
        splits.append(Split(input_index, thresholds[node], bool(missing_left[node]), first_leaf, middle_leaf, end_leaf))
        return end_leaf

    visit_node(0, 0)
    return leaf_by_node, splits


def build_forest(splits_by_tree: list[list[Split]], estimates_by_tree: list[Array]) -> Forest:
    """Build the component. Each tree's estimates are a (leaf, 3) matrix, which is quantized to integers."""
    leaves, unit = _quantize_leaves(estimates_by_tree)
    splits = [split for tree_splits in splits_by_tree for split in tree_splits]
    return Forest(
        tree_indices=[tree_index for tree_index, tree_splits in enumerate(splits_by_tree) for _ in tree_splits],
        input_indices=[split.input_index for split in splits],
        thresholds=[split.threshold for split in splits],
        missing_left=[split.missing_left for split in splits],
        first_leaves=[split.first_leaf for split in splits],
        middle_leaves=[split.middle_leaf for split in splits],
        end_leaves=[split.end_leaf for split in splits],
        leaves=leaves,
        unit=unit,
    )


def fill_leaves(forest: Forest, estimates: Array) -> Forest:
    """Return `forest` with new leaves from `estimates`, a (tree, MAX_LEAF_COUNT, 3) array."""
    leaves, unit = _quantize_leaves([values[: len(old)] for values, old in zip(estimates, forest.leaves, strict=True)])
    return forest.replace_leaves(leaves, unit)


def _quantize_leaves(estimates_by_tree: list[Array]) -> tuple[list[list[tuple[int, int, int]]], float]:
    """Return the fields `leaves` and `unit` of a forest."""
    step = max(np.abs(estimates).max() for estimates in estimates_by_tree) / (MAX_LEAF_VALUE - 1) or 1.0
    leaves = [[*map(tuple, np.round(estimates / step).astype(int).tolist())] for estimates in estimates_by_tree]
    return leaves, float(step / len(estimates_by_tree))


def _warp_inputs(vectors: Array) -> tuple[Array, Array, list[Warp]]:
    """Return the float32 matrix that the trees are fitted to, and the input index and the warp of each column.

    Thresholds are drawn uniformly between a node's minimum and maximum. A warped value is the sum of the value's rank
    and of its position in the range, so half of the draws resolve the dense part of a skewed input, and half its tail.
    """
    columns = np.ascontiguousarray(vectors[:, :DISTANCE_INDEX].T, np.float32)
    input_indices, warps = np.flatnonzero(~np.isnan(columns).all(axis=1)), []
    warped = np.zeros((max(len(input_indices), 1), len(vectors)), np.float32)
    for warped_column, column in zip(warped, columns[input_indices], strict=False):
        values = np.sort(column[~np.isnan(column)])
        clipped_count = min(_CLIPPED_ROW_COUNT, len(values) // 4)
        knots = np.unique(values[np.linspace(clipped_count, len(values) - 1 - clipped_count, _KNOT_COUNT).astype(int)])
        offsets = knots.astype(float) - knots[0]
        warps.append(warp := Warp(knots, np.linspace(0, 1, len(knots)) + offsets / (offsets[-1] or 1)))
        warped_column[:] = np.where(np.isnan(column), np.nan, np.interp(column, *warp))
    return np.ascontiguousarray(warped.T), input_indices, warps


def _unwarp_thresholds(thresholds: Array, columns: Array, warps: list[Warp]) -> Array:
    """Return `thresholds` in the units of their `columns`. An infinite one separates only the missing values."""
    thresholds = thresholds.copy()
    for column_index, warp in enumerate(warps):
        is_selected = (columns == column_index) & np.isfinite(thresholds)
        thresholds[is_selected] = np.interp(thresholds[is_selected], warp.warped_knots, warp.knots)
    return thresholds


def _convert_thresholds(thresholds: Array) -> Array:
    """Convert thresholds for float32 inputs into thresholds that split float64 inputs in the same way.

    A threshold may equal a float32 value. All float64 values that round to it must then fall on its side.
    """
    below = thresholds.clip(-1e38, 1e38).astype(np.float32)
    below = np.where(below > thresholds, np.nextafter(below, np.float32(-np.inf)), below)
    return np.asarray((below.astype(float) + np.nextafter(below, np.float32(np.inf))) / 2)
