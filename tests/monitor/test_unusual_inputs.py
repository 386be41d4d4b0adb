"""Inputs that are known to break monitoring tools."""

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace
from support.scenarios import assert_only_a_real_shift_is_reported
from support.traffic import (
    MonitorHarness,
    build_labels,
    build_predictions,
    compute_coverage,
    compute_rejection_rate,
    make_classification_log,
    make_reference,
    make_regression_log,
)

from trimtab.columnar.table import encode_msgpack
from trimtab.protocol.blocks import Block
from trimtab.scoring.compiled_policy import compile_policy
from trimtab.scoring.row_evaluator import SharedCounters


def test_eight_rows_give_no_policy():
    harness = MonitorHarness.from_reference()
    assert set(harness.run_traffic(make_regression_log(8)).reason) == {"no_policy"}
    assert harness.monitor.get_status().state.startswith("Waiting for rows")


def test_empty_columns_and_identifiers_are_ignored_and_named():
    def make_log(row_count, first_index):
        frame = make_regression_log(row_count, first_index=first_index)
        return frame.assign(blank=np.nan, trace="t" + frame.id)

    harness = MonitorHarness.from_reference(make_log(2_000, 10**6))
    assert compute_rejection_rate(harness.run_traffic(make_log(3_000, 0))) == pytest.approx(0.1, abs=0.01)
    status = harness.monitor.get_status()
    assert [note.rpartition(": ")[2] for note in status.notes] == ["blank.", "trace."]
    assert "trace" not in status.drift
    assert len(encode_msgpack(harness.monitor.state.schema)) < 30_000
    assert_only_a_real_shift_is_reported(harness, make_log(600, 3_000))


def test_boolean_is_a_category():
    harness = MonitorHarness.from_reference(make_reference().assign(cached=lambda frame: frame.idle > 2))
    assert set(harness.monitor.get_policy().estimator.inputs.category_encodings["cached"].values) == {"true", "false"}


@pytest.mark.parametrize("settings", [{}, {"max_risk": 1}, {"estimator": "mahalanobis"}, {"estimator": "weighted"}])
def test_one_outlier_is_rejected_and_does_not_affect_calibration(settings):
    frame = make_regression_log(2_000)
    frame.loc[500, ["size", "label"]] *= 10_000
    harness = MonitorHarness.from_reference(make_reference(), **settings)
    initial_centroids = harness.monitor.get_policy().estimator.centroids
    served = harness.run_traffic(frame)
    centroids, widths = harness.monitor.get_policy().estimator.centroids, served.upper - served.lower
    assert not served.accepted[500]
    assert centroids.scale == pytest.approx(initial_centroids.scale, rel=0.1)
    assert centroids.compute_distances(np.array([[0.5, 1e6, 0.0]]))[0] > 1_000
    assert widths[1_000:].mean() < 1.15 * widths[:500].mean()
    assert_only_a_real_shift_is_reported(harness, make_regression_log(600, first_index=2_000))


def test_single_class_and_then_a_new_class_are_covered():
    def make_log(row_count, first_index):
        frame = make_classification_log(row_count, first_index=first_index)
        return frame.assign(prediction="c0", label="c0", p_c0=0.9, p_c1=0.1, p_c2=0.0)

    harness = MonitorHarness.from_reference(make_log(1_000, 10**6))
    served = harness.run_traffic(make_log(1_000, 0))
    assert (compute_coverage(served), harness.monitor.get_status().risk) == (1, 0)
    assert compute_rejection_rate(served) == pytest.approx(0.1, abs=0.02)
    served = harness.run_traffic(make_log(1_000, 1_000).assign(prediction="new", label="new", p_c0=0.1, p_new=0.8))
    assert compute_coverage(served) == 1


def test_crossed_bounds_are_sorted():
    bundle = MonitorHarness.from_reference(make_reference()).monitor.get_policy()
    crossed_rule = replace(bundle.policy.rule, lower_margin=-2.0, upper_margin=-2.0)
    policy = compile_policy(replace(bundle, policy=replace(bundle.policy, rule=crossed_rule)), SharedCounters())
    verdict = policy.evaluate_row(1, {"load": 0.5}, 100.0, None, None)
    assert verdict.lower < verdict.upper


def test_too_few_labels_give_no_interval():
    harness = MonitorHarness.from_reference(make_reference(row_count=12))
    assert harness.run_traffic(make_regression_log(50), label_delay_seconds=None).lower.isna().all()
    assert "Not calibrated yet" in harness.monitor.get_status().state


def test_intervals_widen_during_large_errors_and_narrow_afterwards():
    frame = make_regression_log(12_000)
    frame.loc[1_000:2_499, "label"] += np.random.default_rng(0).normal(0, 100, 1_500)
    served = MonitorHarness.from_reference(make_reference()).run_traffic(frame)
    widths = served.upper - served.lower
    assert np.isfinite(widths).all()
    assert widths[2_000:2_500].median() > 10 * widths[:1_000].median()
    assert widths[10_000:].median() < 1.3 * widths[:1_000].median()


def test_early_late_and_duplicate_labels_count_once():
    monitor, frame = MonitorHarness.from_reference().monitor, make_regression_log(1_000)
    monitor.process_block(Block(1, "m", labels=build_labels(frame[:10])))
    late_rows = frame[10:300].assign(label=np.random.default_rng(0).random())
    for _ in range(2):
        monitor.process_block(Block(1, "m", build_predictions(frame)))
        monitor.process_block(Block(1, "m", labels=build_labels(late_rows, 3_600)))
    status = monitor.get_status()
    assert (status.predictions, status.labels_joined, status.label_delay) == (1_000, 300, 3_600)
    assert (status.duplicate_predictions, status.duplicate_labels) == (1_000, 290)


def test_published_records_hold_no_nan():
    harness, frame = MonitorHarness.from_reference(make_reference().assign(idle=np.nan)), make_regression_log(1_000)
    harness.run_traffic(frame.assign(load=np.inf, prediction=frame.prediction.where(frame.index % 2 == 0)))
    for record in (harness.monitor.get_status(), harness.monitor.get_policy(), harness.monitor.get_thresholds("")):
        assert msgspec.json.decode(msgspec.json.encode(record), type=type(record)) == record
