"""Traffic scenarios that the tests of detectors and alerts share."""

from support.traffic import MonitorHarness, make_reference, make_regression_log

WARMUP_ROW_COUNT = 600


def run_change(apply_change, row_count=2_000, **settings):
    """Run normal traffic, and then `row_count` rows as modified by `apply_change`. Returns the harness."""
    harness = MonitorHarness.from_reference(make_reference(), **settings)
    harness.run_traffic(make_regression_log(WARMUP_ROW_COUNT))
    harness.run_traffic(apply_change(make_regression_log(row_count, first_index=WARMUP_ROW_COUNT)))
    return harness


def make_degraded_log(row_count, first_index=0, zone="south"):
    """Every prediction for 30% of the rows is bad. Those rows have this `zone`."""
    frame = make_regression_log(row_count, first_index=first_index)
    return frame.assign(label=frame.label + 30 * (frame.zone == "south"), zone=frame.zone.replace("south", zone))


def list_cause_features(alert):
    return [cause.feature for cause in alert.causes]


def assert_only_a_real_shift_is_reported(harness, frame, **options):
    """Check that no alert has fired, and that the detectors are active: shifting `idle` in `frame` fires one."""
    assert not harness.get_alerts()
    harness.run_traffic(frame.assign(idle=frame.idle + 3), **options)
    assert list_cause_features(harness.get_alerts("feature_drift")[0]) == ["idle"]
