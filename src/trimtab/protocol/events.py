"""Convert events, given as Python values, to the columns of a block."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, repeat
from operator import itemgetter
from struct import Struct
from struct import error as struct_error
from typing import Any

import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.hashing import MAX_EMBEDDING_WIDTH, PROJECTED_WIDTH, project_vectors
from trimtab.columnar.table import Array
from trimtab.columnar.values import encode_id, to_class_name, to_feature_name
from trimtab.protocol.blocks import MAX_CLASS_COUNT, MAX_FEATURE_COUNT, MAX_ID_BYTES, Predictions
from trimtab.protocol.probabilities import rescale_probabilities

type _GetterFactory = Callable[..., Callable[[Any], Any]]  # Such as `itemgetter`.

EMBEDDING_NAMES = tuple(f"embedding[{axis}]" for axis in range(PROJECTED_WIDTH))
_MAX_COERCED_SHARE = 1 / 32  # Above it, coercing each column is faster than coercing these rows.


def to_class_probabilities(probabilities: Any, classes: Sequence[str] = ()) -> dict[Any, Any]:
    """Return one row's probabilities by class, from a mapping, a sequence or a single score.

    A single score belongs to the second of two classes. Classes are numbered from 0 if `classes` has the wrong length.
    Percentages are converted, and any other scale raises ProbabilityScaleError.
    """
    if type(probabilities) is dict or isinstance(probabilities, Mapping):
        return rescale_probabilities(dict(probabilities))
    values = (probabilities.ravel() if type(probabilities) is np.ndarray else np.ravel(probabilities)).tolist()
    if len(values) == 1:
        return rescale_probabilities({classes[1] if len(classes) == 2 else "1": values[0]})
    names = classes if len(classes) == len(values) else range(len(values))
    return rescale_probabilities(dict(zip(names, values, strict=True)))


def project_embedding(embedding: Any) -> dict[str, float]:
    """Return an embedding as at most PROJECTED_WIDTH named features. Raises ValueError if it is too wide."""
    try:
        vector = np.asarray(embedding, float).ravel()
    except OverflowError:  # An int is too large for a float. It is clipped, as a feature is.
        vector = Column.from_values(np.ravel(embedding).tolist()).numbers
    if len(vector) > MAX_EMBEDDING_WIDTH:
        raise ValueError(f"an embedding has {len(vector)} dimensions; the limit is {MAX_EMBEDDING_WIDTH}")
    with np.errstate(all="ignore"):
        return dict(zip(EMBEDDING_NAMES, project_vectors(vector).tolist(), strict=False))


def encode_ids(ids: Sequence[Any]) -> Array:
    """Return an array of byte strings, with the result of `encode_id` for each id.

    An id over MAX_ID_BYTES is truncated to one byte more, since every item of the array has the longest id's size.
    """
    id_types = set(map(type, ids))
    with suppress(ValueError):  # numpy encodes only ASCII, and Python limits the digits of an int.
        if id_types == {int}:
            return np.array(ids, "S")
        if id_types == {str}:
            return _pack_ids(ids)
    return _pack_ids(list(map(encode_id, ids)))


def _pack_ids(ids: Sequence[str] | Sequence[bytes]) -> Array:
    return np.array(ids, f"S{min(max(map(len, ids), default=1), MAX_ID_BYTES + 1)}")


def transpose_rows(rows: Iterable[Iterable[Any]], width: int) -> list[list[Any]]:
    """Return the `width` columns of `rows`. `zip(*rows)` holds an iterator for each row, which triggers the GC."""
    values = list(chain.from_iterable(rows))
    return [values[column_index::width] for column_index in range(width)]


def build_columns(
    rows: Sequence[dict[Any, Any]], to_name: Callable[[Any], str | None], max_column_count: int
) -> dict[str, Column]:
    """Return a column for each of the `max_column_count` most frequent keys. Rows may differ in their keys.

    `to_name` converts a key to its column's name, or to None to omit it.
    """
    if (columns := build_uniform_columns(rows, to_name, max_column_count)) is not None:
        return columns
    keys = list(dict.fromkeys(chain.from_iterable(rows)))
    if len(keys) > max_column_count:  # One row with many keys must not displace the keys of the other rows.
        keys = [key for key, _ in Counter(chain.from_iterable(rows)).most_common(max_column_count)]
    return build_selected_columns(rows, keys, to_name)


def build_uniform_columns(
    rows: Sequence[dict[Any, Any]], to_name: Callable[[Any], str | None], max_column_count: int
) -> dict[str, Column] | None:
    """The fast path of `build_columns`. Returns None unless all rows have the same keys, and at least two."""
    keys = list(rows[0]) if rows else []
    if len(keys) < 2 or len(keys) > max_column_count or set(map(len, rows)) != {len(keys)}:
        return None
    try:
        return build_keyed_columns(rows, keys, to_name)
    except KeyError:
        return None


def build_keyed_columns(
    rows: Sequence[Any],
    keys: list[Any],
    to_name: Callable[[Any], str | None],
    build_getter: _GetterFactory = itemgetter,
) -> dict[str, Column]:
    """Return a column for each of `keys`, which every row must have. The rows need not be dicts."""
    numeric_keys = [key for key in keys if type(rows[0].get(key)) in (float, int)]
    numeric_columns = _build_numeric_columns(rows, numeric_keys, build_getter)
    other_values = {key: [*map(build_getter(key), rows)] for key in keys if key not in numeric_columns}
    return _name_columns(keys, to_name, lambda key: numeric_columns.get(key) or Column.from_values(other_values[key]))


def build_selected_columns(
    rows: Sequence[dict[Any, Any]], keys: Iterable[Any], to_name: Callable[[Any], str | None]
) -> dict[str, Column]:
    return _name_columns(keys, to_name, lambda key: Column.from_values([row.get(key) for row in rows]))


def _name_columns(
    keys: Iterable[Any], to_name: Callable[[Any], str | None], build_column: Callable[[Any], Column]
) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    for key in keys:
        if (name := to_name(key)) is not None:
            add_column(columns, name, build_column(key))
    return columns


def add_column(columns: dict[str, Column], name: str, column: Column) -> None:
    """Two keys with one name, such as the classes 1 and "1", are merged."""
    columns[name] = column.fill_missing(columns[name]) if name in columns else column


def unpack_matrix(packed_rows: Iterable[bytes], width: int) -> Array:
    """Return the numbers of `width` columns, as a (column, row) matrix. Each row holds `width` native doubles."""
    return Column.from_numbers(np.frombuffer(b"".join(packed_rows)).reshape(-1, width).T.copy()).numbers


def _build_numeric_columns(rows: Sequence[Any], keys: list[Any], build_getter: _GetterFactory) -> dict[Any, Column]:
    """Convert `keys` without running bytecode for each value. A column with a category is left to the caller.

    Returns no columns if over _MAX_COERCED_SHARE of the rows have a value that is not a number, such as None.
    """
    if len(keys) < 2:
        return {}
    pack_row, packed_rows = Struct(f"{len(keys)}d").pack, []
    coerced_row_count, has_category = 0, np.zeros(len(keys), bool)
    for values in map(build_getter(*keys), rows):
        try:
            packed_rows.append(pack_row(*values))
        except struct_error:
            if (coerced_row_count := coerced_row_count + 1) > _MAX_COERCED_SHARE * len(rows):
                return {}
            coerced_row = Column.from_values(values)
            packed_rows.append(coerced_row.numbers.tobytes())
            has_category |= coerced_row.codes is not None and coerced_row.codes >= 0
    matrix = unpack_matrix(packed_rows, len(keys))
    # A boolean is packed as 0 or 1, but is also a category.
    needs_type_checks = (has_category | ((matrix == 0) | (matrix == 1)).any(axis=1)).tolist()
    return {
        key: Column(numbers)
        for key, numbers, needs_type_check in zip(keys, matrix, needs_type_checks, strict=True)
        if not needs_type_check or set(map(type, map(build_getter(key), rows))) <= {float, int}
    }


def build_text_column(values: Sequence[Any], to_text: Callable[[Any], str] = to_feature_name) -> Column | None:
    """Return a column of categories only, or None if every value is None.

    Numeric strings are not parsed, so version "1.10" stays distinct from "1.1".
    """
    distinct_values = (value for value in dict.fromkeys(values) if value is not None)
    code_by_value = {value: code for code, value in enumerate(distinct_values)}
    if not code_by_value:
        return None
    codes = np.fromiter(map(code_by_value.get, values, repeat(-1)), np.int32, len(values))
    return Column(np.full(len(codes), np.nan), codes, tuple(map(to_text, code_by_value)))


def build_optional_column(values: Sequence[Any]) -> Column | None:
    """Return None if every value is None."""
    return Column.from_values(values) if set(map(type, values)) - {type(None)} else None


def build_optional_columns(
    rows: Sequence[dict[Any, Any] | None], to_name: Callable[[Any], str | None], max_column_count: int
) -> dict[str, Column]:
    """Like `build_columns`, but a row may be None."""
    return build_columns([row or {} for row in rows], to_name, max_column_count) if any(rows) else {}


def build_predictions(
    ids: Sequence[Any] | Array,
    times: Sequence[float] | Array,
    features: Sequence[dict[Any, Any]],
    predictions: Sequence[Any],
    probabilities: Sequence[dict[Any, Any] | None] = (),
    uncertainties: Sequence[Any] = (),
) -> Predictions:
    """Build a table from sequences with one entry for each request. `times` are Unix timestamps in seconds."""
    return Predictions(
        ids=ids if isinstance(ids, np.ndarray) and ids.dtype.kind == "S" else encode_ids(list(ids)),
        time=np.asarray(times, float),
        prediction=Column.from_outcomes(predictions),
        features=build_columns(features, to_feature_name, MAX_FEATURE_COUNT),
        probabilities=build_optional_columns(probabilities, to_class_name, MAX_CLASS_COUNT),
        uncertainty=build_optional_column(uncertainties),
    )
