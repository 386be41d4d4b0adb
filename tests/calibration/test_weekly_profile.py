"""The hour of the day and of the week as inputs of the estimator."""

import numpy as np
import pytest
from support.hourly_traffic import is_night, make_nightly_log
from support.traffic import MonitorHarness, compute_coverage, extract_features

from trimtab.calibration.hourly_errors import MAX_WEEK_COUNT, HourlyErrors
from trimtab.estimators.estimator import Estimates
from trimtab.estimators.weekly_profile import HOURS_PER_WEEK, Adjustment
from trimtab.guard.local import LocalGuard
from trimtab.protocol.policy import FeatureNaming


def add_residuals(hourly_errors, times, residuals):
    """Add the rows one day at a time, with the estimates that are right for standard normal residuals."""
    for indices in np.split(np.arange(len(times)), np.flatnonzero(np.diff(times // 86_400)) + 1):
        estimates = Estimates(*np.tile([[0.8], [-1.645], [1.645], [0]], len(indices)))
        hourly_errors.add_rows(times[indices], residuals[indices], estimates, None)


def test_intervals_and_rejections_follow_an_hour_that_no_feature_shows():
    harness, frame = MonitorHarness.from_reference(max_risk=1, max_rejection=1), make_nightly_log(3_000)
    served = harness.run_traffic(frame, label_delay_seconds=8 * 3_600)[2_000:]
    night, day = served[is_night(served)], served[~is_night(served)]
    assert (night.upper - night.lower).mean() > 2 * (day.upper - day.lower).mean()
    assert compute_coverage(night) > 0.75  # It is about 0.5 without the profile.
    assert is_night(served[~served.accepted]).mean() > 0.8

    times = iter([2 * 3_600.0, 12 * 3_600.0])
    guard, row = LocalGuard("m", FeatureNaming(1), clock=lambda: next(times)), frame.iloc[0].to_dict()
    guard.set_policy(harness.monitor.get_policy())
    night_verdict, day_verdict = (guard.check("id", extract_features(row), row["prediction"]) for _ in range(2))
    assert night_verdict.uncertainty > 2 * day_verdict.uncertainty


def test_profile_finds_one_day_of_the_week():
    times, hourly_errors = np.arange(0, 12 * HOURS_PER_WEEK * 3_600, 600.0), HourlyErrors()
    is_third_day = times // 86_400 % 7 == 2
    add_residuals(hourly_errors, times, np.random.default_rng(0).normal(0, np.where(is_third_day, 3, 1)))
    error_factors = hourly_errors.fit_profile().get_adjustments(times)[0]
    assert error_factors[is_third_day].mean() / error_factors[~is_third_day].mean() == pytest.approx(3, rel=0.2)


@pytest.mark.parametrize("seed", range(5))
def test_drift_without_a_period_gives_no_large_adjustment(seed):
    rng, times, hourly_errors = np.random.default_rng(seed), np.arange(0, 30 * 86_400, 300.0), HourlyErrors()
    add_residuals(hourly_errors, times, rng.normal(size=len(times)) + rng.normal(0, 0.02, len(times)).cumsum())
    assert hourly_errors.sums[0].sum() == len(times)
    if profile := hourly_errors.fit_profile():
        assert np.std(profile.adjustments, axis=0).max() < 0.05


def test_state_is_bounded_and_rows_without_a_time_are_skipped():
    times, hourly_errors = np.append(np.arange(300) * HOURS_PER_WEEK * 3_600.0, np.nan), HourlyErrors()
    add_residuals(hourly_errors, times, np.zeros(len(times)))
    assert hourly_errors.weeks.tolist() == list(range(300 - MAX_WEEK_COUNT, 300))
    assert hourly_errors.fit_profile() is None


@pytest.mark.parametrize("floor", [0.2, 0.7])
def test_converted_class_floor_selects_the_same_classes(floor):
    adjustment, errors = Adjustment(error_factor=1.5), np.linspace(0.001, 0.6, 100)
    converted_floor = adjustment.convert_class_floor(floor)
    adjusted, unadjusted = (1.5 * errors, errors) if floor < 0.5 else (1 - 1.5 * errors, 1 - errors)
    assert ((adjusted >= floor) == (unadjusted >= converted_floor)).all()
    assert 0 < (adjusted >= floor).sum() < len(errors)
