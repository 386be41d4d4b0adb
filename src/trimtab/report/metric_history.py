"""Record the monitor's metric windows in bounded memory, as a time series and as one total."""

import msgspec
import numpy as np
from msgspec.structs import astuple

from trimtab.calibration.context import ModelContext
from trimtab.columnar.table import Array
from trimtab.quality.metrics.registry import METRICS_BY_TASK
from trimtab.quality.metrics.slices import SliceTable, compute_slice_table, group_versions
from trimtab.quality.metrics.statistics import divide_or_nan
from trimtab.quality.metrics.unobserved import UnobservedCounts, add_counts
from trimtab.quality.metrics.window import VERDICT_BIN_BUDGET, MetricWindow, VersionWindow, merge_statistics

MAX_POINT_COUNT = 160  # Must be even, since points merge in pairs.
_MIN_WEIGHT_SHARE = 0.2  # A point with fewer labels than this share of the median, as in a last window, is noise.


class MetricSeries(msgspec.Struct, frozen=True, kw_only=True):
    """The metrics of all traffic over time. An undefined value is NaN."""

    timestamps: Array  # The middle of each point's period, in epoch seconds.
    values: Array  # Points by metrics.
    estimates: Array  # Points by metrics by 3: the estimate and its lower and upper bounds.
    windows_per_point: int = 1


class MetricHistory:
    """Beyond MAX_POINT_COUNT windows, a point is the weighted mean of several consecutive ones."""

    def __init__(self) -> None:
        self._window_count, self._windows_per_point = 0, 1
        # For each point: the weighted sums and the weights, of shape 2 by metrics by 4 (the value, then the estimate).
        self._sums: list[Array] = []
        self._periods: list[tuple[float, float]] = []
        self._total = VersionWindow()
        self._context: ModelContext | None = None
        self._positive_class: str | None = None

    def add_windows(self, context: ModelContext | None, windows: list[MetricWindow]) -> None:
        """`windows` are released, and in order. Without `context` the task is unknown, so they have no metrics."""
        if not context:
            return
        for window in windows:
            if window.versions:
                self._context, self._positive_class = context, window.positive_class
                self._add_point(context, window)
                self._add_to_total(context, window)

    def build_series(self) -> MetricSeries | None:
        if not self._sums:
            return None
        sums = np.array(self._sums)
        means, label_counts = divide_or_nan(sums[:, 0], sums[:, 1]), sums[:, 1, :, 0].max(axis=1)
        if (has_labels := label_counts > 0).any():
            means[label_counts < _MIN_WEIGHT_SHARE * np.median(label_counts[has_labels]), :, 0] = np.nan
        row_counts = sums[:, 1, :, 1].max(axis=1)
        means[row_counts < _MIN_WEIGHT_SHARE * np.median(row_counts), :, 1:] = np.nan
        return MetricSeries(
            timestamps=np.mean(self._periods, axis=1),
            values=means[:, :, 0],
            estimates=means[:, :, 1:],
            windows_per_point=self._windows_per_point,
        )

    def compute_total_table(self) -> SliceTable | None:
        """Return the metrics of all windows together, without segments."""
        if not self._context:
            return None
        window = MetricWindow(index=0, opened_at=0.0)
        return compute_slice_table(self._context, [(window, self._total)], self._positive_class)

    def _add_point(self, context: ModelContext, window: MetricWindow) -> None:
        version_name, parts = next(iter(group_versions(window).items()))  # The first has all versions.
        table = compute_slice_table(context, parts, window.positive_class)
        estimates = np.full((len(METRICS_BY_TASK[context.task_name].metrics), 3), np.nan)
        if version_name in window.estimates:
            estimates = window.estimates[version_name].values[0]
        values = np.column_stack([table.values[0], estimates])
        weights = np.isfinite(values) * np.array([table.label_counts[0], *[window.row_count] * 3])
        sums = np.array([np.where(weights > 0, values, 0) * weights, weights])
        if self._window_count == MAX_POINT_COUNT * self._windows_per_point:
            self._sums = [first + second for first, second in zip(self._sums[::2], self._sums[1::2], strict=True)]
            self._periods = [*map(_merge_periods, self._periods[::2], self._periods[1::2], strict=True)]
            self._windows_per_point *= 2
        if self._window_count % self._windows_per_point:
            self._sums[-1] += sums
            self._periods[-1] = _merge_periods(self._periods[-1], (window.start, window.end))
        else:
            self._sums.append(sums)
            self._periods.append((window.start, window.end))
        self._window_count += 1

    def _add_to_total(self, context: ModelContext, window: MetricWindow) -> None:
        total, versions = self._total, window.versions.values()
        sources = [(None, version.by_verdict) for version in (total, *versions)]
        total.by_verdict = merge_statistics(context, 2, VERDICT_BIN_BUDGET, sources)
        for version in versions:
            total.verdict_row_counts = total.verdict_row_counts + version.verdict_row_counts
            total.class_row_counts = add_counts(total.class_row_counts, version.class_row_counts)
            if version.unobserved:
                counts = astuple(total.unobserved or UnobservedCounts()), astuple(version.unobserved)
                total.unobserved = UnobservedCounts(*map(add_counts, *counts, strict=True))


def _merge_periods(first: tuple[float, float], second: tuple[float, float]) -> tuple[float, float]:
    return min(first[0], second[0]), max(first[1], second[1])
