import numpy as np
import pandas as pd
import pytest
from support.metric_windows import restore_monitor
from support.traffic import MonitorHarness, make_reference, make_regression_log

from trimtab.alerts.tracker import AlertTracker
from trimtab.detection.findings import Finding
from trimtab.outputs.notifiers.slack import build_slack_payload
from trimtab.status import Cause


def run_windows(tracker, windows, start_time=0.0):
    """Each window is a string with one letter for each broken feature. Returns the alerts and the notifications."""
    alerts, incidents = [], []
    for index, features in enumerate(windows):
        causes, now = [Cause(name, 1.0, f"{name} is missing") for name in features], start_time + index
        finding = Finding("warning", "Broken.", causes, fires_immediately=True, all_causes=causes) if causes else None
        tracker.apply_findings({"data_quality": finding}, None, now, now)
        changes, incident = tracker.take_changes(now)
        alerts, incidents = alerts + changes, incidents + [incident] * bool(incident)
    return alerts, incidents


def test_second_broken_feature_gives_one_record_and_one_update_across_a_restart():
    harness = MonitorHarness.from_reference(make_reference(row_count=1_000))
    harness.run_traffic(make_regression_log(1_000).assign(idle=np.nan), None)
    harness.monitor = restore_monitor(harness.monitor)
    harness.run_traffic(make_regression_log(1_400, first_index=1_000).assign(idle=np.nan, zone=None), None)
    first, second = harness.get_alerts("data_quality")
    assert [[cause.feature for cause in alert.causes] for alert in (first, second)] == [["idle"], ["zone", "idle"]]
    assert (second.id, second.incident, second.since) == (first.id, first.incident, first.since)
    opened, updated = harness.incidents
    assert (updated.id, updated.state, updated.severity) == (opened.id, "firing", "warning")
    assert "zone is missing in" in build_slack_payload(updated)["text"]


def test_drifted_feature_is_named_although_twelve_others_have_drifted_more():
    def make_log(row_count, first_index, shifts):
        values = np.random.default_rng(first_index).normal(shifts, size=(row_count, 13))
        return make_regression_log(row_count, first_index=first_index).join(pd.DataFrame(values).add_prefix("x"))

    harness = MonitorHarness.from_reference(make_log(1_000, 10_000, 0), estimator="euclidean")
    harness.run_traffic(make_log(800, 0, [5] * 12 + [0]), None)
    assert len(harness.get_alerts("feature_drift")) == 1
    harness.run_traffic(make_log(800, 800, [5] * 12 + [1.5]), None)
    _, update = harness.get_alerts("feature_drift")
    assert (update.causes[0].feature, update.severity) == ("x12", "info")


@pytest.mark.parametrize(
    ("windows", "alert_count", "notification_count"),
    [
        (["a", "a", "a", "ab", "a", "ab", "", "ab"], 1, 1),  # Never in two consecutive windows.
        (["a", "a", "a", "ab", "ab", "a", "ab", "ab"], 2, 2),  # Reported once, although it recurs.
        (["a", "ab", "ab", "ab"], 2, 1),  # Both broke within the first window.
    ],
)
def test_new_cause_needs_two_windows_and_is_reported_once(windows, alert_count, notification_count):
    alerts, incidents = run_windows(AlertTracker("m"), windows)
    assert (len(alerts), len(incidents)) == (alert_count, notification_count)


def test_further_causes_are_notified_together_after_an_hour():
    tracker = AlertTracker("m")
    alerts, incidents = run_windows(tracker, [features for features in ("a", "ab", "abc", "abcd") for _ in range(3)])
    assert (len(alerts), len(incidents)) == (4, 2)
    alerts, [incident] = run_windows(tracker, ["abcd"] * 3, start_time=3_700)
    assert not alerts
    assert "d is missing. Already reported: c, b, a." in incident.summary
