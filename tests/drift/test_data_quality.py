import numpy as np
import pytest
from support.scenarios import list_cause_features, run_change
from support.traffic import MonitorHarness, make_reference, make_regression_log


@pytest.mark.parametrize(
    ("apply_change", "severity", "feature", "expected_text"),
    [
        (lambda frame: frame.assign(idle=0.25), "warning", "idle", "stuck at 0.25"),
        (
            lambda frame: frame.assign(idle=frame.idle.where(frame.index % 5 > 0, -999)),
            "warning",
            "idle",
            "out of its range",
        ),
        (
            lambda frame: frame.assign(zone=frame.zone.replace("south", "SOUTH")),
            "warning",
            "zone",
            "new category, SOUTH",
        ),
        (
            lambda frame: frame.assign(zone=frame.zone.where(frame.index != 77, "west")),
            "info",
            "zone",
            "new category, west; 1 of",
        ),
        (lambda frame: frame.drop(columns="idle"), "warning", "idle", "missing in"),
        (lambda frame: frame.assign(idle="n/a"), "warning", "idle", "of another type"),
        (lambda frame: frame.assign(extra=1.5), "info", "extra", "a new feature"),
    ],
)
def test_invalid_values_are_reported_with_their_feature(apply_change, severity, feature, expected_text):
    harness = run_change(apply_change)
    alert = next(alert for alert in harness.get_alerts("data_quality") if alert.severity == severity)
    assert list_cause_features(alert) == [feature]
    assert expected_text in alert.summary
    assert not harness.retrains


def test_constant_is_reported_only_when_it_gets_a_second_value():
    harness = MonitorHarness.from_reference(make_reference().assign(build=3.0))
    harness.run_traffic(make_regression_log(1_000).assign(build=3.0))
    assert not harness.get_alerts()
    frame = make_regression_log(400, first_index=1_000)
    harness.run_traffic(frame.assign(build=3.0 + (frame.index == 9)))
    assert "build was always 3" in harness.get_alerts("data_quality")[0].summary


def test_new_category_is_rejected_as_uncovered_and_counted():
    harness = MonitorHarness.from_reference(make_reference(), max_rejection=1)
    assert set(harness.run_traffic(make_regression_log(20).assign(zone="west")).reason) == {"uncovered"}
    assert harness.monitor.get_status().uncovered == 20


def test_missing_feature_is_named_and_the_others_stay_monitored():
    reference = make_reference()
    reference.loc[::3, "load"] = np.nan
    harness, frame = MonitorHarness.from_reference(reference), make_regression_log(1_500)
    harness.run_traffic(frame.assign(size=np.nan, idle=frame.idle + 3))
    assert list_cause_features(harness.get_alerts("data_quality")[0]) == ["size"]
    assert list_cause_features(harness.get_alerts("feature_drift")[0]) == ["idle"]
