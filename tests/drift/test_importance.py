import numpy as np
import pandas as pd
import pytest
from support.scenarios import list_cause_features, run_change
from support.traffic import MonitorHarness, build_column, build_predictions, make_reference, make_regression_log

from trimtab.drift.surrogate import compute_surrogate_weights
from trimtab.monitor import Monitor
from trimtab.monitor.intake import encode_predictions
from trimtab.protocol.blocks import Block
from trimtab.settings import Settings


def send_attributions(harness, frame, attributions):
    """Send `frame` without labels. `attributions` has a Series for each feature."""
    for start in range(0, len(frame), 200):
        predictions = build_predictions(frame[start : start + 200])
        predictions.attributions = {
            feature: build_column(values[start : start + 200]) for feature, values in attributions.items()
        }
        harness.record_output(harness.monitor.process_block(Block(1, "m", predictions)))


def test_surrogate_detects_that_another_feature_determines_the_predictions():
    def swap_features(frame):
        change = 5 * frame.idle - 0.5 * (frame["size"] - 100)
        return frame.assign(prediction=frame.prediction + change, label=frame.label + change)

    harness = run_change(swap_features, row_count=2_600)
    (alert,) = harness.get_paging_alerts()
    assert (alert.kind, alert.severity) == ("importance_drift", "critical")
    assert sorted(list_cause_features(alert)) == ["idle", "size"]
    assert harness.get_version_status().importance["idle"] > 0.9


def test_doubled_attribution_in_a_new_version_pages():
    harness = MonitorHarness.from_reference(make_reference())

    def run_version(first_index, version, weights):
        frame = make_regression_log(3_400, first_index=first_index).assign(model_version=version)
        send_attributions(harness, frame, {feature: weight * frame.idle for feature, weight in weights.items()})

    run_version(0, "1", {"load": 0.15, "size": 0.45, "idle": 0.4})
    assert not harness.get_paging_alerts()
    run_version(3_400, "2", {"load": 0.35, "size": 0.35, "idle": 0.3})
    (alert,) = harness.get_paging_alerts()
    assert (alert.kind, alert.model_version, list_cause_features(alert)[0]) == ("importance_drift", "2", "load")


@pytest.mark.parametrize(("drifted_before", "severity"), [(False, "critical"), (True, "info")])
def test_drift_explains_a_new_version_only_if_it_affected_the_previous_one(drifted_before, severity):
    harness = MonitorHarness.from_reference(make_reference())

    def run_version(first_index, row_count, version, has_drifted):
        frame = make_regression_log(row_count, first_index=first_index).assign(model_version=version)
        frame["idle"] += 1.5 * has_drifted
        weights = {"idle": 9.0 if has_drifted else 0.1, "size": 1.0}
        send_attributions(harness, frame, {name: pd.Series([weight] * row_count) for name, weight in weights.items()})

    run_version(0, 2_800, "1", has_drifted=False)
    run_version(2_800, 1_600, "1", drifted_before)
    run_version(4_400, 2_000, "2", has_drifted=True)
    alerts = harness.get_alerts("importance_drift")
    assert [alert.severity for alert in alerts if alert.model_version == "2"] == [severity]


@pytest.mark.parametrize("has_signal", [False, True])
def test_surrogate_finds_no_importance_in_many_irrelevant_features(has_signal):
    rng = np.random.default_rng(0)
    features = pd.DataFrame(rng.normal(size=(800, 1_000))).add_prefix("x")
    log = make_regression_log(800).join(features)
    log["prediction"] = rng.normal(size=800) + 2 * has_signal * log.x7
    state = Monitor("m", Settings()).state
    rows, _ = encode_predictions(state, build_predictions(log))
    weights = compute_surrogate_weights(state.get_context(), rows)
    assert weights["x7"] > 0.8 if has_signal else not weights
