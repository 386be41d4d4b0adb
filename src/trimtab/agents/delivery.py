"""Produce messages to Kafka, and raise an error if any is not acknowledged."""

import asyncio
from collections.abc import Iterable
from typing import Any

import msgspec

from trimtab.errors import BrokerError, InputError

_MAX_VALUE_BYTES = 999_000  # The producer's limit of 1,000,000 also counts the key and the framing.


class Message(msgspec.Struct, frozen=True):
    """A record to produce. With no `partition`, the producer chooses one by `key`."""

    topic: str
    key: bytes | None
    value: bytes | None
    partition: int | None = None
    headers: list[tuple[str, bytes]] = []


def require_deliverable(messages: list[Message]) -> list[Message]:
    """Return `messages`. Raises InputError if one is too large, which would otherwise stop the whole worker."""
    for message in messages:
        if (byte_count := len(message.value or b"")) > _MAX_VALUE_BYTES:
            raise InputError(f"it gives a record of {byte_count:,} bytes for {message.topic}, and the limit is 1 MB.")
    return messages


async def deliver_messages(producer: Any, messages: Iterable[Message]) -> None:
    """Return when Kafka has acknowledged every message. Faust itself would log a failure and continue."""
    try:
        acknowledgments = [
            await producer.send(message.topic, message.key, message.value, message.partition, None, message.headers)
            for message in messages
        ]
        await asyncio.gather(*acknowledgments)
    except Exception as error:
        raise BrokerError(
            f"Kafka did not accept a message: {error!r}. No event is lost. Start the worker again."
        ) from error
