"""A file's columns as SQL expressions, whatever its format."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import duckdb

from trimtab.files.sql_parsing import quote_identifier

NESTED_TYPE = "NESTED"  # The type name of every list, array and map column.
STRUCT_TYPE = "STRUCT"


class SqlColumn(NamedTuple):
    header: str  # Its name in the file.
    expression: str
    type_name: str  # A DuckDB type, NESTED_TYPE or STRUCT_TYPE.
    is_partition: bool = False  # Whether its values are in directory names.

    def to_text(self) -> SqlColumn:
        """Return a list or a struct as JSON text, and any other column unchanged."""
        is_container = self.type_name in (NESTED_TYPE, STRUCT_TYPE)
        return SqlColumn(self.header, f"(to_json({self.expression}) ->> '$')", "VARCHAR") if is_container else self


class FileTable(NamedTuple):
    relation: duckdb.DuckDBPyRelation
    columns: dict[str, SqlColumn]  # A struct is followed by its members, which are named `parent.child`.


def build_csv_columns(header: list[str]) -> dict[str, SqlColumn]:
    """Name a blank header cell as pandas does, and number a repeated one."""
    columns: dict[str, SqlColumn] = {}
    for index, cell in enumerate(header):
        name = first_name = cell or f"Unnamed: {index}"
        for repeat_count in range(1, len(header)):
            if name not in columns:
                break
            name = f"{first_name}_{repeat_count}"
        columns[name] = SqlColumn(name, f"c{index}", "VARCHAR")
    return columns


def flatten_columns(
    types_by_name: Iterable[tuple[str, Any]], name_prefix: str = "", expression_prefix: str = ""
) -> Iterator[tuple[str, SqlColumn]]:
    """Yield each column, and the members of each struct. The types are DuckDB's."""
    for key, column_type in types_by_name:
        name, expression = name_prefix + key.strip(), expression_prefix + quote_identifier(key)
        if column_type.id == "struct":
            yield name, SqlColumn(name, expression, STRUCT_TYPE)
            yield from flatten_columns(column_type.children, f"{name}.", f"{expression}.")
        elif str(column_type) == "JSON":
            yield name, SqlColumn(name, f"({expression} ->> '$')", "VARCHAR")
        else:
            is_nested = column_type.id in ("list", "array", "map")
            yield name, SqlColumn(name, expression, NESTED_TYPE if is_nested else str(column_type))
