"""The first stage's state: it decodes records of the source topics into blocks, keyed by model."""

import logging
from collections import Counter
from collections.abc import Mapping
from itertools import chain
from operator import attrgetter
from time import time
from typing import Any

import msgspec

from trimtab.agents.batching import TopicScheduler, compute_load
from trimtab.agents.dead_letters import build_dead_letter
from trimtab.agents.delivery import Message
from trimtab.agents.fetch import NO_RECORD_OFFSET, Fetch
from trimtab.agents.problem_reporter import ProblemReporter
from trimtab.agents.topic_losses import build_gap_blocks
from trimtab.config import Config
from trimtab.errors import RegistryError
from trimtab.protocol.blocks import Partition, encode_block
from trimtab.protocol.policy import FeatureNaming
from trimtab.protocol.problems import Fault, ProblemCause, Recovery
from trimtab.streams.decoding.decoders import ModelDecoder, StreamDecoder

logger = logging.getLogger("trimtab.worker")
_IDLE_PARTITION_TIMEOUT_SECONDS = 5.0  # How long a lagging partition that returns nothing may hold back the watermark.
_MAX_POLL_SECONDS = 0.25
_REGISTRY_RETRY_SECONDS = 10.0


class DecodedMessages(msgspec.Struct):
    """The messages to deliver for one fetch."""

    dead_letters: list[Message] = []
    blocks: list[list[Message]] = []  # One list for each model. Its messages must be delivered in order.


class FetchDecoder:
    """Buffers fetched records, decodes them in batches, and merges the partitions by event time.

    It lives from one rebalance to the next. No buffered record has been committed, so the buffers can be dropped.
    """

    def __init__(
        self, config: Config, namings: Mapping[str, FeatureNaming], problem_reporter: ProblemReporter | None = None
    ) -> None:
        self._problem_reporter = problem_reporter or ProblemReporter()
        self._kafka = config.kafka
        model_decoders = [
            ModelDecoder(name, model.build_bindings(), namings[name]) for name, model in config.models.items()
        ]
        self._stream_decoder = StreamDecoder(model_decoders, config.create_schema_registry())
        self._topics_by_model = {decoder.model: decoder.topics for decoder in model_decoders}
        self._scheduler = TopicScheduler([decoder.topics for decoder in model_decoders])
        self._pending_records: dict[str, dict[Partition, list[Any]]] = {}  # By topic, until its next batch.
        self._pending_loads: Counter[str] = Counter()
        self._retry_at: dict[str, float] = {}  # For each topic whose schema registry is unavailable.
        self._next_offsets: dict[Partition, int] = {}  # After the last record that was decoded.
        self._empty_ranges: dict[Partition, range] = {}
        self._fetched_at = 0.0
        # A clock that runs only during polls: while the worker is too busy to poll, no partition can return records.
        self._poll_clock_seconds = 0.0
        self._active_at: dict[Partition, float] = {}  # On the poll clock.

    def decode_fetch(self, fetch: Fetch, now: float) -> DecodedMessages:
        """Buffer `fetch`, decode the topics that are due at `now` (monotonic seconds), and return what is ready."""
        self._buffer_fetch(fetch, now)
        decoded = DecodedMessages()
        ready_loads = {
            topic: load for topic, load in self._pending_loads.items() if now >= self._retry_at.get(topic, now)
        }
        for topic in self._scheduler.select_due_topics(ready_loads, now):
            decoded.dead_letters += self._decode_topic(topic, now)
        lagging_partitions = {
            partition
            for partition, lag in fetch.lag.items()
            if lag != 0 and self._poll_clock_seconds - self._active_at[partition] < _IDLE_PARTITION_TIMEOUT_SECONDS
        }
        blocks = self._stream_decoder.release_blocks(lagging_partitions.union(*self._pending_records.values()))
        messages_by_model: dict[str, list[Message]] = {}
        for block in (*build_gap_blocks(fetch, self._topics_by_model, time()), *blocks):
            for origin in block.list_origins():
                origin.topic_ids = tuple(map(fetch.get_topic_id, origin.topics))
            topic, key = self._kafka.topics.blocks, block.model.encode()
            messages = messages_by_model.setdefault(block.model, [])
            messages += [Message(topic=topic, key=key, value=value) for value in encode_block(block)]
        decoded.blocks += messages_by_model.values()
        return decoded

    def _buffer_fetch(self, fetch: Fetch, now: float) -> None:
        paused_partitions = self.get_paused_partitions()
        self._poll_clock_seconds += min(now - self._fetched_at, _MAX_POLL_SECONDS)
        self._fetched_at, self._empty_ranges = now, fetch.empty_ranges
        for partition, records in fetch.records.items():
            if records:
                topic = partition[0]
                self._pending_records.setdefault(topic, {}).setdefault(partition, []).extend(records)
                values = filter(None, map(attrgetter("value"), records))
                self._pending_loads[topic] += compute_load(len(records), sum(map(len, values)))
            is_new = partition not in self._active_at
            if records or partition in paused_partitions or is_new or fetch.lag[partition] == 0:
                self._active_at[partition] = self._poll_clock_seconds

    def _decode_topic(self, topic: str, now: float) -> list[Message]:
        """Decode the topic's pending records and return the dead letters. After a registry error they stay pending."""
        records = list(chain.from_iterable(self._pending_records[topic].values()))
        try:
            invalid_records = self._stream_decoder.add_records(topic, records)
        except RegistryError as error:
            summary = f"Reading of topic {topic} is paused, and no record is lost: {error}."
            logger.warning("%s", summary)
            if topic in self._retry_at:  # One failure only delays the topic.
                models = [model for model, topics in self._topics_by_model.items() if topic in topics]
                fault = Fault(cause=ProblemCause.SCHEMA_REGISTRY, subject=topic, summary=summary)
                self._problem_reporter.report_fault(models, fault)
            self._retry_at[topic] = now + _REGISTRY_RETRY_SECONDS
            return []
        if self._retry_at.pop(topic, None) is not None:
            self._report_recovery(topic)
        del self._pending_loads[topic]
        for partition, partition_records in self._pending_records.pop(topic).items():
            self._next_offsets[partition] = partition_records[-1].offset + 1
        return [build_dead_letter(self._kafka, model, topic, record, cause) for model, record, cause in invalid_records]

    def close(self) -> None:
        """End the faults of the paused topics. Their next owner reports its own."""
        for topic in self._retry_at:
            self._report_recovery(topic)

    def _report_recovery(self, topic: str) -> None:
        self._problem_reporter.report_recovery(Recovery(cause=ProblemCause.SCHEMA_REGISTRY, subject=topic))

    def get_paused_partitions(self) -> frozenset[Partition]:
        """Return the partitions not to fetch: those far ahead in event time, and those that wait for the registry."""
        awaiting_registry = [self._pending_records[topic] for topic in self._retry_at]
        return self._stream_decoder.get_partitions_to_pause().union(*awaiting_registry)

    def get_committable_offsets(self) -> dict[Partition, int]:
        """Return the offsets that may be committed once every result of `decode_fetch` has been delivered.

        They pass trailing transaction markers, so that the later deletion of a marker does not look like a loss.
        """
        end_offsets = {
            partition: empty_range.stop
            for partition, empty_range in self._empty_ranges.items()
            if empty_range.start == self._next_offsets.get(partition, NO_RECORD_OFFSET)
        }
        return self._next_offsets | end_offsets | self._stream_decoder.get_first_buffered_offsets()
