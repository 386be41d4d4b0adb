"""The contract that every entry of TASKS must meet."""

from typing import get_args

import numpy as np
import pytest

from trimtab.columnar.column import Column
from trimtab.columnar.outcomes import CATEGORY_OUTCOME_UNIT
from trimtab.estimators.centroids import Centroids
from trimtab.estimators.curve import Curve
from trimtab.estimators.estimator import Estimator
from trimtab.estimators.inputs import PREDICTION_INDEX, InputEncoder
from trimtab.estimators.tasks import TASKS, PredictionSetKind, TaskName
from trimtab.protocol.events import build_predictions
from trimtab.protocol.policy import Policy, PolicyBundle, Rule
from trimtab.scoring.block_evaluator import build_requests, compute_uncertainties
from trimtab.scoring.compiled_policy import compile_policy
from trimtab.scoring.prediction_sets import SET_PREDICTORS
from trimtab.scoring.row_evaluator import SharedCounters

CLASS_ENCODINGS = {"1": 0.25, "2.5": 0.5, "cat": 0.75}
PREDICTIONS = [1, 2.5, "1", True, "cat", None, "", np.nan, np.inf]
OUTCOMES = np.array([1.0, 2.0, CATEGORY_OUTCOME_UNIT, 2 * CATEGORY_OUTCOME_UNIT, np.nan])


@pytest.fixture(params=TASKS)
def task(request):
    return TASKS[request.param]


def build_bundle(task):
    """A policy whose estimates depend only on the encoded prediction."""
    curve = Curve(PREDICTION_INDEX, [0.0, 3.0], [(0.1, -1.0, 1.0), (0.9, -2.0, 3.0)], (0.5, -4.0, 4.0))
    estimator = Estimator(
        format=1,
        task=task.name,
        inputs=InputEncoder([], {}, CLASS_ENCODINGS),
        centroids=Centroids([], [[]], [1.0]),
        components=[(1.0, curve)],
        typical_error=1.0,
        description="",
    )
    policy = Policy(
        format=1,
        model="m",
        model_version="",
        version=1,
        time=0.0,
        reason="",
        estimator_id="",
        measure="error",
        rule=Rule(1.0, lower_margin=0.1, upper_margin=0.2, min_class_probability=0.11),
        max_rejection=1.0,
        classes=list(CLASS_ENCODINGS) if task.has_classes else [],
    )
    return PolicyBundle(policy, estimator)


def test_task_name_lists_the_keys_of_tasks():
    assert set(get_args(TaskName)) == set(TASKS)


def test_every_prediction_set_kind_has_a_predictor():
    assert set(SET_PREDICTORS) == set(PredictionSetKind)


def test_task_defines_its_attributes(task):
    assert TASKS[task.name] is task
    assert isinstance(task.prediction_set, PredictionSetKind)
    assert isinstance(task.has_classes, bool)
    assert task.max_error > 0
    assert task.error_description


def test_prediction_is_encoded_if_and_only_if_it_is_scorable(task):
    predictions = Column.from_values(PREDICTIONS)
    is_scorable = task.get_scorable_mask(predictions)
    assert is_scorable.any()
    assert not is_scorable[~predictions.get_present_mask()].any()
    assert np.isfinite(task.encode_predictions(predictions, CLASS_ENCODINGS)).tolist() == is_scorable.tolist()


def test_filtering_preserves_valid_outcomes_and_is_idempotent(task):
    filtered = task.filter_outcomes(OUTCOMES)
    is_valid = ~np.isnan(filtered)
    assert is_valid.any()
    np.testing.assert_array_equal(filtered[is_valid], OUTCOMES[is_valid])
    np.testing.assert_array_equal(task.filter_outcomes(filtered), filtered)


def test_residual_is_zero_for_a_correct_answer_and_nan_for_an_invalid_outcome(task):
    labels, answers = (grid.ravel() for grid in np.meshgrid(OUTCOMES, OUTCOMES))
    residuals = task.compute_residuals(labels, answers)
    is_valid = ~np.isnan(task.filter_outcomes(labels) + task.filter_outcomes(answers))
    np.testing.assert_array_equal(~np.isnan(residuals), is_valid)
    np.testing.assert_array_equal(residuals[is_valid] == 0, (labels == answers)[is_valid])
    assert np.abs(residuals[is_valid]).max() <= task.max_error


@pytest.mark.parametrize("configured_tolerance", [None, 0.5])
def test_tolerance_separates_correct_predictions_from_the_worst(task, configured_tolerance):
    reference_errors = np.array([0.0] * 95 + [1.0] * 5)
    assert 0 <= task.resolve_tolerance(reference_errors, configured_tolerance) < 1


def test_split_targets_are_finite_and_distinguish_residuals(task):
    residuals = np.tile([0.0, 1.0], 50)
    targets = task.build_split_targets(residuals, typical_error=0.5)
    assert len(targets) == len(residuals)
    assert np.isfinite(targets).all()
    assert not np.array_equal(targets[0], targets[1])


def test_loss_is_lower_for_exact_estimates_and_linear_in_the_weights(task):
    residuals, weights = np.tile([0.0, 1.0], 50), np.ones(100)
    exact_estimates = np.column_stack([residuals] * 3)
    wrong_loss = task.compute_loss(1 - exact_estimates, residuals, weights, 0.05)
    assert 0 <= task.compute_loss(exact_estimates, residuals, weights, 0.05) < wrong_loss
    assert task.compute_loss(1 - exact_estimates, residuals, 3 * weights, 0.05) == pytest.approx(3 * wrong_loss)


def test_row_evaluator_reads_predictions_as_the_task_does(task):
    bundle, row_count = build_bundle(task), len(PREDICTIONS)
    predictions = build_predictions(range(row_count), np.zeros(row_count), [{}] * row_count, PREDICTIONS)
    requests = build_requests(predictions, bundle.policy.classes)
    estimates = bundle.estimator.estimate_errors(requests.build_vectors(bundle.estimator))
    expected, _, _ = compute_uncertainties(bundle, requests, estimates)
    is_scorable = task.get_scorable_mask(predictions.prediction)
    evaluate_row = compile_policy(bundle, SharedCounters()).evaluate_row
    for index, prediction in enumerate(PREDICTIONS):
        verdict = evaluate_row(index, {}, prediction, None, None)
        assert (verdict.uncertainty is not None) == is_scorable[index]
        assert (verdict.lower is not None or verdict.classes is not None) == is_scorable[index]
        np.testing.assert_allclose(
            np.array([verdict.uncertainty, verdict.lower, verdict.upper], float),
            [expected.uncertainty[index], expected.lower[index], expected.upper[index]],
        )
        expected_classes = {bundle.policy.classes[column] for column in np.flatnonzero(expected.class_set[index])}
        assert set(map(str, verdict.classes or ())) == expected_classes
