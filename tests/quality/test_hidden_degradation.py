"""Degradations that barely change the overall bad share, and changes of the inputs that are no degradation."""

import re

import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn.metrics import recall_score
from support.scenarios import list_cause_features, run_change
from support.traffic import MonitorHarness, make_classification_log, make_reference, make_regression_log

from trimtab.columnar.table import encode_msgpack


def make_fraud_log(row_count, first_index=0, positive_share=0.03, separation=3.5):
    """The probabilities are calibrated: `positive_share` changes how many inputs are risky, not what a score means."""
    rng, frame = np.random.default_rng([first_index, 2]), make_regression_log(row_count, first_index=first_index)
    is_risky = rng.random(row_count) < positive_share
    probabilities = expit(logit(0.03) + separation * (rng.normal(separation * is_risky) - separation / 2))
    frame["label"] = np.where(rng.random(row_count) < probabilities, "fraud", "ok")
    return set_fraud_probabilities(frame, probabilities)


def set_fraud_probabilities(frame, probabilities):
    prediction = np.where(probabilities > 0.5, "fraud", "ok")
    return frame.assign(prediction=prediction, p_fraud=probabilities, p_ok=1 - probabilities)


def start_fraud_harness():
    harness = MonitorHarness.from_reference(make_reference(make_fraud_log, 5_000))
    harness.run_traffic(make_fraud_log(1_200).assign(model_version="1"))
    return harness


def list_paging_kinds(harness):
    return [alert.kind for alert in harness.get_paging_alerts() if alert.kind in ("retrain", "performance")]


def test_recall_collapse_of_a_rare_class_triggers_retraining():
    harness, frame = start_fraud_harness(), make_fraud_log(5_000, first_index=1_200).assign(model_version="1")
    is_missed = (frame.label == "fraud") & (frame.index % 5 > 0)
    frame = set_fraud_probabilities(frame, np.where(is_missed, 0.001, frame.p_fraud))
    harness.run_traffic(frame)
    (event,) = harness.retrains
    metric, reference = event.data.metric, make_reference(make_fraud_log, 5_000)
    assert (metric.name, metric.class_name) == ("recall", "fraud")
    assert metric.reference == pytest.approx(recall_score(reference.label, reference.prediction, pos_label="fraud"))
    assert metric.value == pytest.approx(recall_score(frame.label, frame.prediction, pos_label="fraud"), abs=0.2)


def test_more_positives_are_no_degradation():
    harness = start_fraud_harness()
    harness.run_traffic(make_fraud_log(5_000, first_index=1_200, positive_share=0.3).assign(model_version="1"))
    assert not list_paging_kinds(harness)
    frame = make_fraud_log(2_000, first_index=6_200, positive_share=0.3).assign(model_version="1")
    harness.run_traffic(frame.assign(label=frame.label.to_numpy()[::-1]))
    assert list_paging_kinds(harness) == ["retrain"]


@pytest.mark.parametrize(("temperature", "expected_kinds"), [(0.2, []), (None, ["performance"])])
def test_new_version_is_judged_by_its_errors_and_not_by_its_confidence(temperature, expected_kinds):
    """Version 2 is either as accurate but overconfident, or much less accurate with calibrated probabilities."""
    harness = MonitorHarness.from_reference(make_reference(make_classification_log))
    harness.run_traffic(make_classification_log(1_000).assign(model_version="1"))
    frame = make_classification_log(4_000, first_index=1_000).assign(model_version="2")
    columns = ["p_c0", "p_c1", "p_c2"]
    scores = frame[columns] ** (1 / temperature if temperature else 0.01)
    frame[columns] = scores.div(scores.sum(axis=1), axis=0)
    if not temperature:
        frame["label"] = np.random.default_rng(0).permutation(frame.label)
    harness.run_traffic(frame)
    assert list_paging_kinds(harness) == expected_kinds


def test_class_that_is_no_longer_predicted_is_named():
    harness = MonitorHarness.from_reference(make_reference(make_classification_log, 5_000, classes=20))
    frame = make_classification_log(4_000, classes=20).assign(p_c7=0.0)
    probabilities = frame.filter(like="p_c")
    frame[probabilities.columns] = probabilities.div(probabilities.sum(axis=1), axis=0)
    harness.run_traffic(frame.assign(prediction=probabilities.idxmax(axis=1).str[2:]))
    (event,) = harness.retrains
    assert (event.data.metric.class_name, event.data.metric.name) == ("c7", "recall")
    assert event.data.metric.value < 0.05


def test_rare_extreme_errors_trigger_retraining_and_report_rmse():
    harness = run_change(lambda frame: frame.assign(label=frame.label + 200 * (frame.index % 25 == 0)), 3_000)
    (event,) = harness.retrains
    assert event.data.metric.name == "rmse"
    assert event.data.metric.value == pytest.approx(200 / 25**0.5, rel=0.1)


def test_uniform_bias_blames_no_feature():
    harness = run_change(lambda frame: frame.assign(label=frame.label + 3), 3_000)
    (event,) = harness.retrains
    assert event.data.causes == []
    assert float(re.search(r"Bias fell from \S+ to (\S+)", event.data.summary)[1]) == pytest.approx(-3, abs=0.5)


def test_small_slice_is_found_without_the_segments_setting():
    def make_store_log(row_count, first_index=0):
        frame = make_regression_log(row_count, first_index=first_index)
        return frame.assign(store=[f"s{index % 25}" for index in frame.index])

    harness, frame = MonitorHarness.from_reference(make_reference(make_store_log)), make_store_log(4_000)
    frame.loc[frame.store == "s13", "label"] += 3 * (1 + 5 * frame.load**2) * np.sign(frame.label - frame.prediction)
    harness.run_traffic(frame)
    alert = next(alert for alert in harness.get_paging_alerts() if alert.kind == "performance")
    assert (alert.severity, list_cause_features(alert)) == ("warning", ["store"])
    assert "store = s13: MAE rose" in alert.summary


@pytest.mark.parametrize(("tolerance", "retrain_count"), [(None, 0), (5.0, 1)])
def test_harder_inputs_page_only_if_the_user_set_a_tolerance(tolerance, retrain_count):
    def select_high_load(frame):
        load = 0.8 + frame.load / 5
        residuals = (frame.label - frame.prediction) * (1 + 5 * load**2) / (1 + 5 * frame.load**2)
        return frame.assign(load=load, label=frame.prediction + residuals)

    harness = run_change(select_high_load, 4_000, tolerance=tolerance)
    assert len(harness.retrains) == retrain_count
    if not retrain_count:
        assert {alert.severity for alert in harness.get_alerts("performance")} == {"info"}


def test_broken_model_with_fifty_labels_a_day_pages_within_three_days():
    harness, rate = MonitorHarness.from_reference(make_reference()), 50 / 86_400
    for day in range(13):
        frame = make_regression_log(50, first_index=50 * day, rate=rate)
        assert day > 10 or not harness.retrains
        for half in (frame[:25], frame[25:]):
            harness.run_traffic(half.assign(label=half.label + 30 * (day >= 10)), label_delay_seconds=0)
    assert len(harness.retrains) == 1


def test_state_is_bounded_with_many_classes():
    harness = MonitorHarness.from_reference(make_reference(make_classification_log, 2_000, classes=300))
    harness.run_traffic(make_classification_log(1_000, classes=300))
    degradation = harness.monitor.state.versions[""].detectors.degradation
    assert degradation.fit
    assert len(encode_msgpack(degradation)) < 1_000 * 300


def test_degradation_on_easier_inputs_is_not_described_as_an_improvement():
    def select_low_load(frame):
        residuals = (frame.label - frame.prediction) / (1 + 5 * frame.load**2)
        return frame.assign(load=frame.load / 10, label=frame.prediction + 2.2 * residuals)

    (event,) = run_change(select_low_load, 2_000).retrains
    assert event.data.metric.value < event.data.metric.reference
    assert re.search(r"MAE is 1\.\d+ \(\d+ labels\), and was 2\.\d+ on the reference's inputs", event.data.summary)
