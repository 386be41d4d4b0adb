"""`default_label`: the outcome of a prediction that gets no label within `label_window`.

The labels that do arrive are held until their own `label_window` ends. Otherwise every rate would be computed from
positives that have arrived, and without the negatives of the same time.
"""

import numpy as np
from msgspec.structs import replace

from trimtab.calibration.context import ModelContext
from trimtab.columnar.column import Column
from trimtab.columnar.table import Array
from trimtab.columnar.values import to_class_name, to_number
from trimtab.monitor.intake import encode_labels, learn_from_labeled_rows
from trimtab.monitor.state import MonitorState
from trimtab.settings import parse_duration
from trimtab.streams.rows import Rows
from trimtab.streams.schema import Schema

_RELEASES_PER_LABEL_WINDOW = 20
_MAX_RELEASE_INTERVAL_SECONDS = 60.0


def release_mature_rows(state: MonitorState, watermark: float) -> None:
    """Pass on the predictions whose `label_window` ended before `watermark`, each with its label or the default.

    Only a later label shows that labels were still arriving at the end of a window, so the rows wait for one.
    """
    join, window_seconds = state.label_join, parse_duration(state.settings.label_window)
    if outage := state.alerts.get_state("labels_missing", None):
        join.outages.add_period(outage.started_at, state.schedule.now)
        return
    if (last_join_time := state.join_pauses.last_timestamp) is None or not (context := state.get_context()):
        return
    watermark = min(watermark, last_join_time)
    interval_seconds = min(window_seconds / _RELEASES_PER_LABEL_WINDOW, _MAX_RELEASE_INTERVAL_SECONDS)
    if abs(watermark - state.expired_at) <= interval_seconds:
        return
    state.expired_at, cutoff = watermark, watermark - window_seconds
    if rows := join.pop_mature_rows(cutoff):
        is_unlabeled = np.isnan(rows.label)
        rows.label, is_dropped = _fill_default_labels(state, context, rows)
        state.totals.predictions_expired += int((is_dropped & is_unlabeled).sum())
        state.totals.labels_defaulted += int((~is_dropped & is_unlabeled).sum())
        join.mark_defaulted(rows[is_unlabeled], watermark)
        rows.labeled_at = np.full(len(rows), state.schedule.now)
        if not is_dropped.all():
            learn_from_labeled_rows(state, rows[~is_dropped])
    join.expire_rows(cutoff, state.totals)


def get_released_labels(state: MonitorState, schema: Schema, rows: Rows) -> Array:
    """Return the labels with which `release_mature_rows` has passed on `rows`, or NaN where it has not.

    `rows` are a copy of the monitor's predictions with the labels that arrived, and are encoded by `schema`.
    """
    if state.settings.default_label is None or not (context := state.get_context()):
        return rows.label
    labels, is_dropped = _fill_default_labels(state, replace(context, schema=schema), rows)
    is_mature = rows.time < state.expired_at - parse_duration(state.settings.label_window)
    return np.where(is_mature & ~is_dropped, labels, np.nan)


def _fill_default_labels(state: MonitorState, context: ModelContext, rows: Rows) -> tuple[Array, Array]:
    """Return the labels of the mature `rows`, and a mask of those that must not be used."""
    if describe_invalid_default(state):
        return rows.label, np.ones(len(rows), bool)
    join, is_unlabeled = state.label_join, np.isnan(rows.label)
    default = state.schema.decode_outcomes(encode_labels(state, Column.from_outcomes([state.settings.default_label])))
    # Rows are dropped by their time, and never by their label, so that those that remain are unbiased.
    is_dropped = join.outages.contains_times(rows.time + max(join.median_delay_seconds or 0, 0))
    is_dropped |= is_unlabeled & context.find_unobserved_rows(rows)
    return np.where(is_unlabeled, context.schema.encode_outcomes(default), rows.label), is_dropped


def describe_invalid_default(state: MonitorState) -> str | None:
    """Return a note if `default_label` cannot be an outcome of this model, as after a typing error."""
    default_label, context, classes = state.settings.default_label, state.get_context(), state.schema.classes
    if default_label is None or context is None or state.task_inference.awaits_labels:
        return None
    if not context.task.has_classes:
        problem = "a number" if np.isnan(to_number(default_label)) else None
    else:
        is_known = (to_class_name(default_label) or "").casefold() in map(str.casefold, classes)
        problem = None if is_known or len(classes) < 2 else f"one of the classes ({', '.join(classes[:10])})"
    return problem and f"No label is used, because default_label is {default_label!r}, which is not {problem}."
