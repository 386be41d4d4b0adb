"""The option `--set KEY=VALUE`, which gives any key of trimtab.toml on the command line."""

import argparse
import tomllib
from pathlib import Path
from typing import Any

from trimtab.errors import ConfigError

_GLOBAL_TABLE_NAMES = ("kafka", "registry", "metrics", "notify")  # Any other key belongs to the model's table.


def add_set_option(parser: argparse.ArgumentParser, examples: str) -> None:
    help_text = f"any other setting or mapping, such as {examples}"
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=help_text)


def parse_assignments(assignments: list[str]) -> dict[str, Any]:
    """Return the value of each KEY=VALUE by its dotted key."""
    settings = {}
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not separator:
            raise ConfigError(f"--set takes KEY=VALUE, got {assignment!r}.")
        settings[key.strip()] = _parse_value(text)
    return settings


def build_tables(settings: dict[str, Any], config_directory: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Convert dotted keys to the global tables and the model's table, for a file in `config_directory`."""
    model_table: dict[str, Any] = {}
    for dotted_key, value in settings.items():
        *parent_keys, key = dotted_key.split(".", 2)
        table = model_table
        for parent_key in parent_keys:
            if not isinstance(table := table.setdefault(parent_key, {}), dict):
                raise ConfigError(f"--set cannot set both {parent_key} and {dotted_key}.")
        # A path in a flag is relative to the working directory, but a path in the file to `config_directory`.
        needs_absolute_path = (key == "reference" or key.endswith("_file")) and config_directory != Path()
        table[key] = str(Path(str(value)).resolve()) if needs_absolute_path else value
    global_tables = {name: model_table.pop(name) for name in _GLOBAL_TABLE_NAMES if name in model_table}
    return global_tables, model_table


def merge_tables(base: Any, overrides: Any) -> Any:
    """Merge `overrides` into `base`, recursively. A table overrides each table of a list, and replaces other values."""
    if isinstance(overrides, dict) and isinstance(base, dict):
        return base | {key: merge_tables(base.get(key), value) for key, value in overrides.items()}
    if isinstance(overrides, dict) and isinstance(base, list) and base and isinstance(base[0], dict):
        return [merge_tables(table, overrides) for table in base]
    return overrides


def _parse_value(text: str) -> Any:
    """Return `text` as a TOML value if it is one, and otherwise as a string."""
    if text.startswith("'"):  # In a mapping, 'v7' is a constant and v7 is a path, so the quotes are kept.
        return text
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
