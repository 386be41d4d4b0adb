"""A set of rows with vectorized lookup by key, organized like a log-structured merge tree."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, cast

import msgspec
import numpy as np

from trimtab.columnar.sparse import expand_ranges
from trimtab.columnar.table import Array, Table, compact_tables

_MERGE_RATIO = 3
_MIN_RUN_SIZE = 256
_ROW_INDEX_BITS = 32  # A position is a run's index, followed by this many bits of a row's index in that run.
_NO_POSITIONS = np.empty(0, np.int64)


class SortedRun[T: Table](msgspec.Struct, dict=True):
    """Rows in insertion order, with a sorted index. Only `is_live` changes, so a checkpoint writes the rest once."""

    rows: T
    sorted_keys: Array
    sort_order: Array  # The row index of each of `sorted_keys`.
    is_live: Array
    live_count: int

    @cached_property
    def secondary_indexes(self) -> dict[object, Any]:
        """These are built on first use and are never stored. Only keys that occur more than once need them."""
        return {}

    def find_keys(self, keys: Array) -> tuple[Array, Array]:
        """Return the indices of the `keys` that have a live row, and the indices of those rows."""
        positions = np.minimum(self.sorted_keys.searchsorted(keys), len(self.sort_order) - 1)
        key_indices = (self.sorted_keys[positions] == keys).nonzero()[0]
        row_indices = self.sort_order[positions[key_indices]]
        is_live = self.is_live[row_indices]
        return key_indices[is_live], row_indices[is_live]

    def find_ranges(self, keys: Array) -> tuple[Array, Array]:
        """Return the start and the length of each key's range in `sorted_keys`."""
        starts = self.sorted_keys.searchsorted(keys)
        return starts, self.sorted_keys.searchsorted(keys, "right") - starts

    def may_contain_keys(self, keys: Array) -> Array:
        """Return whether each of `keys` has a row, which may have been removed."""
        return np.asarray(self.sorted_keys.take(self.sorted_keys.searchsorted(keys), mode="clip") == keys)

    def remove_rows(self, row_indices: Array) -> None:
        self.is_live = self.is_live.copy()  # An array that was restored from a checkpoint is read-only.
        self.is_live[row_indices] = False
        self.live_count -= len(row_indices)


class KeyedStore[T: Table](msgspec.Struct):
    """`T` must have a `key` column. `contains_keys` and `pop_rows` are for keys that have at most one row.

    A position identifies one row until the store next changes. Ascending positions are in insertion order.
    """

    runs: list[SortedRun[T]] = []  # Oldest first. Each is several times as large as the next.

    def __len__(self) -> int:
        return sum(run.live_count for run in self.runs)

    def add_rows(self, rows: T) -> None:
        if not (row_count := len(rows)):
            return
        start = stop = len(self.runs)
        while start and self.runs[start - 1].live_count <= max(_MERGE_RATIO * row_count, _MIN_RUN_SIZE):
            start -= 1
            row_count += self.runs[start].live_count
        run = _build_run(self._pop_runs(start, stop, rows) if start < stop else rows)
        self.runs.append(run)

    def contains_keys(self, keys: Array) -> Array:
        is_present = np.zeros(len(keys), bool)
        for _, key_indices, _ in self._find_matches(keys):
            is_present[key_indices] = True
        return is_present

    def may_contain_keys(self, sorted_keys: Array) -> Array:
        """Like `contains_keys`, but keys may repeat in the store, and a removed row may still count."""
        is_present = np.zeros(len(sorted_keys), bool)
        for run in self.runs:
            is_present |= run.may_contain_keys(sorted_keys)
        return is_present

    def has_repeated_keys(self, sorted_keys: Array) -> bool:
        """Return whether any of `sorted_keys` has several rows. A removed row may still count."""
        return bool(np.any(sum(run.find_ranges(sorted_keys)[1] for run in self.runs) > 1))

    def contains_hashes(self, hashes: Array, hash_rows: Callable[[T], Array]) -> Array:
        """Return whether each of `hashes` is the hash of a row. The function `hash_rows` also names the index."""
        is_present = np.zeros(len(hashes), bool)
        for run in self.runs:
            if hash_rows not in run.secondary_indexes:
                order = (row_hashes := hash_rows(run.rows)).argsort().astype(np.int32)
                run.secondary_indexes[hash_rows] = row_hashes[order], order
            sorted_hashes, order = run.secondary_indexes[hash_rows]
            positions = np.minimum(sorted_hashes.searchsorted(hashes), len(order) - 1)
            is_present |= (sorted_hashes[positions] == hashes) & run.is_live[order[positions]]
        return is_present

    def list_positions(self) -> Array:
        """Return the ascending positions of all rows."""
        chunks = [run.is_live.nonzero()[0] + (index << _ROW_INDEX_BITS) for index, run in enumerate(self.runs)]
        return np.concatenate([_NO_POSITIONS, *chunks])

    def find_positions(self, keys: Array) -> Array:
        """Return the ascending positions of all rows with any of `keys`."""
        unique_keys, chunks = np.unique(keys), [_NO_POSITIONS]
        for run_index, run in enumerate(self.runs):
            indices = expand_ranges(*run.find_ranges(unique_keys))
            chunks.append(self._to_positions(run_index, run.sort_order[indices]))
        return np.concatenate(chunks)

    def find_neighbors(self, keys: Array, times: Array, time_column: str = "time", by_version: bool = False) -> Array:
        """Return ascending positions that include each key's nearest rows before, at and after its time.

        With `by_version`, they include those of each `version`, and `sequence_number` orders equal times. The cost
        does not grow with a key's number of rows.
        """
        chunks = [_NO_POSITIONS]
        for run_index, run in enumerate(self.runs):
            if not (is_present := run.may_contain_keys(keys)).any():
                continue
            if (index_name := (time_column, by_version)) not in run.secondary_indexes:
                run.secondary_indexes[index_name] = _build_time_indexes(run.rows, time_column, by_version)
            queries, row_indices = encode_key_times(keys[is_present], times[is_present]), []
            for key_times, order in run.secondary_indexes[index_name]:
                starts = key_times.searchsorted(queries)
                indices = np.array([starts - 1, starts, key_times.searchsorted(queries, "right")]) % len(order)
                row_indices.append(order[indices[key_times.real[indices] == queries.real]])
            chunks.append(self._to_positions(run_index, np.concatenate(row_indices)))
        return np.concatenate(chunks)

    def get_rows[R: Table | Array](self, positions: Array, convert: Callable[[T], R]) -> list[R]:
        """Return the rows at ascending `positions`, in one table for each run. `convert` selects their columns."""
        return [cast("R", convert(run.rows)[row_indices]) for run, row_indices in self._split_positions(positions)]

    def pop_positions(self, positions: Array) -> T:
        """Remove and return the rows at `positions`, in that order. There must be at least one, and no repeats."""
        tables, order = [], positions.argsort()
        for run, row_indices in self._split_positions(positions[order]):
            tables.append(run.rows[row_indices])
            run.remove_rows(row_indices)
        self._compact_runs()
        rows = tables[0].concat(tables)
        return rows if (order[1:] > order[:-1]).all() else rows[order.argsort()]

    def pop_rows(self, keys: Array) -> tuple[Array, T] | None:
        """Remove the rows with these `keys`. Returns the ascending indices of the keys found, and their rows."""
        index_chunks, tables = [], []
        for run, key_indices, row_indices in self._find_matches(keys):
            order = key_indices.argsort()
            index_chunks.append(key_indices[order])
            tables.append(run.rows[row_indices[order]])
            run.remove_rows(row_indices)
        if not tables:
            return None
        self._compact_runs()
        if len(tables) == 1:
            return index_chunks[0], tables[0]
        order = (key_indices := np.concatenate(index_chunks)).argsort()
        return key_indices[order], tables[0].concat(tables)[order]

    def discard_rows(self, predicate: Callable[[T], Array]) -> int:
        """Remove the rows for which `predicate` is true, and return their number."""
        previous_count = len(self)
        for run in self.runs:
            if len(row_indices := (predicate(run.rows) & run.is_live).nonzero()[0]):
                run.remove_rows(row_indices)
        self._compact_runs()
        return previous_count - len(self)

    def pop_matching_rows(self, predicate: Callable[[T], Array]) -> list[T]:
        """Remove and return the rows for which `predicate` is true, in one table for each run that has any."""
        tables = []
        for run in self.runs:
            if len(row_indices := (predicate(run.rows) & run.is_live).nonzero()[0]):
                tables.append(run.rows[row_indices])
                run.remove_rows(row_indices)
        self._compact_runs()
        return tables

    def keep_newest(self, max_count: int) -> int:
        """Remove the oldest rows beyond `max_count`, and return their number."""
        excess_count = removed_count = max(0, len(self) - max_count)
        for run in self.runs:
            if excess_count:
                run.remove_rows(row_indices := run.is_live.nonzero()[0][:excess_count])
                excess_count -= len(row_indices)
        if removed_count:
            self._compact_runs()
        return removed_count

    def drain_rows(self) -> T:
        """Remove and return all rows, oldest first. The store must not be empty. The arrays may be read-only."""
        return self._pop_runs(0, len(self.runs))

    def _pop_runs(self, start: int, stop: int, *new_tables: T) -> T:
        """Remove `runs[start:stop]`, and return their live rows followed by `new_tables`."""
        tables = [*(run.rows for run in self.runs[start:stop]), *new_tables]
        masks = [*(run.is_live for run in self.runs[start:stop]), np.ones(sum(map(len, new_tables)), bool)]
        del self.runs[start:stop]
        is_live = np.concatenate(masks)
        return compact_tables(tables, None if is_live.all() else is_live.nonzero()[0])

    def _find_matches(self, keys: Array) -> Iterator[tuple[SortedRun[T], Array, Array]]:
        """Yield each run that has any of `keys`, with the indices of those keys and of their rows."""
        if self.runs:
            order = keys.argsort()  # A binary search for sorted keys is several times faster.
            sorted_keys = keys[order]
            for run in self.runs:
                key_indices, row_indices = run.find_keys(sorted_keys)
                if len(key_indices):
                    yield run, order[key_indices], row_indices

    def _to_positions(self, run_index: int, row_indices: Array) -> Array:
        live_indices = np.unique(row_indices[self.runs[run_index].is_live[row_indices]])
        return np.asarray(live_indices.astype(np.int64) + (run_index << _ROW_INDEX_BITS))

    def _split_positions(self, positions: Array) -> Iterator[tuple[SortedRun[T], Array]]:
        boundaries = positions.searchsorted(np.arange(len(self.runs) + 1) << _ROW_INDEX_BITS).tolist()
        for run_index, run in enumerate(self.runs):
            if len(run_positions := positions[boundaries[run_index] : boundaries[run_index + 1]]):
                yield run, run_positions - (run_index << _ROW_INDEX_BITS)

    def _compact_runs(self) -> None:
        """Drop empty runs, and rebuild those in which at most a third of the rows are live."""
        self.runs = [run for run in self.runs if run.live_count]
        for index in [index for index, run in enumerate(self.runs) if 3 * run.live_count <= len(run.is_live)]:
            self.runs.insert(index, _build_run(self._pop_runs(index, index + 1)))


def find_unseen_indices(keys: Array, is_seen: Array) -> Array:
    """Return the indices of the `keys` that are not marked in `is_seen` and do not occur earlier in `keys`."""
    sorted_keys = np.sort(keys)
    if (sorted_keys[1:] == sorted_keys[:-1]).any():
        is_first = np.zeros(len(keys), bool)
        is_first[np.unique(keys, return_index=True)[1]] = True
        is_seen = is_seen | ~is_first
    return (~is_seen).nonzero()[0]


def encode_key_times(keys: Array, times: Array) -> Array:
    """Return complex numbers, which numpy orders by key and then by time. They hold 53 bits of each key."""
    key_times = np.empty(len(keys), complex)
    key_times.real, key_times.imag = keys >> 11, times
    return key_times


def _build_time_indexes(rows: Any, time_column: str, by_version: bool) -> list[tuple[Array, Array]]:
    """Return the sorted `encode_key_times` and their row indices, for all rows or for each version."""
    key_times = encode_key_times(rows.key, getattr(rows, time_column))
    if not by_version:
        order = key_times.argsort(kind="stable").astype(np.int32)
        return [(key_times[order], order)]
    order = np.lexsort([rows.sequence_number, key_times.imag, key_times.real, rows.version]).astype(np.int32)
    return [(key_times[group], group) for group in np.split(order, np.flatnonzero(np.diff(rows.version[order])) + 1)]


def _build_run[T: Table](rows: T) -> SortedRun[T]:
    keys: Array = rows.key  # type: ignore[attr-defined]
    order = keys.argsort()
    return SortedRun(
        rows=rows,
        sorted_keys=keys[order],
        sort_order=order.astype(np.int32),
        is_live=np.ones(len(keys), bool),
        live_count=len(keys),
    )
