"""Find the slices of features, and the classes, in which two versions differ."""

from collections.abc import Iterator
from math import ceil

import msgspec
import numpy as np
from msgspec.structs import replace

from trimtab.columnar.table import Array, pad_columns
from trimtab.quality.comparison.intervals import MIN_LABEL_COUNT, MetricResampler
from trimtab.quality.comparison.requests import WeightedRequests
from trimtab.quality.expectation.slices import Slices
from trimtab.quality.metrics.registry import METRICS_BY_TASK
from trimtab.quality.metrics.window import SEGMENT_BIN_BUDGET
from trimtab.streams.rows import Rows, sample_evenly

MAX_SLICE_COUNT = 500  # Beyond this, the largest are tested.
_MAX_EDGE_SAMPLE_ROW_COUNT = 20_000
_CHUNK_CELL_COUNT = 1_000_000


class SliceDifference(msgspec.Struct, frozen=True, kw_only=True):
    """The bounds are those of `b - a`, and hold for all tested slices together."""

    slice: str
    metric: str
    label_counts: list[int]  # Of version A, and of version B.
    a: float
    b: float
    lower: float
    upper: float
    is_worse: bool  # Version B is.


def find_slice_differences(
    resampler: MetricResampler, requests: WeightedRequests, metric: str, error_rate: float
) -> tuple[list[SliceDifference], int]:
    """Return the slices whose interval excludes 0 after the Bonferroni correction, and the number that were tested.

    Those in which version B is worse come first, and within each kind the largest certain difference.
    """
    metrics = METRICS_BY_TASK[resampler.context.task_name].metrics
    resampler = resampler._replace(bin_budget=min(resampler.bin_budget, SEGMENT_BIN_BUDGET))
    candidates = [
        *[(name, "recall", "accuracy", indices) for name, indices in _split_by_class(resampler, requests)],
        *[(name, metric, metric, indices) for name, indices in _split_by_features(resampler, requests)],
    ]
    candidates = sorted(candidates, key=lambda candidate: -len(candidate[-1]))[:MAX_SLICE_COUNT]
    differences, label_count = [], min(requests.count_labels())
    for name, shown_metric, computed_metric, indices in candidates:
        slice_requests, index = requests[indices], list(metrics).index(computed_metric)
        if not (resampled := resampler.resample_metrics(slice_requests)):
            continue
        # A slice's labels are a share of all labels, so either count can index its confidence sequence.
        resampled = resampled._replace(label_count=label_count)
        intervals = resampled.compute_intervals(lambda a, b: b - a, error_rate / len(candidates))
        lower, upper = float(intervals.lower[index]), float(intervals.upper[index])
        if lower > 0 or upper < 0:
            difference = SliceDifference(
                slice=name,
                metric=shown_metric,
                label_counts=slice_requests.count_labels(),
                a=float(resampled.values[0, index]),
                b=float(resampled.values[1, index]),
                lower=lower,
                upper=upper,
                is_worse=(upper < 0) == metrics[computed_metric].higher_is_better,
            )
            differences.append(difference)
    differences.sort(key=lambda entry: (not entry.is_worse, -min(abs(entry.lower), abs(entry.upper))))
    return differences, len(candidates)


def _split_by_class(resampler: MetricResampler, requests: WeightedRequests) -> Iterator[tuple[str, Array]]:
    """The accuracy among the requests with one label is the recall of that class."""
    if resampler.context.task.has_classes:
        labels = requests.gather_values(*[rows.samples.label for rows in resampler.versions]).astype(np.intp)
        for class_index, indices in _group_requests(requests, labels):
            yield f"class = {resampler.context.schema.classes[class_index]}", indices


def _split_by_features(resampler: MetricResampler, requests: WeightedRequests) -> Iterator[tuple[str, Array]]:
    """A paired request has each feature of version A, or else of version B, so that its rows share their slices."""
    schema = resampler.context.schema
    if not (width := len(schema.stored_columns)):
        return
    a_features, b_features = (pad_columns(rows.features, width) for rows in resampler.versions)
    features = requests.gather_values(a_features, b_features)
    features = np.where(np.isnan(features), requests.gather_values(a_features, b_features, first_version=1), features)
    rows = replace(Rows.create_empty(len(requests)), features=features)
    slices = Slices.from_reference(resampler.context, rows[sample_evenly(len(rows), _MAX_EDGE_SAMPLE_ROW_COUNT)])
    if not slices.members:
        return
    chunks = np.array_split(features, ceil(features.size / _CHUNK_CELL_COUNT))
    assignments = [
        slices.assign_slices(schema, replace(Rows.create_empty(len(chunk)), features=chunk)).astype(np.int32)
        for chunk in chunks
    ]
    for column_assignments in np.hstack(assignments):
        for slice_index, indices in _group_requests(requests, column_assignments):
            yield slices.describe_slice(schema, slice_index), indices


def _group_requests(requests: WeightedRequests, groups: Array) -> Iterator[tuple[int, Array]]:
    """Yield each group that has enough labels of both versions, but not all requests, with its indices."""
    label_counts = np.min([np.bincount(groups, indices >= 0) for indices in requests.indices.T], axis=0)
    for group in np.flatnonzero(label_counts >= MIN_LABEL_COUNT).tolist():
        if len(indices := np.flatnonzero(groups == group).astype(np.int32)) < len(requests):
            yield group, indices
