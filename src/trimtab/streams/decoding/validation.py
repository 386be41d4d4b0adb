"""Validates extracted rows and builds a block's tables from them. An invalid row skips only its record."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from math import ceil
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from trimtab.columnar.column import Column
from trimtab.columnar.hashing import MAX_EMBEDDING_WIDTH, hash_ids
from trimtab.columnar.table import Array
from trimtab.columnar.values import to_class_name
from trimtab.protocol.blocks import (
    MAX_CLASS_COUNT,
    MAX_FEATURE_COUNT,
    MAX_ID_BYTES,
    NO_REASON_CODE,
    Fallbacks,
    Labels,
    Origin,
    PairKeys,
    Predictions,
    ServedVerdicts,
)
from trimtab.protocol.context import encode_context, remove_excluded_keys
from trimtab.protocol.events import (
    build_optional_column,
    build_optional_columns,
    build_text_column,
    encode_ids,
    to_class_probabilities,
)
from trimtab.protocol.naming import apply_naming, get_positional_names
from trimtab.protocol.policy import FeatureNaming
from trimtab.protocol.sparse_features import build_attributions
from trimtab.protocol.verdict import REASON_CODES, Reason
from trimtab.streams.decoding.bindings import TopicBinding
from trimtab.streams.decoding.documents import KafkaRecord, SkippedRecord, parse_embedded_json
from trimtab.streams.decoding.extraction import RawRows
from trimtab.streams.decoding.features import build_feature_columns
from trimtab.streams.decoding.label_values import translate_labels
from trimtab.streams.decoding.object_structs import find_struct_type
from trimtab.streams.decoding.outcomes import derive_prediction, parse_outcomes
from trimtab.streams.decoding.timestamps import parse_timestamps
from trimtab.streams.formats.format import SkipCause, Unreadable

# Not `type` aliases: `msgspec.convert` would resolve those again on every call.
Scalar = str | int | float | bool | None
NumberLike = float | str | None
FeatureValues = (
    Annotated[dict[str, Any], Meta(max_length=MAX_FEATURE_COUNT)]
    | Annotated[list[Any], Meta(max_length=MAX_FEATURE_COUNT)]
)
ClassValues = (
    Annotated[dict[str, NumberLike], Meta(max_length=MAX_CLASS_COUNT)]
    | Annotated[list[NumberLike], Meta(max_length=MAX_CLASS_COUNT)]
)


class FallbackReport(msgspec.Struct, gc=False):
    """The `fallback` field of a prediction event."""

    answer: Scalar = None
    cost: NumberLike = None


_FIELD_TYPES: frozendict[str, Any] = frozendict(
    id=Annotated[str, Meta(min_length=1)] | int | float,
    timestamp=NumberLike,
    model_version=str | int | float | None,
    features=FeatureValues | None,
    probabilities=ClassValues | NumberLike,
    uncertainty=NumberLike,
    embedding=Annotated[list[float | None], Meta(max_length=MAX_EMBEDDING_WIDTH)] | None,
    attributions=FeatureValues | None,
    decision=Scalar,
    accepted=bool | None,
    fallback=FallbackReport | None,
    context=Any,
)
_SEARCH_SLICE_COUNT = 16
_EMBEDDED_JSON_FIELDS = ("features", "probabilities", "embedding", "attributions", "fallback")
_REASON_CODE_BY_ACCEPTED: frozendict[bool | None, int] = frozendict(
    {None: NO_REASON_CODE, True: REASON_CODES[Reason.TRUSTED], False: REASON_CODES[Reason.UNCERTAIN]}
)


class ValidatedTables(msgspec.Struct):
    """The tables of the valid rows, or None for an empty table, and the records that had an invalid row."""

    rows: Predictions | Labels | None
    fallbacks: Fallbacks | None
    skipped_records: list[SkippedRecord]


def build_origin(
    topics: tuple[str, ...], topic: str, records: Sequence[KafkaRecord], row_indices: list[int] | None = None
) -> Origin:
    """Return the Kafka position of each row. `topics` are all of the model's topics, and `records` are from `topic`."""
    row_count = len(records)
    return Origin(
        partition=np.fromiter([record.partition for record in records], np.int32, row_count),
        offset=np.fromiter([record.offset for record in records], np.int64, row_count),
        row=np.array(row_indices, np.uint16) if row_indices else np.zeros(row_count, np.uint16),
        kafka_timestamp=np.fromiter([record.timestamp for record in records], np.int64, row_count),
        topic=np.full(row_count, topics.index(topic), np.uint16),
        topics=topics,
    )


def build_tables(
    raw_rows: RawRows, binding: TopicBinding, topics: tuple[str, ...], naming: FeatureNaming
) -> ValidatedTables:
    """Validate `raw_rows` and convert the valid ones to tables. `topics` are all of the model's topics."""
    fields, skipped_by_record_id = _validate_fields(raw_rows, binding, naming)
    if skipped_by_record_id:
        valid_indices = [
            index for index, record in enumerate(raw_rows.records) if id(record) not in skipped_by_record_id
        ]
        tables = build_tables(raw_rows.select_rows(valid_indices), binding, topics, naming)
        return ValidatedTables(tables.rows, tables.fallbacks, list(skipped_by_record_id.values()))
    if not (row_count := len(raw_rows.records)):
        return ValidatedTables(None, None, [])
    origin = build_origin(topics, binding.topic, raw_rows.records, raw_rows.row_indices)
    timestamps = np.where(np.isnan(fields["timestamp"]), origin.kafka_timestamp / 1e3, fields["timestamp"])
    if binding.role == "labels":
        label = Column.from_outcomes(fields["label"][0]) if "label" in fields else Column.create_empty(row_count)
        return ValidatedTables(
            Labels(fields["id"], timestamps, translate_labels(label, binding.label_values), origin), None, []
        )
    predictions = _build_predictions(fields, raw_rows.mapped_features, timestamps, binding, naming)
    predictions.origin = origin
    if "pair_id" in fields:
        predictions.pair_keys = PairKeys(hash_ids(fields["pair_id"]))
    if (lacks_timestamp := np.isnan(fields["timestamp"])).any():
        predictions.has_kafka_time = Column(np.where(lacks_timestamp, 1.0, np.nan))
    return ValidatedTables(predictions, _build_fallbacks(predictions, fields.get("fallback", ())), [])


def _validate_fields(
    raw_rows: RawRows, binding: TopicBinding, naming: FeatureNaming
) -> tuple[dict[str, Any], dict[int, SkippedRecord]]:
    """Return the parsed column of each valid field, and the invalid records by `id(record)`.

    Each column is parsed in one call. Only if that call fails are its invalid values searched for.
    """
    row_count = len(raw_rows.records)
    fields = {}
    skipped_by_record_id: dict[int, SkippedRecord] = {}
    for name, values in ({"id": [None] * row_count, "timestamp": [None] * row_count} | raw_rows.fields).items():
        try:
            fields[name] = _parse_column(name, values, naming)
        except ValueError:
            for index, error in _find_invalid_values(name, values, range(row_count), naming):
                record, cause = raw_rows.records[index], _build_skip_cause(binding, name, values[index], error)
                skipped_by_record_id.setdefault(id(record), (record, cause))
    return fields, skipped_by_record_id


def _find_invalid_values(
    field_name: str, values: list[Any], indices: range, naming: FeatureNaming
) -> Iterator[tuple[int, ValueError]]:
    """Yield each of `indices` whose value is invalid, with its error. Only the slices that fail are divided further."""
    slice_length = ceil(len(indices) / _SEARCH_SLICE_COUNT)
    for start in range(0, len(indices), slice_length):
        slice_indices = indices[start : start + slice_length]
        try:
            _parse_column(field_name, values[slice_indices.start : slice_indices.stop], naming)
        except ValueError as error:
            if len(slice_indices) == 1:
                yield slice_indices.start, error
            else:
                yield from _find_invalid_values(field_name, values, slice_indices, naming)


def _build_skip_cause(binding: TopicBinding, field_name: str, value: Any, error: ValueError) -> SkipCause:
    field = binding.fields[field_name]
    location = field_name if isinstance(field, dict) else f"{field_name} at {field.text}"
    if value is None:
        return SkipCause(f"it has no {location}", f"missing:{location}")
    # msgspec appends the position of the error in the list of values, which is not a position in the record.
    detail = str(error).partition(" - at `")[0]
    error_kind = error.cause.kind if isinstance(error, Unreadable) else detail
    return SkipCause(f"{location}: {detail}", f"invalid:{location}:{error_kind}")


def _parse_column(field_name: str, values: list[Any], naming: FeatureNaming) -> Any:
    """Return the parsed values of one field. Raises ValueError if any value is invalid."""
    if field_name in ("prediction", "label"):
        return parse_outcomes(values, naming.classes)
    value_types = set(map(type, values))
    if field_name == "features" and (struct_type := find_struct_type(value_types)):  # A struct is always valid.
        if len(value_types) == 1:
            return values
        other_rows = iter(_parse_column(field_name, [row for row in values if type(row) is not struct_type], naming))
        return [row if type(row) is struct_type else next(other_rows) for row in values]
    if field_name == "features" and value_types == {dict} and max(map(len, values)) <= MAX_FEATURE_COUNT:
        return values
    if str in value_types and field_name in _EMBEDDED_JSON_FIELDS:
        values = list(map(parse_embedded_json, values))
    field_name = "id" if field_name == "pair_id" else field_name
    field_type = _FIELD_TYPES[field_name]
    values = msgspec.convert(values, list[field_type], strict=field_name != "accepted")  # type: ignore[valid-type]
    if field_name == "id":
        return _parse_ids(values)
    if field_name == "probabilities":
        return _parse_probabilities(values, naming.classes)
    return parse_timestamps(values) if field_name == "timestamp" else values


def _parse_probabilities(rows: list[Any], classes: Sequence[str]) -> list[Any]:
    """Return each row as probabilities by class, or None. Raises ValueError for an unknown scale."""
    with suppress(TypeError):  # The fast path, for objects of numbers from 0 to 1.
        values = [*chain.from_iterable(map(dict.values, rows))]
        if min(values, default=0) >= 0 and max(values, default=0) <= 1:
            return rows
    return [None if row is None else to_class_probabilities(row, classes) for row in rows]


def _parse_ids(values: list[Any]) -> Array:
    if (ids := encode_ids(values)).itemsize > MAX_ID_BYTES:
        raise ValueError(f"it is longer than {MAX_ID_BYTES} bytes")
    return ids


def _build_predictions(
    fields: dict[str, Any],
    mapped_features: dict[str, list[Any]],
    timestamps: Array,
    binding: TopicBinding,
    naming: FeatureNaming,
) -> Predictions:
    row_count = len(timestamps)
    predicted_values, probability_rows = resolve_outputs(fields, row_count, naming)
    feature_rows = fields.get("features", [None] * row_count)
    feature_columns, sparse_columns = build_feature_columns(
        feature_rows, mapped_features, fields.get("embedding", ()), binding.non_feature_names, naming
    )
    predictions = Predictions(fields["id"], timestamps, Column.from_outcomes(predicted_values), feature_columns)
    predictions.sparse_features = sparse_columns
    predictions.probabilities = build_optional_columns(probability_rows, to_class_name, MAX_CLASS_COUNT)
    predictions.uncertainty = build_optional_column(fields.get("uncertainty", ()))
    predictions.version = build_text_column(fields.get("model_version", ()))
    predictions.decision = build_optional_column(fields.get("decision", ()))
    contexts = [None if context is None else encode_context(context) for context in fields.get("context", ())]
    predictions.context = build_text_column(contexts, str)
    attribution_rows = _name_attributions(fields.get("attributions", ()), feature_rows, mapped_features)
    predictions.attributions = build_attributions(attribution_rows)
    if accepted := fields.get("accepted"):
        predictions.served = ServedVerdicts.create_empty(row_count)
        predictions.served.reason = np.fromiter(
            map(_REASON_CODE_BY_ACCEPTED.__getitem__, accepted), np.uint8, row_count
        )
    apply_naming(predictions, naming)
    if predictions.context:
        predictions.context = remove_excluded_keys(predictions.context, naming)
    return predictions


def resolve_outputs(fields: dict[str, Any], row_count: int, naming: FeatureNaming) -> tuple[list[Any], Sequence[Any]]:
    """Return each row's prediction, and its probabilities by class. The latter is empty if no row has any.

    A row without `probabilities` uses those in its `prediction` field. A row without a prediction uses the result
    of `derive_prediction`.
    """
    predicted_values, implied_rows = fields.get("prediction", ([None] * row_count, None))
    probability_rows = fields.get("probabilities", implied_rows or ())
    if implied_rows and "probabilities" in fields:
        probability_rows = [
            implied_row if row is None else row for row, implied_row in zip(probability_rows, implied_rows, strict=True)
        ]
    if implied_rows and naming.threshold_classes:  # A list of probabilities is not a logged class.
        predicted_values = [None if row else value for value, row in zip(predicted_values, implied_rows, strict=True)]
    if probability_rows and None in predicted_values:
        predicted_values = [
            derive_prediction(row, naming.classes, naming.threshold_classes) if value is None and row else value
            for value, row in zip(predicted_values, probability_rows, strict=True)
        ]
    return predicted_values, probability_rows


def _name_attributions(
    attribution_rows: Sequence[Any], feature_rows: list[Any], mapped_features: dict[str, list[Any]]
) -> list[Any]:
    """Convert each list of attributions to an object, keyed by the names of that row's features in order."""
    named_rows = []
    for row, features in zip(attribution_rows, feature_rows, strict=False):
        if isinstance(row, list):
            names = features if type(features) is dict else mapped_features or get_positional_names(len(row))
            row = dict(zip(names, row, strict=False))
        named_rows.append(row)
    return named_rows


def _build_fallbacks(predictions: Predictions, reports: Sequence[FallbackReport | None]) -> Fallbacks | None:
    indices = [index for index, report in enumerate(reports) if report]
    if not indices:
        return None
    answers, costs = zip(*[(report.answer, report.cost) for report in reports if report], strict=True)
    ids, times = predictions.ids[indices], Column(predictions.time[indices])
    return Fallbacks(ids, Column.from_outcomes(answers), Column.from_values(costs).numbers, times)
