"""A temporary DuckDB database, which spills to disk what does not fit in memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import duckdb

_MIN_MEMORY_MEGABYTES = 500
_MEGABYTES_PER_COLUMN = 10  # DuckDB spills rows to disk, but keeps a segment of every column in memory.


@contextmanager
def open_database() -> Iterator[duckdb.DuckDBPyConnection]:
    with TemporaryDirectory(prefix="trimtab-") as temporary_directory:
        config: dict[str, Any] = {
            "temp_directory": temporary_directory,
            "memory_limit": f"{_MIN_MEMORY_MEGABYTES}MB",
            "autoinstall_known_extensions": False,
        }
        with duckdb.connect(config=config) as database:
            database.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            yield database


def set_memory_limit(database: duckdb.DuckDBPyConnection, column_count: int) -> None:
    """Allow enough memory to load a table of `column_count` columns."""
    megabytes = max(_MIN_MEMORY_MEGABYTES, _MEGABYTES_PER_COLUMN * column_count)
    database.execute(f"SET memory_limit = '{megabytes}MB'")
