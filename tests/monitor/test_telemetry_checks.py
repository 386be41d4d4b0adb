"""Dead letters, guard drops and stale policies raise `telemetry` when they stay above 1% of events."""

import numpy as np
import pytest
from support.traffic import MonitorHarness, build_predictions, make_reference, make_regression_log

from trimtab.detection.sustained_share import SustainedShare
from trimtab.monitor import Monitor
from trimtab.protocol.blocks import Block, Origin, ServedVerdicts, SkippedRecords
from trimtab.protocol.events import build_text_column
from trimtab.protocol.verdict import REASON_CODES, Reason
from trimtab.replay import external_sort
from trimtab.settings import Settings


def build_skipped_records(record_count, is_tombstone=False):
    zeros = np.zeros(record_count, np.uint16)
    origin = Origin(partition=zeros, offset=zeros, row=zeros, kafka_timestamp=zeros, topic=zeros, topics=("t",))
    return [SkippedRecords(np.full(record_count, is_tombstone), origin)]


def list_causes(harness):
    return [problem.cause for problem in harness.monitor.get_status().problems]


def list_firing_batches(share_by_batch, events_per_batch, batch_seconds):
    rng, detector, firing_indices = np.random.default_rng(0), SustainedShare(), []
    for index, share in enumerate(share_by_batch):
        detector.add_events(int(rng.binomial(events_per_batch, share)), events_per_batch, batch_seconds)
        firing_indices += [index] if detector.sustained else []
    return firing_indices


@pytest.mark.parametrize(("events_per_batch", "batch_seconds"), [(1_000, 0.1), (10, 1), (1, 10), (1, 600)])
def test_share_fires_only_while_it_stays_above_the_limit(events_per_batch, batch_seconds):
    assert not list_firing_batches([0.003] * 20_000, events_per_batch, batch_seconds)
    share = 0.05 if batch_seconds < 600 else 0.5
    firing_indices = list_firing_batches([0] * 100 + [share] * 2_000 + [0] * 5_000, events_per_batch, batch_seconds)
    assert 100 < firing_indices[0] < 800
    assert firing_indices == list(range(firing_indices[0], firing_indices[-1] + 1))
    assert 2_099 <= firing_indices[-1] < 6_000


def test_short_burst_fires_only_if_it_is_large():
    assert not list_firing_batches([0.001] * 100 + [1] * 5 + [0.001] * 1_000, 100, 1)
    assert list_firing_batches([0.001] * 100 + [1] * 12 + [0.001] * 1_000, 100, 1)


@pytest.mark.parametrize(
    ("block_fields", "expected_causes"),
    [
        ({"skipped": build_skipped_records(5)}, ["dead_letters"]),
        ({"dropped": 5}, ["guard_drops"]),
        ({"skipped": build_skipped_records(50, is_tombstone=True), "dropped": 1}, []),
    ],
)
def test_discarded_events_fire_and_resolve(block_fields, expected_causes):
    harness, frame = MonitorHarness.from_reference(), make_regression_log(3_400, rate=4)
    for start in range(0, 1_000, 200):
        block = Block(1, "m", build_predictions(frame[start : start + 200]), **block_fields)
        harness.record_output(harness.monitor.process_block(block))
    assert list_causes(harness) == expected_causes
    assert ["2.4% of recent events" in alert.summary for alert in harness.get_alerts("telemetry")] == [True] * len(
        expected_causes
    )
    harness.run_traffic(frame[1_000:], label_delay_seconds=None)
    assert harness.monitor.get_status().condition == "ok"


def test_problem_ends_after_the_state_was_reset():
    harness, frame = MonitorHarness.from_reference(task="regression"), make_regression_log(1_400, rate=1)
    harness.monitor.process_block(Block(1, "m", build_predictions(frame[:300]), dropped=20))
    harness.monitor = Monitor("m", Settings(exclude_features=["idle"]), harness.monitor.state)
    assert list_causes(harness) == ["guard_drops"]
    assert "reset" in harness.monitor.get_status().notes[0]
    harness.run_traffic(frame[300:], label_delay_seconds=None)
    assert list_causes(harness) == []


def test_replay_spreads_skipped_records_over_its_blocks(monkeypatch, tmp_path):
    monkeypatch.setattr(external_sort, "_EVENTS_PER_BLOCK", 100)
    with (tmp_path / "spill").open("w+b") as spill_file:
        sorter = external_sort.ExternalSorter("m", spill_file)
        sorter.add_block(Block(1, "m", build_predictions(make_regression_log(250)), skipped=build_skipped_records(4)))
        sorter.add_block(Block(1, "m", skipped=build_skipped_records(7)))
        assert [sum(map(len, batch.block.skipped)) for batch in sorter.read_sorted_blocks(1_000)] == [4, 4, 3]


def test_model_with_only_dead_letters_fires_by_elapsed_time():
    harness = MonitorHarness.from_reference()
    for _ in range(7):
        harness.record_output(harness.monitor.process_block(Block(1, "m", skipped=build_skipped_records(3))))
        harness.record_output(harness.monitor.process_tick(10))
    assert harness.monitor.get_status().state.startswith("100.0% of recent events could not be decoded.")


@pytest.mark.parametrize(
    ("stale_version", "tick_seconds", "expected_causes"),
    [("first", 10, ["stale_policy"]), ("none", 10, ["stale_policy"]), ("previous", 10, []), ("first", 0, [])],
)
def test_one_stale_guard_of_twenty_fires_except_on_a_backlog(stale_version, tick_seconds, expected_causes):
    harness = MonitorHarness.from_reference(make_reference(row_count=600))
    monitor, frame, versions = harness.monitor, make_regression_log(2_000, rate=6), []
    for start in range(0, len(frame), 60):
        predictions = build_predictions(frame[start : start + 60])
        predictions.version = build_text_column(["v1"] * len(predictions))
        served = predictions.served = ServedVerdicts.create_empty(len(predictions))
        versions.append(monitor.get_policy().policy.version)
        served.reason[:], served.policy_version[:] = REASON_CODES[Reason.TRUSTED], versions[-1]
        served.policy_version[::20] = {"first": versions[0], "none": 0, "previous": versions[-3:][0]}[stale_version]
        monitor.advance_time(tick_seconds)
        monitor.process_block(Block(1, "m", predictions))
    assert len(set(versions)) > 10
    assert list_causes(harness) == expected_causes
