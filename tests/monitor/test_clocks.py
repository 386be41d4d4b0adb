"""Invalid timestamps, and hosts whose clocks are wrong."""

import json

import numpy as np
import pytest
from support.traffic import START_TIMESTAMP, MonitorHarness, build_labels, build_predictions, make_regression_log

from trimtab.cli.main import main
from trimtab.detection.pauses import PauseHistory
from trimtab.protocol.blocks import Block, decode_block, encode_block
from trimtab.streams.clock import MIN_TIMESTAMP, StreamClock

DAY_SECONDS = 86_400
BLOCK_SIZE = 100
LABEL_DELAY_BLOCKS = 8


def send_block(harness, block):
    """Pass `block` through its Kafka encoding."""
    for message in encode_block(block):
        harness.record_output(harness.monitor.process_block(decode_block(message)))


def send_skewed_traffic(frame, prediction_skews, label_skews):
    """Each label arrives LABEL_DELAY_BLOCKS after its prediction. The skews are in seconds, one for each row."""
    harness = MonitorHarness.from_reference(label_window="1h", adapt=False)
    delay_rows = LABEL_DELAY_BLOCKS * BLOCK_SIZE
    predictions = build_predictions(frame.assign(timestamp=frame.timestamp + prediction_skews))
    labels = build_labels(frame, frame.timestamp[delay_rows] - frame.timestamp[0] + label_skews)
    for start in range(0, len(frame) + delay_rows, BLOCK_SIZE):
        due_labels = labels[start - delay_rows :][:BLOCK_SIZE] if start >= delay_rows else None
        send_block(harness, Block(1, "m", predictions[start : start + BLOCK_SIZE] or None, due_labels))
    return harness


@pytest.mark.parametrize("timestamp", [MIN_TIMESTAMP + 60, 2.55e11, 1.78e12, np.nan, -np.inf])
@pytest.mark.parametrize("invalid_rows", [slice(0, 1), slice(150, 151), slice(280, 300)])
def test_invalid_timestamps_are_suspect_and_their_block_counts(timestamp, invalid_rows):
    harness, frame = MonitorHarness.from_reference(), make_regression_log(300)
    predictions = build_predictions(frame)
    predictions.time = predictions.time.copy()
    predictions.time[invalid_rows] = timestamp
    send_block(harness, Block(1, "m", predictions, build_labels(frame)))
    status = harness.monitor.get_status()
    assert (status.predictions, status.labels_joined) == (300, 300)
    assert status.suspect_timestamps == len(frame[invalid_rows])
    assert status.time.startswith("2026-05-28T20:26")


def test_replay_counts_a_row_from_year_1_as_suspect(tmp_path):
    frame = make_regression_log(300).astype({"timestamp": str})
    frame.loc[150, "timestamp"] = "0001-01-01T00:00:00Z"
    frame.to_csv(tmp_path / "log.csv", index=False)
    main(["replay", f"--predictions={tmp_path / 'log.csv'}", f"--out={tmp_path}"])
    status = json.loads((tmp_path / "status.json").read_text())
    assert (status["predictions"], status["labels_joined"], status["suspect_timestamps"]) == (300, 300, 2)


def test_model_whose_only_clock_is_beyond_year_9999_is_monitored_by_elapsed_time():
    harness, frame = MonitorHarness.from_reference(), make_regression_log(2_400)
    frame["timestamp"] += 2.55e11 - START_TIMESTAMP
    frame.loc[1_600:, "label"] += 30
    for start in range(0, len(frame), BLOCK_SIZE):
        rows = frame[start : start + BLOCK_SIZE]
        harness.record_output(harness.monitor.advance_time(5))
        send_block(harness, Block(1, "m", build_predictions(rows), build_labels(rows)))
    status = harness.monitor.get_status()
    assert (status.labels_joined, status.suspect_timestamps) == (2_400, 4_800)
    assert harness.get_alerts("performance")


@pytest.mark.parametrize("skew_days", [30, -30, 2, -2])
@pytest.mark.parametrize("first_block", [0, 3, None], ids=["first_guard", "last_guard", "one_topic"])
def test_skewed_host_expires_nothing_and_does_not_delay_no_traffic(skew_days, first_block):
    frame, rng = make_regression_log(1_600), np.random.default_rng(0)
    if first_block is None:
        is_skewed = rng.random((2, len(frame))) < 0.25
    else:
        is_skewed = frame.index.to_numpy() // BLOCK_SIZE % 4 == [[first_block], [(first_block + 1) % 4]]
    harness = send_skewed_traffic(frame, *(is_skewed * skew_days * DAY_SECONDS))
    status = harness.monitor.get_status()
    assert (status.labels_joined, status.predictions_expired, status.labels_expired) == (1_600, 0, 0)
    harness.record_output(harness.monitor.process_tick(290))
    assert not harness.get_alerts()
    harness.record_output(harness.monitor.process_tick(20))
    assert [alert.kind for alert in harness.get_alerts()] == ["no_traffic"]


@pytest.mark.parametrize("skew_days", [30, -30])
def test_rows_still_expire_on_time_beside_a_skewed_host(skew_days):
    harness, frame = MonitorHarness.from_reference(label_window="10m", adapt=False), make_regression_log(2_000, rate=1)
    frame["timestamp"] += (frame.index % 4 == 0) * skew_days * DAY_SECONDS
    for start in range(0, len(frame), BLOCK_SIZE):
        rows = frame[start : start + BLOCK_SIZE]
        send_block(harness, Block(1, "m", build_predictions(rows), build_labels(rows[rows.index % 10 < 5])))
    assert harness.monitor.get_status().waiting_predictions == pytest.approx(300, abs=40)


@pytest.mark.parametrize("seed", range(5))
def test_skewed_timestamps_get_the_time_of_their_neighbors(seed):
    rng, clock = np.random.default_rng(seed), StreamClock()
    true_times = START_TIMESTAMP + rng.exponential(1, 4_000).cumsum()
    skews = rng.choice([0, 30, -400], 4_000, p=[0.7, 0.2, 0.1]) * DAY_SECONDS
    batches = np.split(true_times + skews, np.sort(rng.choice(np.arange(1, 4_000), 300, replace=False)))
    errors = (np.concatenate([clock.add_timestamps(batch) for batch in batches]) - true_times)[100:]
    assert (errors[skews[100:] == 0] == 0).all()
    assert np.abs(errors).max() < 20


def test_pauses_in_an_ordered_stream_are_kept_and_a_reset_clock_takes_over():
    clock = StreamClock()
    times = START_TIMESTAMP + np.arange(3_000.0) + np.arange(3_000) // 100 * 30 * DAY_SECONDS
    np.testing.assert_array_equal(np.concatenate([clock.add_timestamps(batch) for batch in np.split(times, 20)]), times)
    clock, times = StreamClock(), START_TIMESTAMP + np.arange(10_000.0)
    times[3_000:] -= 30 * DAY_SECONDS
    corrected = np.concatenate([clock.add_timestamps(batch) for batch in np.split(times, 100)])
    np.testing.assert_array_equal(corrected[-3_000:], times[-3_000:])
    assert np.diff(corrected[3_000:3_500]).min() == 1


@pytest.mark.parametrize("skew_seconds", [3_600, -3_600, 2 * DAY_SECONDS])
def test_nightly_pause_is_learned_beside_a_skewed_host(skew_seconds):
    pauses, times = PauseHistory(), np.arange(0, 4 * DAY_SECONDS, 30.0)
    times = times[times % DAY_SECONDS < 16 * 3_600]
    for batch in np.split(times + (np.arange(len(times)) % 4 == 1) * skew_seconds, len(times) // 8):
        pauses.add_timestamps(np.sort(batch))
    assert pauses.get_timeout_seconds(includes_longest=False) == pytest.approx(16 * 3_600, rel=0.15)
