import numpy as np
import pandas as pd
import pytest
from support.scenarios import assert_only_a_real_shift_is_reported, list_cause_features, run_change
from support.traffic import MonitorHarness, make_classification_log, make_reference, make_regression_log

from trimtab.protocol.events import project_embedding


def test_category_that_becomes_dominant_is_named():
    harness = run_change(lambda frame: frame.assign(zone=frame.zone.where(frame.index % 5 == 0, "east")))
    (alert,) = harness.get_alerts()
    assert (alert.kind, alert.severity, list_cause_features(alert)) == ("feature_drift", "info", ["zone"])
    assert alert.causes[0].effect == pytest.approx(0.72, abs=0.05)
    assert "zone = east in 8" in alert.summary


def test_changed_correlation_is_detected_with_unchanged_marginals():
    def correlate_features(frame):
        return frame.assign(idle=np.sort(frame.idle.to_numpy())[frame["size"].rank().astype(int) - 1])

    harness = run_change(correlate_features)
    assert sorted(list_cause_features(harness.get_alerts("feature_drift")[0])) == ["idle", "size"]
    assert "correlation" in harness.get_alerts("feature_drift")[0].summary
    assert max(harness.monitor.get_status().drift.values()) < 0.15


def test_embedding_is_reported_as_one_feature():
    rng = np.random.default_rng(0)
    direction = rng.normal(size=256)

    def add_embedding(frame, offset):
        vectors = rng.normal(size=(len(frame), 256)) + offset * direction
        return frame.join(pd.DataFrame([project_embedding(vector) for vector in vectors]))

    harness = MonitorHarness.from_reference(add_embedding(make_reference(), 0))
    harness.run_traffic(add_embedding(make_regression_log(800), 1))
    assert list_cause_features(harness.get_alerts("feature_drift")[0]) == ["embedding"]


def test_column_order_is_not_drift():
    harness = run_change(lambda frame: frame[frame.columns[::-1]])
    frame = make_regression_log(600, first_index=2_600)
    assert_only_a_real_shift_is_reported(harness, frame[frame.columns[::-1]])


def test_tiny_shift_in_many_rows_is_not_drift():
    harness, frame = MonitorHarness.from_reference(make_reference()), make_regression_log(215_000, rate=2_000)
    harness.run_traffic(frame[:200_000].assign(idle=frame.idle + 0.01), label_delay_seconds=None)
    assert_only_a_real_shift_is_reported(harness, frame[200_000:], label_delay_seconds=None)


def test_ten_times_the_traffic_is_not_drift():
    harness, frame = MonitorHarness.from_reference(make_reference()), make_regression_log(6_500, rate=200)
    harness.run_traffic(frame[:5_000])
    assert_only_a_real_shift_is_reported(harness, frame[5_000:])


def test_daily_cycle_in_a_live_reference_is_not_drift():
    harness, frame = MonitorHarness.from_reference(), make_regression_log(9_600, rate=3_000 / 86_400)
    frame["idle"] += 3 * np.sin(2 * np.pi * frame.index / 3_000)
    harness.run_traffic(frame[:9_000], label_delay_seconds=600)
    assert not harness.get_alerts("feature_drift")
    assert not harness.get_paging_alerts()
    assert harness.monitor.get_status().reference == "settled"
    harness.run_traffic(frame[9_000:].assign(size=frame["size"] + 30), label_delay_seconds=600)
    assert list_cause_features(harness.get_alerts("feature_drift")[0]) == ["size"]


@pytest.mark.parametrize("make_log", [make_regression_log, make_classification_log])
def test_autocorrelated_and_heavy_tailed_features_do_not_page(make_log):
    rng, frame = np.random.default_rng(5), make_log(34_000)
    for index in range(10):
        frame[f"slow{index}"] = pd.Series(rng.normal(size=len(frame))).ewm(halflife=30 * index + 1).mean()
        frame[f"heavy{index}"] = rng.standard_cauchy(len(frame))
    harness = MonitorHarness.from_reference(frame[:4_000])
    harness.run_traffic(frame[4_000:33_400])
    assert not harness.get_paging_alerts()
    harness.run_traffic(frame[33_400:].assign(heavy3=np.nan))
    assert list_cause_features(harness.get_paging_alerts()[0]) == ["heavy3"]
