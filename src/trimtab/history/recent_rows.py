"""Read a model's most recent rows, with the labels that its monitor uses. Times are epoch seconds."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import msgspec
import numpy as np
from msgspec.structs import replace

from trimtab.broker.block_scan import BlockScan, ProgressCallback
from trimtab.broker.cluster import ClusterClient
from trimtab.broker.joined_history import JoinedHistory, open_joined_history
from trimtab.broker.samples import RowFilter
from trimtab.columnar.column import Column
from trimtab.errors import InputError
from trimtab.protocol.blocks import Predictions
from trimtab.protocol.topics import Topics
from trimtab.status import ModelStatus
from trimtab.streams.join.history_join import JoinedRows
from trimtab.streams.time_range import TimeRange
lazy from trimtab.history.model_state import read_model_state
lazy from trimtab.history.rows import ModelHistory, open_model_history

_LOOKBACK_SECONDS = tuple(3_600.0 * 2**exponent for exponent in range(12))
_MIN_RECORD_COUNT_RATIO = 4  # Between successive ranges, so that the failed attempts add at most a third.


class RowSelection(msgspec.Struct, frozen=True, kw_only=True):
    """The latest `max_count` rows that pass `filters`, of the latest `max_candidate_count`. None is no limit."""

    time_range: TimeRange
    is_labeled: bool
    filters: list[RowFilter]
    max_count: int | None
    max_candidate_count: int | None


class RecentRows:
    """The selected rows of `history`. `model_history` is set if the model has `default_label`."""

    def __init__(self, history: JoinedHistory, model_history: ModelHistory | None, selection: RowSelection) -> None:
        self.history, self._model_history, self._selection = history, model_history, selection
        self._skipped_candidate_count = max(history.row_count - (selection.max_candidate_count or history.row_count), 0)
        match_count = sum(map(len, self._read_matches()))
        self._skipped_match_count = max(match_count - (selection.max_count or match_count), 0)
        # If it is set, older rows would not be selected.
        self.has_reached_limit = match_count >= (selection.max_count or np.inf) or bool(self._skipped_candidate_count)

    def read_chunks(self) -> Iterator[tuple[Predictions, Column]]:
        """Yield the predictions and their labels, oldest first."""
        for rows in _skip_rows(self._read_matches(), self._skipped_match_count):
            yield rows.predictions, rows.label

    def list_warnings(self) -> list[str]:
        """Return the reasons why rows of the range are missing."""
        deletion = None if self.has_reached_limit else self.history.describe_deletion()
        note = self._model_history.describe_default_label() if self._model_history else None
        return [warning for warning in (deletion, note if self._selection.is_labeled else None) if warning]

    def _read_matches(self) -> Iterator[JoinedRows]:
        for rows in _skip_rows(self.history.read_chunks(), self._skipped_candidate_count):
            rows = replace(rows, label=self._resolve_labels(rows))
            masks = [compute_mask(rows) for compute_mask in self._selection.filters]
            yield rows[np.all([rows.label.get_present_mask() == self._selection.is_labeled, *masks], axis=0)]

    def _resolve_labels(self, rows: JoinedRows) -> Column:
        """A label that has arrived is held until its window ends, so its row is neither labeled nor unlabeled."""
        if not (model_history := self._model_history):
            return rows.label
        labels = model_history.state.schema.decode_outcomes(model_history.encode_rows(rows).label)
        return labels if self._selection.is_labeled else labels.fill_missing(rows.label)


def _skip_rows(chunks: Iterator[JoinedRows], row_count: int) -> Iterator[JoinedRows]:
    for rows in chunks:
        if row_count < len(rows):
            yield rows[row_count:]
        row_count = max(row_count - len(rows), 0)


@contextmanager
def open_recent_rows(
    cluster: ClusterClient,
    topics: Topics,
    status: ModelStatus,
    selection: RowSelection,
    now: float,
    report_progress: ProgressCallback,
) -> Iterator[RecentRows]:
    """Read ever longer ranges until one has the rows, so that a busy model's whole retention is not read."""
    model, ranges = status.model, [selection.time_range]
    if selection.max_count or selection.max_candidate_count:
        ranges = _list_search_ranges(BlockScan(cluster, topics.blocks, model), selection.time_range, now)
    open_history: Callable[[TimeRange, ProgressCallback], AbstractContextManager[JoinedHistory | ModelHistory]]
    if status.default_label is None:
        open_history = partial(open_joined_history, cluster, topics, model)
    elif (state := read_model_state(cluster, topics, model)) and state.get_context():
        open_history = partial(open_model_history, cluster, topics, state)
    else:
        raise InputError(f"{model} has default_label, which cannot be applied until a worker has inferred its task.")
    for time_range in ranges:
        with open_history(time_range, report_progress) as history:
            if isinstance(history, JoinedHistory):
                rows = RecentRows(history, None, selection)
            else:
                rows = RecentRows(history.joined, history, selection)
            if rows.has_reached_limit or time_range == selection.time_range:
                yield rows
                return


def _list_search_ranges(scan: BlockScan, time_range: TimeRange, now: float) -> list[TimeRange]:
    """Return ranges with the same end, the shortest first. The last is `time_range`."""
    start_times = [min(now, time_range.until) - seconds for seconds in reversed(_LOOKBACK_SECONDS)]
    start_times = [start_time for start_time in start_times if start_time > time_range.since]
    last_count, *record_counts = scan.count_records([time_range.since, *start_times])
    ranges = [time_range]
    for start_time, record_count in zip(start_times, record_counts, strict=True):
        if 0 < record_count * _MIN_RECORD_COUNT_RATIO <= last_count:
            ranges.insert(0, TimeRange(start_time, time_range.until))
            last_count = record_count
    return ranges
