"""The contract that every member of `Component` must meet."""

from itertools import product
from typing import get_args

import msgspec
import numpy as np
import pytest

from trimtab.columnar.values import MAX_MAGNITUDE
from trimtab.estimators.component import BaseComponent
from trimtab.estimators.curve import Curve
from trimtab.estimators.estimator import Component
from trimtab.estimators.forest import Forest
from trimtab.estimators.inputs import DISTANCE_INDEX
from trimtab.estimators.neighbors import Neighbors

KNOT_ESTIMATES = [(1.0, -1.0, 2.0), (3.0, -4.0, 5.0)]
DEFAULT_ESTIMATE = (2.0, -2.0, 2.0)
COMPONENTS = {
    "curve": Curve(0, [0.0, 1.0], KNOT_ESTIMATES, DEFAULT_ESTIMATE),
    "curve over distance": Curve(DISTANCE_INDEX, [0.0, 1.0], KNOT_ESTIMATES, DEFAULT_ESTIMATE),
    "curve without knots": Curve(0, [], [], DEFAULT_ESTIMATE),
    "forest": Forest(
        tree_indices=[0, 0, 1],
        input_indices=[0, 1, 1],
        thresholds=[0.5, 0.0, 1.0],
        missing_left=[True, False, True],
        first_leaves=[0, 1, 0],
        middle_leaves=[1, 2, 1],
        end_leaves=[3, 3, 2],
        leaves=[[(1, -2, 3), (4, -5, 6), (7, -8, 9)], [(10, -20, 30), (40, -50, 60)]],
        unit=0.5,
    ),
    "forest without splits": Forest(
        tree_indices=[],
        input_indices=[],
        thresholds=[],
        missing_left=[],
        first_leaves=[],
        middle_leaves=[],
        end_leaves=[],
        leaves=[[(1, -2, 3)], [(4, -5, 6)]],
        unit=0.5,
    ),
    "neighbors": Neighbors(
        input_indices=[0, 1],
        center=[0.5, 0.5],
        scale=[1.0, 2.0],
        points=[[0.0, 0.0], [1.0, 0.0], [0.0, 1.0], [-1.0, -1.0]],
        log_weights=[0.0, -0.5, 0.0, -1.0],
        group_errors=[1.0, 2.0],
        group_edges=[-2.0, 0.0, 3.0],
        tail_probability=0.05,
        margin=0.01,
        prior_weight=0.5,
    ),
}
# Values on, between and outside the knots and thresholds. The last input is the distance.
INPUT_VALUES = [-MAX_MAGNITUDE, -1.0, 0.0, 0.25, 0.5, 1.0, 2.0, MAX_MAGNITUDE, np.nan]
VECTORS = np.array(list(product(INPUT_VALUES, INPUT_VALUES, [0.5, 3.0])))


@pytest.fixture(params=COMPONENTS)
def component(request):
    return COMPONENTS[request.param]


def test_every_component_type_is_in_the_union_and_has_an_example():
    component_types = set(get_args(Component.__value__))
    assert component_types == set(BaseComponent.__subclasses__())
    assert component_types == set(map(type, COMPONENTS.values()))


def test_estimates_are_finite_and_ordered(component):
    estimates = component.predict_block(VECTORS)
    assert estimates.shape == (len(VECTORS), 3)
    assert np.isfinite(estimates).all()
    errors, lows, highs = estimates.T
    assert (errors >= 0).all()
    assert (lows <= highs).all()


def test_row_predictor_equals_block_predictor(component):
    row_estimates = list(map(component.compile_row_predictor(), VECTORS.tolist()))
    np.testing.assert_allclose(row_estimates, component.predict_block(VECTORS), rtol=1e-9)


def test_reads_distance_is_true_if_and_only_if_the_distance_changes_the_estimates(component):
    shifted_vectors = VECTORS.copy()
    shifted_vectors[:, DISTANCE_INDEX] += 0.25
    is_unchanged = np.array_equal(component.predict_block(shifted_vectors), component.predict_block(VECTORS))
    assert component.reads_distance != is_unchanged


def test_component_survives_a_json_round_trip(component):
    assert msgspec.json.decode(msgspec.json.encode(component), type=Component) == component
