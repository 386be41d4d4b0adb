"""The innermost step of every format: parsing bytes to JSON-like data."""

import json
from typing import Any

import msgspec

from trimtab.streams.formats.format import Headers, Unreadable
from trimtab.streams.formats.registry import SchemaSource, split_frame

VALUE_SCHEMA_HEADER = "__value_schema_id"

parse_strict_json = msgspec.json.Decoder().decode


def parse_json(value: bytes | str) -> Any:
    """Parse JSON, with unquoted NaN and Infinity as None. Raises Unreadable if `value` is not JSON."""
    try:
        return parse_strict_json(value)
    except ValueError:
        try:  # Python's `json` module writes unquoted NaN and Infinity, which msgspec rejects.
            return json.loads(value, parse_constant=lambda _: None)
        except json.JSONDecodeError as error:
            raise Unreadable(f"it is not JSON: {error}", f"invalid_json:{error.msg}") from None
        except ValueError:
            raise Unreadable("it is not JSON", "invalid_json") from None


def parse_payload(registry: SchemaSource | None, subject: str, value: bytes, headers: Headers) -> Any:
    """Parse `value` with its registered schema if it has a schema id, and otherwise as JSON.

    `subject` is the topic's name with "-value" or "-key".
    """
    if not (frame := split_frame(value, headers.get(VALUE_SCHEMA_HEADER))):
        return parse_json(value)
    if registry is None:
        raise Unreadable("it is framed for a schema registry, and registry.url is not set", "no_registry")
    schema_id, payload = frame
    _, deserialize = registry.get_deserializer(schema_id, subject)
    return deserialize(payload)
