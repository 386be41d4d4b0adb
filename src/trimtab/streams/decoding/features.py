"""Converts rows of features to columns. A nested object is flattened to features with names like `rider.age`."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from trimtab.columnar.column import Column
from trimtab.columnar.sparse import SparseColumns
from trimtab.columnar.values import MAX_CATEGORY_LENGTH, to_feature_name
from trimtab.protocol.blocks import MAX_FEATURE_COUNT
from trimtab.protocol.events import add_column, build_columns, build_keyed_columns, project_embedding
from trimtab.protocol.naming import is_excluded, to_named_features
from trimtab.protocol.policy import FeatureNaming
from trimtab.protocol.sparse_features import build_mixed_columns
from trimtab.streams.decoding.extraction import convert_columns_to_rows
from trimtab.streams.decoding.object_structs import ObjectStruct, find_struct_type

MAX_NESTING_DEPTH = 8


def flatten_features(
    row: dict[Any, Any] | ObjectStruct, should_flatten: Callable[[str], object] = lambda _: True
) -> dict[str, Any]:
    """Return at most MAX_FEATURE_COUNT features. An object is dropped unless `should_flatten` accepts its name."""

    def iterate_features(values: dict[Any, Any] | ObjectStruct, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
        for key, value in values.items():
            name = f"{prefix}{key}"
            if type(value) is not dict or depth == MAX_NESTING_DEPTH:
                yield name, value
            elif should_flatten(name):
                # A column's name is truncated anyway, and a long prefix would be copied for each nested feature.
                yield from iterate_features(value, f"{name[:MAX_CATEGORY_LENGTH]}.", depth + 1)

    return dict(islice(iterate_features(row, "", 0), MAX_FEATURE_COUNT))


def build_feature_columns(
    rows: list[Any],
    mapped_features: dict[str, list[Any]],
    embeddings: Sequence[Any],
    non_feature_names: frozenset[str],
    naming: FeatureNaming,
) -> tuple[dict[str, Column], SparseColumns | None]:
    """Return the dense feature columns, which end with those of the projected `embeddings`, and the sparse ones.

    The features are `mapped_features` if there are any, and otherwise `rows`: an object, a list or None for each row.
    Keys in `non_feature_names` and features that `naming` excludes are dropped.
    """

    def get_column_name(key: Any) -> str | None:
        """Return None if the key is dropped."""
        name = to_feature_name(key)
        return None if key in non_feature_names or is_excluded(name, naming.excluded) else name

    values_by_name = {name: values for key, values in mapped_features.items() if (name := get_column_name(key))}
    sparse_columns = None
    if mapped_features:
        columns = {name: Column.from_values(values) for name, values in values_by_name.items()}
    else:
        row_types = set(map(type, rows))
        struct_type = find_struct_type(row_types)
        if not row_types <= (object_types := {dict, struct_type}):
            rows = [row if type(row) in object_types else to_named_features(row) if row else {} for row in rows]
        if struct_type:
            columns, sparse_columns = _build_struct_columns(rows, struct_type, get_column_name)
        else:
            columns, sparse_columns = build_mixed_columns(rows, get_column_name)
    # A column stores a nested object as a missing value, so only the missing values need to be inspected.
    has_nested_object = any(
        type(values_by_name[name][index] if mapped_features else rows[index].get(name)) is dict
        for name, column in columns.items()
        for index in (~column.get_present_mask()).nonzero()[0].tolist()
    )
    if has_nested_object or (sparse_columns and dict in map(type, chain.from_iterable(row.values() for row in rows))):
        nested_rows = convert_columns_to_rows(mapped_features) if mapped_features else rows
        flat_rows = [flatten_features(row, get_column_name) for row in nested_rows]
        columns, sparse_columns = build_mixed_columns(flat_rows, get_column_name)
    if embeddings:
        columns |= build_columns([project_embedding(vector or ()) for vector in embeddings], str, MAX_FEATURE_COUNT)
    return columns, sparse_columns


def _build_struct_columns(
    rows: list[Any], struct_type: type[ObjectStruct], to_name: Callable[[Any], str | None]
) -> tuple[dict[str, Column], SparseColumns | None]:
    """`build_mixed_columns` for rows of `struct_type` and dicts. Only the dicts' other keys take the general path."""
    dict_rows = [row for row in rows if type(row) is dict]
    structs = struct_type.convert_dicts(rows) if dict_rows else rows
    columns = build_keyed_columns(structs, list(struct_type.field_by_key), to_name, struct_type.build_getter)
    if not any(row.keys() - struct_type.field_by_key for row in dict_rows):
        return columns, None
    other_columns, sparse_columns = build_mixed_columns(
        [row if type(row) is dict else {} for row in rows],
        lambda key: None if key in struct_type.field_by_key else to_name(key),
    )
    for name, column in other_columns.items():
        add_column(columns, name, column)
    return columns, sparse_columns
