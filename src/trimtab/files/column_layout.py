"""Map a table's columns to event fields. Each path in a model's mapping is read as a column name."""

import re
from collections.abc import Sequence

import msgspec

from trimtab.files.file_table import STRUCT_TYPE, SqlColumn
from trimtab.files.sql_parsing import quote_literal
from trimtab.streams.decoding.bindings import TopicBinding
from trimtab.streams.decoding.paths import FieldPath, PathAlternative

RESERVED_COLUMN_NAMES = (
    "id",
    "timestamp",
    "prediction",
    "label",
    "model_version",
    "uncertainty",
    "decision",
    "embedding",
    "probabilities",  # One score or one list for each row.
)
FEATURE_PREFIX = "features."  # Marks a feature whose name could be mistaken for a field's.
CLASS_PREFIX = "probabilities."
ATTRIBUTION_PREFIX = "attributions."
ACCEPTED_NAME = "served.accepted"
FALLBACK_NAMES = ("fallback.answer", "fallback.cost")
PROBABILITY_PREFIX = "p_"  # Such a column is a probability or a feature: see `probability_columns`.
_CONTAINER_FIELDS = ("prediction", "label", "probabilities")  # Their lists and structs are read as JSON text.
# The row index as pandas, Spark and R's readr name it.
_INDEX_NAME_PATTERN = re.compile(r"Unnamed: [\d._]+|__index_level_\d+__|_c0|\.\.\.1")
_LIST_ITEM_PATTERN = r"""[^\[\](),\s"']+"""

type _FieldMapping = FieldPath | dict[str, FieldPath] | None


class ColumnLayout(msgspec.Struct, frozen=True, kw_only=True):
    columns: dict[str, SqlColumn]  # By field name, feature name or prefixed name.
    row_filter_sql: str  # The condition that selects the model's rows.
    has_explicit_features: bool  # If so, only the columns with FEATURE_PREFIX are features.
    unmatched_paths: dict[str, FieldPath]  # For each field, a mapped path that names no column.

    def has_field(self, field_name: str) -> bool:
        """Probabilities count as a prediction, which is then the most probable class."""
        if field_name in self.columns or field_name != "prediction":
            return field_name in self.columns
        return any(name.lower().startswith((CLASS_PREFIX, PROBABILITY_PREFIX)) for name in self.columns) or (
            "probabilities" in self.columns
        )


class _ColumnPool:
    """A table's columns, of which each field takes its own. Names match in any letter case."""

    def __init__(self, columns: dict[str, SqlColumn]) -> None:
        self._columns = columns
        self.unassigned = {name: column for name, column in columns.items() if column.type_name != STRUCT_TYPE}
        # Of names that differ only in letter case, the first is used unless another matches exactly.
        self._names = {name.lower(): name for name in reversed(columns)} | {name: name for name in columns}
        self.unmatched_paths: dict[str, FieldPath] = {}

    def pop_column(self, name: str, accepts_struct: bool = False) -> SqlColumn | None:
        """Remove and return an unassigned column, or with `accepts_struct` a struct and all its members."""
        name = self._names.get(name) or self._names.get(name.lower(), "")
        if accepts_struct and name and self._columns[name].type_name == STRUCT_TYPE:
            return self._columns[name] if self.pop_prefixed(f"{name}.") else None
        return self.unassigned.pop(name, None)

    def pop_prefixed(self, prefix: str) -> dict[str, SqlColumn]:
        """Remove and return the columns whose names start with `prefix`, by the rest of their names."""
        names = [name for name in self.unassigned if name.lower().startswith(prefix.lower())]
        return {name[len(prefix) :]: self.unassigned.pop(name) for name in names}

    def pop_path(self, path: _FieldMapping, accepts_struct: bool = False) -> SqlColumn | None:
        """Return the column of the first alternative that names one. Several paths may name the same column."""
        for alternative in path.alternatives if isinstance(path, FieldPath) else ():
            name, item_index = _split_alternative(alternative)
            if not (name := self._names.get(name) or self._names.get(name.lower(), "")):
                continue
            column = self.pop_column(name, accepts_struct) or self._columns[name]
            if column.type_name != STRUCT_TYPE or accepts_struct:
                return column if item_index is None else _select_list_item(column, item_index)
        return None

    def pop_group(self, field_name: str, mapping: _FieldMapping) -> dict[str, SqlColumn]:
        """Remove and return the members of a field such as `features`, by member name."""
        if not isinstance(mapping, dict):
            names = [*_get_column_names(mapping), field_name]
            prefixes = [name.removesuffix("*") if name.endswith("*") else f"{name}." for name in names]
            return {name: column for prefix in prefixes for name, column in self.pop_prefixed(prefix).items()}
        members = {}
        for name, path in mapping.items():
            if column := self.pop_path(path) or self.pop_column(f"{field_name}.{path.text}"):
                members[name] = column
                continue
            self.unmatched_paths.setdefault(field_name, path)
            if column := self.pop_column(name):
                members[name] = column
        return members


def resolve_column_layout(
    file_columns: dict[str, SqlColumn], bindings: Sequence[TopicBinding], model: str = ""
) -> ColumnLayout:
    """A field whose mapped column is absent uses its default column name."""
    pool = _ColumnPool(file_columns)
    mappings = {name: mapping for binding in reversed(bindings) for name, mapping in binding.fields.items()}
    explicit_fields = {name for binding in bindings for name in binding.explicit_fields}
    columns: dict[str, SqlColumn] = {}
    for field_name in RESERVED_COLUMN_NAMES:
        path, accepts_struct = mappings.get(field_name), field_name in ("prediction", "label")
        if field_name in explicit_fields and (column := pool.pop_path(path, accepts_struct)):
            columns[field_name] = column
        elif isinstance(path, FieldPath):
            pool.unmatched_paths[field_name] = path
    for field_name in RESERVED_COLUMN_NAMES:
        names = [] if field_name in columns else [*_get_column_names(mappings.get(field_name)), field_name]
        candidates = (pool.pop_column(name, field_name in ("prediction", "label")) for name in names)
        if column := next(filter(None, candidates), None):
            columns[field_name] = column
    columns |= {name: columns[name].to_text() for name in _CONTAINER_FIELDS if name in columns}
    conditions = _build_row_conditions(pool, bindings[0], model) if bindings else []

    if probabilities := pool.pop_group("probabilities", mappings.get("probabilities")):
        columns |= {CLASS_PREFIX + name: column for name, column in probabilities.items()}
        if not isinstance(mappings.get("probabilities"), dict):
            pool.unmatched_paths.pop("probabilities", None)
    columns |= _pop_annotations(pool, mappings, explicit_fields)
    feature_mapping = mappings.get("features")
    features = pool.pop_group("features", feature_mapping)
    columns |= {FEATURE_PREFIX + name: column for name, column in features.items()}
    # The remaining columns are features, unless the mapping has selected the features explicitly.
    has_explicit_features = bool(features) and (
        isinstance(feature_mapping, dict) or _get_column_names(feature_mapping) not in ([], ["features"])
    )
    columns |= {
        FEATURE_PREFIX + name if name.lower() in (*RESERVED_COLUMN_NAMES, ACCEPTED_NAME) else name: column
        for name, column in pool.unassigned.items()
        if (not has_explicit_features or has_probability_prefix(name)) and not is_index_name(name)
    }
    return ColumnLayout(
        columns=columns,
        row_filter_sql=" AND ".join(conditions) or "true",
        has_explicit_features=has_explicit_features,
        unmatched_paths=pool.unmatched_paths,
    )


def has_probability_prefix(column_name: str) -> bool:
    return column_name[: len(PROBABILITY_PREFIX)].lower() == PROBABILITY_PREFIX


def is_index_name(column_name: str) -> bool:
    return bool(_INDEX_NAME_PATTERN.fullmatch(column_name))


def get_feature_name(layout_name: str) -> str | None:
    """Return the feature that a key of `ColumnLayout.columns` names, or None for any other field."""
    is_field = layout_name in (*RESERVED_COLUMN_NAMES, *FALLBACK_NAMES, ACCEPTED_NAME)
    if is_field or layout_name.startswith((CLASS_PREFIX, ATTRIBUTION_PREFIX)):
        return None
    return layout_name.removeprefix(FEATURE_PREFIX)


def _pop_annotations(
    pool: _ColumnPool, mappings: dict[str, FieldPath | dict[str, FieldPath]], explicit_fields: set[str]
) -> dict[str, SqlColumn]:
    """Remove and return what a service reports beside a prediction: attributions, its verdict and its fallback."""
    attributions = pool.pop_group("attributions", mappings.get("attributions"))
    columns = {ATTRIBUTION_PREFIX + name: column for name, column in attributions.items()}
    fallback = pool.pop_group("fallback", mappings.get("fallback"))
    columns |= {f"fallback.{name}": column for name, column in fallback.items() if f"fallback.{name}" in FALLBACK_NAMES}
    if "accepted" in explicit_fields and (column := pool.pop_path(mappings.get("accepted"))):
        columns[ACCEPTED_NAME] = column
    pool.pop_path(mappings.get("context"), accepts_struct=True)  # Only `explain` reads it, from Kafka.
    return columns


def _build_row_conditions(pool: _ColumnPool, binding: TopicBinding, model: str) -> list[str]:
    """Return the binding's filters as SQL, or nothing if `model` is empty. Their columns are removed in either case."""
    filters = [*binding.filters]
    if binding.model_path:
        filters.append((binding.model_path, frozenset([model])))
    return [
        f"trim({column.expression}::VARCHAR) IN ({', '.join(map(quote_literal, values))})"
        for path, values in filters
        if (column := pool.pop_path(path)) and model
    ]


def _split_alternative(alternative: PathAlternative) -> tuple[str, int | None]:
    """Return the dotted name of a path of keys, and its final list index. The name is empty for any other path."""
    keys, item_index = alternative.steps, None
    if keys and isinstance(last_step := keys[-1], int):
        keys, item_index = keys[:-1], last_step
    is_column_name = alternative.root == "body" and all(type(key) is str for key in keys)
    return ".".join(map(str, keys)) if is_column_name else "", item_index


def _get_column_names(mapping: _FieldMapping) -> list[str]:
    """Return a dotted name for each of a path's alternatives that consists only of keys in the record's body."""
    alternatives = mapping.alternatives if isinstance(mapping, FieldPath) else ()
    return [name for name, item_index in map(_split_alternative, alternatives) if name and item_index is None]


def _select_list_item(column: SqlColumn, item_index: int) -> SqlColumn:
    """A CSV cell holds a list as text. SQL counts items from 1, and from -1 at the end."""
    items = column.expression
    if column.type_name == "VARCHAR":
        items = f"regexp_extract_all({items}, {quote_literal(_LIST_ITEM_PATTERN)})"
    elif column.to_text() == column:  # A scalar is its own only item.
        items = f"[{items}]"
    return SqlColumn(
        f"{column.header}[{item_index}]", f"(({items})[{item_index + (item_index >= 0)}])::VARCHAR", "VARCHAR"
    )
