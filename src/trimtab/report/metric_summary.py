"""Each metric's overall values and time series, and the metrics of each class."""

from itertools import pairwise
from math import isfinite

import msgspec
import numpy as np

from trimtab.calibration.context import ModelContext
from trimtab.columnar.table import Array
from trimtab.quality.metrics.registry import METRICS_BY_TASK
from trimtab.quality.metrics.samples import Samples, encode_samples
from trimtab.quality.metrics.slices import SliceTable, compute_slice_table
from trimtab.quality.metrics.window import MetricWindow
from trimtab.report.metric_history import MetricSeries
from trimtab.report.rates import compute_window_bounds
from trimtab.streams.rows import Rows

MAX_LISTED_CLASS_COUNT = 12
_MIN_CLASS_ROW_COUNT = 20  # A class with fewer labels and fewer predictions is listed after the others.


class MetricSummary(msgspec.Struct, frozen=True, kw_only=True):
    """One metric. An undefined value is None, or NaN in an array."""

    name: str
    overall: float | None
    accepted: float | None
    rejected: float | None
    reference: float | None
    timestamps: Array
    values: Array
    estimates: Array  # Points by 3: the estimate and its lower and upper bounds.


class ClassSummary(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    label_count: int
    prediction_count: int
    values: dict[str, float | None]  # By metric.


def compute_row_metrics(context: ModelContext, rows: Rows, positive_class: str | None) -> SliceTable:
    """Return the metrics of `rows` as one window. `rows` must not be empty."""
    window, rows = MetricWindow(index=0, opened_at=0.0), rows[:]  # The window sets a column of its rows.
    window.add_predictions(context, rows, version_number=0, version_name="")
    window.add_samples(context, encode_samples(context, Samples.from_rows(rows)))
    return compute_slice_table(context, [(window, window.versions[""])], positive_class)


def compute_row_series(context: ModelContext, rows: Rows, positive_class: str | None) -> MetricSeries:
    """Return the realized metrics over equally large runs of `rows`, which are in time order."""
    bounds = compute_window_bounds(len(rows))
    tables = [compute_row_metrics(context, rows[start:stop], positive_class) for start, stop in pairwise(bounds)]
    values = np.array([table.values[0] for table in tables])
    timestamps = rows.time[(bounds[:-1] + bounds[1:]) // 2]
    return MetricSeries(timestamps=timestamps, values=values, estimates=np.full((*values.shape, 3), np.nan))


def summarize_metrics(
    context: ModelContext, series: MetricSeries, total: SliceTable, reference: SliceTable | None
) -> list[MetricSummary]:
    """Return a summary for each metric that has a value or an estimate at some time."""
    summaries = []
    for index, name in enumerate(METRICS_BY_TASK[context.task_name].metrics):
        values, estimates = series.values[:, index], series.estimates[:, index]
        if np.isfinite(values).any() or np.isfinite(estimates).any():
            overall, accepted, rejected = map(_to_optional, total.values[:3, index].tolist())
            summary = MetricSummary(
                name=name,
                overall=overall,
                accepted=accepted,
                rejected=rejected,
                reference=_to_optional(float(reference.values[0, index])) if reference else None,
                timestamps=series.timestamps,
                values=values,
                estimates=estimates,
            )
            summaries.append(summary)
    return summaries


def summarize_classes(context: ModelContext, total: SliceTable) -> list[ClassSummary]:
    """Return the MAX_LISTED_CLASS_COUNT classes with the lowest F1. Among equal scores, larger classes come first."""
    if not total.class_count or not total.label_counts[0]:
        return []
    metric_names, first_index = list(METRICS_BY_TASK[context.task_name].metrics), len(total.names) - total.class_count
    values, row_counts, label_counts = (
        column[first_index:] for column in (total.values, total.row_counts, total.label_counts)
    )
    scores, sizes = values[:, metric_names.index("f1")], np.maximum(row_counts, label_counts)
    order = np.lexsort((-sizes, scores, sizes < _MIN_CLASS_ROW_COUNT))
    return [
        ClassSummary(
            name=total.names[first_index + index].removeprefix("class="),
            label_count=int(label_counts[index]),
            prediction_count=int(row_counts[index]),
            values=dict(zip(metric_names, map(_to_optional, values[index].tolist()), strict=True)),
        )
        for index in order[~np.isnan(scores[order])][:MAX_LISTED_CLASS_COUNT].tolist()
    ]


def _to_optional(value: float) -> float | None:
    return value if isfinite(value) else None
