"""Compare two configurations, key by key."""

from collections.abc import Iterator
from typing import Any

import msgspec
import tomlkit

from trimtab.agents.configuration.shared import SharedConfig


class ConfigChange(msgspec.Struct, frozen=True):
    """`key` is a dotted TOML key. A value is None if that configuration does not have the key."""

    key: str
    old: Any
    new: Any


def compare_configs(old: SharedConfig, new: SharedConfig) -> list[ConfigChange]:
    """A reference is compared by its content, and is shown as its row count and the start of its SHA-256."""
    old_values, new_values = _collect_values(old), _collect_values(new)
    return [
        ConfigChange(key, old_values.get(key), new_values.get(key))
        for key in sorted(old_values | new_values)
        if old_values.get(key) != new_values.get(key)
    ]


def _collect_values(shared: SharedConfig) -> dict[str, Any]:
    values = dict(_flatten_table(shared.tables, ()))
    for model, reference in shared.references.items():
        values[_format_key("models", model, "reference")] = reference.describe_content()
    return values


def _flatten_table(table: dict[str, Any], key_path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """A model's table is also a value, so that a model with no settings can be added or dropped."""
    for key, value in table.items():
        if isinstance(value, dict) and value:
            if key_path == ("models",):
                yield _format_key(*key_path, key), {}
            yield from _flatten_table(value, (*key_path, key))
        else:
            yield _format_key(*key_path, key), value


def _format_key(*key_path: str) -> str:
    return ".".join(tomlkit.key(key).as_string() for key in key_path)
