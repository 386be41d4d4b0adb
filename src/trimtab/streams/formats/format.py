"""The interface of a format: a mapping preset and, where paths are not sufficient, a decode function."""

from collections.abc import Callable
from typing import Any, Self

import msgspec

MAX_CAUSE_LENGTH = 300  # In characters.

# Record headers by normalized name. A decode function adds the attributes of the record's envelope.
type Headers = dict[str, Any]
# Parses JSON, or a value in the schema registry's wire format.
type ParseFunction = Callable[[bytes, Headers], Any]
# Returns JSON-like data, or None for a valid record that has no row.
type DecodeFunction = Callable[[bytes, Headers, ParseFunction], Any]


class SkipCause(str):
    """The message that says why a record is a dead letter, truncated to MAX_CAUSE_LENGTH.

    `kind` is a short key for grouping: it is equal for records that fail in the same way. It defaults to the message,
    so it must be passed if the message contains a size, a position or an id.

    msgspec does not encode subclasses of `str`, so convert a cause with `str()` before serializing it.
    """

    kind: str

    def __new__(cls, message: str, kind: str | None = None) -> Self:
        cause = super().__new__(cls, message[:MAX_CAUSE_LENGTH])
        cause.kind = kind or str(cause)
        return cause


class Unreadable(ValueError):
    """Raised to make a record a dead letter. `cause` is the `SkipCause` built from the arguments.

    `message` must not contain any of the record's values, because they may belong to an excluded feature.
    """

    def __init__(self, message: str, kind: str | None = None) -> None:
        super().__init__(message)
        self.cause = SkipCause(message, kind)


def get_header_text(headers: Headers, *names: str) -> str:
    """Return the first non-empty header among `names` as text, or "" if there is none."""
    for name in names:
        if value := headers.get(name):
            return value.decode("utf-8", "replace") if isinstance(value, bytes) else str(value)
    return ""


class RecordSample(msgspec.Struct, frozen=True):
    """A record, parsed as far as is possible before its format is known."""

    topic: str
    headers: Headers
    value: bytes
    body: dict[str, Any]  # Empty unless the value is an object.

    def get_header(self, name: str) -> str:
        return get_header_text(self.headers, name)


class Format(msgspec.Struct, frozen=True, kw_only=True):
    """How to detect and decode a topic's records, and the default mapping for them."""

    decode: DecodeFunction | None = None  # None if parsing the value is sufficient.
    recognises: Callable[[RecordSample], bool] = lambda sample: True
    fields: dict[str, str] = {}  # The paths that differ from the default mapping, by field name.
    where: dict[str, dict[str, str]] = {}  # The filters that select "requests", "predictions" and "labels".
    model_path: str | None = None  # The path of the model name.
    # Set if requests are separate records. Maps the response topic to the request topic, or to "" if that is unknown.
    derive_request_topic: Callable[[str], str] | None = None
    pair_id_path: str | None = None  # The id that a request shares with its response, if `id` may differ between them.
    has_feedback: bool = False  # Whether labels arrive on the prediction topic.
    label_timestamp_path: str | None = None  # The timestamp of a label that was added to its prediction's row.
    requires_registry: bool = False


def get_same_topic(topic: str) -> str:
    """The `derive_request_topic` of a format that logs requests and responses on one topic."""
    return topic
