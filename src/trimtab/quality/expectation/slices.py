"""Slices of traffic: each quintile of each numeric feature, and each frequent category of each categorical one."""

from functools import cached_property
from typing import Self

import msgspec
import numpy as np

from trimtab.calibration.context import ModelContext
from trimtab.columnar.table import Array
from trimtab.detection.descriptions import get_category_formatter
from trimtab.streams.rows import Rows
from trimtab.streams.schema import Schema

_QUINTILE_COUNT = 5
_MAX_CATEGORY_COUNT = 200  # For each feature. The others form one slice.
_MIN_CATEGORY_ROWS = 3


class Slices(msgspec.Struct, frozen=True, dict=True, kw_only=True):
    """A slice's index is its column's offset plus its position: the values, then all others, then missing values."""

    numeric_columns: Array
    quintile_edges: Array  # Numeric columns by four edges.
    categories: dict[int, Array]  # By column: the sorted values that have their own slice.

    @classmethod
    def from_reference(cls, context: ModelContext, rows: Rows) -> Self:
        """The `segments` feature is sliced by value even if it is numeric."""
        matrix, categories, numeric_columns = context.schema.get_feature_matrix(rows), {}, []
        rare_names = context.schema.find_rare_features(rows) - {context.settings.segments}
        for index, column in enumerate(context.schema.stored_columns):
            if column.name in rare_names:
                continue
            present = matrix[~np.isnan(matrix[:, index]), index]
            if column.vocabulary or column.name == context.settings.segments:
                values, counts = np.unique(present, return_counts=True)
                frequent = np.argsort(-counts, kind="stable")[:_MAX_CATEGORY_COUNT]
                if len(frequent := frequent[counts[frequent] >= _MIN_CATEGORY_ROWS]):
                    categories[index] = np.sort(values[frequent])
            elif len(present):
                numeric_columns.append(index)
        sorted_columns = np.sort(matrix[:, numeric_columns], axis=0).T
        present_counts = (~np.isnan(sorted_columns)).sum(axis=1, keepdims=True)
        edge_indices = np.arange(1, _QUINTILE_COUNT) * present_counts // _QUINTILE_COUNT
        return cls(
            numeric_columns=np.array(numeric_columns, int),
            quintile_edges=np.take_along_axis(sorted_columns, edge_indices, axis=1),
            categories=categories,
        )

    @cached_property
    def members(self) -> list[tuple[int, str]]:
        """Each slice's column, and a name for its part of that column which a refit does not change."""
        numeric_names = [*[f"quintile {index}" for index in range(_QUINTILE_COUNT)], "missing"]
        members = [(column, name) for column in self.numeric_columns.tolist() for name in numeric_names]
        for column, values in self.categories.items():
            members += [(column, name) for name in (*map(repr, values.tolist()), "other", "missing")]
        return members

    @cached_property
    def keys(self) -> list[str]:
        return [f"{column}/{name}" for column, name in self.members]

    @cached_property
    def indices_by_key(self) -> dict[str, int]:
        return {key: index for index, key in enumerate(self.keys)}

    def assign_slices(self, schema: Schema, rows: Rows) -> Array:
        """Return the index of each row's slice in each column, as a matrix of columns by rows."""
        matrix = schema.get_feature_matrix(rows).T
        numbers = matrix[self.numeric_columns]
        quintiles = (numbers[:, None] > self.quintile_edges[:, :, None]).sum(axis=1)
        quintiles[np.isnan(numbers)] = _QUINTILE_COUNT
        by_column = [quintiles + (_QUINTILE_COUNT + 1) * np.arange(len(numbers))[:, None]]
        offset = (_QUINTILE_COUNT + 1) * len(numbers)
        for column, values in self.categories.items():
            positions = np.minimum(values.searchsorted(matrix[column]), len(values) - 1)
            other_positions = len(values) + np.isnan(matrix[column])
            by_column.append(offset + np.where(values[positions] == matrix[column], positions, other_positions)[None])
            offset += len(values) + 2
        return np.concatenate(by_column)

    def sum_by_slice(self, assignments: Array, row_values: Array) -> Array:
        return np.bincount(assignments.ravel(), np.tile(row_values, len(assignments)), len(self.members))

    def describe_slice(self, schema: Schema, slice_index: int) -> str:
        """Return the slice as a condition, such as `region = eu`."""
        column_index, member = self.members[slice_index]
        column = schema.stored_columns[column_index]
        if member == "missing":
            return f"{column.name} is missing"
        if member == "other":
            return f"{column.name} = a rare or new value"
        if column_index in self.categories:
            position = slice_index - self.indices_by_key[f"{column_index}/other"] + len(self.categories[column_index])
            format_value = get_category_formatter(schema, column_index)
            return f"{column.name} = {format_value(float(self.categories[column_index][position]))}"
        if schema.has_hidden_values(column.name):
            return f"a quintile of {column.name}"
        numeric_index, quintile = divmod(slice_index, _QUINTILE_COUNT + 1)
        edges = self.quintile_edges[numeric_index]
        if quintile == 0:
            return f"{column.name} ≤ {edges[0]:.4g}"
        if quintile == _QUINTILE_COUNT - 1:
            return f"{column.name} > {edges[-1]:.4g}"
        return f"{edges[quintile - 1]:.4g} < {column.name} ≤ {edges[quintile]:.4g}"
