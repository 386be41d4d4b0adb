"""A forest's compiled one-row function, for extreme and for corrupt trees."""

import numpy as np
import pytest
from msgspec.structs import replace

from trimtab.estimators.forest import MAX_LEAF_COUNT, Forest

SPLIT_COUNT = MAX_LEAF_COUNT - 1


def build_chain(missing_left, thresholds=range(SPLIT_COUNT)):
    """Return one tree of maximum depth. Leaf `i` has the error `i`, and the inputs up to `thresholds[i]`."""
    return Forest(
        tree_indices=[0] * SPLIT_COUNT,
        input_indices=[1] * SPLIT_COUNT,
        thresholds=[*thresholds],
        missing_left=[missing_left] * SPLIT_COUNT,
        first_leaves=[*range(SPLIT_COUNT)],
        middle_leaves=[*range(1, MAX_LEAF_COUNT)],
        end_leaves=[MAX_LEAF_COUNT] * SPLIT_COUNT,
        leaves=[[(index, -index, index) for index in range(MAX_LEAF_COUNT)]],
        unit=1.0,
    )


@pytest.mark.parametrize(("missing_left", "missing_leaf"), [(True, 0), (False, SPLIT_COUNT)])
def test_a_tree_of_maximum_depth_with_infinite_thresholds_selects_each_leaf(missing_left, missing_leaf):
    forest = build_chain(missing_left, [-np.inf, *range(1, SPLIT_COUNT - 1), np.inf])
    vectors = np.array([[0.0, value] for value in (-1e30, 1, 1.5, 61, 1e30, np.nan)])
    expected_estimates = [[leaf, -leaf, leaf] for leaf in (1, 1, 2, 61, 62, missing_leaf)]
    assert [
        list(estimates) for estimates in map(forest.compile_row_predictor(), vectors.tolist())
    ] == expected_estimates
    assert forest.predict_block(vectors).tolist() == expected_estimates


def test_forests_with_the_same_splits_keep_their_own_leaves():
    forest = build_chain(True)
    other_forest = replace(forest, leaves=[forest.leaves[0][::-1]])
    predictors = [forest.compile_row_predictor(), other_forest.compile_row_predictor()]
    assert [predict_row([0.0, 3.0])[0] for predict_row in predictors] == [3, 60]


@pytest.mark.parametrize(
    ("field_name", "value"),
    [
        ("input_indices", -1),
        ("input_indices", 10**9),
        ("input_indices", "0 if print() else x1"),
        ("thresholds", "print()"),
        ("middle_leaves", 0),
        ("middle_leaves", 5),
        ("tree_indices", 1),
        ("leaves", [(0, 0, 0)] * 65),
        ("leaves", [(0, 0, 0)]),
    ],
)
def test_a_corrupt_forest_is_refused(field_name, value):
    forest = build_chain(True)
    getattr(forest, field_name)[0] = value
    # `compile_policy` converts these to PolicyError.
    with pytest.raises((KeyError, TypeError, ValueError)):
        forest.compile_row_predictor()
