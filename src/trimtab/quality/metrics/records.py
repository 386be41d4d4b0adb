"""One window's metrics, as the rows of metrics.csv."""

from collections.abc import Iterator
from math import isnan

import msgspec

from trimtab.calibration.context import ModelContext
from trimtab.quality.metrics.registry import METRICS_BY_TASK
from trimtab.quality.metrics.slices import compute_slice_table, group_versions
from trimtab.quality.metrics.window import MetricWindow


class MetricRecord(msgspec.Struct, frozen=True, kw_only=True):
    """Times are epoch seconds. An undefined value is None."""

    window: int
    start: float
    end: float
    model_version: str
    slice: str
    metric: str
    value: float | None
    estimate: float | None = None
    estimate_lower: float | None = None
    estimate_upper: float | None = None
    row_count: int
    label_count: int


def build_records(context: ModelContext, window: MetricWindow) -> Iterator[MetricRecord]:
    """Yield each metric that has a value or an estimate, for each version, and for all if the window has several."""
    for version_name, parts in group_versions(window).items():
        table = compute_slice_table(context, parts, window.positive_class)
        estimates = window.estimates[version_name].to_dict() if version_name in window.estimates else {}
        for index, slice_name in enumerate(table.names):
            slice_estimates = estimates.get(slice_name, {})
            if not table.row_counts[index] and not table.label_counts[index]:
                continue
            metric_names = METRICS_BY_TASK[context.task_name].metrics
            for metric, value in zip(metric_names, table.values[index].tolist(), strict=True):
                if (estimate := slice_estimates.get(metric)) or not isnan(value):
                    yield MetricRecord(
                        window=window.index,
                        start=window.start,
                        end=window.end,
                        model_version=version_name,
                        slice=slice_name,
                        metric=metric,
                        value=None if isnan(value) else value,
                        estimate=estimate.estimate if estimate else None,
                        estimate_lower=estimate.lower if estimate else None,
                        estimate_upper=estimate.upper if estimate else None,
                        row_count=int(table.row_counts[index]),
                        label_count=int(table.label_counts[index]),
                    )
