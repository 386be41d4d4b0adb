"""Columns in which few rows have a value, in compressed sparse row (CSR) form."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain, compress, repeat
from typing import Any, Self, override

import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.table import Array, Index, Table


class SparseColumns(Table):
    """Each entry is one row's value in one column. `names` and `values` hold the entries, in order of their rows."""

    entry_counts: Array  # One for each row.
    names: Column  # Categories only.
    values: Column

    @classmethod
    def from_rows(cls, rows: Sequence[dict[Any, Any]], name_by_key: Mapping[Any, str]) -> Self:
        """Only the keys in `name_by_key` are included."""
        code_by_key = {key: code for code, key in enumerate(name_by_key)}
        codes = np.fromiter(map(code_by_key.get, chain.from_iterable(rows), repeat(-1)), np.int32)
        is_included = codes >= 0
        values = [*compress(chain.from_iterable(map(dict.values, rows)), is_included.tolist())]
        row_indices = np.repeat(np.arange(len(rows)), [*map(len, rows)])[is_included]
        names = Column(np.full(len(values), np.nan), codes[is_included], tuple(name_by_key.values()))
        return cls(np.bincount(row_indices, minlength=len(rows)), names, Column.from_values(values))

    @classmethod
    @override
    def create_empty(cls, row_count: int) -> Self:
        return cls(np.zeros(row_count, int), Column(np.empty(0), np.empty(0, np.int32)), Column.create_empty(0))

    @override
    def __getitem__(self, index: Index) -> Self:
        entry_indices = expand_ranges((self.entry_counts.cumsum() - self.entry_counts)[index], self.entry_counts[index])
        return type(self)(self.entry_counts[index], self.names[entry_indices], self.values[entry_indices])

    def get_row_indices(self) -> Array:
        """Return the row of each entry."""
        return np.repeat(np.arange(len(self)), self.entry_counts)

    def count_values(self) -> dict[str, int]:
        """Return the number of values of each column that has any."""
        counts: dict[str, int] = {}
        for name, count in zip(self.names.categories, self.names.count_categories().tolist(), strict=True):
            if count:
                counts[name] = counts.get(name, 0) + count
        return counts

    def rename_columns(self, to_name: Callable[[str], str | None]) -> Self:
        """`to_name` returns a column's new name, or None to remove it."""
        new_names = [*map(to_name, self.names.categories)]
        if tuple(new_names) == self.names.categories or self.names.codes is None:
            return self
        is_kept = np.array([name is not None for name in new_names], bool)
        entry_indices = np.flatnonzero(is_kept[self.names.codes])
        codes = (is_kept.cumsum() - 1).astype(np.int32)[self.names.codes[entry_indices]]
        names = Column(self.names.numbers[entry_indices], codes, tuple(name for name in new_names if name is not None))
        entry_counts = np.bincount(self.get_row_indices()[entry_indices], minlength=len(self))
        return type(self)(entry_counts, names, _drop_unused_categories(self.values[entry_indices]))

    def expand_columns(self, selected_names: Collection[str] | None = None) -> list[tuple[str, Column]]:
        """Return the selected columns, or all, in dense form. Two of them may have the same name."""
        if (codes := self.names.codes) is None:
            return []
        order, row_indices, columns = codes.argsort(kind="stable"), self.get_row_indices(), []
        boundaries = codes[order].searchsorted(np.arange(len(self.names.categories) + 1)).tolist()
        for code, name in enumerate(self.names.categories):
            if boundaries[code] < boundaries[code + 1] and (selected_names is None or name in selected_names):
                entry_indices = order[boundaries[code] : boundaries[code + 1]]
                values, column = self.values[entry_indices], Column.create_empty(len(self))
                column.numbers[row_indices[entry_indices]] = values.numbers
                if values.codes is not None and (values.codes >= 0).any():
                    column.codes, column.categories = np.full(len(self), -1, np.int32), values.categories
                    column.codes[row_indices[entry_indices]] = values.codes
                columns.append((name, column))
        return columns


def expand_ranges(starts: Array, counts: Array) -> Array:
    """Return the concatenation of `range(start, start + count)` for each pair."""
    return np.asarray(np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(counts.sum()))


def _drop_unused_categories(column: Column) -> Column:
    """The values of a removed column must not remain among the categories."""
    return Column.concat([column])
