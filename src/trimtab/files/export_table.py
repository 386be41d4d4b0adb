"""Predictions and labels as one table, in the layout that replay and a reference accept."""

from collections.abc import Callable, Iterable, Iterator
from enum import Flag, IntEnum, auto
from math import inf, isnan
from typing import NamedTuple

import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.table import Array
from trimtab.columnar.values import format_number
from trimtab.files.column_layout import FEATURE_PREFIX, PROBABILITY_PREFIX, RESERVED_COLUMN_NAMES
from trimtab.protocol.blocks import Predictions
from trimtab.protocol.sparse_features import expand_features

type ChunkReader = Callable[[], Iterable[tuple[Predictions, Column]]]  # Each call yields the same rows and labels.

_MAX_BATCH_ROW_COUNT = 2_000  # Sparse features are expanded for one batch at a time.


class ValueTypes(Flag):
    NUMBER = auto()
    BOOLEAN = auto()
    TEXT = auto()


class _ColumnGroup(IntEnum):
    """In the order of the table's columns."""

    FEATURE = auto()
    PREDICTION = auto()
    PROBABILITY = auto()
    VERSION = auto()
    LABEL = auto()


type _ColumnKey = tuple[_ColumnGroup, str]


class ExportBatch(NamedTuple):
    ids: list[str]
    times: Array  # Epoch seconds.
    columns: list[Column]  # One for each of `ExportTable.column_names`.


class ExportTable:
    """It reads the chunks once to find all columns, so that only one chunk is in memory at a time."""

    def __init__(self, read_chunks: ChunkReader, with_labels: bool) -> None:
        self._read_chunks = read_chunks
        self.row_count, self.first_time, self.last_time = 0, inf, -inf
        types_by_key = {
            (_ColumnGroup.PREDICTION, "prediction"): ValueTypes(0),
            (_ColumnGroup.LABEL, "label"): ValueTypes(0),
        }
        for rows, columns in self._read_keyed_batches():
            self.row_count += len(rows)
            self.first_time = min(self.first_time, float(rows.time.min()))
            self.last_time = max(self.last_time, float(rows.time.max()))
            for key, column in columns.items():
                types_by_key[key] = types_by_key.get(key, ValueTypes(0)) | _get_value_types(column)
        keys = [key for key in types_by_key if with_labels or key[0] != _ColumnGroup.LABEL]
        self._keys = sorted(keys, key=lambda key: key[0])
        field_names = {
            "",
            *RESERVED_COLUMN_NAMES,
            *(name.lower() for group, name in keys if group != _ColumnGroup.FEATURE),
        }
        self.column_names = [  # They follow `id` and `timestamp`.
            FEATURE_PREFIX + name if group == _ColumnGroup.FEATURE and name.lower() in field_names else name
            for group, name in self._keys
        ]
        self.column_types = [types_by_key[key] for key in self._keys]

    def read_batches(self) -> Iterator[ExportBatch]:
        for rows, columns in self._read_keyed_batches():
            ids, empty_column = np.strings.decode(rows.ids, errors="replace").tolist(), Column.create_empty(len(rows))
            yield ExportBatch(ids, rows.time, [columns.get(key, empty_column) for key in self._keys])

    def _read_keyed_batches(self) -> Iterator[tuple[Predictions, dict[_ColumnKey, Column]]]:
        for predictions, labels in self._read_chunks():
            for start in range(0, len(predictions), _MAX_BATCH_ROW_COUNT):
                batch_slice = slice(start, start + _MAX_BATCH_ROW_COUNT)
                rows = expand_features(predictions[batch_slice])
                yield rows, _collect_columns(rows, labels[batch_slice])


def _collect_columns(rows: Predictions, labels: Column) -> dict[_ColumnKey, Column]:
    columns = {(_ColumnGroup.FEATURE, name): column for name, column in rows.features.items()}
    for class_name, column in rows.probabilities.items():
        columns[_ColumnGroup.PROBABILITY, PROBABILITY_PREFIX + class_name] = column
    if rows.version is not None:
        columns[_ColumnGroup.VERSION, "model_version"] = rows.version
    return columns | {(_ColumnGroup.PREDICTION, "prediction"): rows.prediction, (_ColumnGroup.LABEL, "label"): labels}


def _get_value_types(column: Column) -> ValueTypes:
    """A numeric string whose zeros matter, such as "00042", is text."""
    has_number = ~np.isnan(column.numbers)
    has_category = np.zeros(len(column), bool) if column.codes is None else column.codes >= 0
    is_boolean = has_number & column.get_text_mask()
    masks = {
        ValueTypes.NUMBER: has_number & ~has_category,
        ValueTypes.BOOLEAN: is_boolean,
        ValueTypes.TEXT: has_category & ~is_boolean,
    }
    return ValueTypes(sum(value_type.value for value_type, mask in masks.items() if mask.any()))


def format_values(column: Column, format_category: Callable[[str], str] = str) -> list[str]:
    """Return each row's value as text, which is empty if the value is missing."""
    codes = [-1] * len(column) if column.codes is None else column.codes.tolist()
    categories = [*map(format_category, column.categories)]
    return [
        categories[code] if code >= 0 else "" if isnan(number) else format_number(number)
        for code, number in zip(codes, column.numbers.tolist(), strict=True)
    ]
