"""Compute the metrics of each slice from the statistics of one or more windows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trimtab.calibration.context import ModelContext
from trimtab.columnar.table import Array
from trimtab.quality.metrics.class_statistics import ClassStatistics, pad_zeros
from trimtab.quality.metrics.registry import METRICS_BY_TASK, Statistics
from trimtab.quality.metrics.unobserved import add_counts, find_affected_indices
from trimtab.quality.metrics.window import (
    SEGMENT_BIN_BUDGET,
    VERDICT_BIN_BUDGET,
    MetricWindow,
    VersionWindow,
    merge_statistics,
)
from trimtab.status import ACCEPTED_SLICE, ALL_TRAFFIC_SLICE, REJECTED_SLICE

type WindowPart = tuple[MetricWindow, VersionWindow]

ALL_VERSIONS = "(all)"
_RESERVED_SLICE_KEYS = ("class", "verdict")


class SliceTable(NamedTuple):
    """One row for each slice. The first is all traffic, and the last `class_count` are the classes."""

    names: list[str]
    values: Array  # Slices by the task's metrics. An undefined value is NaN.
    row_counts: Array  # For a class, the predictions of that class.
    label_counts: Array  # For a class, the labels of that class.
    class_count: int = 0


def compute_slice_table(context: ModelContext, parts: Sequence[WindowPart], positive_class: str | None) -> SliceTable:
    """Return the metrics of the union of `parts`. The slices depend on their predictions, and not on their labels."""
    versions = [version for _, version in parts]
    # Group 0 is the total, so each verdict is added twice.
    sources = [(groups, version.by_verdict) for version in versions for groups in np.array([[0, 0], [1, 2]])]
    by_verdict = merge_statistics(context, 3, VERDICT_BIN_BUDGET, sources)
    values, class_values = compute_group_values(context, by_verdict, positive_class)
    is_computable = np.ones(values.shape[1], bool)
    if unobserved := [version.unobserved for version in versions if version.unobserved]:
        is_affected = find_affected_indices([counts.by_verdict for counts in unobserved], 2)
        if is_affected.any():
            is_computable, is_computable_by_class = find_computable_metrics(
                context, [counts.by_predicted_class for counts in unobserved], positive_class
            )
            values[np.array([True, *is_affected])[:, None] & ~is_computable] = np.nan
            class_values[~is_computable_by_class[: len(class_values)]] = np.nan
    row_counts = np.sum([version.verdict_row_counts for version in versions], axis=0)
    names = [ALL_TRAFFIC_SLICE, ACCEPTED_SLICE, REJECTED_SLICE]
    tables = [SliceTable(names, values, np.array([row_counts.sum(), *row_counts]), by_verdict.label_counts)]
    if feature := parts[-1][0].segment_feature:
        tables.append(_compute_segment_table(context, feature, parts, positive_class, is_computable))
    classes = context.schema.classes if isinstance(by_verdict, ClassStatistics) else []
    if isinstance(by_verdict, ClassStatistics):
        class_row_counts = np.zeros(len(classes))
        for version in versions:
            class_row_counts = add_counts(class_row_counts, version.class_row_counts)
        label_counts = by_verdict.class_label_counts[0, : len(classes)]
        names = [f"class={name}" for name in classes]
        tables.append(SliceTable(names, class_values[: len(classes)], class_row_counts, label_counts))
    return SliceTable(
        names=[name for table in tables for name in table.names],
        values=np.concatenate([table.values for table in tables]),
        row_counts=np.concatenate([table.row_counts for table in tables]),
        label_counts=np.concatenate([table.label_counts for table in tables]),
        class_count=len(classes),
    )


def _compute_segment_table(
    context: ModelContext, feature: str, parts: Sequence[WindowPart], positive_class: str | None, is_computable: Array
) -> SliceTable:
    """`is_computable` marks the metrics that are defined for a segment with unobserved rows."""
    parts = [(window, version) for window, version in parts if window.segment_feature == feature]
    names = sorted({name for window, _ in parts for name in window.segment_names})
    indices, row_counts, sources = {name: index for index, name in enumerate(names)}, np.zeros(len(names)), []
    is_affected = np.zeros(len(names), bool)
    for window, version in parts:
        groups = np.array([indices[name] for name in window.segment_names])
        row_counts[groups] += pad_zeros(version.segment_row_counts, len(groups))
        sources.append((groups, version.by_segment))
        if version.unobserved:
            is_affected[groups] |= find_affected_indices([version.unobserved.by_segment], len(groups))
    statistics = merge_statistics(context, len(names), SEGMENT_BIN_BUDGET, sources)
    values, _ = compute_group_values(context, statistics, positive_class)
    values[is_affected[:, None] & ~is_computable] = np.nan
    key = f"segment.{feature}" if feature in _RESERVED_SLICE_KEYS else feature
    slice_names = [f"{key}={name}" for name in context.schema.format_categories(feature, names)]
    return SliceTable(slice_names, values, row_counts, statistics.label_counts)


def find_computable_metrics(
    context: ModelContext, unobserved_class_counts: Sequence[Array], positive_class: str | None
) -> tuple[Array, Array]:
    """Return the metrics that are defined despite unobserved rows: of a slice, and by class.

    Only the precision of a class that none of them predicted does not depend on their labels.
    """
    classes, metric_names = context.schema.classes, np.array(list(METRICS_BY_TASK[context.task_name].metrics))
    is_affected = find_affected_indices(unobserved_class_counts, max(len(classes), 2))
    by_class = ~is_affected[:, None] & (metric_names == "precision")
    return (by_class.all(axis=0) if len(classes) > 2 else by_class[_get_class_index(classes, positive_class)]), by_class


def _get_class_index(classes: list[str], positive_class: str | None) -> int:
    """Without `positive_class`, it is the class that was seen last, or has not been seen yet."""
    return classes.index(positive_class) if positive_class in classes else 1


def compute_group_values(
    context: ModelContext, statistics: Statistics, positive_class: str | None
) -> tuple[Array, Array]:
    """Return the values by group and metric, and those of the first group by class and metric."""
    metrics = METRICS_BY_TASK[context.task_name].metrics.values()
    if not isinstance(statistics, ClassStatistics):
        values = np.column_stack([metric.compute_values(statistics) for metric in metrics])
        return np.where(np.isfinite(values), values, np.nan), values[:0]
    classes = context.schema.classes
    statistics.extend_classes(max(len(classes), 2))
    class_values = np.stack([metric.compute_values(statistics) for metric in metrics], axis=2)
    if len(classes) > 2:
        columns = [metric.combine_classes(statistics, class_values[:, :, i]) for i, metric in enumerate(metrics)]
        return np.column_stack(columns), class_values[0]
    return class_values[:, _get_class_index(classes, positive_class)].copy(), class_values[0]


def group_versions(window: MetricWindow) -> dict[str, list[WindowPart]]:
    """Return the part of each version by name, and all parts under ALL_VERSIONS if there are several."""
    parts = {name: [(window, version)] for name, version in sorted(window.versions.items())}
    return parts if len(parts) == 1 else {ALL_VERSIONS: [part for [part] in parts.values()]} | parts
