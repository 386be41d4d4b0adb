"""Collect the rows of two versions in bounded memory. Beyond a limit, requests are sampled by a hash of the id."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trimtab.broker.samples import compute_version_mask
from trimtab.columnar.hashing import mix_bits
from trimtab.columnar.table import Array
from trimtab.history.rows import ModelHistory
from trimtab.quality.comparison.rows import VersionRows
from trimtab.streams.join.fingerprints import HashedPredictions
from trimtab.streams.rows import Rows

MAX_VERSION_ROW_COUNT = 500_000
_MAX_VERSION_CELL_COUNT = 10_000_000  # Lowers the row limit for a model with many features or classes.
_MIN_VERSION_ROW_LIMIT = 10_000
_ID_SAMPLE_SIZE = 10_000  # From which the number of distinct ids is estimated.
_RECURRING_ID_PERIOD_SECONDS = 10.0  # The requests of one id in one such period are sampled together.


class VersionSample(NamedTuple):
    rows: VersionRows
    row_count: int  # In the range, before sampling.


def sample_versions(history: ModelHistory, names: tuple[str, str]) -> list[VersionSample]:
    """Return a sample of each version. Where it has a request of the smaller version, it has that of the other too."""
    row_counts, distinct_id_counts = _count_rows(history, names)
    schema = history.context.schema
    cells_per_row = len(schema.stored_columns) + len(schema.classes) + 1
    row_limit = min(max(_MAX_VERSION_CELL_COUNT // cells_per_row, _MIN_VERSION_ROW_LIMIT), MAX_VERSION_ROW_COUNT)
    smaller, larger = sorted(range(2), key=row_counts.__getitem__)
    rates = [row_limit / max(count, row_limit) for count in row_counts]
    if rates[larger] < 1 and 2 * distinct_id_counts[larger] < row_counts[larger]:
        # An id does not identify a request, so only equal rates keep pairs together.
        rows = [
            _collect_rows(history, name, lambda table: compute_sample_mask(_hash_id_periods(table), rates[larger]))
            for name in names
        ]
    else:
        smaller_rows = _collect_rows(
            history, names[smaller], lambda table: compute_sample_mask(table.key, rates[smaller])
        )
        partner_keys = np.append(np.sort(smaller_rows.key), np.uint64(2**64 - 1))

        def select_larger(table: HashedPredictions) -> Array:
            has_partner = partner_keys[partner_keys.searchsorted(table.key)] == table.key
            return np.asarray(has_partner | compute_sample_mask(table.key, rates[larger]))

        rows = [smaller_rows, _collect_rows(history, names[larger], select_larger)][:: -1 if smaller else 1]
    return [*map(VersionSample, rows, row_counts, strict=True)]


def _count_rows(history: ModelHistory, names: tuple[str, str]) -> tuple[list[int], list[float]]:
    """Return each version's row count, and an estimate of its number of distinct ids."""
    rate = _ID_SAMPLE_SIZE / max(history.joined.row_count, _ID_SAMPLE_SIZE)
    row_counts, sampled_keys = [0, 0], [np.empty(0, np.uint64)] * 2
    for chunk in history.joined.read_chunks():
        for index, name in enumerate(names):
            keys = chunk.predictions.key[compute_version_mask(name, chunk)]
            row_counts[index] += len(keys)
            sampled_keys[index] = np.union1d(sampled_keys[index], keys[compute_sample_mask(keys, rate)])
    return row_counts, [len(keys) / rate for keys in sampled_keys]


def _collect_rows(history: ModelHistory, name: str, compute_mask: Callable[[HashedPredictions], Array]) -> VersionRows:
    tables = [VersionRows.from_rows(history.context, Rows.create_empty(0))]
    for chunk in history.joined.read_chunks():
        if selected := chunk[compute_version_mask(name, chunk) & compute_mask(chunk.predictions)]:
            tables.append(VersionRows.from_rows(history.context, history.encode_rows(selected)))
    return VersionRows.concat(tables)


def compute_sample_mask(hashes: Array, rate: float) -> Array:
    """Select a share `rate` of the uint64 `hashes`. A lower rate selects a subset."""
    return np.asarray(hashes <= rate * 2.0**64)


def _hash_id_periods(predictions: HashedPredictions) -> Array:
    periods = (predictions.time // _RECURRING_ID_PERIOD_SECONDS).astype(np.int64).view(np.uint64)
    return mix_bits(predictions.key + mix_bits(periods))
