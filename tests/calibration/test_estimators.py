"""Every estimator in a running monitor. fitting/test_candidate_contract.py tests their components alone."""

from typing import get_args

import msgspec
import numpy as np
import pandas as pd
import pytest
from support.traffic import (
    MonitorHarness,
    compute_coverage,
    compute_rejection_rate,
    make_classification_log,
    make_regression_log,
)

from trimtab.calibration.fitting.fitter import DISTANCE_ONLY_ESTIMATORS
from trimtab.columnar.table import decode_msgpack, encode_msgpack
from trimtab.estimators.tasks import TASKS
from trimtab.monitor import Monitor
from trimtab.monitor.state import MonitorState
from trimtab.protocol.events import project_embedding
from trimtab.settings import EstimatorName

EACH_ESTIMATOR = pytest.mark.parametrize("estimator", get_args(EstimatorName))
REFERENCE_INDEX = 10**6  # The first index of reference rows, so that their ids differ from those of live rows.


def make_log_with_uncertainty(row_count, first_index):
    frame = make_regression_log(row_count, first_index=first_index)
    return frame.assign(uncertainty=frame.load)


LOG_FACTORIES = frozendict(regression=make_log_with_uncertainty, classification=make_classification_log)


def make_log(task_name, row_count, first_index=0):
    """A log with missing values, and with the model's own uncertainty."""
    frame = LOG_FACTORIES[task_name](row_count, first_index=first_index)
    frame.loc[frame.index % 7 == 0, "size"] = np.nan
    return frame


def compute_bad_lift(harness, served):
    """Return the bad share of the rejected rows, divided by that of all rows."""
    is_bad = harness.is_bad(served)
    return is_bad[~served.accepted].mean() / is_bad.mean()


@EACH_ESTIMATOR
@pytest.mark.parametrize("task_name", TASKS)
def test_estimator_holds_its_targets_and_continues_identically_after_a_restore(estimator, task_name):
    reference = make_log(task_name, 4_000, REFERENCE_INDEX)
    harness = MonitorHarness.from_reference(reference, estimator=estimator, max_pending=500)
    served_before = harness.run_traffic(make_log(task_name, 2_600))
    checkpoint = encode_msgpack(harness.monitor.state)
    restored_monitor = Monitor("m", harness.monitor.state.settings, decode_msgpack(checkpoint, MonitorState))
    restored_harness = MonitorHarness(restored_monitor, pending_labels=harness.pending_labels)
    served_after = harness.run_traffic(make_log(task_name, 2_400, first_index=2_600))

    assert served_after.equals(restored_harness.run_traffic(make_log(task_name, 2_400, first_index=2_600)))
    assert len(encode_msgpack(harness.monitor.state)) < 1.1 * len(checkpoint)
    assert len(msgspec.json.encode(harness.monitor.get_policy())) < 900_000
    for served in (served_before, served_after):
        assert np.isfinite(served.score).all()
        if not TASKS[task_name].has_classes:
            assert (np.isfinite(served.upper - served.lower) & (served.lower <= served.upper)).all()
        assert compute_coverage(served) == pytest.approx(0.9, abs=0.02)
        assert compute_rejection_rate(served) == pytest.approx(0.1, abs=0.015)
    assert not harness.get_paging_alerts()
    if estimator not in DISTANCE_ONLY_ESTIMATORS:
        assert compute_bad_lift(harness, served_after) > 1.5


@EACH_ESTIMATOR
@pytest.mark.parametrize("reference_row_count", [1, 30, 120, 400])
def test_small_constant_reference_without_errors_gives_a_usable_policy(estimator, reference_row_count):
    frame = make_regression_log(1_500).assign(load=1.0, size=0.0, idle=np.nan, zone="x", prediction=2.5, label=2.5)
    harness = MonitorHarness.from_reference(frame[:reference_row_count], estimator=estimator)
    served = harness.run_traffic(frame)
    assert compute_rejection_rate(served) == pytest.approx(0.1, abs=0.02)
    assert compute_coverage(served[800:]) == 1
    assert harness.monitor.get_status().max_risk == 0.05


@pytest.mark.parametrize(("latency_budget", "expected_name"), [("1us", "reported"), ("20us", "learned")])
def test_auto_selects_the_best_candidate_within_the_budget_and_describes_it(latency_budget, expected_name):
    reference = make_log("regression", 3_000, REFERENCE_INDEX)
    harness = MonitorHarness.from_reference(reference, latency_budget=latency_budget)
    harness.run_traffic(make_log("regression", 1_000))
    selection, _, explanation = harness.monitor.get_policy().estimator.description.partition(":")
    assert expected_name in selection
    assert "weighted" not in selection
    assert "held-out labels" in explanation


def test_reported_falls_back_to_distance_if_predictions_have_no_uncertainty():
    harness = MonitorHarness.from_reference(make_regression_log(500), estimator="reported")
    assert harness.monitor.get_policy().estimator.description == (
        "distance: `reported` is configured, but the predictions have no uncertainty or class probabilities"
    )


@pytest.mark.parametrize("model_output", ["probabilities", "one score", "only a class"])
@pytest.mark.parametrize("class_count", [2, 12])
def test_classifier_is_calibrated_from_any_kind_of_output(model_output, class_count):
    def make_output_log(row_count, first_index):
        frame = make_classification_log(row_count, first_index=first_index, classes=class_count)
        probabilities = frame.filter(regex="^p_")
        if model_output == "probabilities":
            return frame
        frame = frame.drop(columns=probabilities.columns)
        if model_output == "only a class":
            return frame
        if class_count == 2:
            return frame.assign(p_c1=probabilities.p_c1)
        return frame.assign(uncertainty=-probabilities.max(axis=1))

    harness = MonitorHarness.from_reference(make_output_log(3_000, REFERENCE_INDEX))
    served = harness.run_traffic(make_output_log(4_000, 0))
    assert compute_coverage(served) == pytest.approx(0.9, abs=0.02)
    assert compute_rejection_rate(served) == pytest.approx(0.1, abs=0.01)
    assert compute_bad_lift(harness, served) > 1.25


@pytest.mark.parametrize("input_form", ["embedding", "columns"])
def test_bad_and_new_clusters_are_rejected_in_1024_dimensions(input_form):
    rng = np.random.default_rng(0)
    cluster_centers = rng.normal(size=(4, 1_024))
    bad_cluster, new_cluster = 2, 3
    usual_clusters = [0] * 5 + [1] * 4 + [bad_cluster]

    def make_cluster_log(row_count, first_index, cluster_choices):
        frame = make_regression_log(row_count, first_index=first_index)[["id", "timestamp", "prediction"]]
        clusters = rng.choice(cluster_choices, row_count)
        vectors = cluster_centers[clusters] + rng.normal(0, 0.5, (row_count, 1_024))
        inputs = [project_embedding(vector) for vector in vectors] if input_form == "embedding" else vectors
        frame = frame.assign(label=frame.prediction + rng.normal(0, np.where(clusters == bad_cluster, 10, 1)))
        return frame.join(pd.DataFrame(inputs).rename(columns=str)), clusters

    reference, _ = make_cluster_log(1_500, REFERENCE_INDEX, usual_clusters)
    harness = MonitorHarness.from_reference(reference, max_rejection=1)
    frame, clusters = make_cluster_log(400, 0, usual_clusters)
    assert (clusters[~harness.run_traffic(frame).accepted] == bad_cluster).mean() > 0.6
    frame, _ = make_cluster_log(200, 400, [new_cluster])
    assert set(harness.run_traffic(frame, label_delay_seconds=None).reason) == {"uncovered"}
    bundle = harness.monitor.get_policy()
    assert bundle.estimator.inputs.numeric_width <= 64
    assert len(msgspec.json.encode(bundle)) < 200_000
