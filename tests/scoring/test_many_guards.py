"""`max_rejection` and `target_rejection` hold for a fleet of guards that share no state."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import traffic

from trimtab.guard.local import LocalGuard
from trimtab.protocol.policy import FeatureNaming
from trimtab.scoring.token_bucket import TokenBucket

GUARD_COUNT = 40


@cache
def fit_bundle(**settings):
    return traffic.MonitorHarness.from_reference(traffic.make_reference(), **settings).monitor.get_policy()


def find_rejections(bundle, frame, guard_indices):
    """Send each row of `frame` to the guard at its index, and return whether each was rejected."""
    is_rejected = np.zeros(len(frame), bool)
    rows, guard = frame.to_dict("records"), None
    for row_indices in pd.Series(guard_indices).groupby(guard_indices).indices.values():
        previous_policy, guard = guard and guard._policy, LocalGuard("m", FeatureNaming(1))
        guard._policy = previous_policy  # Its compiled estimator is reused.
        guard.set_policy(bundle)
        for index in row_indices:
            row = rows[index]
            is_rejected[index] = not guard.check(row["id"], traffic.extract_features(row), row["prediction"]).accepted
    return pd.Series(is_rejected)


@pytest.mark.parametrize("first_uncovered_index", [0, 3_000])
def test_many_guards_exceed_the_cap_by_at_most_ten_points(first_uncovered_index):
    frame = traffic.make_regression_log(first_uncovered_index + 2_000)
    frame.loc[:first_uncovered_index, "load"] /= 2  # No rejections, so that every bucket fills.
    frame.loc[first_uncovered_index:, "idle"] += 50
    is_rejected = find_rejections(fit_bundle(), frame, np.arange(len(frame)) % GUARD_COUNT)
    assert 0.28 <= is_rejected.rolling(1_000).mean().max() <= 0.4


@pytest.mark.parametrize("settings", [{}, {"max_rejection": 0.12}, {"target_rejection": 0.02}], ids=str)
def test_many_guards_hold_the_target_on_steady_traffic(settings):
    frame = traffic.make_regression_log(20_000)
    guard_indices = np.random.default_rng(0).integers(GUARD_COUNT, size=len(frame))
    is_rejected = find_rejections(fit_bundle(**settings), frame, guard_indices)
    assert is_rejected.mean() == pytest.approx(settings.get("target_rejection", 0.1), abs=0.01)


@pytest.mark.parametrize("request_count", [1, 2, 5])
def test_short_lived_guards_hold_the_cap_on_average(request_count):
    frame = traffic.make_regression_log(3_000).assign(idle=50.0)
    is_rejected = find_rejections(fit_bundle(), frame, np.arange(len(frame)) // request_count)
    assert is_rejected.mean() == pytest.approx(0.3, abs=0.025)


@given(st.floats(0, 0.99), st.lists(st.integers(1, 30), min_size=1, max_size=100), st.binary(max_size=4))
def test_a_bucket_exceeds_the_cap_by_at_most_its_burst_in_any_sequence(max_rejection, gaps, request_id):
    bucket, rejected_numbers = TokenBucket(), []
    for first_number in np.cumsum([gap + 10 for gap in gaps]).tolist():
        numbers = range(first_number, first_number + 10)
        rejected_numbers += [number for number in numbers if bucket.consume_token(number, max_rejection, request_id)]
    excess = np.arange(len(rejected_numbers)) - max_rejection * np.array(rejected_numbers)
    assert (excess - np.minimum.accumulate(excess) + 1 - max_rejection <= 2.5 + 1e-9).all()
