"""List the files of an input, which is one file or a directory of parts, as Spark and Hive write it."""

import re
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import unquote

from trimtab.errors import InputError
from trimtab.files.sql_parsing import quote_literal

type FileFormat = Literal["parquet", "json", "csv"]

PATH_COLUMN = "(trimtab path)"  # The column in which DuckDB gives each row's file.
_PARQUET_MAGIC = b"PAR1"
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_TABLE_LOG_NAMES = frozendict({"_delta_log": "Delta Lake", ".hoodie": "Hudi"})


class DataFiles(NamedTuple):
    directory: Path  # Absolute. A subdirectory named KEY=VALUE gives its rows a partition column.
    paths: list[Path]  # Absolute.
    file_format: FileFormat

    def format_sql_arguments(self) -> str:
        """Return the leading arguments of a DuckDB reader. It would read each path as a glob pattern."""
        patterns = [quote_literal(re.sub(r"[*?[]", r"[\g<0>]", str(path))) for path in self.paths]
        # DuckDB's Hive partitioning would let a directory above `directory` replace a column.
        return f"[{', '.join(patterns)}], filename = {quote_literal(PATH_COLUMN)}, hive_partitioning = false"

    def build_partition_expressions(self) -> dict[str, str]:
        """Return the SQL of each partition column, by name."""
        names = dict.fromkeys(name for path in self.paths for name in path.parent.relative_to(self.directory).parts)
        keys = dict.fromkeys(name.partition("=")[0] for name in names if "=" in name[1:])
        relative_path = f'substr("{PATH_COLUMN}", {len(str(self.directory)) + 1})'
        return {
            unquote(key): (
                f"nullif(url_decode(split_part(split_part({relative_path}, {quote_literal(f'/{key}=')}, 2), '/', 1)), "
                f"'{_NULL_PARTITION}')"
            )
            for key in keys
        }


def list_data_files(path: Path) -> DataFiles:
    """Raises InputError if `path` is absent, has no data, or has files of several formats."""
    if not path.exists():
        raise InputError(f"{path}: no such file")
    resolved_path = path.resolve()
    if path.is_dir():
        directory, paths = resolved_path, _list_parts(path)
    elif path.is_file():  # A symbolic link's own name gives the format.
        directory = path.parent.resolve()
        paths = [directory / path.name]
    else:
        raise InputError(f"{path} is not a regular file, and it must be read more than once. Save it to a file.")
    if not (paths := [part for part in paths if part.stat().st_size]):
        raise InputError(f"{path} is empty.")
    (file_format, first_path), *others = {_detect_file_format(part): part for part in reversed(paths)}.items()
    if others:
        raise InputError(f"{path} has files of different formats, such as {first_path.name} and {others[0][1].name}.")
    return DataFiles(directory, paths, file_format)


def compute_digest(path: Path) -> str:
    """Return the SHA-256 of a file's content, or of the names and contents of a directory's data files."""
    if not path.is_dir():
        with path.open("rb") as file:
            return file_digest(file, "sha256").hexdigest()
    directory, paths, _ = list_data_files(path)
    return sha256(
        repr([(str(part.relative_to(directory)), compute_digest(part)) for part in paths]).encode()
    ).hexdigest()


def _list_parts(path: Path) -> list[Path]:
    """Skip the names that Hadoop hides, such as `_SUCCESS`. Sort `hour=2` before `hour=10`."""
    for name, table_format in _TABLE_LOG_NAMES.items():
        if (path / name).is_dir():
            raise InputError(f"{path} is a {table_format} table, whose files include deleted rows. Export it first.")
    parts = []
    for parent, directory_names, file_names in path.resolve().walk():
        directory_names[:] = [name for name in directory_names if "=" in name or not name.startswith(("_", "."))]
        parts += [parent / name for name in file_names if not name.startswith(("_", "."))]
    return sorted(parts, key=lambda part: re.sub(r"\d+", lambda match: match[0].zfill(20), str(part)))


def _detect_file_format(path: Path) -> FileFormat:
    """Use the last two suffixes, so that `log.jsonl.gz` is JSON. Hive's Parquet files have none. The default is CSV."""
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    with path.open("rb") as file:
        if suffixes & {".parquet", ".pq"} or (not suffixes and file.read(len(_PARQUET_MAGIC)) == _PARQUET_MAGIC):
            return "parquet"
    return "json" if suffixes & {".jsonl", ".ndjson", ".json"} else "csv"
