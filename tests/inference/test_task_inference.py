"""Most values decide the task, and a few stray values decide nothing."""

import numpy as np
import pytest
from support.scores import make_score_log
from support.traffic import (
    MonitorHarness,
    build_column,
    build_predictions,
    compute_coverage,
    make_classification_log,
    make_regression_log,
)

from trimtab.guard.local import LocalGuard
from trimtab.protocol.policy import FeatureNaming, ScoreRule
from trimtab.settings import Settings
from trimtab.streams.inference.task import TaskInference

RNG = np.random.default_rng(0)
FRAME, SCORE_FRAME = make_regression_log(1_200), make_score_log(1_200)
FRACTIONS, SCORES = FRAME.prediction.tolist(), SCORE_FRAME.prediction.tolist()
TEXTS, INTEGERS = RNG.choice(["cat", "dog"], 1_200).tolist(), RNG.integers(3, size=1_200).tolist()
BINARY_LABELS = SCORE_FRAME.label.tolist()


def infer_from_stream(predictions, labels=None, batch_size=7, **options):
    """The first 30 rows arrive one at a time."""
    settings = Settings(**options)
    inference, frame = TaskInference.from_settings(settings), FRAME[: len(predictions)][["id", "timestamp"]]
    table = build_predictions(frame.assign(prediction=np.array(predictions, object)))
    outcomes = build_column(frame.assign(label=np.array(labels or [None] * len(frame), object)).label)
    starts = [*range(30), *range(30, len(frame), batch_size)]
    for rows in map(slice, starts, [*starts[1:], len(frame)]):
        inference.observe_predictions(table[rows], settings)
        inference.observe_labels(outcomes[rows], settings)
        if inference.awaits_labels:
            inference.observe_scored_labels(table.prediction.numbers[rows], outcomes[rows], settings)
    return inference


def replace_values(values, start, strays):
    return [*values[:start], *strays, *values[start + len(strays) :]]


@pytest.mark.parametrize("start", [0, 1, 25, 600])
@pytest.mark.parametrize(
    ("values", "strays", "expected"),
    [
        (FRACTIONS, ["N/A"], "regression"),
        (FRACTIONS, ["warming up"] * 400, "regression"),
        (FRACTIONS, ["timeout 1", "timeout 2", True], "regression"),
        (FRACTIONS, [0, 0, -1], "regression"),
        (TEXTS, [0.5], "classification"),
        (TEXTS, [-1, 0.25, 0.75], "classification"),
        (INTEGERS, [0.5], None),
        (INTEGERS, ["failed"], None),
    ],
    ids=lambda value: str(value[0]) if isinstance(value, list) else value,
)
def test_stray_predictions_decide_nothing(values, strays, expected, start):
    assert infer_from_stream(replace_values(values, start, strays), batch_size=40).task_name == expected


@pytest.mark.parametrize("stray", [0.5, "N/A", "pending", 7])
def test_stray_label_does_not_hide_a_score(stray):
    inference = infer_from_stream(replace_values(SCORES, 0, ["N/A", -1]), replace_values(BINARY_LABELS, 2, [stray]))
    assert inference.score_rule == ScoreRule(("0", "1"), 0.5)
    assert inference.is_final


@pytest.mark.parametrize(
    ("labels", "settings"),
    [
        (np.clip(SCORES + RNG.normal(0, 0.1, 1_200), 0, 1).tolist(), {}),
        (np.where(RNG.random(1_200) < 0.1, RNG.random(1_200), BINARY_LABELS).tolist(), {}),
        (RNG.poisson(SCORES).tolist(), {}),
        (RNG.choice([0, 0.5, 1], 1_200).tolist(), {}),
        (BINARY_LABELS, {"task": "regression"}),
        (BINARY_LABELS, {"tolerance": 0.3}),
    ],
    ids=["share", "mostly_zero_or_one", "count", "draws", "configured", "tolerance"],
)
def test_quantity_from_zero_to_one_is_a_regression(labels, settings):
    inference = infer_from_stream(SCORES, labels, **settings)
    assert (inference.task_name, inference.is_final, inference.awaits_labels) == ("regression", True, False)


@pytest.mark.parametrize("offset", [0, -5])
@pytest.mark.parametrize("classes", [("ok", "fraud"), ("fraud", "ok"), ("yes", "no"), (1, 0), (-1, 1), (False, True)])
def test_score_belongs_to_the_class_that_it_predicts(classes, offset):
    frame = make_score_log(1_200, classes=classes, offset=offset)
    rule = infer_from_stream(frame.prediction.tolist(), frame.label.tolist(), batch_size=40).score_rule
    assert rule.classes == tuple(name if isinstance(name, str) else str(int(name)) for name in classes)


def test_configured_classes_give_the_order():
    assert infer_from_stream(SCORES, BINARY_LABELS, classes=[1, 0]).score_rule.classes == ("1", "0")


def test_uninformative_score_belongs_to_the_conventional_class():
    labels = RNG.choice(["yes", "no"], 1_200).tolist()
    assert infer_from_stream(SCORES, labels).score_rule.classes == ("no", "yes")


@pytest.mark.parametrize("configured_classes", [[], ["c0", "c1", "N/A"]])
def test_null_text_is_a_class_only_if_it_is_configured(configured_classes):
    frame = make_classification_log(400, classes=2).filter(regex="^(?!p_)")
    frame.loc[[0, 300], "prediction"], frame.loc[[1, 301], "label"] = "N/A", "n/a"
    harness = MonitorHarness.from_reference(frame[:300], classes=configured_classes)
    served, guard = harness.run_traffic(frame[300:]), LocalGuard("m", FeatureNaming(1))
    guard.set_policy(harness.monitor.get_policy())
    verdict = guard.check("q", {"load": 0.5}, "N/A")
    assert sorted(harness.monitor.state.schema.classes) == sorted(configured_classes or ["c0", "c1"])
    assert (served.reason[0] == "unscorable") == (verdict.reason == "unscorable") == (not configured_classes)


def test_labels_that_name_no_predicted_class_raise_a_warning():
    frame = make_classification_log(200).filter(regex="^(?!p_)")
    status = MonitorHarness.from_reference(frame.assign(label="is_" + frame.label)).monitor.get_status()
    assert (status.condition, [problem.cause for problem in status.problems]) == ("warning", ["label_mismatch"])


def test_text_labels_of_a_regression_raise_a_warning():
    harness = MonitorHarness.from_reference()
    harness.run_traffic(make_regression_log(600).assign(label="late"))
    assert "Most labels are not numbers" in harness.get_alerts("telemetry")[0].summary


def test_decimal_classes_are_not_scores():
    values = RNG.choice([0.25, 0.5, 0.75], 1_200).tolist()
    inference = infer_from_stream(values, values, task="classification")
    assert (inference.task_name, inference.score_rule) == ("classification", None)


@pytest.mark.parametrize(
    ("make_log", "stray", "task"),
    [
        (make_regression_log, "N/A", "regression"),
        (make_regression_log, "starting", "regression"),
        (make_classification_log, 0.5, "classification"),
    ],
)
def test_monitor_recovers_from_a_stray_first_prediction(make_log, stray, task):
    frame, harness = (
        make_log(1_500).filter(regex="^(?!p_)").astype({"prediction": object}),
        MonitorHarness.from_reference(),
    )
    frame.loc[0, "prediction"] = stray
    harness.run_traffic(frame[:1], label_delay_seconds=0)
    harness.run_traffic(frame[1:2], label_delay_seconds=0)
    served = harness.run_traffic(frame[2:], label_delay_seconds=1)
    status = harness.monitor.get_status()
    assert (status.task, status.predictions, status.condition) == (task, 1_500, "ok")
    assert sorted(harness.monitor.state.schema.classes) == ([] if task == "regression" else ["c0", "c1", "c2"])
    assert compute_coverage(served[700:]) == pytest.approx(0.9, abs=0.05)
