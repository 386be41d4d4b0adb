"""Kafka Connect's JSON, with or without the schema envelope."""

from binascii import a2b_base64
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import msgspec

from trimtab.streams.formats.format import Format, Headers, ParseFunction, Unreadable
from trimtab.streams.formats.payload import parse_strict_json

type Converter = Callable[[Any], Any]

_MAX_DECIMAL_SCALE = 300
_MAX_PREFIX_COUNT = 8
_SECONDS_PER_DAY = 86_400
_DECIMAL_TYPE_NAME = "org.apache.kafka.connect.data.Decimal"
_DATE_TYPE_NAMES = ("org.apache.kafka.connect.data.Date", "io.debezium.time.Date")  # Days since 1970.


def decode_decimal(unscaled_bytes: bytes, scale: int) -> int | float:
    """Return the big-endian two's complement integer `unscaled_bytes`, divided by 10 ** `scale`."""
    if abs(scale) > _MAX_DECIMAL_SCALE:
        message = f"the scale of a decimal must be between -{_MAX_DECIMAL_SCALE} and {_MAX_DECIMAL_SCALE}"
        raise Unreadable(message, "decimal_scale")
    unscaled = int.from_bytes(unscaled_bytes, "big", signed=True)
    number: int | float = unscaled / 10**scale if scale > 0 else unscaled * 10**-scale
    return number


def is_envelope(body: Any) -> bool:
    return type(body) is dict and body.keys() == {"schema", "payload"}


class _Envelope(msgspec.Struct, forbid_unknown_fields=True):
    schema: msgspec.Raw  # Not parsed: it is most of a record's bytes, and rarely differs between records.
    payload: Any


_decode_envelope = msgspec.json.Decoder(_Envelope).decode


class _EnvelopeParser:
    """Remembers the latest schemas, so that a record that begins with one of them is parsed from its payload on."""

    def __init__(self) -> None:
        self._converter_by_prefix: dict[bytes, Converter] = {}  # Replaced, never mutated: threads share it.

    def unwrap_envelope(self, value: bytes, headers: Headers, parse: ParseFunction) -> Any:
        """Return the payload with its logical types converted, or the parsed value if there is no envelope."""
        for prefix, convert in self._converter_by_prefix.items():
            if value.startswith(prefix) and value.endswith(b"}"):
                try:
                    payload = parse_strict_json(value[len(prefix) : -1])
                except ValueError:
                    break
                return convert(payload)
        try:
            envelope = _decode_envelope(value)
        except ValueError:
            return parse(value, headers)
        convert = _get_payload_converter(schema_json := bytes(envelope.schema))
        if value.startswith(prefix := b'{"schema":' + schema_json + b',"payload":'):  # As Connect writes it.
            latest_converters = islice(self._converter_by_prefix.items(), _MAX_PREFIX_COUNT - 1)
            self._converter_by_prefix = {prefix: convert} | dict(latest_converters)
        return convert(envelope.payload)


unwrap_envelope = _EnvelopeParser().unwrap_envelope


@lru_cache(maxsize=64)
def _get_payload_converter(schema_json: bytes) -> Converter:
    return _build_converter(msgspec.json.decode(schema_json) or {}) or (lambda value: value)


def _build_converter(schema: dict[str, Any]) -> Converter | None:
    """Return a function that converts decimals to numbers, dates to seconds since 1970, and maps to objects.

    Returns None if values of `schema` need no conversion.
    """
    logical_type, schema_type = schema.get("name"), schema.get("type")
    if logical_type == _DECIMAL_TYPE_NAME:
        scale = int(schema["parameters"]["scale"])
        return lambda value: decode_decimal(a2b_base64(value), scale) if type(value) is str else value
    if logical_type in _DATE_TYPE_NAMES:
        return lambda days: days * _SECONDS_PER_DAY if type(days) is int else days
    if schema_type == "struct":
        converters = {field["field"]: convert for field in schema["fields"] if (convert := _build_converter(field))}
        if converters:
            return partial(_convert_fields, converters)
    if schema_type == "array" and (convert_item := _build_converter(schema["items"])):
        return lambda items: items and list(map(convert_item, items))
    if schema_type == "map":  # Connect writes a map as a list of pairs unless its keys are strings.
        convert_value = _build_converter(schema["values"]) or (lambda value: value)
        return lambda entries: entries and {str(key): convert_value(value) for key, value in dict(entries).items()}
    return None


def _convert_fields(converters: dict[str, Converter], row: dict[str, Any] | None) -> Any:
    if row:
        for name, convert in converters.items():
            row[name] = convert(row.get(name))
    return row


CONNECT = Format(
    decode=unwrap_envelope,
    recognises=lambda sample: is_envelope(sample.body),
    fields={"features": "features | *"},
)
