"""Short, blocking Kafka operations, for commands and for a worker's start."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from difflib import get_close_matches
from time import monotonic
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, OffsetAndMetadata, TopicPartition
from kafka.errors import CommitFailedError, KafkaError

from trimtab.broker.error_messages import BootstrapFailureHandler, format_broker_error, format_connection_error
from trimtab.connection.client import build_client_options, get_model_partition
from trimtab.connection.security import Security
from trimtab.errors import BrokerError, ConfigError

_SEND_TIMEOUT_SECONDS = 20.0
_READ_TIMEOUT_SECONDS = 20.0
_REQUEST_TIMEOUT_MS = 10_000
_MAX_POLL_RECORDS = 10_000

_kafka_logger = logging.getLogger("kafka")
_bootstrap_failure = BootstrapFailureHandler()


class ClusterClient:
    """Opens a kafka-python client for each operation, and raises its failures as `BrokerError`."""

    def __init__(self, servers: list[str], security: Security | None = None) -> None:
        self.servers = servers
        self.security = security
        self.address = ",".join(servers)
        try:
            self._client_options = build_client_options(servers, security)
        except ValueError as error:
            raise ConfigError(f"kafka.security: {error}.") from error
        # kafka-python's failures are raised from here, so its log would only repeat them.
        _kafka_logger.setLevel(logging.WARNING)
        _kafka_logger.propagate, _kafka_logger.handlers = False, [_bootstrap_failure]

    @contextmanager
    def _open_client(self, client_type: Any, **options: Any) -> Iterator[Any]:
        _bootstrap_failure.cause = ""
        try:
            client = client_type(**self._client_options | options)
        except (KafkaError, OSError) as error:
            message = format_connection_error(self.address, _bootstrap_failure.cause, self.security)
            raise BrokerError(message) from error
        try:
            with closing(client):
                yield client
        except KafkaError as error:
            raise BrokerError(format_broker_error(self.address, error)) from error

    def open_admin(self) -> AbstractContextManager[Any]:
        return self._open_client(KafkaAdminClient)

    def get_partition_counts(self, topics: Iterable[str]) -> dict[str, int]:
        """Return the partition count of each of `topics` that exists."""
        with self.open_admin() as admin:
            descriptions = admin.describe_topics(list(topics))
            return {topic["name"]: len(topic["partitions"]) for topic in descriptions if topic["partitions"]}

    def list_topics(self) -> list[str]:
        with self.open_admin() as admin:
            return sorted(admin.list_topics())

    def require_topics(self, setting_by_topic: Mapping[str, str]) -> None:
        """Raise `BrokerError` if a topic does not exist. The message names the setting or flag that refers to it."""
        existing_topics = self.list_topics()
        for topic, setting in setting_by_topic.items():
            if topic not in existing_topics:
                similar_topics = get_close_matches(topic, existing_topics, n=1, cutoff=0.8)
                hint = f"Did you mean {similar_topics[0]}?" if similar_topics else "Create it, or correct the name."
                acl_hint = " If it exists, this login needs the Read ACL on it." if self.security else ""
                raise BrokerError(
                    f"Kafka at {self.address} has no topic {topic}, which {setting} names. {hint}{acl_hint}"
                )

    def start_group_at_end(self, group: str, topic: str, partition_count: int) -> None:
        """Commit the end offsets of `topic` for `group`, unless the group has an offset for every partition."""
        with self._open_client(KafkaConsumer, group_id=group, enable_auto_commit=False) as consumer:
            partitions = [TopicPartition(topic, index) for index in range(partition_count)]
            if any(consumer.committed(partition, timeout_ms=20_000) is None for partition in partitions):
                end_offsets = consumer.end_offsets(partitions, _REQUEST_TIMEOUT_MS)
                offsets = {partition: OffsetAndMetadata(offset, "", -1) for partition, offset in end_offsets.items()}
                with suppress(CommitFailedError):  # Another worker has joined the group in the meantime.
                    consumer.commit(offsets, _REQUEST_TIMEOUT_MS)

    def auto_create_topic(self, topic: str) -> None:
        """Create `topic` on a broker that creates topics on first use."""
        with self._open_client(KafkaProducer, max_block_ms=_REQUEST_TIMEOUT_MS) as producer:
            producer.partitions_for(topic)

    def send_records(self, topic: str, records: Iterable[tuple[str | int, bytes, bytes | None]]) -> None:
        """Send (target, key, value) records and wait for their acknowledgments.

        A target is a partition index, or a model's name for that model's partition.
        """
        with self._open_client(
            KafkaProducer, allow_auto_create_topics=False, max_block_ms=_REQUEST_TIMEOUT_MS
        ) as producer:
            partition_count = len(producer.partitions_for(topic))
            acknowledgments = []
            for target, key, value in records:
                partition_index = target if isinstance(target, int) else get_model_partition(target, partition_count)
                acknowledgments.append(producer.send(topic, value, key, partition=partition_index))
            for acknowledgment in acknowledgments:
                acknowledgment.get(_SEND_TIMEOUT_SECONDS)

    @contextmanager
    def open_reader(self, topics: Sequence[str], model: str | None = None) -> Iterator[TopicReader]:
        """Read trimtab's own `topics` from the beginning. With `model`, read only that model's partition of each."""
        partition_counts, partitions = self.get_partition_counts(topics), []
        for topic in topics:
            if topic not in partition_counts:
                raise BrokerError(
                    f"Kafka at {self.address} has no topic {topic}. "
                    "Check that `trimtab run` has been started with the same prefix."
                )
            partition_count = partition_counts[topic]
            indices = [get_model_partition(model, partition_count)] if model else range(partition_count)
            partitions += [TopicPartition(topic, index) for index in indices]
        with self._open_client(
            KafkaConsumer, allow_auto_create_topics=False, auto_offset_reset="earliest", fetch_max_wait_ms=100
        ) as consumer:
            consumer.assign(partitions)
            yield TopicReader(consumer, partitions)


class TopicReader:
    """A consumer of fixed partitions, in no consumer group. `ClusterClient.open_reader` creates it."""

    def __init__(self, consumer: Any, partitions: list[Any]) -> None:
        self._consumer = consumer
        self._partitions = partitions

    def poll_records(self, timeout_seconds: float) -> list[Any]:
        records_by_partition = self._consumer.poll(int(timeout_seconds * 1e3), _MAX_POLL_RECORDS)
        return [record for records in records_by_partition.values() for record in records]

    def sum_end_offsets(self) -> int:
        """The sum rises with each record that is appended to any of the partitions."""
        return sum(self._consumer.end_offsets(self._partitions, _REQUEST_TIMEOUT_MS).values())

    def seek_from_end(self, record_count: int) -> bool:
        """Seek to `record_count` records before each partition's end. Returns whether all are then at their start."""
        start_offsets = self._consumer.beginning_offsets(self._partitions, _REQUEST_TIMEOUT_MS)
        end_offsets = self._consumer.end_offsets(self._partitions, _REQUEST_TIMEOUT_MS)
        for partition, end_offset in end_offsets.items():
            self._consumer.seek(partition, max(end_offset - record_count, start_offsets[partition]))
        return all(offset - record_count <= start_offsets[partition] for partition, offset in end_offsets.items())

    def seek_to_time(self, timestamp: float) -> bool:
        """Seek to each partition's first record from `timestamp` (Unix seconds) on. Returns whether any precede it."""
        start_offsets = self._consumer.beginning_offsets(self._partitions, _REQUEST_TIMEOUT_MS)
        offsets = start_offsets
        if timestamp > 0:
            offsets = self._consumer.end_offsets(self._partitions, _REQUEST_TIMEOUT_MS)
            timestamps = dict.fromkeys(self._partitions, int(timestamp * 1e3))
            matches = self._consumer.offsets_for_times(timestamps, _REQUEST_TIMEOUT_MS)
            offsets |= {partition: match.offset for partition, match in matches.items() if match}
        for partition, offset in offsets.items():
            self._consumer.seek(partition, offset)
        return bool(offsets != start_offsets)

    def get_unread_offsets(self) -> list[range]:
        """Return each partition's offsets from the reader's position to its end."""
        end_offsets = self._consumer.end_offsets(self._partitions, _REQUEST_TIMEOUT_MS)
        return [
            range(self._consumer.position(partition, _REQUEST_TIMEOUT_MS) or 0, end_offset)
            for partition, end_offset in end_offsets.items()
        ]

    def read_to_end(self) -> Iterator[Any]:
        """Yield records until each partition reaches the end offset that it had when reading began."""
        end_offsets = self._consumer.end_offsets(self._partitions, _REQUEST_TIMEOUT_MS)
        deadline = monotonic() + _READ_TIMEOUT_SECONDS
        while any((self._consumer.position(partition, 5_000) or 0) < end for partition, end in end_offsets.items()):
            if records := self.poll_records(0.2):
                deadline = monotonic() + _READ_TIMEOUT_SECONDS
            elif monotonic() > deadline:
                topics = ", ".join(sorted({partition.topic for partition in self._partitions}))
                raise BrokerError(f"Kafka sent no records for {_READ_TIMEOUT_SECONDS:.0f} s while reading {topics}.")
            yield from records
