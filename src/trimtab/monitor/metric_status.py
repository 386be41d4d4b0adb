"""Build the metrics of a model's status record."""

from math import isnan

import numpy as np

from trimtab.calibration.context import ModelContext
from trimtab.columnar.values import to_class_name
from trimtab.monitor.active_versions import get_primary_version
from trimtab.monitor.state import MonitorState
from trimtab.quality.metrics.registry import METRICS_BY_TASK
from trimtab.quality.metrics.slices import WindowPart, compute_slice_table
from trimtab.quality.metrics.tracker import MAX_RECENT_WINDOW_COUNT, RECENT_LABEL_COUNT
from trimtab.quality.metrics.window import MAX_SEGMENT_COUNT
from trimtab.status import EstimatedMetrics, RecentMetrics, SliceMetrics
from trimtab.streams.clock import format_timestamp

MAX_STATUS_CLASS_COUNT = 20
_MAX_OTHER_SLICE_COUNT = 3 + MAX_SEGMENT_COUNT + 1  # All traffic, the two verdicts, and one window's segments.


def build_recent_metrics(state: MonitorState, context: ModelContext, version_name: str | None) -> RecentMetrics | None:
    """Merge the latest windows with labels for one version, or for all if `version_name` is None."""
    state.metrics.flush_labels(context)
    if not (parts := _select_recent_parts(state, version_name)):
        return None
    table = compute_slice_table(context, parts, state.metrics.resolve_positive_class(context, state.reference))
    first_class_index = len(table.names) - table.class_count
    by_label_count = np.argsort(-table.label_counts, kind="stable")
    indices = [
        *by_label_count[by_label_count < first_class_index][:_MAX_OTHER_SLICE_COUNT].tolist(),
        *by_label_count[by_label_count >= first_class_index][:MAX_STATUS_CLASS_COUNT].tolist(),
    ]
    slices = {}
    for index in sorted(indices):
        if table.label_counts[index] or (index >= first_class_index and table.row_counts[index]):
            values = zip(METRICS_BY_TASK[context.task_name].metrics, table.values[index].tolist(), strict=True)
            slices[table.names[index]] = SliceMetrics(
                row_count=int(table.row_counts[index]),
                label_count=int(table.label_counts[index]),
                values={name: value for name, value in values if not isnan(value)},
            )
    start, end = min(window.start for window, _ in parts), max(window.end for window, _ in parts)
    return RecentMetrics(format_timestamp(start), format_timestamp(end), slices)


def _select_recent_parts(state: MonitorState, version_name: str | None) -> list[WindowPart]:
    """Return the parts of the latest windows that together have RECENT_LABEL_COUNT labels, oldest first."""
    parts: list[WindowPart] = []
    label_count = window_count = 0
    for window in reversed(state.metrics.windows):
        versions = [version for name, version in window.versions.items() if version_name in (None, name)]
        if window_label_count := sum(version.label_count for version in versions):
            parts += [(window, version) for version in versions]
            label_count, window_count = label_count + window_label_count, window_count + 1
            if label_count >= RECENT_LABEL_COUNT or window_count >= MAX_RECENT_WINDOW_COUNT:
                break
    return parts[::-1]


def build_estimated_metrics(state: MonitorState, version_name: str) -> EstimatedMetrics | None:
    for window in reversed(state.metrics.windows):
        if estimates := window.estimates.get(version_name):
            return EstimatedMetrics(
                format_timestamp(window.start), format_timestamp(window.end), estimates.get_slice(0)
            )
    return None


def describe_metric_problems(state: MonitorState, positive_class: str | None) -> list[str]:
    """Return a note for labels that no metric includes, and for each setting of the metrics that has no effect."""
    notes, configured_class = [], to_class_name(state.settings.positive_class)
    if late_label_count := state.metrics.late_label_count:
        notes.append(
            f"{late_label_count:,} labels count in no metric, because their window had been evicted. "
            "A longer metrics_window keeps windows for longer."
        )
    if configured_class and positive_class and configured_class.casefold() != positive_class.casefold():
        notes.append(f"positive_class is {configured_class!r}, which is not a class, so {positive_class!r} is used.")
    if primary := get_primary_version(state):
        notes += [
            f"The objective {name} has not been evaluated: it has too few labels, or its metric is undefined."
            for name in primary.detectors.degradation.objectives.list_unevaluated(
                state.schema, state.settings.objectives
            )
        ]
    return notes
