"""Write CSV in which a spreadsheet evaluates no cell."""

import csv
import re
from typing import TextIO

from trimtab.files.export_table import ExportTable, format_values
from trimtab.streams.clock import format_timestamp

# A spreadsheet evaluates a cell that starts like a formula. Signed numbers, alone or in a class set, are not escaped.
FORMULA_PATTERN = r"^[=+@\t\r-]"
SIGNED_NUMBERS_PATTERN = r"[-+0-9.|eE]+"


def write_csv_table(file: TextIO, table: ExportTable) -> None:
    writer = csv.writer(file)
    writer.writerow(["id", "timestamp", *map(escape_formula, table.column_names)])
    for ids, times, columns in table.read_batches():
        cells = [format_values(column, escape_formula) for column in columns]
        writer.writerows(zip(map(escape_formula, ids), map(format_timestamp, times.tolist()), *cells, strict=True))


def escape_formula(text: str) -> str:
    return f"'{text}" if re.match(FORMULA_PATTERN, text) and not re.fullmatch(SIGNED_NUMBERS_PATTERN, text) else text
