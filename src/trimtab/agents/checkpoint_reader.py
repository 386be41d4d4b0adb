"""Read partitions of the checkpoint topic."""

import asyncio
from collections.abc import Sequence
from time import monotonic

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError

from trimtab.broker.async_client import build_aiokafka_options
from trimtab.config import KafkaConfig

_RETRY_TIMEOUT_SECONDS = 120.0  # Longer than a broker's restart.
_RETRY_INTERVAL_SECONDS = 1.0


async def read_checkpoints(kafka: KafkaConfig, partition_indices: Sequence[int]) -> dict[int, dict[bytes, bytes]]:
    """Return the last value of each key, by partition index. Retriable errors are retried until a timeout."""
    deadline = monotonic() + _RETRY_TIMEOUT_SECONDS
    while True:
        try:
            return await _read_last_values(kafka, partition_indices)
        except KafkaError as error:
            if not error.retriable or monotonic() > deadline:
                raise
            await asyncio.sleep(_RETRY_INTERVAL_SECONDS)


async def _read_last_values(kafka: KafkaConfig, partition_indices: Sequence[int]) -> dict[int, dict[bytes, bytes]]:
    partitions = [TopicPartition(kafka.topics.checkpoints, index) for index in partition_indices]
    last_values: dict[int, dict[bytes, bytes]] = {index: {} for index in partition_indices}
    async with AIOKafkaConsumer(
        **build_aiokafka_options(kafka.servers, kafka.security),
        auto_offset_reset="earliest",
        max_partition_fetch_bytes=8_000_000,
        fetch_max_wait_ms=50,
    ) as consumer:
        consumer.assign(partitions)
        end_offsets = await consumer.end_offsets(partitions)
        while any([await consumer.position(partition) < end_offset for partition, end_offset in end_offsets.items()]):
            for partition, records in (await consumer.getmany(timeout_ms=200)).items():
                for record in records:
                    if record.value is None:
                        last_values[partition.partition].pop(record.key, None)
                    else:
                        last_values[partition.partition][record.key] = record.value
    return last_values
