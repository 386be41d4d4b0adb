"""Load a log file into a typed DuckDB table."""

from collections.abc import Collection, Sequence
from itertools import count
from pathlib import Path

import duckdb

from trimtab.errors import InputError
from trimtab.files.column_layout import (
    ATTRIBUTION_PREFIX,
    FEATURE_PREFIX,
    RESERVED_COLUMN_NAMES,
    ColumnLayout,
    get_feature_name,
    resolve_column_layout,
)
from trimtab.files.database import set_memory_limit
from trimtab.files.file_table import NESTED_TYPE, STRUCT_TYPE, SqlColumn, build_csv_columns
from trimtab.files.log_chunk import OUTCOME_NAMES, FileSchema, LogChunk
from trimtab.files.missing_columns import build_missing_column_error
from trimtab.files.readers import open_table
from trimtab.files.sql_parsing import (
    build_number_expressions,
    build_timestamp_expression,
    build_zero_condition,
    quote_literal,
)
from trimtab.protocol.blocks import MAX_CLASS_COUNT, MAX_FEATURE_COUNT, MAX_ID_BYTES
from trimtab.protocol.naming import is_excluded
from trimtab.streams.decoding.bindings import TopicBinding

_TEXT_FIELDS = ("id", "model_version")
_NON_QUANTITY_FIELDS = (*_TEXT_FIELDS, "timestamp", "embedding")
_NUMERIC_TYPES = ("DOUBLE", "FLOAT", "BIGINT", "INTEGER")
_SAMPLE_ROW_COUNT = 2_000
_SUMMARY_ROW_PATTERN = r"(?i)\s*((grand )?totals?|sum|average|mean)\s*:?\s*"
_table_numbers = count()


class LogFile:
    """The rows of one file, in file order. The constructor loads them, or raises InputError.

    The file is first copied to the table `raw`, with columns `raw_0`, `raw_1` and so on. That table is then converted
    to the typed columns that `LogChunk` describes.
    """

    def __init__(
        self,
        database: duckdb.DuckDBPyConnection,
        path: Path,
        required_columns: Sequence[str],
        excluded_features: Sequence[str] = (),
        bindings: Sequence[TopicBinding] = (),
        model: str = "",
        flagged_fields: Collection[str] = (),
        categorical_features: Collection[str] = (),
    ) -> None:
        """`bindings` map column names to fields. If `model` is set, the first binding's filters select the rows.

        A field in `flagged_fields` must have its mapped column. Any other may have its default column instead.
        """
        self._database, self.path, self._table_name = database, path, f"log_{next(_table_numbers)}"
        self._is_label_file, self._categorical_features = "label" in required_columns, categorical_features

        def count_fields(header: list[str]) -> int:
            header_layout = resolve_column_layout(build_csv_columns(header), bindings)
            return sum(map(header_layout.has_field, RESERVED_COLUMN_NAMES))

        with open_table(database, path, count_fields) as table:
            self._file_columns = [name for name, column in table.columns.items() if column.type_name != STRUCT_TYPE]
            self._layout = layout = resolve_column_layout(table.columns, bindings, model)
            self._validate_layout(required_columns, flagged_fields)
            columns = {
                name: column for name, column in layout.columns.items() if not _is_excluded(name, excluded_features)
            }
            self.column_names = list(columns)
            self.schema = _build_schema(path, layout, self.column_names)
            # Those that no mapping names.
            self.partition_features = [
                name for name, column in columns.items() if column.is_partition and get_feature_name(name) == name
            ]
            set_memory_limit(database, len(columns))
            first_column = next(iter(table.columns.values()))
            self._create_raw_table(table.relation.filter(layout.row_filter_sql), columns, first_column)
            expressions = self._build_typed_expressions([column.type_name for column in columns.values()])
            database.execute(f"CREATE TABLE {self._table_name} AS SELECT {', '.join(expressions)} FROM raw")
            database.execute("DROP TABLE raw")
            self.row_count: int = database.sql(f"SELECT count(*) FROM {self._table_name}").fetchall()[0][0]

    def read_chunk(self, start: int, stop: int) -> LogChunk:
        """Return the rows from index `start` up to, but not including, `stop`."""
        return self._select_rows(f"rowid >= {start} AND rowid < {stop}")

    def read_class_sample(self) -> LogChunk:
        """Return evenly spaced rows, and the first row of each distinct prediction and label, up to a limit."""
        conditions = [f"rowid % {self.row_count // _SAMPLE_ROW_COUNT | 1} = 0"]
        for index, name in enumerate(self.column_names):
            if name in ("prediction", "label"):
                keys = ", ".join(
                    key for key in self._database.table(self._table_name).columns if key.endswith(f"_{index}")
                )
                conditions.append(
                    f"rowid IN (SELECT min(rowid) FROM {self._table_name} GROUP BY {keys} "
                    f"ORDER BY 1 LIMIT {MAX_CLASS_COUNT})"
                )
        return self._select_rows(" OR ".join(conditions))

    def drop_table(self) -> None:
        self._database.execute(f"DROP TABLE {self._table_name}")

    def require_columns(self, *field_names: str) -> None:
        """Raise InputError for the first of the fields that has no column."""
        for field_name in field_names:
            if field_name not in self._layout.columns:
                raise self._build_missing_column_error(field_name)

    def validate_ids(self) -> None:
        """Raise InputError if the file has a column of ids, and one is empty or too long."""
        if "id" in self.column_names:
            byte_count = f"coalesce(strlen(text_{self.column_names.index('id')}), 0)"
            query = f"SELECT min(rowid) + 1 FROM {self._table_name} WHERE {byte_count} NOT BETWEEN 1 AND {MAX_ID_BYTES}"
            if row_number := self._database.sql(query).fetchall()[0][0]:
                raise InputError(f"{self.path}: data row {row_number} needs an id of 1 to {MAX_ID_BYTES} bytes.")

    def _select_rows(self, condition: str) -> LogChunk:
        query = f"SELECT rowid + 1 AS row_number, * FROM {self._table_name} WHERE {condition} ORDER BY rowid"
        return LogChunk(self.schema, self._database.sql(query).fetchnumpy())

    def _build_missing_column_error(self, field_name: str) -> InputError:
        path = self._layout.unmatched_paths.get(field_name)
        column_name = path.text if path else field_name
        return build_missing_column_error(self.path, self._file_columns, field_name, column_name, self._is_label_file)

    def _validate_layout(self, required_columns: Sequence[str], flagged_fields: Collection[str]) -> None:
        layout = self._layout
        missing_fields = [name for name in layout.unmatched_paths if name in flagged_fields]
        if missing_fields := missing_fields or [name for name in required_columns if not layout.has_field(name)]:
            raise self._build_missing_column_error(missing_fields[0])
        if (feature_count := sum(get_feature_name(name) is not None for name in layout.columns)) > MAX_FEATURE_COUNT:
            raise InputError(f"{self.path} has {feature_count} features; the limit is {MAX_FEATURE_COUNT}.")

    def _create_raw_table(
        self, relation: duckdb.DuckDBPyRelation, columns: dict[str, SqlColumn], first_column: SqlColumn
    ) -> None:
        """Leave out each row whose fields and first three columns are all blank, and a summary row.

        That is the last row, if it alone has a caption such as "Total" in the file's `first_column`.
        """
        tested_names = [name for index, name in enumerate(columns) if index < 3 or name in ("prediction", "label")]
        has_value = " OR ".join(f"trim({columns[name].expression}::VARCHAR) <> ''" for name in tested_names)
        projection = ", ".join(f"{column.expression} AS raw_{index}" for index, column in enumerate(columns.values()))
        caption = first_column.expression if first_column.type_name == "VARCHAR" else "''"
        is_summary = f"regexp_full_match({caption}, {quote_literal(_SUMMARY_ROW_PATTERN)}) AS is_summary"
        relation.filter(has_value).project(f"{projection}, {is_summary}").create("raw")
        self._database.execute(
            "DELETE FROM raw WHERE is_summary "
            "AND (SELECT min(rowid) FILTER (is_summary) = max(rowid) AND count(*) > 1 FROM raw)"
        )

    def _inspect_columns(self, type_names: list[str]) -> tuple[tuple[bool, ...], tuple[bool, ...]]:
        """Return, for each column, whether it has a scalar that is not a number, and whether it has one such as 00042.

        The text of both is needed. The results for _NON_QUANTITY_FIELDS have no meaning.
        """
        conditions = []
        for index, (name, type_name) in enumerate(zip(self.column_names, type_names, strict=True)):
            if type_name == "VARCHAR" and name not in _NON_QUANTITY_FIELDS:
                conditions.append(f"count(raw_{index}) > count(try_cast(raw_{index} AS DOUBLE))")
                conditions.append(f"bool_or({build_zero_condition(f'raw_{index}', name in OUTCOME_NAMES)})")
            else:
                conditions += [str(type_name != NESTED_TYPE and type_name not in _NUMERIC_TYPES), "false"]
        # count(*) makes the query return one row even if every condition is a constant.
        results = self._database.sql(f"SELECT count(*), {', '.join(conditions)} FROM raw").fetchall()[0]
        return results[1::2], results[2::2]

    def _build_typed_expressions(self, type_names: list[str]) -> list[str]:
        """Return the SELECT list that converts the table `raw` to typed columns."""
        database, file_name = self._database, str(self.path)
        has_text, has_zeros = self._inspect_columns(type_names)
        text_columns: dict[str, str] = {}
        number_columns: dict[str, str] = {}
        for index, name in enumerate(self.column_names):
            if (
                type_names[index] == "VARCHAR"
                and name not in _NON_QUANTITY_FIELDS
                and get_feature_name(name) not in self._categorical_features
            ):
                (text_columns if has_text[index] else number_columns)[name] = f"raw_{index}"
        normalized_columns = build_number_expressions(database, "raw", text_columns, number_columns, file_name)
        expressions = []
        for index, (name, type_name) in enumerate(zip(self.column_names, type_names, strict=True)):
            value = normalized_columns.get(name, f"raw_{index}")
            if name == "timestamp":
                expressions.append(f"{build_timestamp_expression(database, 'raw', value, file_name)} AS number_{index}")
            elif name == "embedding":
                expressions.append(f"try_cast({value} AS DOUBLE[]) AS vector_{index}")
            elif name == "id" and type_name.startswith(("DOUBLE", "FLOAT", "DECIMAL")):  # As `encode_id` writes it.
                whole_number = f"CASE WHEN {value} = trunc({value}) THEN try_cast({value} AS HUGEINT)::VARCHAR END"
                expressions.append(f"coalesce({whole_number}, {value}::VARCHAR) AS text_{index}")
            elif name in _TEXT_FIELDS:
                expressions.append(f"trim({value}::VARCHAR) AS text_{index}")
            else:
                number = "NULL::DOUBLE" if type_name in ("BOOLEAN", NESTED_TYPE) else f"try_cast({value} AS DOUBLE)"
                expressions.append(f"coalesce({number}, 'NaN') AS number_{index}")
                if has_text[index] or has_zeros[index]:
                    keeps_text = build_zero_condition(value, name in OUTCOME_NAMES) if has_zeros[index] else "false"
                    text = f"CASE WHEN {number} IS NULL OR {keeps_text} THEN {value}::VARCHAR END"
                    expressions.append(f"{text} AS text_{index}")
        return expressions


def _is_excluded(layout_name: str, excluded_features: Sequence[str]) -> bool:
    is_attribution = layout_name.startswith(ATTRIBUTION_PREFIX)
    feature_name = layout_name.removeprefix(ATTRIBUTION_PREFIX) if is_attribution else get_feature_name(layout_name)
    return feature_name is not None and is_excluded(feature_name, excluded_features)


def _build_schema(path: Path, layout: ColumnLayout, column_names: list[str]) -> FileSchema:
    feature_names = {
        name: feature_name
        for name in column_names
        if (feature_name := get_feature_name(name))
        and (name.startswith(FEATURE_PREFIX) or not layout.has_explicit_features)
    }
    headers = {name: layout.columns[name].header for name in column_names}
    return FileSchema(path=path, column_names=column_names, headers=headers, feature_names=feature_names)
