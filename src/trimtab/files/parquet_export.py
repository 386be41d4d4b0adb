"""Write Parquet with DuckDB."""

from collections import Counter
from pathlib import Path

import duckdb
import numpy as np

from trimtab.errors import InputError
from trimtab.files.database import open_database, set_memory_limit
from trimtab.files.export_table import ExportTable, ValueTypes, format_values
from trimtab.files.sql_parsing import quote_identifier

# A column with any other combination of types is text.
_SQL_TYPES = frozendict({ValueTypes(0): "DOUBLE", ValueTypes.NUMBER: "DOUBLE", ValueTypes.BOOLEAN: "BOOLEAN"})


def write_parquet_table(path: Path, table: ExportTable) -> None:
    """A missing value is null. Raises InputError if the file cannot be written."""
    _require_distinct_names(table.column_names)
    sql_types = [_SQL_TYPES.get(value_types, "VARCHAR") for value_types in table.column_types]
    definitions = [
        f"{quote_identifier(name)} {sql_type}" for name, sql_type in zip(table.column_names, sql_types, strict=True)
    ]
    values = [
        f"nullif(c{index}, '')" if sql_type == "VARCHAR" else f"nullif(c{index}, 'NaN')"
        for index, sql_type in enumerate(sql_types)
    ]
    try:
        with open_database() as database:
            set_memory_limit(database, len(sql_types))
            database.execute(f"CREATE TABLE samples (id VARCHAR, timestamp TIMESTAMPTZ, {', '.join(definitions)})")
            for ids, times, columns in table.read_batches():
                arrays = {
                    f"c{index}": np.array(format_values(column), object) if sql_type == "VARCHAR" else column.numbers
                    for index, (column, sql_type) in enumerate(zip(columns, sql_types, strict=True))
                }
                database.register("batch", {"id": np.array(ids, object), "time": times} | arrays)
                database.execute(f"INSERT INTO samples SELECT id, to_timestamp(time), {', '.join(values)} FROM batch")
            database.table("samples").write_parquet(str(path.resolve()))
    except duckdb.Error as error:
        raise InputError(f"cannot write {path}: {error}") from error


def _require_distinct_names(names: list[str]) -> None:
    counts = Counter(name.encode().lower() for name in names)  # DuckDB ignores the case of ASCII letters.
    if equal_names := [name for name in names if counts[name.encode().lower()] > 1]:
        raise InputError(
            f"these columns differ only in letter case, so they can be written only as CSV: {equal_names[:10]}."
        )
