"""Find one request on the block topic."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from trimtab.broker.cluster import ClusterClient
from trimtab.broker.history import read_expanding_tails
from trimtab.columnar.column import Column
from trimtab.columnar.hashing import hash_ids
from trimtab.columnar.table import Array
from trimtab.errors import InputError
from trimtab.explain.influence import get_first_value
from trimtab.protocol.blocks import Block, Fallbacks, Labels, Predictions, decode_block
from trimtab.protocol.sparse_features import expand_features
from trimtab.protocol.topics import Topics
from trimtab.status import Totals
from trimtab.streams.clock import format_timestamp
from trimtab.streams.join.fingerprints import VERSION_BITS, HashedPredictions, combine_hashes
from trimtab.streams.join.matching import SAME_REQUEST_SECONDS, find_label_indices, select_distinct_predictions
from trimtab.streams.join.request_join import RequestJoin

_MAX_ROW_COUNT = 1_000  # Of one id, in each block and in the request join. The latest are kept.


class RequestTrace(msgspec.Struct, kw_only=True):
    """The events of one request. Each table has one row."""

    prediction: Predictions | None = None
    unmatched_response: Predictions | None = None  # A separately logged response whose request was not found.
    content_hash: int = 0  # Of `prediction`.
    label: Labels | None = None
    fallback: Fallbacks | None = None
    pair_key: int | None = None  # Set if the request and its response may be logged under different ids.
    notes: dict[tuple[float, str], None] = {}  # An ordered set of (time, JSON text), since a block may be sent twice.


def find_request(
    cluster: ClusterClient, topics: Topics, model: str, request_id: bytes, pair_key: int | None = None
) -> RequestTrace:
    """Search the newest records first. Raises InputError if the request has no prediction, response or note."""
    patterns = [request_id, pair_key.to_bytes(8, "little")] if pair_key else [request_id]
    for records in read_expanding_tails(cluster, topics.blocks, model):
        candidate_records = (record for record in records if any(map((record.value or b"").__contains__, patterns)))
        trace = build_trace(_decode_blocks(candidate_records, model), request_id, pair_key)
        if trace.prediction:
            return trace
        if trace.pair_key and not pair_key:
            return find_request(cluster, topics, model, request_id, trace.pair_key)
    if trace.unmatched_response or trace.notes:
        return replace(trace, prediction=trace.unmatched_response)
    with cluster.open_reader([topics.blocks], model) as reader:
        blocks = _decode_blocks(reader.read_to_end(), model)
        oldest_rows = next((rows for block in blocks if (rows := block.predictions or block.responses)), None)
    if not oldest_rows:
        raise InputError(f"{topics.blocks} has no predictions of {model}.")
    label_remark = " It has a label with that id." if trace.label else ""
    raise InputError(
        f"{topics.blocks} has no prediction {request_id.decode(errors='replace')!r} of {model}.{label_remark} "
        f"Its oldest prediction is from {format_timestamp(oldest_rows.time[0])[:19]}Z, "
        f"and has the id {oldest_rows.ids[0].decode(errors='replace')!r}."
    )


def build_trace(blocks: Iterable[Block], request_id: bytes, pair_key: int | None = None) -> RequestTrace:
    """Collect the events with `request_id` or `pair_key`. If the id recurs, they are those of its latest request."""
    trace, join = RequestTrace(), RequestJoin()
    predictions: list[Predictions] = []
    labels: list[Labels] = []
    fallbacks: list[Fallbacks] = []
    for block in blocks:
        if block.notes:
            for index in np.flatnonzero(block.notes.ids == request_id):
                note = block.notes[index : index + 1]
                trace.notes[float(note.time[0]), str(get_first_value(note.text) or "null")] = None
        block.labels = block.labels and block.labels[block.labels.label.get_present_mask()]
        matching_rows = {
            name: table[np.flatnonzero(_match_rows(table, request_id, pair_key))[-_MAX_ROW_COUNT:]] or None
            for name, table in block.get_tables().items()
        }
        for rows in matching_rows.values():
            if isinstance(rows, Predictions) and rows.pair_keys:
                trace.pair_key = int(rows.pair_keys.key[0])
        block = join.join_block(replace(block, **matching_rows), Totals(), _MAX_ROW_COUNT)
        predictions += [replace(block.predictions, origin=None)] if block.predictions else []
        labels += [replace(block.labels, origin=None)] if block.labels else []
        if block.fallbacks:  # A guard's fallback has no time, and follows its prediction.
            times = Column(np.full(len(block.fallbacks), predictions[-1].time[-1] if predictions else 0.0))
            fallbacks.append(replace(block.fallbacks, time=(block.fallbacks.time or times).fill_missing(times)))
    if responses := join.advance_time(np.inf, Totals()):
        trace.unmatched_response = responses[-1:]
    trace.label = Labels.concat(labels) if labels else None
    trace.fallback = Fallbacks.concat(fallbacks) if fallbacks else None
    if predictions:
        _select_latest_request(trace, select_distinct_predictions(Predictions.concat(predictions)))
    else:
        trace.label, trace.fallback = trace.label and trace.label[:1], trace.fallback and trace.fallback[:1]
    return trace


def _select_latest_request(trace: RequestTrace, predictions: HashedPredictions) -> None:
    """Reduce `trace` to one prediction and its events. Of the versions that answered, the first to log is taken."""
    predictions = predictions[predictions.time.argsort(kind="stable")]
    _, reversed_indices = np.unique(predictions.input_hash[::-1] & VERSION_BITS, return_index=True)
    last_indices = len(predictions) - 1 - reversed_indices
    index = int(last_indices[predictions.time[last_indices] >= predictions.time[-1] - SAME_REQUEST_SECONDS].min())
    trace.content_hash = int(combine_hashes(predictions.output_hash, predictions.input_hash)[index])
    trace.prediction = expand_features(predictions[index : index + 1])

    def select_row[T: (Labels, Fallbacks)](table: T, times: Array) -> T | None:
        row_index = find_label_indices(predictions, hash_ids(table.ids), times)[index]
        return table[row_index : row_index + 1] if row_index >= 0 else None

    trace.label = trace.label and select_row(trace.label, trace.label.time)
    if trace.fallback and trace.fallback.time:
        trace.fallback = select_row(trace.fallback, trace.fallback.time.numbers)


def _match_rows(table: Any, request_id: bytes, pair_key: int | None) -> Array:
    is_match = table.ids == request_id
    if pair_key and isinstance(table, Predictions) and table.pair_keys:
        is_match |= table.pair_keys.key == pair_key
    return is_match


def _decode_blocks(records: Iterable[Any], model: str) -> Iterator[Block]:
    for record in records:
        if record.key == model.encode():
            with suppress(ValueError):  # The worker has sent an invalid block to the dead-letter topic.
                yield decode_block(record.value or b"")
