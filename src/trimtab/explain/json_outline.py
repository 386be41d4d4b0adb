"""Format JSON as an indented outline for a terminal, without omitting any value."""

from collections.abc import Iterator
from typing import Any

import msgspec

from trimtab.outputs.text import escape_control_characters

_MAX_TABLE_COLUMN_COUNT = 16
_MAX_COLUMN_WIDTH = 48  # In characters. A longer cell is not truncated: it shifts the rest of its row.


def format_json_outline(document: bytes) -> list[str]:
    """Return the outline's lines. Invalid or too deeply nested JSON is returned as one line of text."""
    try:
        return list(_format_lines(msgspec.json.decode(document)))
    except msgspec.DecodeError, RecursionError:
        return [escape_control_characters(document.decode(errors="replace"))]


def _format_lines(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for key, child in value.items():
            if _is_flat(child):
                yield f"{escape_control_characters(key)}: {_format_inline(child)}"
            else:
                yield f"{escape_control_characters(key)}:"
                yield from (f"  {line}" for line in _format_lines(child))
    elif _is_flat(value):
        yield _format_inline(value)
    elif column_names := _get_table_columns(value):
        yield from _format_table(value, column_names)
    else:
        for item in value:
            yield from (f"{' ' if index else '-'} {line}" for index, line in enumerate(_format_lines(item)))


def _is_flat(value: Any) -> bool:
    """Whether `value` is shown on one line: it contains no object, and no list inside a list."""
    if isinstance(value, dict):
        return all(not isinstance(child, dict) and _is_flat(child) for child in value.values())
    return not isinstance(value, list) or not any(isinstance(child, dict | list) for child in value)


def _get_table_columns(items: list[Any]) -> list[str]:
    """Return the keys of `items`, or an empty list if they cannot be shown as a table."""
    if not all(isinstance(item, dict) and item and _is_flat(item) for item in items):
        return []
    column_names = list(dict.fromkeys(key for item in items for key in item))
    return column_names if len(column_names) <= _MAX_TABLE_COLUMN_COUNT else []


def _format_table(items: list[dict[str, Any]], column_names: list[str]) -> list[str]:
    rows = [[escape_control_characters(name) for name in column_names]]
    rows += [[_format_inline(item[name]) if name in item else "" for name in column_names] for item in items]
    widths = [min(max(map(len, cells)), _MAX_COLUMN_WIDTH) for cells in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _format_inline(value: Any) -> str:
    if isinstance(value, dict) and value:
        return ", ".join(f"{escape_control_characters(key)}={_format_inline(child)}" for key, child in value.items())
    if isinstance(value, list):
        return f"[{', '.join(map(_format_inline, value))}]"
    return escape_control_characters(value) if isinstance(value, str) and value else msgspec.json.encode(value).decode()
