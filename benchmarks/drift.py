"""Drift detection: throughput, false alarms and detection delay of trimtab, ADWIN and Evidently, with defaults."""

import json
import subprocess
import sys
import time
from pathlib import Path
from timeit import repeat
from typing import NamedTuple

import numpy as np
import pandas as pd
from river.drift import ADWIN
from scipy.signal import lfilter
from support import traffic

from benchmarks.common import START_TIMESTAMP, generate_workload, get_feature_names, print_header, print_row
from trimtab.detection.observations import TrafficWindow
from trimtab.monitor.intake import encode_predictions

REFERENCE_ROW_COUNT = 4_000
STEADY_ROW_COUNT = 30_000
SHIFTED_ROW_COUNT = 3_000
SHIFT_START_ROW = REFERENCE_ROW_COUNT + STEADY_ROW_COUNT
ROW_COUNT = SHIFT_START_ROW + SHIFTED_ROW_COUNT
BLOCK_ROW_COUNT = 50
WINDOW_ROW_COUNT = 1_000  # Evidently evaluates batches.
FEATURE_COUNT = 8
SEED_COUNT = 3
STREAM_SHAPE = (ROW_COUNT, FEATURE_COUNT)
STREAM_GENERATORS = frozendict(
    {
        "Independent": lambda rng: rng.normal(size=STREAM_SHAPE),
        "Autocorrelated (0.98)": lambda rng: lfilter(
            [np.sqrt(1 - 0.98**2)], [1, -0.98], rng.normal(size=STREAM_SHAPE), axis=0
        ),
        "Heavy-tailed (t, 2 degrees)": lambda rng: rng.standard_t(2, STREAM_SHAPE),
    }
)
MEAN_SHIFTS = (0.5, 1, 3)  # Added to the first three features from SHIFT_START_ROW.
EVIDENTLY_PYTHON = Path(sys.prefix).parent / "evidently" / "bin" / "python"
EVIDENTLY_SCRIPT = Path(__file__).with_name("evidently_peer.py")


class Alarm(NamedTuple):
    row_count: int  # The number of rows that the tool had read.
    features: set[str]


def collect_trimtab_alarms(frame):
    log = frame.assign(
        id=frame.index.astype(str), timestamp=START_TIMESTAMP + frame.index / 20, prediction=0.5, label=0.5
    )
    harness = traffic.MonitorHarness.from_reference(log[:REFERENCE_ROW_COUNT])
    alarms, previous_features = [], set()
    for start in range(REFERENCE_ROW_COUNT, ROW_COUNT, BLOCK_ROW_COUNT):
        end = start + BLOCK_ROW_COUNT
        harness.run_traffic(log[start:end], label_delay_seconds=None)
        # A feature that shifts later is added to the open alert, so each newly named feature counts as an alarm.
        alerts = harness.monitor.state.alerts.get_firing_alerts("feature_drift")
        features = {cause.feature for alert in alerts for cause in alert.causes}
        if new_features := features - previous_features:
            alarms.append(Alarm(end, new_features))
        previous_features = features
    return alarms


def collect_adwin_alarms(frame):
    alarms = []
    for name in frame:
        detector = ADWIN()
        for row_index, value in enumerate(frame[name].tolist()):
            detector.update(value)
            if detector.drift_detected and row_index >= REFERENCE_ROW_COUNT:
                alarms.append(Alarm(row_index + 1, {name}))
    return sorted(alarms, key=lambda alarm: alarm.row_count)


def collect_evidently_alarms(frame):
    command = [EVIDENTLY_PYTHON, "-W", "ignore", EVIDENTLY_SCRIPT, str(REFERENCE_ROW_COUNT), str(WINDOW_ROW_COUNT)]
    output = subprocess.check_output(command, input=frame.to_csv(index=False), text=True)
    return [Alarm(end_row, set(columns)) for end_row, columns in json.loads(output)]


def compute_delay_rows(alarms, feature):
    """Return the number of rows from the shift to the first alarm that names `feature`, or infinity."""
    for alarm in alarms:
        if alarm.row_count > SHIFT_START_ROW and feature in alarm.features:
            return alarm.row_count - SHIFT_START_ROW
    return np.inf


def measure_detection(generate_stream, collect_alarms):
    """Return the false alarm count over all seeds, and the median delay in rows for each of MEAN_SHIFTS."""
    false_alarm_count, delays = 0, []
    for seed in range(SEED_COUNT):
        frame = pd.DataFrame(generate_stream(np.random.default_rng(seed))).add_prefix("x")
        frame.iloc[SHIFT_START_ROW:, : len(MEAN_SHIFTS)] += MEAN_SHIFTS
        alarms = collect_alarms(frame)
        false_alarm_count += sum(alarm.row_count <= SHIFT_START_ROW for alarm in alarms)
        delays.append([compute_delay_rows(alarms, f"x{index}") for index in range(len(MEAN_SHIFTS))])
    return false_alarm_count, np.median(delays, axis=0)


def measure_throughput():
    """Return the rows per CPU-second of trimtab and of ADWIN, on 12 features.

    trimtab also checks data quality and correlations.
    """
    state = traffic.MonitorHarness.from_reference(generate_workload(REFERENCE_ROW_COUNT)).monitor.state
    log = generate_workload(100 * WINDOW_ROW_COUNT, seed=1)
    rows, _ = encode_predictions(state, traffic.build_predictions(log))
    context = state.get_context()
    columns = [log[name].tolist() for name in get_feature_names(log)]

    def run_trimtab():
        for start in range(0, len(log), WINDOW_ROW_COUNT):
            window = TrafficWindow(
                context=context,
                rows=rows[start : start + WINDOW_ROW_COUNT],
                alerts=state.alerts,
                has_final_reference=True,
                reports_drift=True,
            )
            state.detectors.features.evaluate_observation(window)

    def run_adwin():
        for column in columns:
            update_detector = ADWIN().update
            for value in column:
                update_detector(value)

    jobs = (run_trimtab, run_adwin)
    return [len(log) / min(repeat(job, timer=time.process_time, repeat=5, number=1)) for job in jobs]


def main():
    trimtab_rate, adwin_rate = measure_throughput()
    print_header("Rows per CPU-second", "ADWIN on each feature", "Ratio")
    print_row(f"{trimtab_rate:,.0f}", f"{adwin_rate:,.0f}", f"{trimtab_rate / adwin_rate:.1f}x")
    print()
    tools = {"trimtab": collect_trimtab_alarms, "ADWIN": collect_adwin_alarms, "Evidently": collect_evidently_alarms}
    delay_titles = [f"Rows to find a shift of {shift}" for shift in MEAN_SHIFTS]
    print_header("Stream", "Tool", f"False alarms in {SEED_COUNT * STEADY_ROW_COUNT:,} rows", *delay_titles)
    for stream_name, generate_stream in STREAM_GENERATORS.items():
        for tool_name, collect_alarms in tools.items():
            false_alarm_count, delays = measure_detection(generate_stream, collect_alarms)
            delay_cells = ["missed" if np.isinf(delay) else f"{delay:.0f}" for delay in delays]
            print_row(stream_name, tool_name, false_alarm_count, *delay_cells)
