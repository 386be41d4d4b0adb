"""`target_rejection`, `max_risk` and `max_rejection`, and the settings that fix a threshold, in a running monitor."""

import numpy as np
import pytest
from support.traffic import (
    START_TIMESTAMP,
    MonitorHarness,
    compute_coverage,
    compute_rejection_rate,
    make_classification_log,
    make_reference,
    make_regression_log,
)


def inject_degradation(frame, share=1.0):
    """Give `share` of the rows inputs outside the reference, and large errors."""
    is_affected = np.random.default_rng(1).random(len(frame)) < share
    return frame.assign(idle=frame.idle + 12 * is_affected, label=frame.label + 40 * is_affected)


def test_input_shift_without_degradation_is_rejected_until_labels_cover_it():
    harness, frame = MonitorHarness.from_reference(make_reference(), max_rejection=1), make_regression_log(3_000)
    served = harness.run_traffic(frame.assign(idle=frame.idle + 12))
    assert set(served.reason[:200]) == {"uncovered"}
    assert compute_rejection_rate(served[1_000:]) == pytest.approx(0.1, abs=0.015)
    assert [cause.feature for cause in harness.get_alerts("feature_drift")[0].causes] == ["idle"]
    assert not harness.get_paging_alerts()


@pytest.mark.parametrize("estimator", ["auto", "weighted", "euclidean", "mahalanobis"])
@pytest.mark.parametrize("share", [0.4, 1.0])
def test_degraded_rows_stay_rejected_above_the_target_rate(estimator, share):
    harness = MonitorHarness.from_reference(make_reference(), max_rejection=1, estimator=estimator)
    served = harness.run_traffic(inject_degradation(make_regression_log(6_000), share))
    assert (served.accepted & (served.idle > 6)).mean() < 0.02
    assert compute_rejection_rate(served) < share + 0.12
    assert [event.data.causes[0].feature for event in harness.retrains] == ["idle"]


@pytest.mark.parametrize("value", [0.7, "category"])
def test_degradation_is_rejected_when_a_new_feature_appears_with_it(value):
    frame = make_regression_log(3_000).assign(new=value)
    frame["label"] += 30 * (frame.zone == "south")
    served = MonitorHarness.from_reference(make_reference(), max_rejection=1).run_traffic(frame)[1_500:]
    assert compute_rejection_rate(served[served.zone == "south"]) > 0.95


def test_max_risk_of_one_holds_the_target_rate_during_degradation():
    harness = MonitorHarness.from_reference(make_reference(), max_risk=1)
    served = harness.run_traffic(inject_degradation(make_regression_log(4_000)))
    assert compute_rejection_rate(served[1_000:]) == pytest.approx(0.1, abs=0.015)


def test_max_rejection_overrides_max_risk_and_pages():
    harness = MonitorHarness.from_reference(make_reference())
    served = harness.run_traffic(inject_degradation(make_regression_log(4_000), 0.6))
    assert (~served.accepted).rolling(1_000).mean().max() <= 0.325
    assert compute_rejection_rate(served) == pytest.approx(0.3, abs=0.02)
    assert harness.is_bad(served)[~served.accepted].mean() > 0.9
    (alert,) = [alert for alert in harness.get_paging_alerts() if alert.kind == "target_conflict"]
    assert alert.summary.startswith("max_risk cannot be met. Rejecting 30%, the limit set by max_rejection.")


def test_low_max_risk_overrides_target_rejection():
    harness = MonitorHarness.from_reference(make_reference(), max_risk=0.03, max_rejection=1)
    served = harness.run_traffic(make_regression_log(6_000))
    assert 0.02 < harness.is_bad(served)[served.accepted].mean() < 0.035
    assert harness.get_alerts("target_conflict")[0].summary.startswith("target_rejection cannot be met.")


def test_errors_that_are_independent_of_the_inputs_reject_all_requests():
    harness, frame = MonitorHarness.from_reference(make_reference(), max_rejection=1), make_regression_log(6_000)
    is_affected = np.random.default_rng(9).random(6_000) < 0.4
    served = harness.run_traffic(frame.assign(label=frame.label + 40 * is_affected))
    assert compute_rejection_rate(served[2_000:]) > 0.97


def test_rate_is_held_in_bursts_that_end_before_the_next_policy():
    frame, rng = make_regression_log(10_000), np.random.default_rng(0)
    burst_indices = frame.index // 1_000
    frame["timestamp"] = START_TIMESTAMP + burst_indices
    frame["load"] **= rng.choice([0.4, 1, 2.5], 10)[burst_indices]
    served = MonitorHarness.from_reference(make_reference(), max_risk=1).run_traffic(frame, label_delay_seconds=0.5)
    assert (~served.accepted).groupby(burst_indices).mean().between(0.06, 0.14).all()


def test_default_max_risk_of_an_inaccurate_model_is_halfway_to_one():
    reference = make_reference(make_classification_log)
    reference.loc[reference.index % 10 < 7, "label"] = "other"
    error_rate = (reference.label != reference.prediction).mean()
    assert MonitorHarness.from_reference(reference).monitor.get_status().max_risk == pytest.approx((1 + error_rate) / 2)


@pytest.mark.parametrize(
    ("setting", "limit", "is_relative"), [("max_width", 15.0, False), ("max_relative_width", 0.15, True)]
)
def test_width_setting_rejects_exactly_the_wider_intervals(setting, limit, is_relative):
    harness = MonitorHarness.from_reference(make_reference(), max_rejection=1, **{setting: limit})
    served = harness.run_traffic(make_regression_log(3_000))
    widths = (served.upper - served.lower) / (served.prediction if is_relative else 1)
    assert (served.accepted == (widths <= limit))[served.reason != "uncovered"].all()
    assert 0.05 < compute_rejection_rate(served) < 0.3


def test_max_width_rejects_a_narrow_interval_that_is_far_from_the_prediction():
    reference, frame = make_reference(), make_regression_log(1_000)
    for rows in (reference, frame):
        rows.loc[rows.load < 0.2, "label"] += 30  # A constant bias of twice `max_width`.
    served = MonitorHarness.from_reference(reference, max_width=15.0, max_risk=1, max_rejection=1).run_traffic(frame)
    biased_rows = served[served.load < 0.15]
    assert (biased_rows.upper - biased_rows.lower).median() < 15
    assert not biased_rows.accepted.any()
    assert served[served.load.between(0.3, 0.6)].accepted.mean() > 0.9


@pytest.mark.parametrize("estimator", ["euclidean", "mahalanobis"])
def test_distance_percentile_fixes_the_threshold(estimator):
    harness = MonitorHarness.from_reference(make_reference(), estimator=estimator, distance_percentile=80)
    assert compute_rejection_rate(harness.run_traffic(make_regression_log(4_000))) == pytest.approx(0.2, abs=0.025)
    assert harness.get_version_status().limit == "fixed"


def test_each_segment_holds_rate_and_coverage_and_small_segments_are_pooled():
    def make_segmented_log(row_count, first_index=0):
        frame = make_regression_log(row_count, first_index=first_index)
        frame["label"] += (frame.label - frame.prediction) * 2 * (frame.zone == "east")
        frame.loc[frame.index % 10 == 0, "zone"] = [f"village-{index % 20}" for index in range(row_count // 10)]
        return frame

    reference = make_segmented_log(4_000, first_index=10**6)
    harness = MonitorHarness.from_reference(reference, segments="zone", max_risk=1)
    served = harness.run_traffic(make_segmented_log(12_000))
    for _, segment in served.groupby(served.zone.str[:5]):
        assert compute_rejection_rate(segment) == pytest.approx(0.1, abs=0.02)
        assert compute_coverage(segment) == pytest.approx(0.9, abs=0.025)
    assert set(harness.get_version_status().segments) == {"north", "south", "east", "(other)"}
    unsegmented = MonitorHarness.from_reference(reference, max_risk=1).run_traffic(make_segmented_log(3_000))
    assert compute_rejection_rate(unsegmented[unsegmented.zone == "east"]) > 0.3


@pytest.mark.parametrize("cost", [1.0, 50.0])
def test_status_reports_the_fallback_gain_and_the_best_target(cost):
    harness = MonitorHarness.from_reference(make_reference(), target_rejection=0.3, max_risk=1)
    served = harness.run_traffic(make_regression_log(6_000), fallback=lambda rows: (rows.label + 2, cost))
    labeled_rejections = served[~served.accepted & ~served.id.isin(harness.pending_labels.id)]
    model_errors = (labeled_rejections.label - labeled_rejections.prediction).abs()
    fallback_value = harness.get_version_status().fallback
    assert fallback_value.total_gain == pytest.approx((model_errors - 2 - cost).sum())
    # The model's mean error is 0.8 (1 + 5 load²), which exceeds the fallback's loss of 2 + 1 above a load of 0.74.
    assert fallback_value.best_target == pytest.approx(0.26 if cost == 1 else 0, abs=0.06)


def test_risk_curve_predicts_the_risk_at_the_target():
    harness = MonitorHarness.from_reference(make_reference(), target_rejection=0.3, max_risk=1)
    served = harness.run_traffic(make_regression_log(8_000))
    point = min(harness.get_version_status().risk_curve, key=lambda point: abs(point.rejection - 0.3))
    assert point.risk == pytest.approx(harness.is_bad(served)[served.accepted].mean(), abs=0.01)
