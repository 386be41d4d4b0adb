from datetime import datetime, timedelta

import numpy as np
import pytest
from msgspec.structs import replace
from support import traffic
from support.traffic import START_TIMESTAMP

from trimtab.guard.local import LocalGuard
from trimtab.monitor.schedule import UpdateSchedule
from trimtab.protocol.blocks import Block, ServedVerdicts
from trimtab.protocol.policy import FeatureNaming


def count_updates(schedule, times):
    update_count = 0
    while len(times):
        events_until_due = schedule.count_events_until_due(times)
        schedule.add_events(times[:events_until_due])
        if events_until_due is None:
            break
        schedule.mark_updated()
        times, update_count = times[events_until_due:], update_count + 1
    return update_count


@pytest.mark.parametrize(("rewind_seconds", "expected"), [(0, 40), (10, 4), (3_600, 40)])
def test_repeated_time_range_triggers_updates_only_by_count(rewind_seconds, expected):
    """Each pass is 20,000 events in 10 s."""
    schedule, times = UpdateSchedule(event_count=10**6), START_TIMESTAMP + np.arange(20_000) / 2_000
    count_updates(schedule, times)
    assert count_updates(schedule, times + 10 - rewind_seconds) == pytest.approx(expected, abs=1)


def process_backlog(frame, has_guard, is_lagging):
    harness = traffic.MonitorHarness.from_reference(traffic.make_reference())
    block = Block(1, "m", traffic.build_predictions(frame), traffic.build_labels(frame))
    if has_guard:
        guard = LocalGuard("m", FeatureNaming(1))
        guard.set_policy(harness.monitor.get_policy())
        guard.check_many(frame.id, frame[["load", "size", "idle", "zone"]], frame.prediction)
        block.predictions.served = ServedVerdicts.concat(
            [drained.predictions.served for drained in guard.drain_blocks()]
        )
    harness.record_output(harness.monitor.process_block(block, is_lagging=is_lagging))
    return harness


def test_backlog_from_guards_takes_fewer_updates_and_detects_the_same_degradation():
    frame = traffic.make_regression_log(12_000, rate=500)
    frame.loc[4_000:, "label"] += 15
    live, lagging = (
        process_backlog(frame, has_guard=True, is_lagging=False),
        process_backlog(frame, has_guard=True, is_lagging=True),
    )
    assert len(lagging.policies) < len(live.policies) / 2
    # The monitor itself computes `uncovered`, so it depends on when the refits happen.
    assert replace(lagging.monitor.state.totals, uncovered=0) == replace(live.monitor.state.totals, uncovered=0)
    (live_event,), (lagging_event,) = live.retrains, lagging.retrains
    assert abs(datetime.fromisoformat(lagging_event.time) - datetime.fromisoformat(live_event.time)) < timedelta(
        seconds=3
    )


def test_backlog_that_needs_shadow_verdicts_gives_the_same_policies():
    frame = traffic.make_regression_log(2_000, rate=500)
    assert (
        process_backlog(frame, has_guard=False, is_lagging=True).policies
        == process_backlog(frame, has_guard=False, is_lagging=False).policies
    )
