"""Replay from a time range of a model's Kafka topics."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryFile

import msgspec

from trimtab.broker.range_reader import open_range_reader
from trimtab.config import Config
from trimtab.errors import InputError
from trimtab.files.probability_columns import FileContext
from trimtab.protocol.policy import FeatureNaming
from trimtab.replay.external_sort import ExternalSorter
from trimtab.replay.source import ReplayBatch
from trimtab.settings import Settings
from trimtab.streams.decoding.bindings import TopicBinding
from trimtab.streams.decoding.decoders import ModelDecoder
from trimtab.streams.decoding.documents import parse_documents


class TopicSource(msgspec.Struct, frozen=True):
    """A ReplaySource. `since` and `until` bound the records' Kafka timestamps, in epoch seconds."""

    config: Config  # Has exactly one model.
    bindings: list[TopicBinding]
    since: float
    until: float | None
    reference_path: Path | None = None
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ", ".join(self.config.get_source_topics())

    def read_blocks(
        self, model: str, settings: Settings, naming: FeatureNaming, context: FileContext
    ) -> Iterator[ReplayBatch]:
        decoder, registry = ModelDecoder(model, self.bindings, naming), self.config.create_schema_registry()
        cluster = self.config.kafka.create_cluster_client()
        cluster.require_topics(self.config.get_source_topics())
        first_error = ""
        with TemporaryFile() as spill_file:
            sorter = ExternalSorter(model, spill_file, break_ties_by_id=True)
            with open_range_reader(cluster) as reader:
                offset_ranges = reader.get_offset_ranges(decoder.topics, self.since, self.until)
                for topic, records in reader.read_ranges(offset_ranges):
                    format_name = decoder.format_by_topic[topic]
                    decoded = decoder.decode_documents(*parse_documents(topic, records, format_name, registry))
                    if not first_error and (causes := [cause for _, cause in decoded.skipped_records if cause]):
                        first_error = f" A record of {topic} was skipped: {causes[0]}."
                    sorter.add_block(decoded.block)
            if not sorter.count_rows("predictions", "responses"):
                raise InputError(f"there is no prediction of {model} in that time range.{first_error}")
            yield from sorter.read_sorted_blocks(settings.max_pending)
