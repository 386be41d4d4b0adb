"""The counts and statistics of one window of predictions, by version and slice."""

from collections.abc import Iterator, Sequence
from math import inf, isfinite
from typing import Any

import msgspec
import numpy as np

from trimtab.calibration.context import ModelContext
from trimtab.columnar.table import Array, Index
from trimtab.protocol.verdict import IS_REJECTED
from trimtab.quality.metrics.class_statistics import pad_zeros
from trimtab.quality.metrics.registry import METRICS_BY_TASK, Statistics
from trimtab.quality.metrics.samples import Samples
from trimtab.quality.metrics.unobserved import UnobservedCounts, add_counts
from trimtab.status import MetricEstimate
from trimtab.streams.rows import Rows
from trimtab.streams.schema import OVERFLOW_CATEGORY

MAX_SEGMENT_COUNT = 32
# `Rows.metrics_key` is the window's index times this, plus the segment's index. It is part of the stored format.
KEYS_PER_WINDOW = 256
VERDICT_BIN_BUDGET, SEGMENT_BIN_BUDGET = 8_192, 256
_MAX_VERSION_COUNT = 8
_MAX_VERSION_NUMBER_COUNT = 32  # A version gets a new number if it returns after an eviction.


class VersionWindow(msgspec.Struct):
    """One version's part of a window. Verdict 0 is accepted, and verdict 1 is rejected."""

    verdict_row_counts: Array = msgspec.field(default_factory=lambda: np.zeros(2))
    segment_row_counts: Array = msgspec.field(default_factory=lambda: np.zeros(0))
    class_row_counts: Array = msgspec.field(default_factory=lambda: np.zeros(0))  # By predicted class.
    # None until the first label.
    by_verdict: Statistics | None = None
    by_segment: Statistics | None = None
    unobserved: UnobservedCounts | None = None

    @property
    def label_count(self) -> int:
        return int(self.by_verdict.label_counts.sum()) if self.by_verdict else 0

    def add_samples(self, context: ModelContext, samples: Samples, segment_count: int) -> None:
        """Add encoded `samples` with valid outcomes. `segment_count` is 0 if the window has no segments."""
        if not len(samples):
            return
        statistics_type, class_count = METRICS_BY_TASK[context.task_name].statistics_type, len(context.schema.classes)
        self.by_verdict = self.by_verdict or statistics_type.create_empty(2, VERDICT_BIN_BUDGET)
        self.by_verdict.add_samples(samples.is_rejected.astype(np.intp), samples, class_count)
        if segment_count:
            if not self.by_segment or len(self.by_segment.label_counts) < segment_count:
                self.by_segment = merge_statistics(
                    context, segment_count, SEGMENT_BIN_BUDGET, [(None, self.by_segment)]
                )
            self.by_segment.add_samples(samples.metrics_key % KEYS_PER_WINDOW, samples, class_count)


class WindowEstimates(msgspec.Struct, frozen=True):
    """The estimated metrics of one version, or of all versions together. The first slice is all traffic."""

    slice_names: list[str]
    metric_names: list[str]
    values: Array  # Slices by metrics by 3: the estimate and its lower and upper bounds. NaN if undefined.
    noise: Array  # For all traffic, each metric's standard deviation from the randomness of the labels alone.

    def to_dict(self) -> dict[str, dict[str, MetricEstimate]]:
        """Return the defined estimates, by slice and metric."""
        return {name: self.get_slice(index) for index, name in enumerate(self.slice_names)}

    def get_slice(self, slice_index: int) -> dict[str, MetricEstimate]:
        """Return the defined estimates of one slice, by metric."""
        values = zip(self.metric_names, self.values[slice_index].tolist(), strict=True)
        return {name: MetricEstimate(*triple) for name, triple in values if all(map(isfinite, triple))}


class MetricWindow(msgspec.Struct, kw_only=True):
    """Consecutive predictions, and the labels that have joined them. Times are epoch seconds."""

    index: int
    opened_at: float  # The time of the prediction that arrived first.
    start: float = inf
    end: float = -inf
    row_count: int = 0
    joined_count: int = 0  # Includes labels that are not valid for the task.
    is_closed: bool = False  # It takes no more predictions.
    is_released: bool = False  # It takes no more labels, and the monitor has handed it out.
    positive_class: str | None = None  # When it closed.
    segment_feature: str | None = None
    segment_names: list[str] = []  # The first is OVERFLOW_CATEGORY. Empty without a `segment_feature`.
    versions: dict[str, VersionWindow] = {}
    version_names: dict[int, str] = {}  # By `Rows.version`. Any other number counts as OVERFLOW_CATEGORY.
    estimates: dict[str, WindowEstimates] = {}  # By version. Set when it closes.
    is_evaluated: bool = False  # The errors of `estimates` have been recorded.

    def add_predictions(self, context: ModelContext | None, rows: Rows, version_number: int, version_name: str) -> None:
        """Count one version's `rows`, which are in time order and have verdicts, and fill in their `metrics_key`."""
        self.row_count += len(rows)
        self.start, self.end = min(self.start, float(rows.time[0])), max(self.end, float(rows.time[-1]))
        has_capacity = version_name in self.versions or len(self.versions) < _MAX_VERSION_COUNT
        if has_capacity and len(self.version_names) < _MAX_VERSION_NUMBER_COUNT:
            self.version_names[version_number] = version_name
        name = self.version_names.get(version_number, OVERFLOW_CATEGORY)
        version = self.versions[name] = self.versions.get(name) or VersionWindow()
        rejected_count = np.count_nonzero(IS_REJECTED[rows.reason])
        version.verdict_row_counts = version.verdict_row_counts + np.array([len(rows) - rejected_count, rejected_count])
        rows.metrics_key = np.full(len(rows), self.index * KEYS_PER_WINDOW)
        if self.segment_names:
            segment_indices = self._assign_segments(context, rows)
            version.segment_row_counts = add_counts(version.segment_row_counts, np.bincount(segment_indices))
            rows.metrics_key += segment_indices
        if context and context.task.has_classes:
            counts = np.bincount(context.schema.get_class_indices(rows.prediction) + 1)[1:]
            version.class_row_counts = add_counts(version.class_row_counts, counts)
        if context and context.settings.unobserved_decisions:
            self.count_unobserved_rows(context, rows[context.find_unobserved_rows(rows)], 1)

    def count_unobserved_rows(self, context: ModelContext, rows: Rows, sign: int) -> None:
        """`sign` is 1 for new predictions whose outcome is hidden, and -1 for those of them that got a label."""
        for name, index in self.split_versions(rows.version):
            version, version_rows = self.versions[name], rows[index]
            version.unobserved = (version.unobserved or UnobservedCounts()).add_rows(
                IS_REJECTED[version_rows.reason].astype(np.intp),
                version_rows.metrics_key % KEYS_PER_WINDOW,
                context.schema.get_class_indices(version_rows.prediction),
                sign,
            )

    def _assign_segments(self, context: ModelContext | None, rows: Rows) -> Array:
        """Return each row's index in `segment_names`, which takes new values in order of arrival until it is full."""
        feature = self.segment_feature or ""
        column = context.schema.decode_features(rows, feature).get(feature) if context else None
        if column is None or (column := column.to_classes()).codes is None:
            return np.zeros(len(rows), np.intp)
        indices = {name: index for index, name in enumerate(self.segment_names)}
        if len(indices) <= MAX_SEGMENT_COUNT:
            codes, first_row_indices = np.unique(column.codes, return_index=True)
            for code in codes[first_row_indices.argsort()][: 2 * MAX_SEGMENT_COUNT].tolist():
                if code >= 0 and len(indices) <= MAX_SEGMENT_COUNT:
                    indices.setdefault(column.categories[code], len(indices))
            self.segment_names = list(indices)
        return column.map_categories(lambda name: indices.get(name, 0), 0).astype(np.intp)

    def list_inherited_segments(self) -> list[str]:
        """Return the next window's first `segment_names`. A full list drops the values that had no rows."""
        if len(self.segment_names) <= MAX_SEGMENT_COUNT:
            return list(self.segment_names)
        counts = sum(pad_zeros(part.segment_row_counts, len(self.segment_names)) for part in self.versions.values())
        return [OVERFLOW_CATEGORY, *[self.segment_names[1 + index] for index in np.flatnonzero(np.asarray(counts)[1:])]]

    def add_samples(self, context: ModelContext, samples: Samples) -> None:
        """Add encoded `samples`, which have just been joined with their labels."""
        self.joined_count += len(samples)
        if (is_unusable := np.isnan(samples.prediction) | np.isnan(samples.label)).any():
            samples = samples[~is_unusable]
        for name, index in self.split_versions(samples.version):
            self.versions[name].add_samples(context, samples[index], len(self.segment_names))

    def split_versions(self, version_numbers: Array) -> Iterator[tuple[str, Index]]:
        """Yield the key in `versions` and the row indices of each version that occurs in `version_numbers`."""
        if len(self.versions) == 1:
            if len(version_numbers):
                yield next(iter(self.versions)), slice(None)
            return
        numbers, inverse = np.unique(version_numbers, return_inverse=True)
        names = np.array([self.version_names.get(number, OVERFLOW_CATEGORY) for number in numbers.tolist()], object)
        for name in dict.fromkeys(names):
            yield name, np.flatnonzero((names == name)[inverse])

    def estimate_byte_count(self, context: ModelContext) -> int:
        """Return the size of the arrays once every version has labels."""
        statistics_type, class_count = METRICS_BY_TASK[context.task_name].statistics_type, len(context.schema.classes)
        verdict_bytes = 2 * statistics_type.estimate_group_bytes(class_count, VERDICT_BIN_BUDGET)
        segment_bytes = len(self.segment_names) * statistics_type.estimate_group_bytes(class_count, SEGMENT_BIN_BUDGET)
        estimate_bytes = sum(estimates.values.nbytes for estimates in self.estimates.values())
        return len(self.versions) * (verdict_bytes + segment_bytes) + estimate_bytes


def merge_statistics(
    context: ModelContext, group_count: int, bin_budget: int, sources: Sequence[tuple[Array | None, Statistics | None]]
) -> Statistics:
    """Return the sum of `sources`. Each has the new index of each of its groups, or None to keep the indices."""
    merged: Any = METRICS_BY_TASK[context.task_name].statistics_type.create_empty(group_count, bin_budget)
    for groups, statistics in sources:
        if statistics:
            source_group_count = len(statistics.label_counts)
            merged.add_statistics(
                np.arange(source_group_count) if groups is None else groups[:source_group_count], statistics
            )
    return merged  # type: ignore[no-any-return]
