"""Debezium change events: plain JSON, in a Connect envelope, or in the schema registry's wire format."""

from binascii import a2b_base64
from typing import Any

from trimtab.streams.formats.connect import decode_decimal, is_envelope, unwrap_envelope
from trimtab.streams.formats.format import Format, Headers, ParseFunction, RecordSample

_CHANGE_TIMESTAMP_PATH = "@header.source_ts_ms"


def _is_change_event(body: Any) -> bool:
    return type(body) is dict and "op" in body and type(body.get("source")) is dict


def _decode_change_event(value: bytes, headers: Headers, parse: ParseFunction) -> Any:
    """Return the row after the change, or None if there is none. Adds `op` and the `source` fields to `headers`."""
    row = unwrap_envelope(value, headers, parse)
    if _is_change_event(row):
        headers.update({f"source_{name}": attribute for name, attribute in row["source"].items()}, op=row["op"])
        row = row.get("after")  # Delete, truncate and message events have none.
        row = parse(row.encode(), {}) if type(row) is str else row  # The MongoDB connector writes a JSON string.
    if row is None or row.get("__deleted") == "true":
        return None
    # The ExtractNewRecordState transform adds envelope fields to the row, with the prefix "__".
    for name in [name for name in row if name.startswith("__")]:
        headers[name[2:]] = row.pop(name)
    for name, cell in row.items():
        if type(cell) is dict and cell.keys() == {"scale", "value"}:  # A VariableScaleDecimal.
            row[name] = decode_decimal(a2b_base64(cell["value"]), cell["scale"])
    return row


def _is_debezium_record(sample: RecordSample) -> bool:
    body = sample.body["payload"] if is_envelope(sample.body) else sample.body
    return _is_change_event(body) or (type(body) is dict and "__deleted" in body)


DEBEZIUM = Format(
    decode=_decode_change_event,
    recognises=_is_debezium_record,
    fields={"timestamp": f"timestamp | {_CHANGE_TIMESTAMP_PATH}", "features": "features | *"},
    label_timestamp_path=_CHANGE_TIMESTAMP_PATH,
)
