"""Pair the rows of two versions, and weight them so that both versions represent the same requests."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from trimtab.columnar.table import Array, Table
from trimtab.quality.comparison.label_weights import LabelWeights, compute_stratum_weights, normalize_weights
from trimtab.quality.comparison.rows import VersionRows
from trimtab.quality.metrics.samples import Samples
from trimtab.streams.join.matching import SAME_REQUEST_SECONDS

_MIN_STRATUM_ROW_COUNT = 50
_RUNS_PER_STRATUM, _MIN_RUN_COUNT = 4, 64  # A run is a sequence of consecutive rows of one version.
_NEGLIGIBLE_UNPAIRED_RATIO = 0.05  # So few unpaired requests for each paired one would add only noise.


class WeightedRequests(Table):
    """Labeled requests in time order. Each array has a column for version A and one for version B."""

    indices: Array  # Into the version's rows, or -1 if it did not answer the request.
    weights: Array  # 0 if it did not.

    def select_samples(self, version_index: int, rows: VersionRows) -> tuple[Array, Samples]:
        """Return the indices of the requests that the version answered, and its samples with their weights."""
        request_indices = np.flatnonzero(self.indices[:, version_index] >= 0)
        samples = rows.samples[self.indices[request_indices, version_index]]
        return request_indices, replace(samples, weight=self.weights[request_indices, version_index])

    def gather_values(self, a_values: Array, b_values: Array, first_version: int = 0) -> Array:
        """Return each request's value in the version with the index `first_version`, or else in the other one."""
        indices = self.indices + np.array([0, len(a_values)])
        is_answered = self.indices[:, first_version] >= 0
        positions = np.where(is_answered, indices[:, first_version], indices[:, 1 - first_version])
        return np.concatenate([a_values, b_values])[positions]

    def sort_by_time(self, a: VersionRows, b: VersionRows) -> WeightedRequests:
        """Ties are broken by the key, since coarse timestamps would otherwise put all of one version's rows first."""
        return self[np.lexsort([self.gather_values(a.key, b.key), self.gather_values(a.time, b.time)])]

    def count_labels(self) -> list[int]:
        return [*(self.indices >= 0).sum(axis=0).tolist()]


class MatchedRequests(NamedTuple):
    requests: WeightedRequests
    paired_count: int  # Of `requests`.
    # The shares of requests that are left out because flagged requests get no labels.
    unobserved_paired_share: float
    unobserved_unpaired_shares: list[float]  # Of version A, and of version B.
    awaits_labels: bool  # See `LabelWeights`.


def match_requests(a: VersionRows, b: VersionRows) -> MatchedRequests:
    """Rows are left out if they have no valid prediction or label, or no concurrent row of the other version."""
    pairs = pair_rows(a, b)
    paired, pair_weights = _weight_pairs(a, b, pairs)
    unpaired, version_weights = _weight_unpaired_rows((a, b), pairs)
    if len(unpaired) <= _NEGLIGIBLE_UNPAIRED_RATIO * len(paired):
        unpaired, version_weights = unpaired[:0], [LabelWeights(np.zeros(0))] * 2
    return MatchedRequests(
        requests=WeightedRequests.concat([paired, unpaired]).sort_by_time(a, b),
        paired_count=len(paired),
        unobserved_paired_share=pair_weights.unobserved_share,
        unobserved_unpaired_shares=[entry.unobserved_share for entry in version_weights],
        awaits_labels=any(entry.awaits_labels for entry in (pair_weights, *version_weights)),
    )


def pair_rows(a: VersionRows, b: VersionRows) -> Array:
    """Return the row indices of the requests that both versions answered, as a matrix with two columns.

    If ids recur within a version, two rows pair only if each is the other's nearest, within SAME_REQUEST_SECONDS.
    """
    keys, times = np.concatenate([a.key, b.key]), np.concatenate([a.time, b.time])
    order = np.lexsort([times, keys])
    keys, is_b = keys[order], order >= len(a)
    has_same_id = keys[1:] == keys[:-1]
    gaps = np.where(has_same_id & (is_b[1:] != is_b[:-1]), np.diff(times[order]), np.inf)
    has_recurring_ids = (has_same_id & np.isinf(gaps)).any() or (has_same_id[1:] & has_same_id[:-1]).any()
    if has_recurring_ids:
        gaps[gaps > SAME_REQUEST_SECONDS] = np.inf
    padded_gaps = np.pad(gaps, 1, constant_values=np.inf)
    positions = np.flatnonzero((gaps < padded_gaps[:-2]) & (gaps <= padded_gaps[2:]))
    return np.asarray(np.sort(np.column_stack([order[positions], order[positions + 1]]), axis=1) - [0, len(a)])


def _weight_pairs(a: VersionRows, b: VersionRows, pairs: Array) -> tuple[WeightedRequests, LabelWeights]:
    pairs = pairs[~np.isnan(a.samples.prediction[pairs[:, 0]] + b.samples.prediction[pairs[:, 1]])]
    a_indices, b_indices = pairs.T
    label_weights = compute_stratum_weights(
        strata=2 * a.is_flagged[a_indices] + b.is_flagged[b_indices],
        is_labeled=~np.isnan(a.samples.label[a_indices] + b.samples.label[b_indices]),
        row_weights=(a.samples.weight[a_indices] + b.samples.weight[b_indices]) / 2,
    )
    weights = label_weights.weights
    return WeightedRequests(pairs, np.column_stack([weights, weights]))[weights > 0], label_weights


def _weight_unpaired_rows(
    versions: tuple[VersionRows, VersionRows], pairs: Array
) -> tuple[WeightedRequests, list[LabelWeights]]:
    """If one version's flagged rows have no labels, those of both are left out."""
    row_indices, label_weights, tables = [], [], []
    for rows, paired_indices in zip(versions, pairs.T, strict=True):
        is_selected = ~np.isnan(rows.samples.prediction)
        is_selected[paired_indices] = False
        row_indices.append(indices := np.flatnonzero(is_selected))
        strata, is_labeled = rows.is_flagged[indices].astype(np.intp), ~np.isnan(rows.samples.label[indices])
        label_weights.append(compute_stratum_weights(strata, is_labeled, rows.samples.weight[indices]))
    has_unobserved_rows = any(entry.unobserved_share for entry in label_weights)
    for version_index, (rows, indices) in enumerate(zip(versions, row_indices, strict=True)):
        weights, is_flagged = label_weights[version_index].weights, rows.is_flagged[indices]
        if has_unobserved_rows and len(indices):
            weights = normalize_weights(weights * ~is_flagged)
            label_weights[version_index] = LabelWeights(weights, float(is_flagged.mean()))
        table = WeightedRequests(np.full((len(indices), 2), -1), np.zeros((len(indices), 2)))
        table.indices[:, version_index], table.weights[:, version_index] = indices, weights
        tables.append(table[weights > 0])
    return _balance_time_strata(WeightedRequests.concat(tables).sort_by_time(*versions)), label_weights


def _balance_time_strata(requests: WeightedRequests) -> WeightedRequests:
    """Give both versions the same weight in each short period: the harmonic mean of their row counts in it.

    These are the Mantel-Haenszel weights. Neither a change of the traffic split nor a period that only one version
    served can then confound the comparison. `requests` are unpaired, and in time order.
    """
    is_b = requests.indices[:, 1] >= 0
    run_lengths = np.diff(np.flatnonzero(np.diff(is_b)))
    stratum_size = _MIN_STRATUM_ROW_COUNT
    if len(run_lengths) >= _MIN_RUN_COUNT:  # The versions may take turns with whole batches.
        run_length = min(np.median(run_lengths[::2]), np.median(run_lengths[1::2]))
        stratum_size = max(stratum_size, int(_RUNS_PER_STRATUM * run_length))
    strata = np.arange(len(requests)) // stratum_size
    counts = np.column_stack([np.bincount(strata, ~is_b), np.bincount(strata, is_b)])
    factors = 2 * counts[:, ::-1] / counts.sum(axis=1, keepdims=True)
    weights = requests.weights * factors[strata]
    return WeightedRequests(requests.indices, weights)[weights.any(axis=1)]
