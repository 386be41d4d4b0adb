"""CloudEvents in binary or structured mode. In both modes, the attributes are exposed as `ce_` headers."""

from base64 import b64decode
from typing import Any

from trimtab.streams.formats.format import Format, Headers, ParseFunction, RecordSample


def _is_structured_mode(headers: Headers, body: Any) -> bool:
    """The content type is optional, so the body decides for an event that has no binary mode headers."""
    if type(body) is not dict or "specversion" not in body:
        return False
    content_type: bytes = headers.get("content_type") or b""
    return "ce_specversion" not in headers or content_type.lower().startswith(b"application/cloudevents")


def unwrap_cloud_event(value: bytes, headers: Headers, parse: ParseFunction) -> Any:
    """Return the event's data, or None if it has none. Adds a structured event's attributes to `headers`."""
    body = parse(value, headers)
    if not _is_structured_mode(headers, body):
        return body
    data, data_base64 = body.pop("data", None), body.pop("data_base64", None)
    for name, attribute in body.items():
        headers["ce_" + name] = attribute
    return data if data_base64 is None else parse(b64decode(data_base64), {})


def get_event_type(sample: RecordSample) -> str:
    """Return the CloudEvents `type` attribute, or "" if the record is not a CloudEvent."""
    if _is_structured_mode(sample.headers, sample.body):
        return str(sample.body.get("type"))
    return sample.get_header("ce_type")


CLOUDEVENTS = Format(
    decode=unwrap_cloud_event,
    recognises=lambda sample: bool(get_event_type(sample)),
    fields={"id": "id | @header.ce_id", "timestamp": "timestamp | @header.ce_time"},
)
