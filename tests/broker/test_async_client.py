"""The fix for aiokafka's consumer, on record batches in Kafka's wire format."""

import struct

from aiokafka import TopicPartition
from aiokafka.consumer import fetcher
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.memory_records import MemoryRecords
from crc32c import crc32c

import trimtab.broker.async_client  # noqa: F401  It installs the fix.

TRANSACTIONAL, CONTROL = 0x10, 0x20
ABORT_MARKER_KEY = struct.pack(">hh", 0, 0)


def build_batch(offset, producer_id, attributes, *records):
    """Return a batch of format 2 at `offset`. Each of `records` is a key and a value."""
    builder = DefaultRecordBatchBuilder(2, 0, False, producer_id, 0, 0, 1_000)
    for index, (key, value) in enumerate(records):
        builder.append(index, 0, key, value, [])
    batch = bytearray(builder.build())
    struct.pack_into(">q", batch, 0, offset)
    struct.pack_into(">h", batch, 21, attributes)
    struct.pack_into(">I", batch, 17, crc32c(batch[21:]))
    return bytes(batch)


def test_an_empty_control_batch_is_skipped_and_aborted_records_stay_hidden():
    batches = [
        build_batch(1, 7, TRANSACTIONAL | CONTROL),
        build_batch(2, 8, TRANSACTIONAL, (b"k", b"aborted")),
        build_batch(3, 8, TRANSACTIONAL | CONTROL, (ABORT_MARKER_KEY, bytes(6))),
        build_batch(4, 8, TRANSACTIONAL, (b"k", b"committed")),
        build_batch(5, 9, TRANSACTIONAL | CONTROL),
    ]
    records = fetcher.PartitionRecords(
        tp=TopicPartition("t", 0),
        records=MemoryRecords(b"".join(batches)),
        aborted_transactions=[(8, 2)],
        fetch_offset=0,
        key_deserializer=None,
        value_deserializer=None,
        check_crcs=True,
        isolation_level=fetcher.READ_COMMITTED,
    )
    assert [record.value for record in records] == [b"committed"]
    assert records.next_fetch_offset == 6
