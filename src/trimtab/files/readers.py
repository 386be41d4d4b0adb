"""Open a file or a directory with DuckDB, as a table or as JSON documents."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb

from trimtab.errors import InputError
from trimtab.files.csv_reader import FieldCounter, open_csv
from trimtab.files.data_files import PATH_COLUMN, DataFiles, list_data_files
from trimtab.files.file_table import FileTable, SqlColumn, build_csv_columns, flatten_columns
from trimtab.files.sql_parsing import quote_identifier, quote_literal

_BATCH_ROW_COUNT = 10_000
_MAX_ERROR_LENGTH = 400


@contextmanager
def open_table(database: duckdb.DuckDBPyConnection, path: Path, count_fields: FieldCounter) -> Iterator[FileTable]:
    """Yield the file as a lazy relation, valid inside the `with` block. A read error there becomes an InputError.

    `count_fields` identifies the header line of a CSV file.
    """
    files = list_data_files(path)
    with _translate_read_errors(path), TemporaryDirectory(prefix="trimtab-") as temporary_directory:
        if files.file_format == "csv":
            relation, header, files = open_csv(database, files, Path(temporary_directory), count_fields)
            columns = build_csv_columns(header)
        else:
            format_source = (
                _format_parquet_source if files.file_format == "parquet" else partial(_format_json_source, database)
            )
            relation = database.sql(format_source(files))
            columns = dict(flatten_columns(_get_column_types(relation).items()))
        for name, expression in files.build_partition_expressions().items():
            columns.setdefault(name, SqlColumn(name, expression, "VARCHAR", is_partition=True))
        yield FileTable(relation, columns)


def read_json_rows(database: duckdb.DuckDBPyConnection, path: Path) -> Iterator[list[bytes]]:
    """Yield batches of JSON documents: one for each line of JSON or row of Parquet, and none for CSV."""
    files = list_data_files(path)
    if files.file_format == "csv":
        return
    with _translate_read_errors(path), database.cursor() as cursor:
        if files.file_format == "parquet":
            source = _format_parquet_source(files)
            names = _get_column_types(cursor.sql(source))
            document = f"to_json(struct_pack({', '.join(map(quote_identifier, names))}))"
        else:
            source, document = f"FROM read_json_objects({files.format_sql_arguments()})", '"json"'
        if partitions := files.build_partition_expressions():
            members = ", ".join(f"{quote_literal(name)}, {expression}" for name, expression in partitions.items())
            document = f"json_merge_patch(json_object({members}), {document})"
        documents = cursor.execute(f"SELECT {document} {source}")
        while rows := documents.fetchmany(_BATCH_ROW_COUNT):
            yield [text.encode() for (text,) in rows]


def _get_column_types(relation: duckdb.DuckDBPyRelation) -> dict[str, Any]:
    named_types = zip(relation.columns, relation.types, strict=True)
    return {name: column_type for name, column_type in named_types if name != PATH_COLUMN}


def _format_parquet_source(files: DataFiles) -> str:
    return f"FROM read_parquet({files.format_sql_arguments()}, union_by_name = true)"


def _format_json_source(database: duckdb.DuckDBPyConnection, files: DataFiles) -> str:
    """Keep every string as it is written. DuckDB would reformat one that looks like a UUID, a date or a time."""
    arguments = files.format_sql_arguments()
    detected = database.sql(
        f"FROM read_json({arguments}, sample_size = -1, maximum_sample_files = -1, map_inference_threshold = -1, "
        "field_appearance_threshold = 0)"
    )
    column_types = ", ".join(
        f"{quote_literal(name)}: {quote_literal(_format_type_with_text(column_type))}"
        for name, column_type in _get_column_types(detected).items()
    )
    return f"FROM read_json({arguments}, format = 'auto', columns = {{{column_types}}})"


def _format_type_with_text(column_type: Any) -> str:
    """Return a DuckDB type as SQL, with VARCHAR for each type that is detected from JSON strings."""
    if column_type.id == "struct":
        members = [f"{quote_identifier(name)} {_format_type_with_text(child)}" for name, child in column_type.children]
        return f"STRUCT({', '.join(members)})" if members else "JSON"
    if column_type.id == "list":
        return f"{_format_type_with_text(column_type.children[0][1])}[]"
    return "VARCHAR" if column_type.id.startswith(("uuid", "date", "time")) else str(column_type)


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8, uncompressed or with gzip.") from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is not a complete gzip file: {error}") from error
    except duckdb.Error as error:
        # DuckDB's advice is about its own options. A long line of the file must not displace the cause.
        lines = str(error).partition("Possible fixes")[0].split("\n")
        description = " ".join(line[:_MAX_ERROR_LENGTH] for line in [*filter(None, lines)][:4])
        raise InputError(f"{path} cannot be read: {description}") from error
