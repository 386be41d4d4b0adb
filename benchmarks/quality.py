"""Model quality beside NannyML and ADWIN: the error of estimates before labels, false alarms and detection delay."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from river.drift import ADWIN
from scipy.stats import gmean
from sklearn.metrics import accuracy_score, f1_score, mean_absolute_error, roc_auc_score, root_mean_squared_error
from support.metric_windows import build_blocks, create_monitor, restore_monitor, run_blocks, select_values

from benchmarks.common import (
    LOG_DIRECTORY,
    START_TIMESTAMP,
    get_feature_names,
    print_header,
    print_row,
    read_log_tables,
)

NANNYML_PYTHON = os.environ.get("NANNYML_PYTHON", Path(sys.prefix).parent / "nannyml" / "bin" / "python")
NANNYML_SCRIPT = Path(__file__).with_name("nannyml_peer.py")
POSITIVE_CLASSES = frozendict(bank="yes", census="yes", elec2="UP", ssd="slow", weather="rain")
REGRESSION_LOGS = ("bikes", "genai", "metro", "sinan")
WINDOW_ROW_COUNT, MAX_WINDOW_COUNT = 2_000, 20
REFERENCE_ROW_COUNT, STEADY_ROW_COUNT, BROKEN_ROW_COUNT = 4_000, 6_000, 2_800
CHUNK_ROW_COUNT = REFERENCE_ROW_COUNT // 10  # NannyML's default is ten chunks of the reference.
ROWS_PER_SECOND = 20
ERROR_RATIOS = (1.5, 3)
CLASS_METRICS = frozendict(
    accuracy=lambda rows: accuracy_score(rows.label, rows.prediction),
    f1=lambda rows: f1_score(rows.label, rows.prediction),
    roc_auc=lambda rows: roc_auc_score(rows.label, rows.p_1),
)
REGRESSION_METRICS = frozendict(
    mae=lambda rows: mean_absolute_error(rows.label, rows.prediction),
    rmse=lambda rows: root_mean_squared_error(rows.label, rows.prediction),
)


class Log(NamedTuple):
    """The classes of a classifier are 0 and 1."""

    name: str
    reference: pd.DataFrame
    live: pd.DataFrame

    @property
    def is_classifier(self):
        return self.name in POSITIVE_CLASSES

    @property
    def metrics(self):
        return CLASS_METRICS if self.is_classifier else REGRESSION_METRICS


def read_log(name):
    reference, predictions, labels = read_log_tables(LOG_DIRECTORY / name)
    frames = []
    for frame in (reference, predictions.merge(labels[["id", "label"]], on="id")):
        if positive_class := POSITIVE_CLASSES.get(name):
            scores = frame[f"p_{positive_class}"]
            frame.drop(columns=frame.filter(regex="^p_").columns, inplace=True)
            frame[["prediction", "label"]] = (frame[["prediction", "label"]] == positive_class).astype(int)
            frame["p_0"], frame["p_1"] = 1 - scores, scores
        frames.append(frame)
    return Log(name, *frames)


def create_log_monitor(log, **settings):
    task = "classification" if log.is_classifier else "regression"
    return create_monitor(log.reference, task=task, label_window="36500d", **settings)


def run_nannyml(peer, log, metric_names, chunk_size):
    """Return the response of benchmarks/nannyml_peer.py, which is the process `peer`."""
    features = [] if log.is_classifier else get_feature_names(log.live)
    columns = [*features, "prediction", "label", *["p_1"] * log.is_classifier]
    reference, analysis = (
        frame[columns].rename(columns={"p_1": "score"}).to_dict("list") for frame in (log.reference, log.live)
    )
    request = {"features": features, "metrics": metric_names, "chunk_size": chunk_size}
    print(json.dumps(request | {"reference": reference, "analysis": analysis}), file=peer.stdin, flush=True)
    return json.loads(peer.stdout.readline())


def measure_estimates(peer, log):
    """Return each method's mean absolute error by metric, and the share of realized values within trimtab's bounds.

    A label arrives one window after its prediction. When a window closes, it has no labels and the previous has all.
    """
    window_count = min(len(log.live) // WINDOW_ROW_COUNT, MAX_WINDOW_COUNT)
    live = log.live[: window_count * WINDOW_ROW_COUNT]
    windows = [live[start : start + WINDOW_ROW_COUNT] for start in range(0, len(live), WINDOW_ROW_COUNT)]
    previous_windows = [log.reference[-WINDOW_ROW_COUNT:], *windows[:-1]]
    realized, previous = (
        np.array([[compute(rows) for rows in frames] for compute in log.metrics.values()])
        for frames in (windows, previous_windows)
    )
    delays = live.timestamp.shift(-WINDOW_ROW_COUNT).fillna(live.timestamp.iloc[-1] + 1) - live.timestamp
    monitor = create_log_monitor(log, metrics_window=WINDOW_ROW_COUNT)
    table = run_blocks(monitor, build_blocks(live, delays, block_count=window_count))
    estimates, lower_bounds, upper_bounds = (
        np.array([select_values(table, metric, column=column) for metric in log.metrics])
        for column in ("estimate", "estimate_lower", "estimate_upper")
    )
    response = run_nannyml(peer, log._replace(live=live), list(log.metrics), WINDOW_ROW_COUNT)
    peer_estimates = np.array([response["estimated"]["value"][metric] for metric in log.metrics])
    errors = [np.abs(values - realized).mean(axis=1) for values in (estimates, peer_estimates, previous)]
    return *errors, ((lower_bounds <= realized) & (realized <= upper_bounds)).mean()


def build_steady_log(log, rng):
    """Shuffle all rows, so that the reference and the live rows have the same distribution."""
    rows = pd.concat([log.reference, log.live]).sample(
        REFERENCE_ROW_COUNT + STEADY_ROW_COUNT + BROKEN_ROW_COUNT, random_state=rng, ignore_index=True
    )
    rows["timestamp"] = START_TIMESTAMP + rows.index / ROWS_PER_SECOND
    return Log(log.name, rows[:REFERENCE_ROW_COUNT], rows[REFERENCE_ROW_COUNT:].reset_index(drop=True))


def multiply_errors(log, ratio, rng):
    """Change the labels after the steady rows, so that the mean absolute error is multiplied by `ratio`."""
    live, is_broken = log.live, log.live.index >= STEADY_ROW_COUNT
    if log.is_classifier:
        error_rate = (live.label != live.prediction).mean()
        is_flipped = is_broken & (rng.random(len(live)) < (ratio - 1) * error_rate / (1 - error_rate))
        labels = np.where(is_flipped, 1 - live.prediction, live.label)
    else:
        labels = np.where(is_broken, live.prediction + ratio * (live.label - live.prediction), live.label)
    return log._replace(live=live.assign(label=labels))


def collect_trimtab_alarms(monitor, rows):
    """Return the number of live rows that had been read at each notification of an incident."""
    outputs = [monitor.process_block(block) for block in build_blocks(rows, label_delay_seconds=0.0, block_count=4)]
    return [
        round((pd.Timestamp(incident.time).timestamp() - START_TIMESTAMP) * ROWS_PER_SECOND) - REFERENCE_ROW_COUNT + 1
        for output in outputs
        for incident in output.incidents
        if incident.state == "firing"
    ]


def collect_adwin_alarms(log):
    """ADWIN reads the absolute errors of the reference, and then those of the live rows."""
    rows, detector, alarms = pd.concat([log.reference, log.live]), ADWIN(), []
    for row_count, error in enumerate((rows.label - rows.prediction).abs().tolist(), 1 - REFERENCE_ROW_COUNT):
        detector.update(error)
        if detector.drift_detected and row_count > 0:
            alarms.append(row_count)
    return alarms


def collect_alarms(peer, log):
    """Return the row counts of each tool's alarms: one list for each of ERROR_RATIOS."""
    rng = np.random.default_rng(0)
    steady_log, alarms_by_tool = build_steady_log(log, rng), {}
    monitor, metric = create_log_monitor(steady_log), next(iter(log.metrics))
    steady_alarms = collect_trimtab_alarms(monitor, steady_log.live[:STEADY_ROW_COUNT])
    for ratio in ERROR_RATIOS:
        broken_log = multiply_errors(steady_log, ratio, rng)
        later_alarms = collect_trimtab_alarms(restore_monitor(monitor), broken_log.live[STEADY_ROW_COUNT:])
        alarms = {"trimtab": steady_alarms + later_alarms, "ADWIN": collect_adwin_alarms(broken_log)}
        for name, result in run_nannyml(peer, broken_log, [metric], CHUNK_ROW_COUNT).items():
            alarms[f"NannyML, {name}"] = ((np.flatnonzero(result["alert"][metric]) + 1) * CHUNK_ROW_COUNT).tolist()
        for tool, row_counts in alarms.items():
            alarms_by_tool.setdefault(tool, []).append(row_counts)
    return alarms_by_tool


def print_estimate_table(peer, logs):
    print_header("Log", "Error / NannyML's", "Error / the previous window's", "Within the 90% bounds")
    for title, is_classifier in (("Classifiers", True), ("Regressions", False)):
        results = []
        for log in (log for log in logs if log.is_classifier == is_classifier):
            errors, peer_errors, previous_errors, coverage = measure_estimates(peer, log)
            results.append((gmean(errors / peer_errors), gmean(errors / previous_errors), coverage))
            print_row(log.name, f"{results[-1][0]:.2f}", f"{results[-1][1]:.2f}", f"{coverage:.0%}")
        peer_ratios, previous_ratios, coverages = zip(*results, strict=True)
        print_row(title, f"{gmean(peer_ratios):.2f}", f"{gmean(previous_ratios):.2f}", f"{np.mean(coverages):.0%}")


def print_detection_table(peer, logs):
    results = [collect_alarms(peer, log) for log in logs]
    titles = [title for ratio in ERROR_RATIOS for title in (f"Detected at {ratio} times", "Median delay in rows")]
    print_header("Tool", f"False alarms in {len(logs) * STEADY_ROW_COUNT:,} rows", *titles)
    for tool in results[0]:
        cells = [sum(row_count <= STEADY_ROW_COUNT for result in results for row_count in result[tool][0])]
        for index in range(len(ERROR_RATIOS)):
            later_alarms = ([row for row in result[tool][index] if row > STEADY_ROW_COUNT] for result in results)
            delays = [alarms[0] - STEADY_ROW_COUNT for alarms in later_alarms if alarms]
            cells += [f"{len(delays)} of {len(logs)}", f"{np.median(delays):,.0f}" if delays else ""]
        print_row(tool, *cells)


def start_nannyml_peer():
    command = [NANNYML_PYTHON, "-W", "ignore", NANNYML_SCRIPT]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def main():
    if not LOG_DIRECTORY.is_dir():
        print(f"No logs in {LOG_DIRECTORY}; set TRIMTAB_LOGS.")
        return
    logs = [read_log(name) for name in (*POSITIVE_CLASSES, *REGRESSION_LOGS)]
    with start_nannyml_peer() as peer:
        print_estimate_table(peer, logs)
        print()
        print_detection_table(peer, logs)
