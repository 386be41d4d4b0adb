"""Join complete tables of past predictions, labels and shadow verdicts. Times are epoch seconds."""

import numpy as np
from msgspec.structs import replace

from trimtab.columnar.column import Column
from trimtab.columnar.hashing import mix_bits
from trimtab.columnar.table import Array, Table
from trimtab.protocol.blocks import NO_REASON_CODE
from trimtab.streams.join.fingerprints import HashedPredictions, combine_hashes
from trimtab.streams.join.matching import SAME_REQUEST_SECONDS, find_distinct_indices, find_label_indices

NO_TAG = -1


class NumberedPredictions(Table):
    key: Array  # The hash of the id, as in the other two input tables.
    sequence_number: Array  # The order of arrival.
    predictions: HashedPredictions


class KeyedLabels(Table):
    key: Array
    time: Array
    label: Column


class KeyedVerdicts(Table):
    """Shadow verdicts, in the order in which workers recorded them."""

    key: Array
    tag: Array  # The low 16 bits of the prediction's content hash, or NO_TAG if an earlier release recorded it.
    reason: Array
    policy_version: Array


class JoinedRows(Table):
    """Distinct predictions, each with its first label. A guard's verdict is in `predictions.served`."""

    sequence_number: Array  # The order of arrival.
    predictions: HashedPredictions
    label: Column  # The value is missing where the prediction has no label.
    label_time: Array  # NaN where it has none.
    shadow_reason: Array  # Of the verdict that a worker recorded, or NO_REASON_CODE.
    shadow_policy_version: Array


def join_history(
    numbered: NumberedPredictions, labels: KeyedLabels | None, verdicts: KeyedVerdicts | None, has_earlier_events: bool
) -> JoinedRows:
    """The tables must hold all events of their ids. `has_earlier_events` means that they begin inside the stream."""
    numbered = numbered[find_distinct_indices(numbered.predictions.output_hash, numbered.predictions.input_hash)]
    predictions, row_count = numbered.predictions, len(numbered)
    rows = JoinedRows(
        sequence_number=numbered.sequence_number,
        predictions=predictions,
        label=Column.create_empty(row_count),
        label_time=np.full(row_count, np.nan),
        shadow_reason=np.full(row_count, NO_REASON_CODE, np.uint8),
        shadow_policy_version=np.zeros(row_count, np.int64),
    )
    # An index of -1 selects the missing value that is appended to each column.
    if labels:
        # A label whose own prediction was not read must not join the next prediction of a recurring id.
        max_lead_seconds = SAME_REQUEST_SECONDS if has_earlier_events else np.inf
        indices = find_label_indices(predictions, labels.key, labels.time, max_lead_seconds)
        label = Column.concat([labels.label, Column.create_empty(1)])[indices]
        rows = replace(rows, label=label, label_time=np.append(labels.time, np.nan)[indices])
    if verdicts:
        indices = _find_verdict_indices(predictions, verdicts)
        rows.shadow_reason = np.append(verdicts.reason, np.uint8(NO_REASON_CODE))[indices]
        rows.shadow_policy_version = np.append(verdicts.policy_version, 0)[indices]
    return rows


def _find_verdict_indices(predictions: HashedPredictions, verdicts: KeyedVerdicts) -> Array:
    """Return the index of each prediction's last verdict, or -1. A block is evaluated again after a crash.

    The tag differs if `exclude_features` has changed since, so a prediction whose id is unique matches by id alone.
    """
    tags = combine_hashes(predictions.output_hash, predictions.input_hash).astype(np.uint16)
    indices = _find_last_indices(
        verdicts.key + mix_bits(verdicts.tag.astype(np.uint64)), predictions.key + mix_bits(tags.astype(np.uint64))
    )
    _, inverse, counts = np.unique(predictions.key, return_inverse=True, return_counts=True)
    matches_by_id = (indices < 0) & (counts[inverse] == 1)
    indices[matches_by_id] = _find_last_indices(verdicts.key, predictions.key[matches_by_id])
    return indices


def _find_last_indices(keys: Array, queries: Array) -> Array:
    order = keys.argsort(kind="stable")
    indices = order[keys[order].searchsorted(queries, "right") - 1]
    return np.where(keys[indices] == queries, indices, -1)
