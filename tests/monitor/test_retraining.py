"""The retrain trigger across a model's versions."""

from datetime import datetime

import pandas as pd
from support.traffic import (
    START_TIMESTAMP,
    MonitorHarness,
    build_labels,
    build_predictions,
    make_reference,
    make_regression_log,
)

from trimtab.protocol.blocks import Block

BLOCK_ROW_COUNT = 200


def create_harness():
    return MonitorHarness.from_reference(make_reference(row_count=1_000), estimator="euclidean", harm_lasts="1s")


def serve_block(harness, block_index, bias_by_version):
    """Each version answers every request of the block, with its bias. The labels follow at once."""
    rows = make_regression_log(BLOCK_ROW_COUNT, first_index=block_index * BLOCK_ROW_COUNT, rate=BLOCK_ROW_COUNT)
    predictions = pd.concat(
        rows.assign(model_version=version, prediction=rows.prediction + bias)
        for version, bias in bias_by_version.items()
    )
    block = Block(1, "m", build_predictions(predictions), build_labels(rows, 0.001))
    harness.record_output(harness.monitor.process_block(block))


def list_critical_alerts(harness):
    alerts = harness.monitor.get_status().alerts
    return [(alert.kind, alert.model_version) for alert in alerts if alert.severity == "critical"]


def test_failed_retraining_triggers_again_with_exponential_backoff():
    harness = create_harness()
    for block_index in range(26):
        serve_block(harness, block_index, {str(len(harness.retrains) + 1): 30})
    assert [event.data.model_version for event in harness.retrains] == ["1", "2", "3"]
    assert len({event.id for event in harness.retrains}) == 3
    elapsed_seconds = [datetime.fromisoformat(event.time).timestamp() - START_TIMESTAMP for event in harness.retrains]
    assert (pd.Series(elapsed_seconds).pct_change().dropna() > 0.95).all()
    resolutions = {alert.resolution for alert in harness.alerts if alert.severity == "critical"}
    assert resolutions == {None, "A retrain alert has replaced this one."}
    assert [incident.state for incident in harness.incidents if incident.severity == "critical"] == ["firing"]

    for block_index in range(26, 38):
        serve_block(harness, block_index, {"accurate": 0})
    assert (len(harness.retrains), list_critical_alerts(harness)) == (3, [])


def test_normal_period_of_a_retrained_version_does_not_postpone_its_trigger():
    harness = create_harness()
    for block_index in range(5):
        serve_block(harness, block_index, {"1": 30})
    for block_index in (10, 20, 30):  # Too few labels to validate version 2, over more than the backoff.
        serve_block(harness, block_index, {"2": 0})
    assert (len(harness.retrains), list_critical_alerts(harness)) == (1, [("retrain", "1")])

    for block_index in range(31, 37):
        serve_block(harness, block_index, {"2": 30})
    assert [event.data.model_version for event in harness.retrains] == ["1", "2"]


def test_version_that_fails_alone_triggers_once():
    harness = create_harness()
    for block_index in range(14):
        serve_block(harness, block_index, {"1": 30})
    assert len(harness.retrains) == 1


def test_accurate_shadow_version_resolves_retrain_only_after_its_promotion():
    harness = create_harness()
    for block_index in range(20):
        serve_block(harness, block_index, {"1": 30, "2": 0} if harness.retrains else {"1": 30})
    assert harness.monitor.state.versions["2"].detectors.degradation.has_been_normal
    assert list_critical_alerts(harness) == [("retrain", "1")]

    for block_index in range(20, 24):
        serve_block(harness, block_index, {"2": 0})
    assert list_critical_alerts(harness) == []

    for block_index in range(24, 30):
        serve_block(harness, block_index, {"2": 30})
    assert [event.data.model_version for event in harness.retrains] == ["1", "2"]
