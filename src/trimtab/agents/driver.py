"""The worker's Faust transport. This is the only module that uses Faust's private API.

Stock Faust acknowledges an event when an agent has seen it, even if the agent failed, and can drop fetched events
around a rebalance. With this transport an agent receives whole fetches, offsets are committed only when an agent
requests it, and every rebalance rewinds to the committed offsets.
"""

import asyncio
import logging
from collections.abc import Coroutine, Mapping, Sequence
from time import monotonic, time
from typing import Any, Protocol, cast, override

import aiokafka
import faust
from aiokafka.coordinator.assignors.roundrobin import RoundRobinPartitionAssignor
from aiokafka.errors import KafkaError, KafkaTimeoutError
from faust.transport.drivers import aiokafka as faust_driver
from faust.types import TP

from trimtab.agents.fetch import Fetch
from trimtab.agents.fetched_records import install_fetched_records
from trimtab.agents.generation_reader import (
    MIN_POLL_INTERVAL_SECONDS,
    GenerationReader,
    build_commits,
    compute_poll_interval_seconds,
)
from trimtab.broker.async_client import build_aiokafka_options
from trimtab.broker.topic_identity import TopicIdentity
from trimtab.config import KafkaConfig
from trimtab.protocol.blocks import Partition
from trimtab.protocol.topics import Topics
from trimtab.streams.decoding.timestamps import parse_time_option

logger = logging.getLogger("trimtab.worker")
_MAX_METADATA_AGE_SECONDS = 20.0  # Four refresh intervals.
_ENVELOPE_OFFSET = 2**62  # Faust drops a record whose offset is below the last that it saw. This one never is.


class PassThroughSchema(faust.Schema[None, Fetch]):
    """Disables deserialization. On bytes that it cannot decode, Faust would restart the agent and skip them."""

    @override
    def loads_key(self, app: Any, message: Any, **_: Any) -> None:
        return None

    @override
    def loads_value(self, app: Any, message: Any, **_: Any) -> Any:
        return message.value


class _ConsumerThread(faust_driver.AIOKafkaConsumerThread):
    @override
    def _create_worker_consumer(self, transport: Any) -> Any:
        install_fetched_records()
        settings = self.app.conf
        session_timeout_ms = int(settings.broker_session_timeout * 1e3)
        return aiokafka.AIOKafkaConsumer(
            **transport.client_options,
            group_id=settings.id,
            partition_assignment_strategy=[RoundRobinPartitionAssignor],
            enable_auto_commit=False,
            auto_offset_reset="none",  # `GenerationReader` must learn of each gap.
            isolation_level="read_committed",
            max_partition_fetch_bytes=1_000_000,
            fetch_max_bytes=16_000_000,
            session_timeout_ms=session_timeout_ms,
            heartbeat_interval_ms=session_timeout_ms // 10,
            rebalance_timeout_ms=int(settings.broker_rebalance_timeout * 1e3),
            request_timeout_ms=int(settings.broker_request_timeout * 1e3),
        )

    @override
    def verify_event_path(self, now: float, tp: TP) -> None:
        """Do nothing. Faust's stall check relies on acknowledgments, which are not used."""


class Consumer(faust_driver.Consumer):
    """Delivers each poll to each agent as one `Fetch`, and commits only through `commit_offsets`."""

    agent_topics: Sequence[frozenset[str]] = ()  # The topics of each agent.
    paused_partitions: frozenset[Partition] = frozenset()  # Left out of polls.
    topics: Mapping[str, TopicIdentity] = frozendict()  # As in the latest fetch.
    _reader: GenerationReader | None = None
    _recovered_generation_id: int | None = None  # Kafka's number of the last rebalance that Faust completed.
    _next_poll_at = 0.0

    @override
    def _new_consumer_thread(self) -> Any:
        return _ConsumerThread(self, loop=self.loop, beacon=self.beacon)

    @property
    def generation(self) -> int:
        return int(self.app.rebalancing_count)

    @property
    def is_connected(self) -> bool:
        """Whether Kafka answers. With no partitions there is no fetch, so only heartbeats and metadata show that."""
        consumer = self._thread._ensure_consumer()
        metadata_age_seconds = time() - consumer._client.cluster._last_successful_refresh_ms / 1e3
        return consumer._coordinator.coordinator_id is not None and metadata_age_seconds < _MAX_METADATA_AGE_SECONDS

    @override
    def on_buffer_full(self, tp: TP) -> None:
        """Do nothing. A full queue already blocks the fetcher, and Faust would also pause the envelope's partition."""

    def commit_offsets(self, offsets: Mapping[Partition, int]) -> asyncio.Future[bool]:
        """Start a commit, and return a future of whether it succeeded.

        Success proves that this worker still owns the partitions. Failure only means that more records are read again.
        """
        commits = build_commits(offsets, self.topics)

        async def send_commit() -> bool:
            try:
                await self._thread._ensure_consumer().commit(commits)
            except KafkaError as error:
                logger.debug("Offsets were not committed: %r", error)
                return False
            return True

        return self._run_in_consumer_thread(send_commit())

    def fetch_offset_range(self, partition: Partition) -> asyncio.Future[range]:
        """Return a future of the offsets that `partition` retains."""

        async def fetch_offsets() -> range:
            consumer, topic_partition = self._thread._ensure_consumer(), aiokafka.TopicPartition(*partition)
            start_offsets = await consumer.beginning_offsets([topic_partition])
            end_offsets = await consumer.end_offsets([topic_partition])
            return range(start_offsets[topic_partition], end_offsets[topic_partition])

        return self._run_in_consumer_thread(fetch_offsets())

    def seek_to_offset(self, partition: Partition, offset: int) -> asyncio.Future[int]:
        """Return a future of the offset where reading resumes. It is later than `offset` if that is not retained."""

        async def seek_partition() -> int:
            consumer, topic_partition = self._thread._ensure_consumer(), aiokafka.TopicPartition(*partition)
            start_offsets = await consumer.beginning_offsets([topic_partition])
            resume_offset: int = max(offset, start_offsets[topic_partition])
            if topic_partition in consumer.assignment():
                consumer.seek(topic_partition, resume_offset)
            return resume_offset

        return self._run_in_consumer_thread(seek_partition())

    def _run_in_consumer_thread[T](self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, self._thread.thread_loop))

    @override
    async def perform_seek(self) -> None:
        """Allow polling. Faust calls this at the end of each rebalance, to seek to the committed offsets.

        If two rebalances overlap, the end of the first clears `app.rebalancing`. Polling would then begin before the
        second has ended, and Faust's seek would rewind past delivered records. `GenerationReader` rewinds instead.
        """
        self._recovered_generation_id = self.app.consumer_generation_id

    @property
    def _is_rebalancing(self) -> bool:
        generation_id = self._thread._ensure_consumer()._coordinator.generation
        return bool(self.app.rebalancing or generation_id != self._recovered_generation_id)

    @override
    async def _getmany(self, active_partitions: Any, timeout: float) -> Any:
        await asyncio.sleep(MIN_POLL_INTERVAL_SECONDS if self._is_rebalancing else self._next_poll_at - monotonic())
        generation, started_at = self.generation, monotonic()
        if self._is_rebalancing:
            return {}
        if not self._reader or self._reader.generation != generation:
            transport, consumer = cast(Transport, self.transport), self._thread._ensure_consumer()
            self._reader = GenerationReader(consumer, generation, transport.topics, transport.start_timestamp)
        self._next_poll_at = started_at + MIN_POLL_INTERVAL_SECONDS
        try:
            fetch = await self._run_in_consumer_thread(self._reader.poll_records(self.paused_partitions))
        except (KafkaError, AssertionError) as error:
            is_retriable = getattr(error, "retriable", False) or isinstance(error, KafkaTimeoutError)
            if generation == self.generation and not is_retriable:
                raise
            return {}
        if fetch is None or generation != self.generation:
            return {}
        self.topics = fetch.topics
        is_lagging = any(fetch.lag.get(partition) for partition in fetch.records.keys() - self.paused_partitions)
        self._next_poll_at = started_at + (0 if is_lagging else compute_poll_interval_seconds(len(fetch.lag)))
        return self._build_envelopes(fetch)

    def _build_envelopes(self, fetch: Fetch) -> dict[TP, list[Any]]:
        """Wrap each agent's part of `fetch` in one record of that agent's first partition, for Faust to route."""
        envelopes = {}
        for topics in self.agent_topics:
            if partitions := sorted(partition for partition in fetch.lag if partition[0] in topics):
                topic, partition_index = partitions[0]
                envelope = aiokafka.ConsumerRecord(
                    topic=topic,
                    partition=partition_index,
                    offset=_ENVELOPE_OFFSET,
                    timestamp=0,
                    timestamp_type=0,
                    key=None,
                    value=fetch.select_partitions(partitions),
                    checksum=None,
                    serialized_key_size=0,
                    serialized_value_size=0,
                    headers=(),
                )
                envelopes[TP(topic, partition_index)] = [envelope]
        return envelopes


class Producer(faust_driver.Producer):
    async def refresh_metadata(self) -> None:
        await self._ensure_producer().client.force_metadata_update()

    @override
    def _settings_auth(self) -> Mapping[str, Any]:
        """Use trimtab's client options. Faust's own credentials would be a second set of settings."""
        return cast(Transport, self.transport).client_options


class Transport(faust_driver.Transport):
    Consumer = Consumer
    Producer = Producer
    client_options: Mapping[str, Any]
    topics: Topics
    start_timestamp: float  # Unix seconds from which a source partition is read, if it has no committed offset.


class KafkaClients(Protocol):
    """What the stages use of the Faust application."""

    @property
    def consumer(self) -> Consumer: ...
    @property
    def producer(self) -> Any: ...


def create_app(kafka: KafkaConfig, data_directory: str) -> Any:
    """Return a Faust application that uses this module's transport. It has no agents yet."""
    session_timeout_seconds = kafka.session_timeout
    app = faust.App(
        kafka.prefix,
        broker=[f"kafka://{server}" for server in kafka.servers],
        datadir=data_directory,
        web_enabled=False,
        topic_allow_declare=False,
        topic_disable_leader=True,
        table_standby_replicas=0,
        stream_buffer_maxsize=2,
        stream_wait_empty=False,
        stream_recovery_delay=0,
        broker_session_timeout=session_timeout_seconds,
        broker_rebalance_timeout=max(30, session_timeout_seconds),
        broker_request_timeout=max(40, session_timeout_seconds + 10),
        producer_max_request_size=1_000_000,
        producer_max_batch_size=256_000,
        producer_request_timeout=120,
    )
    transport = Transport(app.conf.broker_consumer, app)
    transport.client_options = build_aiokafka_options(kafka.servers, kafka.security)
    transport.topics = kafka.topics
    transport.start_timestamp = parse_time_option(kafka.start, time())
    app.transport = app.producer_transport = transport
    return app
