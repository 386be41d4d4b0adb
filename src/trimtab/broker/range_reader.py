"""Read offset ranges of the source topics with aiokafka, as a worker does, but with no group and no commits."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError

from trimtab.broker.async_client import build_aiokafka_options
from trimtab.broker.cluster import ClusterClient
from trimtab.broker.error_messages import format_broker_error
from trimtab.errors import BrokerError
from trimtab.protocol.blocks import Partition

_READ_TIMEOUT_SECONDS = 20.0
_REQUEST_TIMEOUT_SECONDS = 2 * _READ_TIMEOUT_SECONDS


async def find_offsets_at_time(consumer: Any, partitions: Sequence[Any], timestamp: float) -> dict[Any, int]:
    """Return each partition's first offset at or after `timestamp` (Unix seconds), or its end offset if it has none."""
    end_offsets = await consumer.end_offsets(partitions)  # First, so that a record between the requests is not skipped.
    matches = await consumer.offsets_for_times(dict.fromkeys(partitions, max(int(timestamp * 1e3), 0)))
    return {
        partition: matches[partition].offset if matches[partition] else end_offsets[partition]
        for partition in partitions
    }


class OffsetRangeReader:
    """A blocking interface to an aiokafka consumer. `open_range_reader` creates it."""

    def __init__(self, cluster: ClusterClient, consumer: Any, runner: asyncio.Runner) -> None:
        self._cluster = cluster
        self._consumer = consumer
        self._runner = runner

    def _run_request[T](self, send_request: Callable[[], Awaitable[T]]) -> T:
        async def await_response() -> T:
            return await asyncio.wait_for(send_request(), _REQUEST_TIMEOUT_SECONDS)

        return self._runner.run(await_response())

    def get_offset_ranges(
        self, topics: Sequence[str], since: float = 0.0, until: float | None = None
    ) -> dict[Partition, range]:
        """Return each partition's offsets with Kafka timestamps from `since` up to `until`, in Unix seconds."""
        consumer = self._consumer
        partitions = [
            TopicPartition(topic, index)
            for topic, partition_count in self._cluster.get_partition_counts(topics).items()
            for index in range(partition_count)
        ]
        if since:
            start_offsets = self._run_request(lambda: find_offsets_at_time(consumer, partitions, since))
        else:
            start_offsets = self._run_request(lambda: consumer.beginning_offsets(partitions))
        if until:
            end_offsets = self._run_request(lambda: find_offsets_at_time(consumer, partitions, until))
        else:
            end_offsets = self._run_request(lambda: consumer.end_offsets(partitions))
        return {
            (partition.topic, partition.partition): range(
                start_offsets[partition], max(end_offsets[partition], start_offsets[partition])
            )
            for partition in partitions
        }

    def read_ranges(self, ranges: Mapping[Partition, range]) -> Iterator[tuple[str, list[Any]]]:
        """Yield (topic, records) batches until every range has been read."""
        consumer = self._consumer
        unfinished_ranges = {TopicPartition(*partition): offsets for partition, offsets in ranges.items() if offsets}
        deadline = monotonic() + _READ_TIMEOUT_SECONDS

        async def seek_to_starts() -> None:
            consumer.assign(list(unfinished_ranges))
            for partition, offsets in unfinished_ranges.items():
                consumer.seek(partition, offsets.start)

        async def fetch_records() -> dict[str, list[Any]]:
            records_by_topic: dict[str, list[Any]] = {}
            for partition, records in (await consumer.getmany(*unfinished_ranges, timeout_ms=200)).items():
                end_offset = unfinished_ranges[partition].stop
                if records_in_range := [record for record in records if record.offset < end_offset]:
                    records_by_topic.setdefault(partition.topic, []).extend(records_in_range)
            for partition in list(unfinished_ranges):
                if await consumer.position(partition) >= unfinished_ranges[partition].stop:
                    consumer.pause(partition)
                    del unfinished_ranges[partition]
            return records_by_topic

        if unfinished_ranges:
            self._run_request(seek_to_starts)
        while unfinished_ranges:
            if records_by_topic := self._run_request(fetch_records):
                deadline = monotonic() + _READ_TIMEOUT_SECONDS
            elif unfinished_ranges and monotonic() > deadline:
                topic = next(iter(unfinished_ranges)).topic
                raise BrokerError(f"Kafka sent no records for {_READ_TIMEOUT_SECONDS:.0f} s while reading {topic}.")
            yield from records_by_topic.items()


@contextmanager
def open_range_reader(cluster: ClusterClient) -> Iterator[OffsetRangeReader]:
    # aiokafka's failures are raised from here, so its log would only repeat them.
    aiokafka_logger = logging.getLogger("aiokafka")
    previous_level = aiokafka_logger.level
    aiokafka_logger.setLevel(logging.CRITICAL)

    async def create_consumer() -> Any:
        return AIOKafkaConsumer(
            **build_aiokafka_options(cluster.servers, cluster.security),
            auto_offset_reset="earliest",
            enable_auto_commit=False,
            isolation_level="read_committed",
            fetch_max_wait_ms=10,  # Each later request is queued behind the last fetch.
            max_partition_fetch_bytes=512_000,
        )

    with asyncio.Runner() as runner:
        consumer = runner.run(create_consumer())
        try:
            runner.run(consumer.start())
            yield OffsetRangeReader(cluster, consumer, runner)
        except (KafkaError, TimeoutError) as error:
            raise BrokerError(format_broker_error(cluster.address, error)) from error
        finally:
            runner.run(consumer.stop())
            aiokafka_logger.setLevel(previous_level)
