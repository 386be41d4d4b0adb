"""Poll the partitions of one assignment, and notice where Kafka has deleted records or recreated a topic.

This runs in the consumer's thread, and uses aiokafka's private API.
"""

import asyncio
import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from time import monotonic
from typing import Any

from aiokafka import TopicPartition
from aiokafka.errors import KafkaError, NodeNotReadyError, OffsetOutOfRangeError

from trimtab.agents.fetch import NO_RECORD_OFFSET, Fetch, OffsetGap
from trimtab.broker.range_reader import find_offsets_at_time
from trimtab.broker.topic_identity import TopicIdentity, fetch_topic_identities, get_topic_id
from trimtab.protocol.blocks import Partition
from trimtab.protocol.topics import Topics

logger = logging.getLogger("trimtab.worker")
MIN_POLL_INTERVAL_SECONDS = 0.1  # A worker with no lag waits this long, so that the next fetch is larger.
_MAX_POLL_INTERVAL_SECONDS = 1.0
_POLL_INTERVAL_SECONDS_PER_PARTITION = 0.001  # A request costs CPU time for each partition, even an empty one.
_POLL_TIMEOUT_MS = 200
_IDENTITY_CHECK_INTERVAL_SECONDS = 1.0


def compute_poll_interval_seconds(partition_count: int) -> float:
    interval_seconds = partition_count * _POLL_INTERVAL_SECONDS_PER_PARTITION
    return min(max(MIN_POLL_INTERVAL_SECONDS, interval_seconds), _MAX_POLL_INTERVAL_SECONDS)


def build_commits(offsets: Mapping[Partition, int], topics: Mapping[str, TopicIdentity]) -> dict[Any, tuple[int, str]]:
    """A commit's metadata is its topic's id, so that a late commit does not apply to a recreated topic."""
    return {
        TopicPartition(topic, index): (offset, get_topic_id(topics, topic))
        for (topic, index), offset in offsets.items()
    }


class GenerationReader:
    """Reads from the committed offsets until the next rebalance, which it requests if a topic is recreated.

    A source partition with no committed offset starts at `start_timestamp` (Unix seconds).
    """

    def __init__(self, consumer: Any, generation: int, own_topics: Topics, start_timestamp: float) -> None:
        self._consumer = consumer
        self.generation = generation
        self._own_topics = own_topics
        self._start_timestamp = start_timestamp
        self._assignment: frozenset[Any] | None = None  # None until the rewind has succeeded.
        self._is_obsolete = False
        self._fetch_count = 0
        self._gaps: dict[Partition, OffsetGap] = {}  # Until the next fetch.
        self._record_end_offsets: dict[Partition, int] = {}  # After each partition's last fetched record.
        self._checked_at = 0.0
        self.topics: dict[str, TopicIdentity] = {}

    async def poll_records(self, paused_partitions: frozenset[Partition]) -> Fetch | None:
        """Return the records and the lag of every assigned partition, or None while a rebalance is pending."""
        consumer = self._consumer
        if self._is_obsolete or consumer._subscription.reassignment_in_progress:
            return None
        if self._assignment is None:
            await self._rewind_to_committed_offsets(assignment := frozenset(consumer.assignment()))
            self._assignment = assignment
        records: dict[Any, list[Any]] = {}
        if unpaused_partitions := self._assignment - paused_partitions:
            try:
                records = await consumer.getmany(*unpaused_partitions, timeout_ms=_POLL_TIMEOUT_MS)
            except OffsetOutOfRangeError as error:
                await self._resume_after_gaps(error.args[0])
        else:
            await asyncio.sleep(MIN_POLL_INTERVAL_SECONDS)
        if records or monotonic() - self._checked_at >= _IDENTITY_CHECK_INTERVAL_SECONDS:
            records = await self._verify_records(records)
        if self._is_obsolete:
            return None
        self._record_end_offsets |= {partition: batch[-1].offset + 1 for partition, batch in records.items()}
        return self._build_fetch(records, self._assignment)

    async def _verify_records(self, records: dict[Any, list[Any]]) -> dict[Any, list[Any]]:
        """Check that no topic was recreated before `records` were fetched. If that fails, they are fetched again.

        aiokafka fetches by topic name, so a position that is valid in the new topic would return its records.
        """
        try:
            await self._check_identities({self._own_topics.policies, *[partition.topic for partition in records]})
        except KafkaError:
            for partition, batch in records.items():
                self._consumer.seek(partition, batch[0].offset)
            return {}
        self._checked_at = monotonic()
        return records

    def _build_fetch(self, records: dict[Any, list[Any]], assignment: frozenset[Any]) -> Fetch:
        fetch = Fetch(self.generation, self._fetch_count, records, {}, gaps=self._gaps, topics=self.topics)
        self._fetch_count, self._gaps = self._fetch_count + 1, {}
        for topic_partition in assignment:
            partition = topic_partition.topic, topic_partition.partition
            state, fetch.lag[partition] = self._consumer._subscription._assigned_state(topic_partition), None
            if state.has_valid_position:
                start_offset = self._record_end_offsets.get(partition, NO_RECORD_OFFSET)
                fetch.empty_ranges[partition] = range(start_offset, state.position)
                if state.highwater is not None:
                    end_offset = state.highwater if state.lso is None or state.lso < 0 else state.lso
                    fetch.lag[partition] = max(end_offset - state.position, 0)
        return fetch

    async def _fetch_identities(self, topics: Collection[str]) -> dict[str, TopicIdentity]:
        """Always ask the group's coordinator, because each broker learns of a new topic at its own time."""
        if (node_id := self._consumer._coordinator.coordinator_id) is None:
            raise NodeNotReadyError
        return await fetch_topic_identities(self._consumer._client, node_id, topics)

    async def _check_identities(self, topics: Collection[str]) -> None:
        for topic, identity in (await self._fetch_identities(topics)).items():
            if identity != self.topics.get(topic):
                logger.warning("Topic %s was recreated or repartitioned, so this worker rejoins its group.", topic)
                self._request_rebalance()

    def _request_rebalance(self) -> None:
        self._is_obsolete = True
        self._consumer._coordinator.request_rejoin()

    async def _resume_after_gaps(self, positions: dict[Any, int]) -> None:
        """Seek each partition whose position is out of range to its first record."""
        start_offsets = await self._consumer.beginning_offsets(list(positions))
        await self._check_identities({partition.topic for partition in positions})
        for partition, position in positions.items():
            if partition.topic == self._own_topics.blocks and position >= start_offsets[partition]:
                self._request_rebalance()  # The log was truncated. Restoring the checkpoint corrects its offsets.
            self._consumer.seek(partition, start_offsets[partition])
            self._gaps[partition] = OffsetGap(position, start_offsets[partition])

    async def _rewind_to_committed_offsets(self, assignment: frozenset[Any]) -> None:
        consumer, poll_interval_seconds = self._consumer, compute_poll_interval_seconds(len(assignment))
        consumer._fetcher._prefetch_backoff = poll_interval_seconds
        consumer._fetcher._fetch_max_wait_ms = int(poll_interval_seconds * 1e3)
        topic_names = {self._own_topics.policies, *[partition.topic for partition in assignment]}
        self.topics, self._checked_at = await self._fetch_identities(topic_names), monotonic()
        # The public `committed` would send one request for each partition.
        commits = await consumer._coordinator.fetch_committed_offsets(list(assignment))
        block_partitions = [partition for partition in assignment if partition.topic == self._own_topics.blocks]
        block_end_offsets = await consumer.end_offsets(block_partitions)
        offsets, new_source_partitions = {}, []
        for partition in assignment:
            commit = commits.get(partition)
            if commit is None or commit.offset < 0:
                new_source_partitions += [] if partition in block_end_offsets else [partition]
                continue
            topic_id = get_topic_id(self.topics, partition.topic)
            is_of_deleted_topic = topic_id and commit.metadata not in (None, "", topic_id)
            if not is_of_deleted_topic and commit.offset <= block_end_offsets.get(partition, commit.offset):
                offsets[partition] = commit.offset
        start_offsets = await consumer.beginning_offsets(list(assignment - offsets.keys()))
        if self._start_timestamp and new_source_partitions:
            offsets_at_time = await find_offsets_at_time(consumer, new_source_partitions, self._start_timestamp)
            start_offsets |= offsets_at_time
            with suppress(KafkaError):  # Another rebalance has begun.
                # Now, because "latest" is a different offset after a restart.
                await consumer.commit(build_commits(offsets_at_time, self.topics))
        self._gaps = {partition: OffsetGap(None, offset) for partition, offset in start_offsets.items() if offset}
        for partition, offset in (offsets | start_offsets).items():
            consumer.seek(partition, offset)
