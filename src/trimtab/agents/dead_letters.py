"""Messages for the dead-letter topic."""

from base64 import b64encode

import msgspec

from trimtab.agents.delivery import Message
from trimtab.columnar.values import replace_surrogates
from trimtab.config import KafkaConfig
from trimtab.streams.decoding.documents import KafkaRecord

_MAX_CONTENT_BYTES = 500_000


class DeadLetter(msgspec.Struct, frozen=True, omit_defaults=True):
    """The location of a record that could not be used, and the cause."""

    model: str | None
    topic: str
    partition: int
    offset: int
    cause: str
    content_base64: str | None = None  # Only with `kafka.dead_letter_content`.


def build_dead_letter(kafka: KafkaConfig, model: str | None, topic: str, record: KafkaRecord, cause: str) -> Message:
    """Return a message keyed by `topic/partition/offset`, so that a duplicate after a crash can be recognized."""
    content_base64 = None
    if kafka.dead_letter_content and record.value:
        content_base64 = b64encode(record.value[:_MAX_CONTENT_BYTES]).decode()
    dead_letter = DeadLetter(
        model=model,
        topic=topic,
        partition=record.partition,
        offset=record.offset,
        cause=replace_surrogates(cause),
        content_base64=content_base64,
    )
    key = f"{topic}/{record.partition}/{record.offset}".encode()
    return Message(topic=kafka.topics.dead_letters, key=key, value=msgspec.json.encode(dead_letter))
