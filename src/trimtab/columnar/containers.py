"""Read the arrays and tables of numpy, pandas, Polars, Arrow and similar libraries, without importing them."""

from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from trimtab.columnar.table import Array

SCALAR_TYPES = frozenset({float, int, str, bool, type(None), np.float64, np.float32, np.int64})
_MAX_NESTING_DEPTH = 4


def to_array(values: Any) -> Array:
    """Convert an array, a sparse matrix or a table's column. Masked entries, dates and durations become None."""
    array = np.asanyarray(values.toarray() if hasattr(values, "toarray") else values)
    if array.dtype.kind in "Mm":
        return np.full(array.shape, None)
    return np.array(array.tolist(), object) if hasattr(array, "mask") else np.asarray(array)


def to_scalar(value: Any) -> Any:
    """Return the only element of a list, a tuple, an array or a table. Any other value is returned unchanged.

    `model.predict` returns such a container even for one row. The result is None if `value` cannot be inspected.
    """
    try:
        if type(value) in SCALAR_TYPES:
            return value
        for _ in range(_MAX_NESTING_DEPTH):
            if isinstance(value, list | tuple) and len(value) == 1:
                value = value[0]
            elif (element := unwrap_array(value)) is not value:
                value = element
            else:
                break
    except Exception:
        return None
    return value


def unwrap_array(value: Any) -> Any:
    """Return the element of an array or a table of size 1, and any other value unchanged."""
    if hasattr(value, "__array__") and not isinstance(value, np.generic):
        with suppress(Exception):  # A tensor on a GPU cannot become an array, but `float` converts it.
            if prod(value.shape if hasattr(value, "shape") else [len(value)]) == 1:
                return to_array(value).item()
    return value


def get_table_columns(table: Any) -> dict[Any, Any] | None:
    """Return the columns of a data frame or a structured array by name, or None if `table` is neither."""
    if isinstance(table, np.ndarray | np.void):
        names = table.dtype.names
    elif not hasattr(table, "columns"):
        return None
    elif hasattr(table, "items"):
        return dict(table.items())
    else:
        names = getattr(table, "column_names", table.columns)
    return None if names is None else {name: table[name] for name in names}
