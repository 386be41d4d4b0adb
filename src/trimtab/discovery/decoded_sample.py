"""Decode a sample of a model's topics with the same decoder and request join that a worker uses."""

from collections import Counter

import msgspec
import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.hashing import hash_ids
from trimtab.config import ModelConfig
from trimtab.discovery.sampler import TopicSampler
from trimtab.protocol.blocks import TIMESTAMPED_TABLES, Block, Labels, Predictions
from trimtab.protocol.policy import FeatureNaming
from trimtab.protocol.sparse_features import expand_features
from trimtab.settings import Settings
from trimtab.status import Totals
from trimtab.streams.decoding.decoders import ModelDecoder
from trimtab.streams.decoding.documents import DocumentBatch, SkippedRecord
from trimtab.streams.inference.sample import LabeledTable, SampleInference, infer_from_sample
from trimtab.streams.join.fingerprints import hash_predictions
from trimtab.streams.join.matching import find_label_indices
from trimtab.streams.join.request_join import RequestJoin

_UNLIMITED_ROW_COUNT = 2**31  # The sample is already bounded, so the request join must evict nothing.


class DecodedTopicSample(msgspec.Struct, frozen=True, kw_only=True):
    record_count: int
    is_complete: bool  # True if the topic has no other records.
    documents: DocumentBatch
    row_counts: Counter[str]  # By role: "predictions", "requests", "responses" or "labels".
    skipped_records: list[SkippedRecord]


class DecodedSample(msgspec.Struct, frozen=True, kw_only=True):
    """The rows of all of a model's topics. `predictions` includes the responses that have no request."""

    topics: dict[str, DecodedTopicSample]
    predictions: Predictions | None
    labels: Labels | None
    response_count: int
    unmatched_response_count: int

    @property
    def is_complete(self) -> bool:
        return all(topic_sample.is_complete for topic_sample in self.topics.values())

    def join_labels(self) -> tuple[Predictions, Labels] | None:
        """Return the inner join on id as two aligned tables, or None if it is empty."""
        if not (self.predictions and self.labels):
            return None
        labels = self.labels[self.labels.label.get_present_mask()]
        label_indices = find_label_indices(hash_predictions(self.predictions), hash_ids(labels.ids), labels.time)
        prediction_indices, label_indices = np.flatnonzero(label_indices >= 0), label_indices[label_indices >= 0]
        return (self.predictions[prediction_indices], labels[label_indices]) if len(label_indices) else None

    def infer_model(self, settings: Settings, reference: LabeledTable | None = None) -> SampleInference | None:
        """Return what a worker would infer from these rows, or None if there are no predictions."""
        if not self.predictions:
            return None
        predictions = self.predictions[self.predictions.time.argsort(kind="stable")]
        if not self.labels:
            return infer_from_sample(settings, (predictions, None), None, reference)
        labels = self.labels[self.labels.label.get_present_mask()]
        label_indices = find_label_indices(hash_predictions(predictions), hash_ids(labels.ids), labels.time)
        aligned_labels = Column.concat([labels.label, Column.create_empty(1)])[label_indices]  # -1 selects no value.
        return infer_from_sample(settings, (predictions, aligned_labels), labels.label, reference)


def decode_model_sample(
    sampler: TopicSampler, model_name: str, model: ModelConfig, naming: FeatureNaming, record_count: int
) -> DecodedSample:
    """Sample each of the model's topics, with `record_count` as in `TopicSampler.sample_topic`."""
    decoder = ModelDecoder(model_name, model.build_bindings(), naming)
    label_only_topics = {
        binding.topic for binding in decoder.bindings if binding.role == "labels" and not binding.is_topic_shared
    }
    topic_samples, tables_by_topic = {}, []
    for topic, format_name in decoder.format_by_topic.items():
        sample = sampler.sample_topic(topic, record_count, include_older=topic not in label_only_topics)
        documents, unparsed_records = sampler.parse_sample(topic, sample, format_name)
        decoded = decoder.decode_documents(documents, unparsed_records)
        tables = decoded.block.get_tables(TIMESTAMPED_TABLES)
        tables_by_topic.append(tables)
        topic_samples[topic] = DecodedTopicSample(
            record_count=len(sample.records),
            is_complete=sample.is_complete,
            documents=documents,
            row_counts=Counter({role: len(table) for role, table in tables.items()}),
            skipped_records=decoded.skipped_records,
        )
    merged_tables = {}
    for role in TIMESTAMPED_TABLES:
        if role_tables := [tables[role] for tables in tables_by_topic if role in tables]:
            merged_tables[role] = role_tables[0].concat(role_tables)
    request_join, totals = RequestJoin(), Totals()
    block = request_join.join_block(Block(format=1, model=model_name, **merged_tables), totals, _UNLIMITED_ROW_COUNT)
    unmatched_responses = request_join.advance_time(np.inf, totals)
    prediction_tables = [
        expand_features(msgspec.structs.replace(table, origin=None))
        for table in (block.predictions, unmatched_responses)
        if table
    ]
    return DecodedSample(
        topics=topic_samples,
        predictions=Predictions.concat(prediction_tables) if prediction_tables else None,
        labels=block.labels,
        response_count=len(merged_tables.get("responses", ())),
        unmatched_response_count=totals.responses_unmatched,
    )
