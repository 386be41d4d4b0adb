"""The worker's record objects equal aiokafka's own."""

import pytest
from aiokafka import TopicPartition
from aiokafka.consumer.fetcher import READ_COMMITTED
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.memory_records import MemoryRecords

from trimtab.agents.fetched_records import FetchedRecord, PartitionRecords

ABORTED_PRODUCER_ID = 7


def build_batch(base_offset, producer_id, *records):
    builder = DefaultRecordBatchBuilder(2, 0, producer_id >= 0, producer_id, 0, 0, batch_size=10_000)
    for index, (key, value, headers) in enumerate(records):
        builder.append(index, 1_000 + base_offset + index, key, value, headers)
    return base_offset.to_bytes(8) + bytes(builder.build())[8:]


@pytest.mark.parametrize(("fetch_offset", "expected_offsets"), [(10, [10, 11, 12, 15]), (12, [12, 15])])
def test_records_equal_those_of_aiokafka(fetch_offset, expected_offsets):
    response = (
        build_batch(10, -1, (None, b"a", []), (b"key", None, []), (b"", b"", [("name", b"1"), ("name", None)]))
        + build_batch(13, ABORTED_PRODUCER_ID, (None, b"aborted", []), (None, b"aborted", []))
        + build_batch(15, 8, (None, b"committed", []))
    )

    def unpack_records(records_class):
        partition, aborted_transactions = TopicPartition("t", 3), [(ABORTED_PRODUCER_ID, 13)]
        records = records_class(
            partition, MemoryRecords(response), aborted_transactions, fetch_offset, None, None, True, READ_COMMITTED
        )
        rows = [{name: getattr(record, name) for name in FetchedRecord.__struct_fields__} for record in records]
        return [row | {"headers": list(row["headers"])} for row in rows], records.next_fetch_offset

    rows, next_offset = unpack_records(PartitionRecords)
    assert ([row["offset"] for row in rows], next_offset) == (expected_offsets, 16)
    assert (rows, next_offset) == unpack_records(PartitionRecords.__base__)
