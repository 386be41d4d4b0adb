"""The bounded queue between a service's requests and Kafka."""

from collections import deque
from collections.abc import Callable
from itertools import repeat, starmap
from threading import Lock
from typing import Any

import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.containers import to_scalar
from trimtab.columnar.table import Array, Table
from trimtab.columnar.values import encode_id
from trimtab.guard.feature_tables import build_queued_columns
from trimtab.guard.served_verdicts import build_served_verdicts
from trimtab.protocol.blocks import (
    MAX_ID_BYTES,
    Block,
    Fallbacks,
    Labels,
    Notes,
    Predictions,
)
from trimtab.protocol.context import encode_context, remove_excluded_keys
from trimtab.protocol.events import (
    build_optional_column,
    build_predictions,
    build_text_column,
    encode_ids,
    transpose_rows,
)
from trimtab.protocol.naming import apply_naming, to_named_features
from trimtab.protocol.policy import FeatureNaming
from trimtab.protocol.sparse_features import build_attributions

# Plain tuples, since they are built on the request path.
type Event = tuple[Any, ...]  # The first field is the request id. `TelemetryQueue` lists the others.
type Annotations = tuple[Any, dict[Any, Any] | None, str | None]  # The decision, attributions and context JSON.

ROWS_PER_BLOCK = 4_000
FEATURES_PER_SLOT = 32  # An event occupies one slot of a queue's capacity, and one more for each 32 features.
CHARACTERS_PER_FEATURE = 32  # The length of text that uses as much memory as one feature.


class TelemetryQueue:
    """One queue for each kind of event. Request threads append to them, and one thread drains them into blocks.

    Appending to a deque is atomic, so `put_event` takes no lock unless it drops the event.
    """

    def __init__(self, model: str, version: str) -> None:
        self.model, self.version = model, version
        self.checks: deque[Event] = deque()  # The six arguments of `build_predictions`, verdict, annotations or None
        self.labels: deque[Event] = deque()  # id, timestamp, label
        self.fallbacks: deque[Event] = deque()  # id, answer, cost
        self.notes: deque[Event] = deque()  # id, timestamp, context JSON
        self._batches: deque[Predictions] = deque()  # From `Guard.check_many`.
        self._batched_row_count = 0
        self.dropped_count = 0
        self._reported_drop_count = 0  # The part of `dropped_count` that blocks have already reported.
        self._lock = Lock()

    def __len__(self) -> int:
        return len(self.checks) + self._batched_row_count + len(self.labels) + len(self.fallbacks) + len(self.notes)

    def has_unreported_drops(self) -> bool:
        return self.dropped_count > self._reported_drop_count

    def put_event(self, queue: deque[Event], event: Event, capacity: int, event_size: int = 0) -> None:
        """Append `event`, or drop it if a queue of events of its size would be full.

        `capacity` is in slots, and `event_size` in features.
        """
        if len(queue) * (1 + event_size // FEATURES_PER_SLOT) < capacity:
            queue.append(event)
        else:
            self.record_drops(1)

    def put_batch(self, batch: Predictions, capacity: int) -> None:
        """Append the rows of `batch` that fit in `capacity` slots, and drop the rest."""
        max_row_count = capacity // (1 + len(batch.features) // FEATURES_PER_SLOT)
        with self._lock:
            kept_row_count = min(max(max_row_count - self._batched_row_count, 0), len(batch))
            self._batched_row_count += kept_row_count
            self.dropped_count += len(batch) - kept_row_count
            if kept_row_count:
                self._batches.append(batch if kept_row_count == len(batch) else batch[:kept_row_count])

    def record_drops(self, event_count: int, lost_report_count: int = 0) -> None:
        """`lost_report_count` earlier drops were reported in a block that was lost, and will be reported again."""
        with self._lock:
            self.dropped_count += event_count
            self._reported_drop_count -= lost_report_count

    def drain_block(self, naming: FeatureNaming) -> Block | None:
        """Remove the oldest events and return them as a block. Return None if there are no events or new drops."""
        block = Block(1, self.model)
        tables = self._pop_batches()
        if check_table := self._pop_table(self.checks, _build_check_table):
            tables.append(check_table)
        if tables:
            block.predictions = predictions = Predictions.concat(tables)
            predictions.version = build_text_column([self.version] * len(predictions)) if self.version else None
            apply_naming(predictions, naming)
            if predictions.context:
                predictions.context = remove_excluded_keys(predictions.context, naming)
        block.labels = self._pop_table(self.labels, _build_label_table)
        block.fallbacks = self._pop_table(self.fallbacks, _build_fallback_table)
        block.notes = self._pop_table(self.notes, _build_note_table)
        if block.notes:
            block.notes.text = remove_excluded_keys(block.notes.text, naming)
        dropped_count = self.dropped_count  # Read once, since request threads may increase it.
        block.dropped, self._reported_drop_count = dropped_count - self._reported_drop_count, dropped_count
        return block if block.count_events() or block.dropped else None

    def _pop_batches(self) -> list[Predictions]:
        batches, row_count = [], 0
        with self._lock:
            while self._batches and row_count < ROWS_PER_BLOCK:
                batches.append(self._batches.popleft())
                row_count += len(batches[-1])
            self._batched_row_count -= row_count
        return batches

    def _pop_table[T: Table](self, queue: deque[Event], build_table: Callable[..., T]) -> T | None:
        """Remove up to ROWS_PER_BLOCK events, and return the valid ones as a table. The others count as dropped.

        `build_table` takes one sequence for each field, with the ids as an array.
        """
        events = list(starmap(queue.popleft, repeat((), min(len(queue), ROWS_PER_BLOCK))))
        tables = _build_tables(events, build_table)
        if invalid_count := len(events) - sum(map(len, tables)):
            self.record_drops(invalid_count)
        return tables[0].concat(tables) if tables else None


def build_annotations(features: dict[Any, Any], decision: Any, attributions: Any, context: Any) -> Annotations:
    """Convert the optional arguments of `Guard.check` for the queue. Invalid `attributions` become None."""
    try:
        attributions = None if attributions is None else to_named_features(attributions, list(features))
    except Exception:
        attributions = None
    return to_scalar(decision), attributions, None if context is None else encode_context(context)


def _try_build_table[T: Table](events: list[Event], build_table: Callable[..., T]) -> T | None:
    """Return None if there are no events, or if one is invalid: its id exceeds MAX_ID_BYTES, or a value raises."""
    if not events:
        return None
    try:
        ids, *other_columns = transpose_rows(events, len(events[0]))
        encoded_ids = encode_ids(ids)
        return build_table(encoded_ids, *other_columns) if encoded_ids.itemsize <= MAX_ID_BYTES else None
    except Exception:
        return None


def _build_tables[T: Table](events: list[Event], build_table: Callable[..., T]) -> list[T]:
    """Return the valid events in order. Those with a value that raises an error are found by bisection."""
    if table := _try_build_table(events, build_table):
        return [table]
    events_with_valid_id = [event for event in events if len(encode_id(event[0])) <= MAX_ID_BYTES]
    if len(events_with_valid_id) < len(events):
        return _build_tables(events_with_valid_id, build_table)
    middle = len(events) // 2
    return _build_tables(events[:middle], build_table) + _build_tables(events[middle:], build_table) if middle else []


def _build_label_table(ids: Array, timestamps: list[float], labels: list[Any]) -> Labels:
    return Labels(ids, np.array(timestamps, float), Column.from_outcomes(labels))


def _build_fallback_table(ids: Array, answers: list[Any], costs: list[Any]) -> Fallbacks:
    return Fallbacks(ids, Column.from_outcomes(answers), Column.from_values(costs).numbers)


def _build_note_table(ids: Array, timestamps: list[float], contexts: list[str]) -> Notes:
    return Notes(ids, np.array(timestamps, float), build_text_column(contexts, str) or Column.create_empty(len(ids)))


def _build_check_table(*check_columns: Any) -> Predictions:
    ids, times, features, *output_columns, verdicts, annotations = check_columns
    table = build_predictions(ids, times, (), *output_columns)
    table.features, table.sparse_features = build_queued_columns(features)
    table.served = build_served_verdicts(verdicts)
    if any(annotations):
        decisions, attributions, contexts = zip(*[row or (None, None, None) for row in annotations], strict=True)
        table.decision = build_optional_column(decisions)
        table.context = build_text_column(contexts, str)
        table.attributions = build_attributions(attributions)
    return table
