"""Building blocks for migrations. Each returns a function from plain data to plain data."""

from collections.abc import Callable
from typing import Any

type Converter = Callable[[Any], Any]


def map_struct(**rules: str | Converter | tuple[str, Converter]) -> Converter:
    """Each keyword is a stored field, with its new name, the converter of its value, or both.

    Other fields are kept, an absent field stays absent, and None stays None.
    """

    def convert_field(name: str, value: Any) -> tuple[str, Any]:
        rule = rules.get(name, name)
        if isinstance(rule, str):
            return rule, value
        new_name, convert_value = rule if isinstance(rule, tuple) else (name, rule)
        return new_name, convert_value(value)

    return lambda fields: None if fields is None else dict(map(convert_field, fields, fields.values()))


def map_values(convert_value: Converter) -> Converter:
    return lambda mapping: {key: convert_value(value) for key, value in mapping.items()}


def map_items(convert_item: Converter) -> Converter:
    return lambda items: [convert_item(item) for item in items]
