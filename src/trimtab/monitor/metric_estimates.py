"""Collect what the estimates of a window need from the join and from each version."""

import numpy as np
from msgspec.structs import replace

from trimtab.calibration.context import ModelContext
from trimtab.monitor.state import MonitorState
from trimtab.monitor.version import ModelVersion
from trimtab.quality.metrics.estimation.estimator import LabelHistory
from trimtab.quality.metrics.window import KEYS_PER_WINDOW, MetricWindow
from trimtab.streams.rows import Rows, create_empty_rows, sample_evenly

_MIN_SAMPLE_ROW_COUNT, _MAX_SAMPLE_ROW_COUNT = 500, 5_000
_MAX_SAMPLE_PROBABILITY_COUNT = 100_000  # Rows times classes.
_LABEL_DELAYS_UNTIL_COMPLETE = 2  # A window this many mean label delays old has most of the labels that it will get.


def estimate_closed_window(state: MonitorState, context: ModelContext) -> None:
    """Estimate the metrics of the last window, which has just closed."""
    estimator, (*earlier_windows, window) = state.metric_estimator, state.metrics.windows
    if estimator.consume_token(window.end):
        labeled_before = window.end - _LABEL_DELAYS_UNTIL_COMPLETE * (state.metrics.label_delay_seconds or 0)
        estimator.evaluate_estimates(context, earlier_windows, labeled_before)
        histories = {name: _build_label_history(state, version) for name, version in state.versions.items()}
        estimator.estimate_window(context, window, _sample_unlabeled_rows(state, window), histories)


def _build_label_history(state: MonitorState, version: ModelVersion) -> LabelHistory:
    """The calibration set holds the latest labels. The reference adds older ones, if its errors are this version's."""
    live_rows, reference_rows = version.calibrator.labeled.rows, state.reference.labeled.rows
    if version.is_baseline_version and len(reference_rows):
        live_rows = live_rows[live_rows.sequence_number > 0]
        reference_rows = reference_rows[~np.isin(reference_rows.key, live_rows.key)]
    else:
        reference_rows = create_empty_rows()
    if len(live_rows):
        weights = version.calibrator.compute_weights(live_rows)
        live_rows = replace(live_rows, weight=weights / weights.mean())
    return LabelHistory(version.number, replace(reference_rows, weight=np.ones(len(reference_rows))), live_rows)


def _sample_unlabeled_rows(state: MonitorState, window: MetricWindow) -> Rows:
    """Return the pending predictions of the last `window` that have the lowest keys, weighted to represent them all."""
    runs = state.label_join.pending_predictions.runs + state.label_join.held_predictions.runs
    indices = [np.flatnonzero(run.is_live & (run.rows.metrics_key >= window.index * KEYS_PER_WINDOW)) for run in runs]
    keys = np.concatenate([np.empty(0, np.uint64), *[run.rows.key[i] for run, i in zip(runs, indices, strict=True)]])
    if not len(keys):
        return create_empty_rows()
    affordable_count = _MAX_SAMPLE_PROBABILITY_COUNT // max(len(state.schema.classes), 1)
    sample_count = min(max(affordable_count, _MIN_SAMPLE_ROW_COUNT), _MAX_SAMPLE_ROW_COUNT, len(keys))
    max_key = np.partition(keys, sample_count - 1)[sample_count - 1]
    rows = Rows.concat([run.rows[i[run.rows.key[i] <= max_key]] for run, i in zip(runs, indices, strict=True)])
    rows = rows[rows.key.argsort(kind="stable")][sample_evenly(len(rows), sample_count)]  # Keys may repeat.
    return replace(rows, weight=rows.weight * (len(keys) / sample_count))
