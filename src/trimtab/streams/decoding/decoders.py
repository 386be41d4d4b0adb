"""Decodes users' records into each model's blocks, in event time order."""

from collections.abc import Sequence, Set
from operator import itemgetter
from typing import Any

import msgspec
import numpy as np

from trimtab.errors import RegistryError
from trimtab.protocol.blocks import TIMESTAMPED_TABLES, Block, Fallbacks, Partition, SkippedRecords
from trimtab.protocol.policy import FeatureNaming
from trimtab.streams.decoding.bindings import TopicBinding
from trimtab.streams.decoding.documents import DocumentBatch, KafkaRecord, SkippedRecord, parse_documents
from trimtab.streams.decoding.extraction import extract_rows
from trimtab.streams.decoding.object_structs import StructPlan
from trimtab.streams.decoding.reorder_buffer import ReorderBuffer
from trimtab.streams.decoding.validation import build_origin, build_tables
from trimtab.streams.formats.format import SkipCause
from trimtab.streams.formats.registry import SchemaSource

DECODER_ERROR_KIND = "decoder_error"

type InvalidRecord = tuple[str, KafkaRecord, SkipCause]  # The model name, the record and the cause.


class DecodeResult(msgspec.Struct):
    """The result of decoding one batch of one topic for one model."""

    block: Block  # The rows are in record order.
    skipped_records: list[SkippedRecord]  # Each record once, sorted by partition and offset.


class ModelDecoder:
    """Applies one model's bindings to batches of documents. It keeps no state between batches."""

    def __init__(self, model: str, bindings: Sequence[TopicBinding], naming: FeatureNaming) -> None:
        self.model = model
        self.bindings = bindings
        self.naming = naming
        self.format_by_topic = {binding.topic: binding.format_name for binding in bindings}
        self.topics = tuple(self.format_by_topic)

    def decode_documents(self, documents: DocumentBatch, unparsed_records: list[SkippedRecord]) -> DecodeResult:
        """Build a block from the two results of `parse_documents`."""
        block = Block(1, self.model)
        skipped_records = list(unparsed_records)
        incomplete_records, matched_records_by_binding = [], []
        for binding in self.bindings:
            if binding.topic == documents.topic:
                extraction = extract_rows(documents, binding, self.model)
                tables = build_tables(extraction.raw_rows, binding, self.topics, self.naming)
                setattr(block, binding.role, tables.rows)
                block.fallbacks = tables.fallbacks or block.fallbacks
                skipped_records += [*extraction.skipped_records, *tables.skipped_records]
                incomplete_records += extraction.incomplete_records
                matched_records_by_binding.append(extraction.matched_records)
        if incomplete_records:
            matched_ids = {id(record) for records in matched_records_by_binding for record in records}
            skipped_records += [
                (record, cause) for record, cause in incomplete_records if id(record) not in matched_ids
            ]
        return self.build_result(block, documents.topic, skipped_records)

    def build_result(self, block: Block, topic: str, skipped_records: list[SkippedRecord]) -> DecodeResult:
        if skipped_records := _deduplicate_skipped_records(skipped_records):
            origin = build_origin(self.topics, topic, [record for record, _ in skipped_records])
            is_tombstone = np.array([cause is None for _, cause in skipped_records])
            block.skipped.append(SkippedRecords(is_tombstone, origin))
        return DecodeResult(block, skipped_records)


def _deduplicate_skipped_records(skipped_records: list[SkippedRecord]) -> list[SkippedRecord]:
    """Keep each record's first cause, and sort by partition and offset."""
    by_position = {(record.partition, record.offset): (record, cause) for record, cause in reversed(skipped_records)}
    return [by_position[position] for position in sorted(by_position)]


class StreamDecoder:
    """Decodes the records of many topics for many models, and releases each model's rows by a watermark."""

    def __init__(self, decoders: Sequence[ModelDecoder], registry: SchemaSource | None) -> None:
        self._registry = registry
        self._decoder_by_model = {decoder.model: decoder for decoder in decoders}
        self._decoders_by_topic: dict[str, list[ModelDecoder]] = {}
        for decoder in decoders:
            for topic in decoder.topics:
                self._decoders_by_topic.setdefault(topic, []).append(decoder)
        self._struct_plans = {
            topic: StructPlan(
                [binding for decoder in topic_decoders for binding in decoder.bindings if binding.topic == topic]
            )
            for topic, topic_decoders in self._decoders_by_topic.items()
        }
        self._buffers: dict[str, dict[str, ReorderBuffer[Any]]] = {}  # By model, then by role.
        self._active_buffers: dict[str, dict[str, ReorderBuffer[Any]]] = {}  # Only the models with buffered rows.
        self._pending_blocks: dict[str, Block] = {}  # Fallbacks and skipped records bypass the buffers.
        # The latest event time of each partition. It is shared by all models and roles, so that a partition with no
        # rows of a model does not hold back that model's watermark.
        self._partition_times: dict[Partition, float] = {}

    def add_records(self, topic: str, records: Sequence[KafkaRecord]) -> list[InvalidRecord]:
        """Decode and buffer `records`. Returns each invalid record once, with the first model that rejected it.

        If RegistryError is raised, no record was added.
        """
        decoders = self._decoders_by_topic[topic]
        format_names = {decoder.format_by_topic[topic] for decoder in decoders}
        parsed_by_format = {
            name: parse_documents(topic, records, name, self._registry, self._struct_plans[topic])
            for name in format_names
        }
        results = {
            decoder.model: self._decode_in_isolation(decoder, *parsed_by_format[decoder.format_by_topic[topic]])
            for decoder in decoders
        }
        invalid_records: dict[int, InvalidRecord] = {}
        for model, result in results.items():
            for role, rows in result.block.get_tables(TIMESTAMPED_TABLES).items():
                self._buffers.setdefault(model, {}).setdefault(role, ReorderBuffer()).add_rows(rows)
                self._active_buffers[model] = self._buffers[model]
            if result.block.fallbacks or result.skipped_records:
                block = self._get_pending_block(model)
                fallback_tables = [table for table in (block.fallbacks, result.block.fallbacks) if table]
                block.fallbacks = Fallbacks.concat(fallback_tables) if fallback_tables else None
                block.skipped += result.block.skipped
                rejected = {id(record): (model, record, cause) for record, cause in result.skipped_records if cause}
                invalid_records = rejected | invalid_records
        return list(invalid_records.values())

    def _decode_in_isolation(
        self, decoder: ModelDecoder, documents: DocumentBatch, unparsed_records: list[SkippedRecord]
    ) -> DecodeResult:
        """An unexpected error skips the records that raise it, or else this model's batch. It stops no other model."""
        topic = documents.topic

        def try_decoding(batch: DocumentBatch, skipped_records: list[SkippedRecord]) -> DecodeResult | SkipCause:
            try:
                return decoder.decode_documents(batch, skipped_records)
            except RegistryError:
                raise
            except Exception as error:  # Its message is omitted, because it may quote a value.
                return SkipCause(f"the decoder of {decoder.model} raised {type(error).__name__}", DECODER_ERROR_KIND)

        def parse_records(records: list[KafkaRecord]) -> DocumentBatch:
            return parse_documents(topic, records, decoder.format_by_topic[topic], self._registry)[0]

        if isinstance(result := try_decoding(documents, unparsed_records), DecodeResult):
            return result
        valid_records, skipped_records = [], list(unparsed_records)
        for record in documents.records:
            if isinstance(result := try_decoding(parse_records([record]), []), DecodeResult):
                valid_records.append(record)
            else:
                skipped_records.append((record, result))
        if isinstance(result := try_decoding(parse_records(valid_records), skipped_records), DecodeResult):
            return result
        skipped_records += [(record, result) for record in valid_records]
        return decoder.build_result(Block(1, decoder.model), topic, skipped_records)

    def release_blocks(self, unfinished_partitions: Set[Partition]) -> list[Block]:
        """Return a block for each model that has rows up to its watermark, fallbacks or skipped records.

        `unfinished_partitions` are the partitions that have more records to read. A model's watermark is the earliest
        event time that those of its topics have reached.
        """
        latest_times = [item for buffer in self._list_active_buffers() for item in buffer.get_latest_times().items()]
        self._partition_times.update(sorted(latest_times, key=itemgetter(1)))  # Sorted, so that the latest is kept.
        topic_watermarks: dict[str, float] = {}
        for partition in unfinished_partitions:
            topic, partition_time = partition[0], self._partition_times.get(partition, -np.inf)
            topic_watermarks[topic] = min(partition_time, topic_watermarks.get(topic, np.inf))
        for model, buffers in list(self._active_buffers.items()):
            watermark = min(topic_watermarks.get(topic, np.inf) for topic in self._decoder_by_model[model].topics)
            for role, buffer in buffers.items():
                if rows := buffer.release_rows(watermark):
                    setattr(self._get_pending_block(model), role, rows)
            if not any(buffer.get_latest_times() for buffer in buffers.values()):
                del self._active_buffers[model]
        blocks, self._pending_blocks = list(self._pending_blocks.values()), {}
        return blocks

    def get_partitions_to_pause(self) -> frozenset[Partition]:
        """Return the partitions that have too many buffered rows."""
        return frozenset(
            partition for buffer in self._list_active_buffers() for partition in buffer.get_partitions_to_pause()
        )

    def get_first_buffered_offsets(self) -> dict[Partition, int]:
        """Return the lowest buffered offset of each partition that has buffered rows."""
        first_offsets: dict[Partition, int] = {}
        for buffer in self._list_active_buffers():
            for partition, offset in buffer.get_first_buffered_offsets().items():
                first_offsets[partition] = min(offset, first_offsets.get(partition, offset))
        return first_offsets

    def _get_pending_block(self, model: str) -> Block:
        return self._pending_blocks.setdefault(model, Block(1, model))

    def _list_active_buffers(self) -> list[ReorderBuffer[Any]]:
        return [buffer for buffers in self._active_buffers.values() for buffer in buffers.values()]
