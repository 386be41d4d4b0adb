"""Calibration when labels are missing for some requests, are missing for all, or arrive days late."""

import numpy as np
import pytest
from support.traffic import (
    MonitorHarness,
    compute_coverage,
    compute_rejection_rate,
    make_reference,
    make_regression_log,
)

from trimtab.protocol.blocks import Block, Command

DAY_SECONDS = 86_400


def get_accepted_mask(rows):
    return rows.accepted


@pytest.mark.parametrize("audit", [0, 0.05])
def test_reported_risk_is_accurate_when_rejections_get_no_label(audit):
    harness = MonitorHarness.from_reference(make_reference(), audit=audit)
    served = harness.run_traffic(make_regression_log(12_000), is_labeled=get_accepted_mask)
    is_bad = harness.is_bad(served)
    assert harness.monitor.get_status().risk == pytest.approx(is_bad[served.accepted].mean(), abs=0.02)
    recent_risk = is_bad[-1_300:][served.accepted[-1_300:]].mean()
    assert harness.get_version_status().recent.risk == pytest.approx(recent_risk, abs=0.02)
    assert compute_rejection_rate(served) == pytest.approx(0.1, abs=0.01)
    assert ("audit" in set(served.reason)) == bool(audit)
    assert not harness.get_paging_alerts()


def test_labels_of_rejections_are_weighted_by_their_inverse_rate():
    rng = np.random.default_rng(0)
    harness = MonitorHarness.from_reference(make_reference(), target_rejection=0.3, max_risk=1)
    batches, reported_bad_shares = [], []
    for first_index in range(0, 20_000, 2_000):
        frame = make_regression_log(2_000, first_index=first_index)
        served = harness.run_traffic(frame, is_labeled=lambda rows: rows.accepted | (rng.random(len(rows)) < 0.2))
        batches.append(served)
        reported_bad_shares.append(harness.get_version_status().recent.bad_share)
    assert harness.get_version_status().label_rate_ratio == pytest.approx(5, rel=0.25)
    actual_bad_share = np.mean([harness.is_bad(batch).mean() for batch in batches[2:]])
    assert np.mean(reported_bad_shares[2:]) == pytest.approx(actual_bad_share, abs=0.02)
    assert np.mean([compute_coverage(batch) for batch in batches[2:]]) == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize("audit", [0, 0.05])
def test_shifted_inputs_become_covered_only_with_audit(audit):
    harness = MonitorHarness.from_reference(make_reference(), audit=audit, max_rejection=1)
    frame = make_regression_log(8_000)
    served = harness.run_traffic(frame.assign(idle=frame.idle + 12), is_labeled=get_accepted_mask)
    assert compute_rejection_rate(served[:1_000]) == pytest.approx(1 - audit, abs=0.02)
    assert compute_rejection_rate(served[4_000:]) == pytest.approx(0.1 if audit else 1, abs=0.02)


@pytest.mark.parametrize("reference", [None, make_reference().drop(columns="label")], ids=["none", "unlabeled"])
def test_without_labels_the_rate_is_held_and_distant_inputs_are_rejected_until_accepted(reference):
    harness, rate = MonitorHarness.from_reference(reference), 2_000 / DAY_SECONDS
    frame = make_regression_log(6_000, rate=rate)
    served = harness.run_traffic(frame.assign(size=frame["size"] + np.linspace(0, 8, 6_000)), label_delay_seconds=None)
    assert compute_rejection_rate(served[500:]) == pytest.approx(0.1, abs=0.01)
    assert served.lower.isna().all()
    status = harness.monitor.get_status()
    assert (status.risk, status.coverage, harness.get_paging_alerts()) == (None, None, [])

    def run_distant_traffic(first_index):
        frame = make_regression_log(2_400, first_index=first_index, rate=rate)
        return harness.run_traffic(frame.assign(idle=frame.idle + 12), label_delay_seconds=None)

    assert compute_rejection_rate(run_distant_traffic(6_000)) == pytest.approx(0.3, abs=0.02)
    assert "trimtab reference accept" in harness.get_paging_alerts()[0].summary
    harness.record_output(harness.monitor.process_block(Block(1, "m", command=Command("accept_inputs", "1"))))
    assert compute_rejection_rate(run_distant_traffic(8_400)) == pytest.approx(0.1, abs=0.015)


@pytest.mark.parametrize("reference", [None, make_reference()], ids=["none", "labeled"])
def test_coverage_recovers_with_labels_three_days_late(reference):
    harness = MonitorHarness.from_reference(reference, max_risk=1)
    frame = make_regression_log(24_000, rate=1_500 / DAY_SECONDS)
    frame.loc[9_000:, "label"] += 0.4 * (frame.label - frame.prediction)
    served = harness.run_traffic(frame, label_delay_seconds=3 * DAY_SECONDS)
    assert compute_rejection_rate(served[500:]) == pytest.approx(0.1, abs=0.01)
    # Labels show the change 4,500 rows later. Coverage then recovers, and overshoots only slightly.
    for start in range(15_000, 24_000, 3_000):
        assert 0.88 < compute_coverage(served[start : start + 3_000]) < 0.94
    assert harness.monitor.get_status().label_delay == pytest.approx(3 * DAY_SECONDS)
