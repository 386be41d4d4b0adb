"""Run a log through a monitor, and compute the expected metrics with scikit-learn."""

from functools import partial

import numpy as np
import pandas as pd
from msgspec.structs import asdict
from sklearn import metrics

from support.traffic import MonitorHarness, build_labels, build_predictions
from trimtab.agents.checkpoint import ModelCheckpoint, decode_checkpoint, encode_checkpoint
from trimtab.monitor import Monitor
from trimtab.protocol.blocks import Block
from trimtab.quality.metrics.records import MetricRecord, build_records
from trimtab.streams.applied_offsets import AppliedOffsets

# Each takes the labels, the predictions and `sample_weight`.
REGRESSION_REFERENCES = {
    "mae": metrics.mean_absolute_error,
    "rmse": metrics.root_mean_squared_error,
    "bias": lambda labels, predictions, sample_weight: np.average(predictions - labels, weights=sample_weight),
    "wape": lambda labels, predictions, sample_weight: (
        metrics.mean_absolute_error(labels, predictions, sample_weight=sample_weight)
        / np.average(np.abs(labels), weights=sample_weight)
    ),
    "r2": metrics.r2_score,
}
# The function of one class against the rest, and whether it takes the class's probability.
CLASS_REFERENCES = {
    "accuracy": (metrics.accuracy_score, False),
    "precision": (partial(metrics.precision_score, zero_division=np.nan), False),
    "recall": (partial(metrics.recall_score, zero_division=np.nan), False),
    "f1": (partial(metrics.f1_score, zero_division=np.nan), False),
    "roc_auc": (metrics.roc_auc_score, True),
    "average_precision": (metrics.average_precision_score, True),
    "brier": (metrics.brier_score_loss, True),
}


def compute_class_metric(metric, rows, class_name, weights=None):
    function, takes_scores = CLASS_REFERENCES[metric]
    predictions = rows[f"p_{class_name}"] if takes_scores else rows.prediction == class_name
    return function(rows.label == class_name, predictions, sample_weight=weights)


def create_monitor(reference=None, **settings):
    return MonitorHarness.from_reference(reference, **settings).monitor


def restore_monitor(monitor):
    """Return a new monitor from a checkpoint of `monitor`."""
    chunks = {}
    root_chunk_names = encode_checkpoint(ModelCheckpoint(monitor.state, AppliedOffsets()), chunks)
    return Monitor("m", monitor.state.settings, decode_checkpoint(root_chunk_names, chunks.__getitem__).state)


def build_blocks(frame, label_delay_seconds=10.0, block_count=1):
    """Cut the events into blocks of equal duration. A row with a missing `label` gets no label event."""
    labels = frame[frame.label.notna()].assign(timestamp=lambda rows: rows.timestamp + label_delay_seconds)
    labels = labels.sort_values("timestamp", kind="stable")
    times = pd.concat([frame.timestamp, labels.timestamp])
    edges = np.linspace(times.min(), times.max() + 1e-3, block_count + 1)
    for index in range(block_count):
        predictions, outcomes = (
            table[table.timestamp.between(edges[index], edges[index + 1], "left")] for table in (frame, labels)
        )
        yield Block(1, "m", build_predictions(predictions), labels=build_labels(outcomes))


def build_table(monitor, windows):
    """Return the rows of metrics.csv for `windows`."""
    records = [asdict(record) for window in windows for record in build_records(monitor.state.get_context(), window)]
    table = pd.DataFrame(records, columns=MetricRecord.__struct_fields__)
    return table.astype(dict.fromkeys(("value", "estimate", "estimate_lower", "estimate_upper"), float))


def run_blocks(monitor, blocks):
    """Return the rows of metrics.csv after `blocks`."""
    windows = [window for block in blocks for window in monitor.process_block(block).metric_windows]
    return build_table(monitor, windows + monitor.release_metric_windows())


def select_values(table, metric, slice_name="", column="value"):
    return table.loc[(table.metric == metric) & (table.slice == slice_name), column].tolist()
