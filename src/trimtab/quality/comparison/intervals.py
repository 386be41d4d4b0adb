"""Both versions' metrics on weighted requests, and confidence intervals for any function of them.

A block jackknife over the metrics' additive statistics gives the variance. It needs no formula for each metric, and
it allows for pairing, because both rows of a request are in the same block.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trimtab.calibration.context import ModelContext
from trimtab.columnar.table import Array
from trimtab.quality.comparison.confidence_sequence import compute_radii
from trimtab.quality.comparison.probes import build_probes
from trimtab.quality.comparison.requests import WeightedRequests
from trimtab.quality.comparison.rows import VersionRows
from trimtab.quality.metrics.registry import Statistics
from trimtab.quality.metrics.samples import Samples
from trimtab.quality.metrics.slices import compute_group_values
from trimtab.quality.metrics.window import VERDICT_BIN_BUDGET, merge_statistics

MIN_LABEL_COUNT = 200  # Of each version. The intervals are asymptotic.
_BLOCK_COUNT = 32  # A power of two.


class Intervals(NamedTuple):
    """Each array has an entry for each of the task's metrics. An undefined value is NaN."""

    estimate: Array
    lower: Array
    upper: Array


class ResampledMetrics(NamedTuple):
    """The first axis of each array is the version, and the last is the metric."""

    values: Array
    jackknife_values: Array  # Without each block.
    probe_values: Array  # With each probe.
    label_count: int  # Of the version with fewer.

    def compute_intervals(self, compute_statistic: Callable[[Array, Array], Array], error_rate: float) -> Intervals:
        """`compute_statistic` takes the metrics of version A and those of version B."""
        estimate = compute_statistic(*self.values)
        max_influences = np.abs(compute_statistic(*self.probe_values) - estimate).max(axis=0)
        radii = compute_radii(compute_statistic(*self.jackknife_values), max_influences, self.label_count, error_rate)
        return Intervals(estimate, estimate - radii, estimate + radii)


class MetricResampler(NamedTuple):
    context: ModelContext
    versions: tuple[VersionRows, VersionRows]
    positive_class: str | None
    bin_budget: int = VERDICT_BIN_BUDGET

    def resample_metrics(self, requests: WeightedRequests) -> ResampledMetrics | None:
        """Return None if a version has fewer than MIN_LABEL_COUNT of `requests`."""
        if (label_count := min(requests.count_labels())) < MIN_LABEL_COUNT:
            return None
        request_weights = requests.weights.sum(axis=1)
        weight_shares = (request_weights.cumsum() - request_weights / 2) / request_weights.sum()
        blocks = np.minimum((weight_shares * _BLOCK_COUNT).astype(np.intp), _BLOCK_COUNT - 1)
        selections = [requests.select_samples(index, rows) for index, rows in enumerate(self.versions)]
        results = []
        for (request_indices, samples), probes in zip(selections, build_probes(self.context, selections), strict=True):
            by_block = self._sum_samples(_BLOCK_COUNT, blocks[request_indices], samples)
            total = self._merge_statistics(1, [(np.zeros(_BLOCK_COUNT, np.intp), by_block)])
            probe_indices = np.arange(len(probes))
            by_probe = self._sum_samples(len(probes), probe_indices, probes)
            with_probes = self._merge_statistics(
                len(probes), [*[(groups, total) for groups in probe_indices[:, None]], (None, by_probe)]
            )
            results.append([*map(self._compute_values, (total, self._sum_other_blocks(by_block), with_probes))])
        values, jackknife_values, probe_values = map(np.array, zip(*results, strict=True))
        return ResampledMetrics(values[:, 0], jackknife_values, probe_values, label_count)

    def compute_metrics(self, samples: Samples) -> Array:
        """Return the value of each metric on `samples`, whose predictions and labels are all valid."""
        return np.asarray(self._compute_values(self._sum_samples(1, np.zeros(len(samples), np.intp), samples))[0])

    def _sum_samples(self, group_count: int, groups: Array, samples: Samples) -> Statistics:
        statistics = self._merge_statistics(group_count, [])
        if len(samples):
            statistics.add_samples(groups, samples, max(len(self.context.schema.classes), 2))
        return statistics

    def _merge_statistics(self, group_count: int, sources: list[tuple[Array | None, Statistics]]) -> Statistics:
        return merge_statistics(self.context, group_count, self.bin_budget, sources)

    def _sum_other_blocks(self, by_block: Statistics) -> Statistics:
        """Return the sum of all blocks but `i` as group `i`. Subtracting from the total would leave rounding errors.

        Each step doubles `size`, and keeps in group `i` the sum of the other blocks of the `size` aligned ones.
        """
        indices, size = np.arange(_BLOCK_COUNT), 1
        aligned_sums, other_sums = by_block, self._merge_statistics(_BLOCK_COUNT, [])
        while size < _BLOCK_COUNT:
            sibling_sums = indices ^ size, aligned_sums
            other_sums = self._merge_statistics(_BLOCK_COUNT, [sibling_sums, (None, other_sums)])
            aligned_sums = self._merge_statistics(_BLOCK_COUNT, [sibling_sums, (None, aligned_sums)])
            size *= 2
        return other_sums

    def _compute_values(self, statistics: Statistics) -> Array:
        return compute_group_values(self.context, statistics, self.positive_class)[0]
