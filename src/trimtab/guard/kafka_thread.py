"""The background thread that consumes policies and produces telemetry, for one guard or for a server's guards."""

import logging
from collections import deque
from collections.abc import Sequence
from operator import attrgetter
from threading import Event, Thread
from time import monotonic, sleep
from typing import Any, override

lazy from kafka import KafkaConsumer, TopicPartition
lazy from kafka.errors import KafkaTimeoutError, MessageSizeTooLargeError

from trimtab.guard.channel import ChannelGroup, GuardChannel
from trimtab.guard.telemetry import ROWS_PER_BLOCK, TelemetryQueue
from trimtab.protocol.blocks import decode_block, encode_block
from trimtab.protocol.topics import Topics
lazy from trimtab.guard.producer import Producer

log = logging.getLogger("trimtab.guard")
FLUSH_INTERVAL_SECONDS = 0.1  # Long enough to batch events, and short compared with a label's delay.
_RETRY_INTERVAL_SECONDS = 0.5
_CLOSING_RETRY_INTERVAL_SECONDS = 0.1
_SEND_TIMEOUT_SECONDS = 20
_METADATA_MAX_AGE_MS = 10_000  # The time within which a guard notices a recreated policy topic.


class KafkaThread(Thread):
    """Feeds `group` from the policy topic and sends its telemetry to the block topic. It reconnects on any error."""

    def __init__(self, client_options: dict[str, Any], topics: Topics, group: ChannelGroup) -> None:
        super().__init__(name="trimtab-guard", daemon=True)
        self._client_options = {**client_options, "allow_auto_create_topics": False, "metrics_enabled": False}
        self._topics = topics
        self._group = group
        self._consumer: Any = None
        self._producer: Any = None
        self._has_read_partitions = False  # True once the clients are connected and have read to the end offsets.
        self._policy_partition_count = 0  # In the consumer's latest metadata.
        self._has_policy_topic_changed = False  # Since the partitions were selected.
        self._unsent_messages: deque[bytes] = deque()
        self._unsent_event_count = 0
        self._unsent_source = TelemetryQueue("", "")  # The queue that `_unsent_messages` were drained from.
        self._close_requested = Event()
        self._close_deadline = float("inf")  # On the monotonic clock.
        self.is_connected = False
        self.first_attempt_finished = Event()  # Set once the policies have been read, or a connection has failed.

    @override
    def run(self) -> None:
        is_retry = False
        while not self._should_stop():
            try:
                started_at = monotonic()
                has_policy_topic = self._check_policy_topic()
                self._connect_clients()
                if monotonic() > self._close_deadline:  # The excluded features may not have been read.
                    break
                self._read_policies()
                channels = self._group.list_channels()
                for channel in channels:
                    channel.refresh_policy()
                self.first_attempt_finished.set()
                self._send_telemetry(channels)
                self.is_connected, is_retry = has_policy_topic, False
                if not all(channel.subscription.is_ready for channel in channels):
                    sleep(FLUSH_INTERVAL_SECONDS)
                elif all(len(channel.telemetry) < ROWS_PER_BLOCK for channel in channels):
                    self._close_requested.wait(FLUSH_INTERVAL_SECONDS - (monotonic() - started_at))
            except Exception as error:  # After any error, the service continues with its last policy.
                if not is_retry:
                    log.warning("%s cannot use Kafka, and will retry: %s", self._group.description, error)
                self.is_connected = False
                self.first_attempt_finished.set()
                self._close_clients()
                if not self._close_requested.is_set():
                    self._close_requested.wait(_RETRY_INTERVAL_SECONDS)
                elif not self._should_stop():  # A closing guard retries until its deadline.
                    sleep(_CLOSING_RETRY_INTERVAL_SECONDS)
                is_retry = True
        self._close_clients()

    def close(self, timeout_seconds: float) -> None:
        """Wait for the queued events to be sent, and count those that remain at the timeout as dropped."""
        self._close_deadline = monotonic() + timeout_seconds
        self._close_requested.set()
        self.join(timeout_seconds)
        unsent_counts = [(channel.telemetry, len(channel.telemetry)) for channel in self._group.list_channels()]
        unsent_counts.append((self._unsent_source, self._unsent_event_count))
        for telemetry, event_count in unsent_counts:
            telemetry.record_drops(event_count)
        if total_count := sum(event_count for _, event_count in unsent_counts):
            log.warning("%s closed with %d events not sent to Kafka.", self._group.description, total_count)

    def _should_stop(self) -> bool:
        if not self._close_requested.is_set():
            return False
        has_unsent_data = self._unsent_messages or any(map(GuardChannel.has_unsent_data, self._group.list_channels()))
        return not has_unsent_data or monotonic() > self._close_deadline

    def _connect_clients(self) -> None:
        """Create the clients unless they exist, and read the group's partitions of the policy topic to their ends."""
        if self._has_read_partitions:
            return
        topic = self._topics.policies
        self._producer = Producer(**self._client_options, max_block_ms=2_000, delivery_timeout_ms=15_000)
        try:
            partition_count = len(self._producer.partitions_for(topic))
        except KafkaTimeoutError:
            raise LookupError(
                f"timed out waiting for the topic {topic}. If it does not exist, `trimtab run` creates it"
            ) from None
        partitions = [TopicPartition(topic, index) for index in self._group.select_partitions(partition_count)]
        self._consumer = KafkaConsumer(
            **self._client_options,
            auto_offset_reset="earliest",
            fetch_max_wait_ms=250,
            metadata_max_age_ms=_METADATA_MAX_AGE_MS,
        )
        self._consumer.assign(partitions)
        end_offsets = self._consumer.end_offsets(partitions, timeout_ms=10_000)
        self._policy_partition_count, self._has_policy_topic_changed = partition_count, False
        self._consumer._cluster.add_listener(self._record_metadata)  # The public API would fetch all topics.
        while monotonic() < self._close_deadline and any(
            self._consumer.position(partition, timeout_ms=5_000) < offset for partition, offset in end_offsets.items()
        ):
            self._read_policies(timeout_ms=200)
        self._has_read_partitions = True

    def _record_metadata(self, metadata: Any) -> None:
        """The consumer calls this at each update. Its protocol version has no topic ids, so a deletion must be seen."""
        partition_count = len(metadata.partitions_for_topic(self._topics.policies) or ())
        self._has_policy_topic_changed |= partition_count != self._policy_partition_count
        self._policy_partition_count = partition_count

    def _check_policy_topic(self) -> bool:
        """Close the clients if the topic was recreated or repartitioned. Returns False while it is deleted."""
        if not self._has_read_partitions:
            return True
        if self._policy_partition_count and self._has_policy_topic_changed:
            log.info("%s reconnects, because %s has changed.", self._group.description, self._topics.policies)
            self._close_clients()
        return self._policy_partition_count > 0

    def _read_policies(self, timeout_ms: int = 0) -> None:
        for partition, records in self._consumer.poll(timeout_ms, max_records=10_000).items():
            self._group.read_records(partition.partition, ((record.key, record.value) for record in records))

    def _send_telemetry(self, channels: Sequence[GuardChannel]) -> None:
        """Send the rest of a failed block, or else one block of each channel that is due."""
        if self._unsent_messages:
            self._send_messages()
            return
        channels = [channel for channel in channels if channel.subscription.is_ready and channel.has_unsent_data()]
        # An error ends the loop, so the order keeps a channel whose blocks always fail from starving the others.
        channels.sort(key=attrgetter("drained_at"))
        for channel in channels if self._close_requested.is_set() else self._group.select_due_channels(channels):
            if block := channel.drain_block():
                self._unsent_messages.extend(encode_block(block))
                self._unsent_source, self._unsent_event_count = channel.telemetry, block.count_events()
                self._send_messages()

    def _send_messages(self) -> None:
        """A message is retried until Kafka acknowledges it, and the monitor ignores duplicates."""
        messages, source = self._unsent_messages, self._unsent_source
        while messages:
            try:
                self._producer.send(self._topics.blocks, messages[0], source.model.encode()).get(_SEND_TIMEOUT_SECONDS)
            except MessageSizeTooLargeError:  # Retrying this message would block all later ones for ever.
                dropped_block = decode_block(messages.popleft())
                source.record_drops(dropped_block.count_events(), lost_report_count=dropped_block.dropped)
                self._unsent_event_count -= dropped_block.count_events()
                raise  # Reconnect, since this producer would raise the same error for every later message.
            messages.popleft()
        self._unsent_event_count = 0

    def _close_clients(self) -> None:
        consumer, producer = self._consumer, self._producer
        self._consumer = self._producer = None
        self._has_read_partitions = False
        try:
            if producer:
                producer.close(timeout=1)
            if consumer:
                consumer.close(timeout_ms=1_000)
        except Exception:
            log.debug("A Kafka client did not close cleanly", exc_info=True)
