import numpy as np
import pytest
from support import traffic
from support.traffic import (
    MonitorHarness,
    compute_coverage,
    compute_rejection_rate,
    make_reference,
    make_regression_log,
)

from trimtab.columnar.column import Column
from trimtab.monitor import Monitor
from trimtab.protocol.blocks import Block, ServedVerdicts
from trimtab.settings import Settings


def test_bad_canary_is_compared_with_the_reference():
    harness = MonitorHarness.from_reference(make_reference(), max_rejection=1)
    harness.run_traffic(make_regression_log(1_000).assign(model_version="1.9"))
    tolerance, frame = harness.monitor.get_status().tolerance, make_regression_log(10_000, first_index=1_000)
    is_canary = frame.index % 5 == 0
    frame["model_version"] = np.where(is_canary, "1.10", "1.9")
    frame.loc[is_canary, "label"] += 9 * (frame.label - frame.prediction)
    served = harness.run_traffic(frame)[3_000:]
    old, new = served[served.model_version == "1.9"], served[served.model_version == "1.10"]

    assert harness.monitor.get_status().tolerance == tolerance
    assert compute_rejection_rate(old) == pytest.approx(0.1, abs=0.01)
    assert compute_rejection_rate(new) > 0.95
    assert [compute_coverage(old), compute_coverage(new)] == pytest.approx([0.9, 0.9], abs=0.03)
    assert [(alert.kind, alert.model_version) for alert in harness.get_paging_alerts()] == [("performance", "1.10")]
    assert "roll it back" in harness.get_paging_alerts()[0].summary
    assert not harness.retrains


def test_retrain_alert_resolves_when_a_new_version_is_accurate():
    harness, frame = MonitorHarness.from_reference(make_reference()), make_regression_log(5_000)
    frame["idle"] += 12
    harness.run_traffic(frame[:2_500].assign(model_version="1", prediction=frame.prediction + 30))
    assert len(harness.retrains) == 1
    served = harness.run_traffic(frame[2_500:].assign(model_version="2"))
    assert [alert.id for alert in harness.get_alerts("retrain", "resolved")] == [harness.retrains[0].id]
    assert compute_rejection_rate(served) == pytest.approx(0.1, abs=0.02)
    assert not harness.monitor.get_status().alerts


@pytest.mark.parametrize(
    ("release_index", "expected_kind", "expected_advice"),
    [(1_000, "performance", "version 1 fails too: retrain again"), (2_500, "retrain", "Retrain it again")],
    ids=["during the backoff", "after the backoff"],
)
def test_rollback_is_not_advised_when_the_previous_version_fails_too(release_index, expected_kind, expected_advice):
    harness, frame = MonitorHarness.from_reference(make_reference()), make_regression_log(release_index + 1_200)
    harness.run_traffic(
        frame.assign(model_version=np.where(frame.index < release_index, "1", "2"), prediction=frame.prediction + 30)
    )
    (alert,) = [alert for alert in harness.get_paging_alerts() if alert.model_version == "2"]
    assert alert.kind == expected_kind
    assert expected_advice in alert.summary


def test_versions_are_bounded_and_every_event_still_counts():
    harness = MonitorHarness.from_reference(make_reference())
    harness.run_traffic(make_regression_log(1_000).assign(model_version=lambda frame: (frame.index // 20).astype(str)))
    assert (len(harness.monitor.get_status().versions), harness.monitor.get_status().predictions) == (8, 1_000)


def test_policy_versions_increase_across_epochs():
    harness = MonitorHarness.from_reference(make_reference())
    harness.record_output(harness.monitor.claim_epoch(7))
    harness.run_traffic(make_regression_log(500))
    harness.record_output(harness.monitor.claim_epoch(7))
    policy_versions = [bundle.policy.version for bundle in harness.policies]
    assert policy_versions == sorted(set(policy_versions))
    assert (policy_versions[1], policy_versions[-1]) == (7_000_001, 8_000_001)


def test_new_settings_keep_the_state_unless_a_feature_is_excluded():
    harness = MonitorHarness.from_reference(make_reference())
    harness.run_traffic(make_regression_log(1_000))
    harness.monitor = Monitor("m", Settings(target_rejection=0.2, estimator="weighted"), harness.monitor.state)
    assert compute_rejection_rate(harness.run_traffic(make_regression_log(2_000, first_index=1_000))) == pytest.approx(
        0.2, abs=0.02
    )
    assert harness.get_version_status().estimator.startswith("weighted")

    status = Monitor("m", Settings(exclude_features=["zone"]), harness.monitor.state).get_status()
    assert (status.predictions, status.versions) == (3_000, {})
    assert "is now excluded" in status.notes[0]


def test_skipping_shadow_verdicts_changes_no_policy():
    reference, frame = traffic.make_reference(), traffic.make_regression_log(4_000, rate=2_000)
    rows = traffic.build_predictions(frame)
    rows.served = ServedVerdicts(
        np.zeros(4_000, np.uint8), *np.ones((2, 4_000)), Column.create_empty(4_000), np.ones(4_000, int)
    )
    outputs = []
    for always_shadow in (True, False):
        monitor = Monitor("m", Settings(segments="zone"), always_shadow=always_shadow)
        monitor.set_reference(traffic.build_predictions(reference), traffic.build_column(reference.label))
        outputs.append(
            (monitor.process_block(Block(1, "m", rows[:], traffic.build_labels(frame))), monitor.get_status())
        )
    (shadowed, status), (unshadowed, unshadowed_status) = outputs
    assert (len(shadowed.decisions) > 3, unshadowed.decisions) == (True, [])
    assert (unshadowed.policies, unshadowed_status) == (shadowed.policies, status)
    assert status.versions[""].guarded


def send_versions(harness, frame, names):
    frame = frame.assign(model_version=np.asarray(names).astype(str))
    block = Block(1, "m", traffic.build_predictions(frame), traffic.build_labels(frame, 0.01))
    harness.record_output(harness.monitor.process_block(block))


@pytest.mark.parametrize("burst_size", [1, 100])
def test_ninth_interleaved_version_evicts_none_and_raises_telemetry(burst_size):
    harness, frame = MonitorHarness.from_reference(estimator="reported"), make_regression_log(1_800, rate=10)
    send_versions(harness, frame, frame.index // burst_size % 9)
    state, status = harness.monitor.state, harness.monitor.get_status()
    assert (status.predictions, status.labels_joined, len(status.versions)) == (1_800, 1_800, 8)
    assert state.created_version_count <= 9
    assert [len(version.calibrator.labeled) for version in state.versions.values()] == [200] * 8
    assert all(version.serving.published.policy.rule.lower_margin for version in state.versions.values())
    [refused_name] = set("012345678") - status.versions.keys()
    [alert] = harness.get_alerts("telemetry")
    assert (status.condition, f"not monitored: '{refused_name}'." in alert.summary) == ("warning", True)

    frame = make_regression_log(2_100, first_index=1_800, rate=0.5)
    send_versions(harness, frame, [refused_name] * len(frame))
    assert refused_name in state.versions
    assert harness.get_alerts("telemetry", "resolved")


def test_each_of_many_successive_small_releases_is_monitored():
    harness, frame = MonitorHarness.from_reference(), make_regression_log(480, rate=0.1)
    send_versions(harness, frame, frame.index // 40)
    assert set(harness.monitor.state.versions) == set(map(str, range(4, 12)))
    assert not harness.get_alerts("telemetry")
