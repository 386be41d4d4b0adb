"""The benchmarks' synthetic workload, the logs of frozen models, and Markdown table output."""

import os
from pathlib import Path

import numpy as np
import pandas as pd

START_TIMESTAMP = 1_780_000_000.0
LOG_DIRECTORY = Path(os.environ.get("TRIMTAB_LOGS", "../shared/logs"))


def generate_workload(row_count, feature_count=12, rate=1_000.0, seed=0):
    """Return a labeled regression log with `rate` rows a second. Its errors depend on two of its features."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(row_count, feature_count)).round(5)
    frame = pd.DataFrame(features, columns=[f"f{index}" for index in range(feature_count)])
    predictions = (100 + 10 * features[:, 0] + 5 * features[:, 1]).round(4)
    labels = (predictions + np.sin(2 * features[:, 3]) + rng.normal(0, np.exp(0.5 * features[:, 2]))).round(4)
    ids = f"s{seed}-" + pd.Series(range(row_count)).astype(str)
    timestamps = START_TIMESTAMP + np.arange(row_count) / rate
    return frame.assign(id=ids, timestamp=timestamps, prediction=predictions, label=labels)


def read_log_tables(directory):
    """Return a log's reference, predictions and labels, with their timestamps in Unix seconds."""
    tables = [pd.read_csv(directory / f"{stem}.csv.gz") for stem in ("reference", "predictions", "labels")]
    for table in tables:
        table["timestamp"] = (pd.to_datetime(table.timestamp) - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
    return tables


def get_feature_names(frame):
    return [name for name in frame if name not in ("id", "timestamp", "prediction", "label")]


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles):
    print_row(*titles)
    print_row(*["---"] * len(titles))
