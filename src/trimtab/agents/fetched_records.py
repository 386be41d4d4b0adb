"""Smaller record objects for aiokafka, whose own cost more to create than a label costs to parse.

This uses aiokafka's private API. aiokafka still checks each batch, and skips aborted transactions and control records.
"""

from collections.abc import Iterator, Sequence
from typing import Any, override

import msgspec
from aiokafka.consumer import fetcher


class FetchedRecord(msgspec.Struct, gc=False):
    """The fields of aiokafka's `ConsumerRecord` that trimtab reads."""

    topic: str
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Sequence[tuple[str, bytes | None]]


class PartitionRecords(fetcher.PartitionRecords):  # type: ignore[misc]
    """Yields `FetchedRecord`. It applies no deserializers, which no consumer of a worker has."""

    @override
    def __iter__(self) -> Iterator[FetchedRecord]:
        records: Iterator[FetchedRecord] = self._records_iterator  # The base class adds a call for each record.
        return records

    @override
    def _consumer_record(self, tp: Any, record: Any) -> FetchedRecord:
        topic, partition = tp
        headers = record.headers or ()  # An empty list for each record would trigger the garbage collector.
        return FetchedRecord(topic, partition, record.offset, record.timestamp, record.key, record.value, headers)


def install_fetched_records() -> None:
    """Make every aiokafka consumer of this process return `FetchedRecord`. aiokafka has no option for that."""
    fetcher.PartitionRecords = PartitionRecords
