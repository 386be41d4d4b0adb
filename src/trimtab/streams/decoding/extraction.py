"""Applies a binding to documents: filters the records, extracts each field, and expands multi-row records."""

from collections.abc import Iterable
from itertools import chain, repeat
from typing import Any

import msgspec
from msgspec.structs import replace

from trimtab.columnar.values import encode_id
from trimtab.streams.decoding.bindings import TopicBinding, to_canonical_string
from trimtab.streams.decoding.documents import DocumentBatch, KafkaRecord, SkippedRecord
from trimtab.streams.decoding.paths import FieldPath
from trimtab.streams.formats.format import SkipCause

type _ColumnKey = tuple[str, str | None]  # The field name and, if the field has several paths, the column name.
type _Columns = dict[_ColumnKey, list[Any]]

MAX_ROWS_PER_RECORD = 50_000
# A record belongs to a role only if it has at least one of the role's identifying fields.
_IDENTIFYING_FIELDS = frozendict(
    predictions=("prediction", "probabilities"),
    responses=("prediction", "probabilities"),
    requests=("features", "embedding"),
    labels=("label",),
)


class RawRows(msgspec.Struct):
    """Unvalidated values, as one list for each field. A field that no row has may be omitted."""

    records: list[KafkaRecord]  # The record of each row.
    row_indices: list[int] | None  # Each row's index in its record. None if every record is one row.
    fields: dict[str, list[Any]]
    mapped_features: dict[str, list[Any]]  # The features that each have a path in the mapping.

    def select_rows(self, indices: list[int]) -> RawRows:
        return RawRows(
            records=[self.records[index] for index in indices],
            row_indices=self.row_indices and [self.row_indices[index] for index in indices],
            fields=_select_from_columns(self.fields, indices),
            mapped_features=_select_from_columns(self.mapped_features, indices),
        )


class ExtractionResult(msgspec.Struct):
    """The rows that one binding extracted from a batch, and the records that produced none."""

    raw_rows: RawRows
    matched_records: list[KafkaRecord]  # All records of this role, including those with no rows or invalid rows.
    incomplete_records: list[SkippedRecord]  # Dead letters, unless they match another role.
    skipped_records: list[SkippedRecord]


def extract_rows(documents: DocumentBatch, binding: TopicBinding, model: str) -> ExtractionResult:
    """Extract the fields of `binding` from the records that belong to the model named `model`."""
    documents, incomplete_records = _filter_documents(documents, binding, model)
    paths: dict[_ColumnKey, FieldPath] = {}
    for field_name, field in binding.fields.items():
        if isinstance(field, dict):
            paths |= {(field_name, column_name): path for column_name, path in field.items()}
        else:
            paths[field_name, None] = field
    columns = documents.extract_columns(paths)
    records = list(documents.records)
    if binding.role == "requests" and ("pair_id", None) in paths:  # A request with no id gets that of its response.
        id_path = replace(
            paths["id", None], alternatives=paths["id", None].alternatives + paths["pair_id", None].alternatives
        )
        columns["id", None] = documents.extract_column(id_path) or [None] * len(records)

    identifying_paths = {key: path for key, path in paths.items() if key[0] in _IDENTIFYING_FIELDS[binding.role]}
    if incomplete_indices := _find_incomplete_indices(documents, binding, identifying_paths, columns):
        expected = next((f"{name} at {path.text}" for (name, _), path in identifying_paths.items()), "features")
        cause = SkipCause(f"it has no {expected}", f"missing:{expected}")
        incomplete_records += [(records[index], cause) for index in sorted(incomplete_indices)]
        records, columns = _drop_records(incomplete_indices, records, columns)

    if wildcard_keys := [key for key in columns if paths[key].has_wildcard]:
        raw_rows, skipped_records = _expand_rows(records, columns, wildcard_keys)
        row_indices = None if ("id", None) in wildcard_keys else raw_rows.row_indices
    else:
        raw_rows, skipped_records, row_indices = _build_raw_rows(records, None, columns), [], None
    if raw_rows.row_indices and "pair_id" in raw_rows.fields:
        raw_rows.fields["pair_id"] = list(map(_build_row_id, raw_rows.fields["pair_id"], raw_rows.row_indices))
    if (row_indices := raw_rows.fields.pop("row", row_indices)) and any(row_indices):
        raw_rows.fields["id"] = list(map(_build_row_id, raw_rows.fields.get("id", repeat(None)), row_indices))
    return ExtractionResult(raw_rows, records, incomplete_records, skipped_records)


def _filter_documents(
    documents: DocumentBatch, binding: TopicBinding, model: str
) -> tuple[DocumentBatch, list[SkippedRecord]]:
    """Return the records that match `model` and the filters, and the predictions that have no model name.

    A request or a label with no model name matches every model. The join by id then determines its model.
    """
    unnamed_records: list[SkippedRecord] = []
    if path := binding.model_path:
        indices_by_model = documents.group_by_path(path)
        indices = indices_by_model.get(model, [])
        if binding.source_key != "predictions":
            indices = sorted([*indices, *indices_by_model.get(None, ())])
        elif None in indices_by_model:
            cause = SkipCause(f"it has no model at {path.text}", f"missing:model at {path.text}")
            unnamed_indices = documents.find_matching_indices([(path, [None]), *binding.filters])
            unnamed_records = [(documents.records[index], cause) for index in unnamed_indices]
        documents = documents.select_records(indices)
    return documents.select_records(documents.find_matching_indices(binding.filters)), unnamed_records


def _find_incomplete_indices(
    documents: DocumentBatch, binding: TopicBinding, identifying_paths: dict[_ColumnKey, FieldPath], columns: _Columns
) -> set[int]:
    """Return the indices of the records that have none of the role's identifying fields.

    On a topic with one role, an explicit null is a missing value, and the record is complete. On a shared topic, it
    means that the record belongs to another role.
    """
    null_indices: Iterable[int] = range(len(documents))
    for key in identifying_paths.keys() & columns.keys():
        values = columns[key]
        null_indices = [index for index in null_indices if values[index] is None] if None in values else []
    return {
        index
        for index in null_indices
        if binding.is_topic_shared or not any(documents.has_path(index, path) for path in identifying_paths.values())
    }


def _select_from_columns[K](columns: dict[K, list[Any]], indices: list[int]) -> dict[K, list[Any]]:
    return {key: [values[index] for index in indices] for key, values in columns.items()}


def _drop_records(
    dropped_indices: set[int], records: list[KafkaRecord], columns: _Columns
) -> tuple[list[KafkaRecord], _Columns]:
    indices = [index for index in range(len(records)) if index not in dropped_indices]
    return [records[index] for index in indices], _select_from_columns(columns, indices)


def _expand_rows(
    records: list[KafkaRecord], columns: _Columns, wildcard_keys: list[_ColumnKey]
) -> tuple[RawRows, list[SkippedRecord]]:
    """Return one row for each list item, and the records whose lists are too long or differ in length.

    The lists of the columns `wildcard_keys` are paired by index. Other columns are repeated for each row.
    """
    if all(None not in columns[key] and set(map(len, columns[key])) == {1} for key in wildcard_keys):
        single_rows = {key: [items[0] for items in columns[key]] for key in wildcard_keys}
        return _build_raw_rows(records, None, columns | single_rows), []
    # -1 marks a missing list, so that a record with no list at all has one row.
    list_lengths = [[-1 if items is None else len(items) for items in columns[key]] for key in wildcard_keys]
    max_lengths = map(max, *list_lengths) if len(wildcard_keys) > 1 else list_lengths[0]
    row_counts = [abs(length) for length in max_lengths]
    causes = {
        index: SkipCause(f"it has over {MAX_ROWS_PER_RECORD:,} rows", "too_many_rows")
        for index, row_count in enumerate(row_counts)
        if row_count > MAX_ROWS_PER_RECORD
    }
    for (name, _), lengths in zip(wildcard_keys, list_lengths, strict=True):
        if lengths != row_counts:
            causes |= {
                index: SkipCause(f"it has {row_count} rows, but {name} has {lengths[index]}", f"row_count:{name}")
                for index, row_count in enumerate(row_counts)
                if -1 != lengths[index] != row_count
            }
    skipped_records: list[SkippedRecord] = [(records[index], cause) for index, cause in causes.items()]
    if causes:
        records, columns = _drop_records(set(causes), records, columns)
        row_counts = [row_count for index, row_count in enumerate(row_counts) if index not in causes]

    def repeat_values(values: list[Any]) -> list[Any]:
        return list(chain.from_iterable(map(repeat, values, row_counts)))

    def flatten_lists(lists: list[Any]) -> list[Any]:
        padded_lists = (items or repeat(None, row_count) for items, row_count in zip(lists, row_counts, strict=True))
        return list(chain.from_iterable(padded_lists))

    row_columns = {
        key: flatten_lists(values) if key in wildcard_keys else repeat_values(values) for key, values in columns.items()
    }
    row_indices = list(chain.from_iterable(map(range, row_counts)))
    return _build_raw_rows(repeat_values(records), row_indices, row_columns), skipped_records


def _build_raw_rows(records: list[KafkaRecord], row_indices: list[int] | None, columns: _Columns) -> RawRows:
    """Group `columns` by field. A field with several paths has one object for each row, but features stay columns."""
    fields: dict[str, list[Any]] = {}
    multi_path_fields: dict[str, dict[str, list[Any]]] = {}
    for (field_name, column_name), values in columns.items():
        if column_name is None:
            fields[field_name] = values
        else:
            multi_path_fields.setdefault(field_name, {})[column_name] = values
    mapped_features = multi_path_fields.pop("features", {})
    fields |= {name: convert_columns_to_rows(field_columns) for name, field_columns in multi_path_fields.items()}
    return RawRows(records, row_indices, fields, mapped_features)


def convert_columns_to_rows(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return list(map(dict, map(zip, repeat(list(columns)), zip(*columns.values(), strict=True))))


def _build_row_id(request_id: Any, row_index: Any) -> Any:
    """Return "ID#INDEX". Row 0 keeps the request id, so the label of a single-row request needs no row index."""
    if not row_index or row_index == "0" or type(request_id) not in (str, int, float):
        return request_id
    id_text = request_id if type(request_id) is str else encode_id(request_id).decode()
    return f"{id_text}#{to_canonical_string(row_index)}"
