"""Structs of arrays with one entry for each row, and their MessagePack encoding."""

from collections import deque
from collections.abc import Sequence
from typing import Any, Self

import msgspec
import numpy as np
from msgspec.structs import astuple

type Array = np.ndarray
type Index = Array | slice

_MIN_BROADCAST_ROW_COUNT = 10_000  # In a shorter column, the memory saved is not worth the test for equal values.


class Table(msgspec.Struct):
    """Rows stored as columns. The first field is never None, and its length is the row count.

    A field may be an array, a table or a dict of tables. Any other value applies to all rows and is copied unchanged.
    """

    def __len__(self) -> int:
        return len(getattr(self, self.__struct_fields__[0]))

    def __getitem__(self, index: Index) -> Self:
        if isinstance(index, np.ndarray) and index.dtype != np.intp:  # numpy would convert it again for each column.
            index = np.arange(len(self))[index] if index.dtype == bool else index.astype(np.intp, casting="same_kind")
        return type(self)(
            *[
                value[index] if type(value) is np.ndarray and value.ndim == 1 else _select_rows(value, index)
                for value in astuple(self)
            ]
        )

    @classmethod
    def create_empty(cls, row_count: int) -> Self:
        """Return rows of missing values. `concat` uses them for a nested table that only some of its inputs have."""
        raise NotImplementedError

    @classmethod
    def concat(cls, tables: Sequence[Self]) -> Self:
        """Return the rows of all `tables` in order. If only one has rows, it is returned without a copy."""
        tables = [table for table in tables if len(table)] or tables[:1]
        if len(tables) == 1:
            return tables[0]
        row_counts = [len(table) for table in tables]
        return cls(*[_concat_field(values, row_counts) for values in zip(*map(astuple, tables), strict=True)])


def compact_tables[T: Table](tables: list[T], indices: Array | None = None) -> T:
    """Return `concat(tables)`, or its rows at `indices`, with little memory. The result's arrays may be read-only.

    `tables` is cleared, so that each input column is freed as soon as it is copied, unless the caller holds it.
    A long column of equal values becomes a broadcast view of one.
    """
    tables[:] = [table for table in tables if len(table)] or tables[:1]
    table_type, row_counts = type(tables[0]), [len(table) for table in tables]
    fields = deque(zip(*map(astuple, tables), strict=True))
    tables.clear()
    columns = []
    while fields:
        column = _concat_field(fields.popleft(), row_counts) if len(row_counts) > 1 else fields.popleft()[0]
        column = column if indices is None else _select_rows(column, indices)
        is_long = type(column) is np.ndarray and len(column) >= _MIN_BROADCAST_ROW_COUNT
        columns.append(_broadcast_if_constant(column) if is_long else column)
    return table_type(*columns)


def _broadcast_if_constant(array: Array) -> Array:
    """Bit patterns are compared, so NaN equals NaN, and 0.0 differs from -0.0."""
    if array.ndim > 1 or array.dtype.kind not in "biuf":
        return array
    bits = array.view(f"u{array.itemsize}")
    is_constant = bits[-1] == bits[0] and (bits == bits[0]).all()
    return np.broadcast_to(array[0], len(array)) if is_constant else array


def _select_rows(value: Any, index: Index) -> Any:
    """`index` must not be a boolean mask."""
    if type(value) is np.ndarray:
        # `take` is several times faster on a matrix, but it first copies one that is not contiguous.
        uses_take = value.ndim > 1 and type(index) is np.ndarray and value.size and value.flags.c_contiguous
        return value.take(index, axis=0) if uses_take else value[index]
    if isinstance(value, dict):
        return {name: column[index] for name, column in value.items()}
    return value[index] if isinstance(value, Table) else value


def _concat_field(values: Sequence[Any], row_counts: list[int]) -> Any:
    """Concatenate one field. `values` and `row_counts` have one entry for each table."""
    if type(first_value := values[0]) is np.ndarray and first_value.ndim == 1:
        return np.concatenate(values)
    if first_value is None:
        first_value = next((value for value in values if value is not None), None)
    if isinstance(first_value, np.ndarray):
        if first_value.ndim == 2:
            width = max(value.shape[1] for value in values)
            values = [pad_columns(value, width) for value in values]
        return np.concatenate(values)
    if isinstance(first_value, dict):
        names = dict.fromkeys(name for value in values for name in value)
        return {name: _concat_field([value.get(name) for value in values], row_counts) for name in names}
    if isinstance(first_value, Table):
        tables = [
            first_value.create_empty(row_count) if value is None else value
            for value, row_count in zip(values, row_counts, strict=True)
        ]
        return first_value.concat(tables)
    return first_value


def pad_columns(matrix: Array, width: int) -> Array:
    """Extend `matrix` to `width` columns, with NaN for floats and 0 otherwise. Older rows lack the newer columns."""
    if matrix.shape[1] >= width:
        return matrix
    padding = np.full((len(matrix), width - matrix.shape[1]), np.nan if matrix.dtype.kind == "f" else 0, matrix.dtype)
    return np.hstack([matrix, padding])


def encode_array(array: Array) -> tuple[str, tuple[int, ...], bytes]:
    """Return the dtype, shape and bytes of `array`. This is msgspec's `enc_hook`."""
    return array.dtype.str, array.shape, array.tobytes()


def decode_array(_: type, encoded: Any) -> Array:
    """Return a read-only array from the result of `encode_array`. This is msgspec's `dec_hook`."""
    dtype, shape, data = encoded
    array = np.frombuffer(data, dtype)
    if array.dtype.kind not in "biufS":
        raise ValueError(f"an array's dtype must be boolean, integer, float or bytes, got {dtype!r}")
    return array if shape == [len(array)] else array.reshape(shape)


def encode_msgpack(value: object) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=encode_array)


def decode_msgpack[T](data: bytes, value_type: type[T]) -> T:
    return msgspec.msgpack.decode(data, type=value_type, dec_hook=decode_array)
