"""The SSD example's delayed hedges. `test_examples.py` runs the whole example."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import simpy

from examples.ssd_admission.delay_comparison import UncalibratedGuard, simulate_fixed_delay
from examples.ssd_admission.delayed_hedging import TARGET_HEDGED_SHARE, DeadlineDelay, simulate_delayed_hedging
from examples.ssd_admission.devices import FEATURES
from trimtab import Reason, Verdict

# A read that is sent to this replica takes 5 seconds, plus a service time of 2 seconds for it and for each queued read.
BACKGROUND_READS = pd.DataFrame(
    {"time": [0, 0, 0, 1e4], "in_flight": [0, 1, 2, 0], "bytes_in_flight": 0, "latency": [5, 7, 9, 5]}
)


def make_reads(**columns):
    return pd.DataFrame(columns).assign(bytes=0, predicted_latency=1.0, **dict.fromkeys(FEATURES, 0.0))


def make_verdict(median):
    return Verdict(True, Reason.TRUSTED, quantiles=frozendict({0.5: median}))


def test_only_late_reads_are_hedged_and_labels_are_the_latencies_of_the_primary(monkeypatch):
    reads = make_reads(
        time=[100, 200, 201, 300, 400.0], latency=[3, 50, 50, 6, 1.0], is_redirected=[False] * 4 + [True]
    )
    env, guard, labels = simpy.Environment(), UncalibratedGuard(), []
    monkeypatch.setattr(guard, "label", lambda request_id, label: labels.append((request_id, label, env.now)))
    decisions = simulate_delayed_hedging(env, guard, reads, BACKGROUND_READS, lambda _: 4.0)
    assert decisions.hedged.tolist() == [False, True, True, True, True]
    assert decisions.latency.tolist() == pytest.approx([3, 4 + 7, 4 + 1 + 7, 6, 4 + 1])
    env.run()
    assert labels == [(0, 3, 103), (1, 50, 250), (2, 50, 251), (3, 6, 306), (4, 1, 405)]


def test_a_higher_median_shortens_the_delay():
    delay = DeadlineDelay(pd.DataFrame({"label": [10.0], "prediction": [4.0]}))
    delays = [delay.compute_seconds(make_verdict(median)) for median in (4, 8)]
    assert delays == pytest.approx([10, 7], abs=0.01)


@pytest.mark.parametrize("latency_factor", [0.7, 2])
def test_hedged_share_returns_to_its_target_after_latencies_change(latency_factor):
    latencies = np.random.default_rng(0).exponential(1, 80_000)
    delay, is_hedged = DeadlineDelay(pd.DataFrame({"label": latencies, "prediction": 1.0})), []
    for latency in latency_factor * latencies:
        is_hedged.append(latency > delay.compute_seconds(make_verdict(latency_factor)))
        if is_hedged[-1]:
            delay.record_hedge()
    assert np.mean(is_hedged[50_000:]) == pytest.approx(TARGET_HEDGED_SHARE, abs=0.003)


def test_fixed_delay_hedges_the_same_number_of_reads():
    rng = np.random.default_rng(0)
    reads = make_reads(time=np.arange(1, 501.0), latency=rng.exponential(6, 500), is_redirected=rng.random(500) < 0.1)
    simulate = partial(simulate_delayed_hedging, reads=reads, background_reads=BACKGROUND_READS)
    decisions = simulate(simpy.Environment(), UncalibratedGuard(), compute_delay=lambda _: rng.uniform(5, 25))
    fixed_decisions = simulate_fixed_delay(simulate, decisions)
    assert fixed_decisions.hedged.sum() == pytest.approx(decisions.hedged.sum(), abs=1)
    latencies_by_hedged = fixed_decisions.first_latency.groupby(fixed_decisions.hedged)
    assert latencies_by_hedged.max()[False] < latencies_by_hedged.min()[True]
