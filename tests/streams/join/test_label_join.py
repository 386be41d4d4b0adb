import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import traffic

from trimtab.columnar.hashing import mix_bits
from trimtab.protocol.blocks import Block
from trimtab.status import Totals
from trimtab.streams.join.fingerprints import HashedPredictions
from trimtab.streams.join.join_tables import Outcomes
from trimtab.streams.join.label_join import LabelJoin
from trimtab.streams.rows import Rows

DAY_SECONDS = 86_400


def build_rows(numbers):
    rows = Rows.create_empty(len(numbers))
    rows.key, rows.prediction = mix_bits(np.array(numbers, np.uint64) + 1), np.array(numbers, float)
    rows.time, rows.output_hash = np.zeros(len(numbers)), rows.key
    return rows


def build_outcomes(numbers, value):
    zeros = np.zeros(len(numbers))
    return Outcomes(build_rows(numbers).key, zeros, zeros + value, zeros)


@given(st.lists(st.tuples(st.booleans(), st.lists(st.integers(0, 1_500), min_size=1, max_size=300)), max_size=25))
def test_join_equals_a_dict_join(batches):
    join, joined, predicted, first_labels = LabelJoin(), [], set(), {}
    for batch_index, (is_label, numbers) in enumerate(batches):
        if is_label:
            joined_rows = join.add_labels(build_outcomes(numbers, batch_index), Totals())
            first_labels = dict.fromkeys(numbers, batch_index) | first_labels
        else:
            rows = build_rows(numbers)
            hashed = HashedPredictions(
                np.array(numbers), rows.time, None, {}, key=rows.key, output_hash=rows.key, input_hash=rows.input_hash
            )
            joined_rows = join.add_predictions(build_rows(join.remove_duplicates(hashed).ids), Totals())
            predicted.update(numbers)
        joined += (
            [] if joined_rows is None else zip(joined_rows.prediction.tolist(), joined_rows.label.tolist(), strict=True)
        )
    assert sorted(joined) == sorted((number, first_labels[number]) for number in predicted & first_labels.keys())
    assert (len(join.pending_predictions), len(join.pending_labels)) == (
        len(predicted - first_labels.keys()),
        len(first_labels.keys() - predicted),
    )


def test_join_over_capacity_keeps_an_unbiased_weighted_sample():
    join, totals = LabelJoin(), Totals()
    for start in range(0, 200_000, 1_000):
        join.add_predictions(build_rows(range(start, start + 1_000)), totals)
        join.enforce_capacity(20_000, totals)
        assert len(join.pending_predictions) <= 20_000
    assert totals.predictions_sampled_out == 200_000 - len(join.pending_predictions)
    assert len(join.add_labels(build_outcomes(range(198_000, 200_000), 0), totals)) == 2_000
    late_rows = join.add_labels(build_outcomes(range(100_000), 0), totals)
    assert late_rows.weight.sum() == pytest.approx(100_000, rel=0.05)
    assert np.average(late_rows.prediction, weights=late_rows.weight) == pytest.approx(50_000, rel=0.05)


def test_backlog_on_one_stream_expires_nothing_early():
    monitor, frame = (
        traffic.MonitorHarness.from_reference(label_window="1d").monitor,
        traffic.make_regression_log(1_000, rate=100 / DAY_SECONDS),
    )
    monitor.process_block(Block(1, "m", traffic.build_predictions(frame)))
    for start in range(0, 1_000, 100):
        monitor.process_block(Block(1, "m", labels=traffic.build_labels(frame[start : start + 100], 60)))
    assert (monitor.get_status().labels_joined, monitor.get_status().predictions_expired) == (1_000, 0)


def test_idle_stream_does_not_block_expiry():
    monitor, frame = (
        traffic.MonitorHarness.from_reference(label_window="1d").monitor,
        traffic.make_regression_log(1_000, rate=100 / DAY_SECONDS),
    )
    monitor.process_block(Block(1, "m", traffic.build_predictions(frame[:900]), traffic.build_labels(frame[:50])))
    monitor.process_tick(3_600)
    monitor.process_block(Block(1, "m", traffic.build_predictions(frame[900:])))
    assert monitor.get_status().waiting_predictions == pytest.approx(100, abs=30)


@pytest.mark.parametrize("timestamp", [0.0, 4_070_908_800.0])
def test_one_outlying_timestamp_expires_nothing(timestamp):
    frame = traffic.make_regression_log(2_000)
    times = frame.timestamp.copy()
    times[700] = timestamp
    monitor = traffic.MonitorHarness.from_reference().monitor
    monitor.process_block(
        Block(1, "m", traffic.build_predictions(frame.assign(timestamp=times)), traffic.build_labels(frame[:100], 30))
    )
    monitor.process_block(Block(1, "m", labels=traffic.build_labels(frame.assign(timestamp=times)[100:], 30)))
    status = monitor.get_status()
    assert (status.suspect_timestamps, status.labels_joined, status.predictions_expired) == (2, 2_000, 0)
