"""The contract that every entry of CANDIDATES must meet, for every task."""

from typing import get_args

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from trimtab.calibration.fitting.fitter import DISTANCE_ONLY_ESTIMATORS, MIN_LABEL_COUNT
from trimtab.calibration.fitting.registry import CANDIDATES
from trimtab.calibration.fitting.training_set import TrainingSet
from trimtab.calibration.prediction_sets import SET_METHODS
from trimtab.estimators.estimator import Component
from trimtab.estimators.tasks import TASKS, PredictionSetKind
from trimtab.settings import EstimatorName

EACH_CANDIDATE = pytest.mark.parametrize("candidate", CANDIDATES.values(), ids=CANDIDATES.keys())
EACH_TASK = pytest.mark.parametrize("task", TASKS.values(), ids=TASKS.keys())


def make_training_set(task, row_count=1_000, input_count=8, seed=0):
    """The error increases with every input. A tenth of the values are missing, and so is all of the first input."""
    rng = np.random.default_rng(seed)
    difficulty = rng.random(row_count)
    vectors = difficulty[:, None] + rng.normal(0, 0.1, (row_count, input_count))
    vectors[rng.random(vectors.shape) < 0.1] = np.nan
    vectors[:, 0] = np.nan
    residuals = (rng.random(row_count) < difficulty).astype(float) if task.has_classes else rng.normal(0, difficulty)
    weights = rng.uniform(0.5, 2, row_count)
    return TrainingSet(task=task, vectors=vectors, residuals=residuals, weights=weights, tail_probability=0.05, seed=0)


def make_request_vectors(task):
    """Held-out vectors. The first has only missing values, and the next two are far outside the training range."""
    vectors = make_training_set(task, row_count=200, seed=1).vectors
    vectors[:3] = np.array([np.nan, 1e30, -1e30])[:, None]
    return vectors


def test_every_estimator_setting_is_implemented():
    assert set(get_args(EstimatorName)) <= {"auto", *CANDIDATES, *DISTANCE_ONLY_ESTIMATORS}


def test_every_prediction_set_kind_has_a_method():
    assert SET_METHODS.keys() == set(PredictionSetKind)


@EACH_CANDIDATE
@EACH_TASK
def test_fit_is_deterministic_and_restored_component_gives_the_same_estimates(candidate, task):
    component, refitted = (candidate.fit_component(make_training_set(task)).component for _ in range(2))
    encoded, vectors = msgspec.json.encode(component), make_request_vectors(task)
    assert msgspec.json.encode(refitted) == encoded
    restored = msgspec.json.decode(encoded, type=Component)
    np.testing.assert_array_equal(restored.predict_block(vectors), component.predict_block(vectors))


@EACH_CANDIDATE
@EACH_TASK
def test_row_and_block_estimates_agree(candidate, task):
    component, vectors = candidate.fit_component(make_training_set(task)).component, make_request_vectors(task)
    predict_row = component.compile_row_predictor()
    row_estimates = [predict_row(vector) for vector in vectors.tolist()]
    np.testing.assert_allclose(row_estimates, component.predict_block(vectors), rtol=1e-9, atol=1e-12)


@EACH_CANDIDATE
@EACH_TASK
@pytest.mark.parametrize("row_count", [MIN_LABEL_COUNT, 1_000])
def test_estimates_are_valid_with_missing_and_extreme_inputs(candidate, task, row_count):
    fit = candidate.fit_component(make_training_set(task, row_count))
    estimates = fit.component.predict_block(make_request_vectors(task))
    expected_errors, low, high = estimates.T
    assert np.isfinite(estimates).all()
    assert ((expected_errors >= 0) & (expected_errors <= task.max_error + 1e-9) & (low <= high)).all()
    assert len(fit.held_out_errors) == row_count
    assert (fit.held_out_errors[-MIN_LABEL_COUNT:] >= 0).all()


@EACH_CANDIDATE
@EACH_TASK
def test_candidate_fits_without_inputs_or_names_those_that_it_requires(candidate, task):
    training_set = make_training_set(task)
    assert candidate.is_applicable(training_set)
    training_set = replace(training_set, vectors=np.full_like(training_set.vectors, np.nan))
    if candidate.is_applicable(training_set):
        assert np.isfinite(candidate.fit_component(training_set).component.predict_block(training_set.vectors)).all()
    else:
        assert candidate.required_inputs


@EACH_CANDIDATE
def test_component_of_the_largest_training_set_fits_in_a_kafka_message(candidate):
    training_set = make_training_set(TASKS["regression"], row_count=20_000, input_count=100)
    assert len(msgspec.json.encode(candidate.fit_component(training_set).component)) < 700_000
    assert 0 < candidate.estimate_latency(8, 4_000) <= candidate.estimate_latency(100, 20_000)
