"""Find a CSV file's header and dialect, and open it with DuckDB.

DuckDB's own detection reads only the first rows, so it misses a quote that first occurs later. It also takes the line
after a malformed one for the header, and a data row that starts with # for a comment.
"""

import csv
import gzip
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple

import duckdb

from trimtab.errors import InputError
from trimtab.files.data_files import DataFiles
from trimtab.files.sql_parsing import quote_literal

type FieldCounter = Callable[[list[str]], int]  # From a line's cells to how many of them name a field.

_DELIMITERS = (",", ";", "\t", "|", " ")
_QUOTES = "\"'"
_MAX_HEADER_LINE_NUMBER = 50
_COPY_BATCH_CHARACTER_COUNT = 2**18


class CsvHeader(NamedTuple):
    names: list[str]
    line_number: int  # Of its last line, from 1.
    delimiter: str
    quote: str


def open_csv(
    database: duckdb.DuckDBPyConnection, files: DataFiles, temporary_directory: Path, count_fields: FieldCounter
) -> tuple[duckdb.DuckDBPyRelation, list[str], DataFiles]:
    """Return a relation with the text columns c0, c1 and so on, their names, and the copies that it reads."""
    copy_paths = [temporary_directory / f"{path.relative_to(files.directory)}.csv" for path in files.paths]
    (header, *other_headers), quote_characters = zip(
        *[_copy_data_lines(*paths, count_fields) for paths in zip(files.paths, copy_paths, strict=True)], strict=True
    )
    for path, other_header in zip(files.paths[1:], other_headers, strict=True):
        if other_header.names != header.names:
            raise InputError(f"{path} has another header than {files.paths[0]}.")
    copies = DataFiles(temporary_directory, copy_paths, "csv")
    column_types = ", ".join(f"c{index}: 'VARCHAR'" for index in range(len(header.names)))
    # RFC 4180 doubles a quote in a cell, and Spark escapes it with a backslash. A tab-separated file may not quote.
    quoting_styles = [(header.quote, header.quote), (header.quote, "\\"), *[("", "")] * (header.delimiter == "\t")]
    relations = [
        database.sql(
            f"FROM read_csv({copies.format_sql_arguments()}, auto_detect = false, header = false, "
            f"columns = {{{column_types}}}, delim = {quote_literal(header.delimiter)}, "
            f"quote = {quote_literal(quote)}, escape = {quote_literal(escape)})"
        )
        for quote, escape in quoting_styles
    ]
    if not any(header.quote in characters for characters in quote_characters):  # All styles then read the same cells.
        return relations[0], header.names, copies
    # If no style fits, reading the standard one raises the error.
    return next(filter(_is_well_formed, relations), relations[0]), header.names, copies


def _is_well_formed(relation: duckdb.DuckDBPyRelation) -> bool:
    try:
        relation.aggregate("count(COLUMNS(*))").fetchall()
    except duckdb.InvalidInputException:
        return False
    return True


def _copy_data_lines(input_path: Path, output_path: Path, count_fields: FieldCounter) -> tuple[CsvHeader, set[str]]:
    """Copy a file with uniform line endings. Return its header, and those of _QUOTES that occur in its data lines.

    The lines up to the header, its repetitions in concatenated files, and lines of spaces become empty. DuckDB skips
    those, and its errors give the original line numbers.
    """
    output_path.parent.mkdir(parents=True, exist_ok=True)
    open_file = gzip.open if input_path.suffix.lower() == ".gz" else open
    with open_file(input_path, "rt", encoding="utf-8-sig") as file, output_path.open("w", encoding="utf-8") as output:
        first_lines = _clear_lines(list(islice(file, _MAX_HEADER_LINE_NUMBER)), ())
        if not (candidates := list(_rank_headers(first_lines, count_fields))):
            raise InputError(f"{input_path} has no header in its first {_MAX_HEADER_LINE_NUMBER} lines.")
        _, header = max(candidates, key=lambda candidate: candidate[0])
        header_line = first_lines[header.line_number - 1]
        repeated_headers = (header_line, f"\ufeff{header_line}") if header.delimiter in header_line else ()
        output.write("\n" * header.line_number)
        later_batches = iter(lambda: file.readlines(_COPY_BATCH_CHARACTER_COUNT), [])
        quote_characters: set[str] = set()
        for lines in chain([first_lines[header.line_number :]], later_batches):
            output.write(text := "".join(_clear_lines(lines, repeated_headers)))
            quote_characters.update(quote for quote in _QUOTES if quote in text)
    return header, quote_characters


def _clear_lines(lines: list[str], headers: tuple[str, ...]) -> list[str]:
    """Return `lines` with an empty line in place of each that has only whitespace or is one of `headers`."""
    if not any(map(str.isspace, lines)) and not any(header in lines for header in headers):
        return lines
    return ["\n" if line.isspace() or line in headers else line for line in lines]


def _rank_headers(lines: list[str], count_fields: FieldCounter) -> Iterator[tuple[tuple[int, ...], CsvHeader]]:
    """Yield each row in each dialect, with a rank that is highest for the header.

    The header names the most fields. Unlike a title, it has the width of the next row, and few blank cells.
    """
    for delimiter in _DELIMITERS:
        for quote in _QUOTES if any(line.startswith("'") for line in lines) else '"':
            reader, rows = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True), []
            with suppress(csv.Error):  # A cell is too long for the csv module. The rows before it are kept.
                for cells in filter(None, reader):
                    names = [cells[0].removeprefix("#").strip() or cells[0].strip(), *map(str.strip, cells[1:])]
                    rows.append(CsvHeader(names, reader.line_num, delimiter, quote))
            for row, next_row in pairwise([*rows, *rows[-1:]]):
                width = len(row.names)
                has_table_shape = width == len(next_row.names) > 1 and 2 * row.names.count("") <= width
                yield (count_fields(row.names), has_table_shape, -row.line_number, width), row
