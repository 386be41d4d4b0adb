"""A probability as the prediction is binary classification, in a monitor and in a guard."""

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace
from stored.fixtures import RestoredWorker, subscribe_guard
from support.metric_windows import (
    CLASS_REFERENCES,
    build_blocks,
    build_table,
    compute_class_metric,
    create_monitor,
    restore_monitor,
    run_blocks,
    select_values,
)
from support.release import extract_release
from support.scores import make_score_log
from support.topics import InMemoryTopics
from support.traffic import MonitorHarness, build_labels, build_predictions, extract_features, make_reference

from trimtab.config import parse_config
from trimtab.errors import InputError
from trimtab.monitor import Monitor
from trimtab.protocol.blocks import Block
from trimtab.protocol.policy import ScoreRule
from trimtab.settings import Settings

CLASSES = ("ok", "fraud")
FRAME = make_score_log(1_000, classes=CLASSES)
REFERENCE = make_reference(make_score_log, 1_000, classes=CLASSES)


def convert_to_classes(frame, threshold=0.5):
    """The same log, as a classifier with a class and probabilities writes it."""
    prediction = np.where(frame.prediction >= threshold, "fraud", "ok")
    return frame.assign(p_ok=1 - frame.prediction, p_fraud=frame.prediction, prediction=prediction)


def assert_metrics_equal_scikit_learn(table, frame, threshold, window_size=500):
    windows = [convert_to_classes(frame[start : start + window_size], threshold) for start in (0, window_size)]
    for metric in CLASS_REFERENCES:
        expected = [compute_class_metric(metric, rows, "fraud") for rows in windows]
        assert select_values(table, metric)[:2] == pytest.approx(expected, abs=3e-3), metric
    expected_counts = [(rows.prediction == "fraud").sum() for rows in windows]
    assert select_values(table, "recall", "class=fraud", "row_count")[:2] == expected_counts


@pytest.mark.parametrize(
    ("reference", "settings"),
    [
        (REFERENCE, {"decision_threshold": 0.3}),
        (None, {}),
        (REFERENCE.drop(columns="label"), {"decision_threshold": 0.3}),
    ],
    ids=["reference", "no_reference", "unlabeled_reference"],
)
def test_metrics_include_predictions_from_before_the_first_label(reference, settings):
    monitor = create_monitor(reference, metrics_window=500, positive_class="fraud", **settings)
    blocks = list(build_blocks(FRAME, label_delay_seconds=30, block_count=8))
    windows = [window for block in blocks[:3] for window in monitor.process_block(block).metric_windows]
    assert (windows, monitor.get_status().labels_joined) == ([], 0)
    assert monitor.get_policy()
    monitor, threshold = restore_monitor(monitor), settings.get("decision_threshold", 0.5)
    assert_metrics_equal_scikit_learn(run_blocks(monitor, blocks[3:]), FRAME, threshold)
    status = monitor.get_status()
    assert (status.task, status.labels_joined, status.labels_unusable, status.alerts) == (
        "classification",
        1_000,
        0,
        [],
    )
    assert monitor.get_policy().policy.score_rule == ScoreRule(CLASSES, threshold)


def test_verdicts_equal_those_for_a_class_with_probabilities():
    actual = MonitorHarness.from_reference(REFERENCE).run_traffic(FRAME[:600])
    expected = MonitorHarness.from_reference(convert_to_classes(REFERENCE)).run_traffic(convert_to_classes(FRAME[:600]))
    pd.testing.assert_frame_equal(actual[["reason", "score", "classes"]], expected[["reason", "score", "classes"]])
    assert set(actual.reason) >= {"trusted", "uncertain"}


def test_only_positives_are_reported():
    frame = make_score_log(3_000, classes=CLASSES, offset=-3)
    monitor = create_monitor(default_label="ok", label_window="20s", metrics_window=500)
    blocks = build_blocks(frame.assign(label=frame.label.where(frame.label == "fraud")), 5, block_count=10)
    windows = [window for block in blocks for window in monitor.process_block(block).metric_windows]
    assert_metrics_equal_scikit_learn(build_table(monitor, windows), frame, 0.5)


def test_stray_labels_are_unusable_and_not_classes():
    monitor, frame = create_monitor(REFERENCE), FRAME[:100].copy()
    frame["label"] = ["N/A", 0.5, "refund", *frame.label[3:].str.upper()]
    run_blocks(monitor, build_blocks(frame))
    assert (monitor.state.schema.classes, monitor.get_status().labels_unusable) == (list(CLASSES), 3)


def test_new_threshold_keeps_pending_predictions_and_refits_the_baseline():
    monitor = create_monitor(REFERENCE, metrics_window=500, positive_class="fraud")
    monitor.process_block(Block(1, "m", build_predictions(FRAME)))
    monitor = Monitor("m", replace(monitor.state.settings, decision_threshold=0.9), restore_monitor(monitor).state)
    table = run_blocks(monitor, [Block(1, "m", labels=build_labels(FRAME, 60))])
    expected = compute_class_metric("recall", convert_to_classes(FRAME[:500], 0.9), "fraud")
    assert select_values(table, "recall")[0] == pytest.approx(expected)
    reference = convert_to_classes(REFERENCE, 0.9)
    assert monitor.state.baseline.bad_share == pytest.approx((reference.prediction != reference.label).mean(), abs=2e-3)
    assert (monitor.get_policy().policy.score_rule.threshold, monitor.get_status().alerts) == (0.9, [])


def test_threshold_with_scores_on_another_scale_gives_no_policy():
    frame = FRAME.assign(prediction=100 * FRAME.prediction)
    with pytest.raises(InputError, match="outside 0 to 1"):
        create_monitor(frame, decision_threshold=0.5)
    harness = MonitorHarness.from_reference(decision_threshold=0.5)
    assert harness.run_traffic(frame).accepted.all()
    assert "outside 0 to 1" in harness.monitor.get_status().state


def test_reference_with_one_named_class_is_refused():
    with pytest.raises(InputError, match=r"every label is ok\. Set classes"):
        create_monitor(REFERENCE.assign(label="ok"))


@pytest.mark.parametrize("settings", [{"task": "regression"}, {"classes": ["a", "b", "c"]}, {"tolerance": 1.0}])
def test_threshold_contradicts_other_settings(settings):
    with pytest.raises(ValueError, match="decision_threshold"):
        Settings(decision_threshold=0.5, **settings)


@pytest.mark.parametrize(
    "fields", [{"probabilities": 0.25}, {"prediction": [0.75, 0.25]}, {"probabilities": {"fraud": 0.25, "ok": 0.75}}]
)
def test_threshold_applies_to_probabilities_without_a_prediction(fields):
    topics = InMemoryTopics(p=[{"id": "q", "features": {"km": 1}} | fields])
    table = {"predictions": {"topic": "p"}, "classes": list(CLASSES)}
    assert topics.decode_topics(table).get_prediction_rows()[0]["prediction"] == "ok"
    predictions = topics.decode_topics(table | {"decision_threshold": 0.2}).predictions
    monitor = create_monitor(classes=list(CLASSES), decision_threshold=0.2)
    monitor.process_block(Block(1, "m", predictions))
    assert monitor.state.metrics.windows[0].versions[""].class_row_counts.tolist() == [0, 1]


def test_stored_regression_becomes_a_classifier_only_with_a_threshold():
    state = create_monitor(make_reference(make_score_log, 300), task="regression").state
    monitor = Monitor("m", Settings(), state)
    assert (monitor.get_status().task, "set decision_threshold" in monitor.get_status().notes[0]) == (
        "regression",
        True,
    )
    assert Monitor("m", Settings(decision_threshold=0.5), state).get_status().task == "classification"


@pytest.fixture
def worker():
    worker = RestoredWorker(parse_config({"models": {"m": {}}, "kafka": {"partitions": 1}}, None), {})
    for block in build_blocks(make_score_log(1_000), label_delay_seconds=0.01, block_count=4):
        worker.feed_block(block)
    return worker


def test_worker_logs_what_it_inferred(caplog, request):
    caplog.set_level("INFO", "trimtab.worker")
    request.getfixturevalue("worker")
    expected = (
        "the probability of 1. From 0.5 on it predicts 1, and below that 0. Features: 3 numeric: idle, load, size;"
    )
    assert sum(expected in message for message in caplog.messages) == 1


def test_guard_reads_a_score(worker):
    frame, records = make_score_log(300, first_index=1_000), worker.get_published("policies")
    scores = [1, 0, "0.7", np.float32(0.25), 0.5, 1.5, "N/A", None, *frame.prediction[8:]]
    features = [extract_features(row) for row in frame.to_dict("records")]
    guard, class_guard, batch_guard = (subscribe_guard("m", "", records) for _ in range(3))
    verdicts = list(map(guard.check, frame.id, features, scores))
    for request_id, row, score, verdict in zip(frame.id, features, scores, verdicts, strict=True):
        if score in (1.5, "N/A", None):
            assert verdict.reason == class_guard.check(request_id, row, None).reason == "unscorable"
            continue
        expected = class_guard.check(request_id, row, int(float(score) >= 0.5), probabilities=float(score))
        assert (verdict.reason, verdict.uncertainty) == (expected.reason, pytest.approx(expected.uncertainty))
        assert tuple(map(int, verdict.classes)) == expected.classes
    for actual, expected in zip(batch_guard.check_many(frame.id, features, scores), verdicts, strict=True):
        assert replace(actual, uncertainty=0) == replace(expected, uncertainty=0)
        assert actual.uncertainty == pytest.approx(expected.uncertainty)
    assert np.mean([not verdict.accepted for verdict in verdicts]) == pytest.approx(0.1, abs=0.04)
    for block in guard.drain_blocks():
        worker.feed_block(block)
    assert [alert["kind"] for alert in worker.get_status("m")["alerts"]] == []


def test_released_guard_rejects_only_uncovered_inputs_and_is_reported(worker, tmp_path):
    rows = make_score_log(100, first_index=1_000).to_dict("records")
    rows[0]["size"] = 1e4
    with extract_release(tmp_path).start_guard("m") as guard:
        guard.call("read_records", worker.get_published("policies"))
        assert guard.call("stats")["refused_policies"] == 0
        guard.call("set_time", rows[0]["timestamp"])
        verdicts = [guard.call("check", row["id"], extract_features(row), row["prediction"]) for row in rows]
        for value in guard.call("drain_blocks"):
            worker.feed_record(value)
    assert verdicts[0]["reason"] == "uncovered"
    assert {(verdict["reason"], verdict["classes"]) for verdict in verdicts} == {("trusted", None), ("uncovered", None)}
    status = worker.get_status("m")
    assert (status["condition"], status["predictions"]) == ("warning", 1_100)
    assert "earlier release" in status["state"]
