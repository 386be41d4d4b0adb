"""The schema registry's wire format: a frame of a magic byte, a schema id or GUID, and the payload."""

from collections.abc import Callable
from functools import lru_cache
from io import BytesIO
from typing import Any, Protocol
from uuid import UUID

from trimtab.streams.formats.format import Unreadable

type Deserializer = Callable[[BytesIO], Any]
type SchemaId = int | str  # A numeric id, or a GUID.

_MAX_VARINT_BYTES = 5


class SchemaSource(Protocol):
    """Implemented by `trimtab.broker.schema_registry`, which does the I/O."""

    def get_deserializer(self, schema_id: SchemaId, subject: str, /) -> tuple[str, Deserializer]:
        """Return the schema's format name and its deserializer."""
        ...


def split_frame(value: bytes, schema_header: bytes | None) -> tuple[SchemaId, BytesIO] | None:
    """Return the schema id and the payload, or None if `value` is not framed.

    `schema_header` is the record header with the magic byte and the schema id, if the producer wrote them there.
    """
    frame = value if schema_header is None else schema_header + value
    if not frame or (magic_byte := frame[0]) > 1:
        return None
    if magic_byte == 0:
        return (int.from_bytes(frame[1:5]), BytesIO(frame[5:])) if len(frame) >= 5 else None
    return (_format_guid(frame[1:17]), BytesIO(frame[17:])) if len(frame) >= 17 else None


@lru_cache(maxsize=256)
def _format_guid(guid: bytes) -> str:
    return str(UUID(bytes=guid))


def read_message_indices(payload: BytesIO) -> tuple[int, ...]:
    """Consume the prefix of a protobuf payload: its message's index at each level of nesting in the .proto file."""
    index_count = _read_zigzag_varint(payload)
    return tuple(_read_zigzag_varint(payload) for _ in range(index_count)) or (0,)


def _read_zigzag_varint(payload: BytesIO) -> int:
    value = 0
    for byte_index in range(_MAX_VARINT_BYTES):
        if not (byte := payload.read(1)):
            break
        value |= (byte[0] & 0x7F) << 7 * byte_index
        if byte[0] < 0x80:
            return (value >> 1) ^ -(value & 1)
    raise Unreadable("its frame has no valid protobuf message indices", "invalid_message_indices")
