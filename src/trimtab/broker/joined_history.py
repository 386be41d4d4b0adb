"""Read a model's past predictions with their labels and verdicts, for a time range, in bounded memory.

The events are spilled to temporary files, joined one hash partition of the ids at a time (a Grace hash join), and
distributed to buckets by time.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from math import ceil, inf

import numpy as np
from msgspec.structs import replace

from trimtab.broker.block_scan import BlockScan, ProgressCallback
from trimtab.broker.cluster import ClusterClient
from trimtab.broker.history import ShadowVerdicts, build_verdicts_key
from trimtab.broker.spill import SpillFile
from trimtab.columnar.hashing import hash_ids
from trimtab.columnar.table import Array, decode_msgpack
from trimtab.guard.subscription import PolicySubscription
from trimtab.protocol.blocks import Block
from trimtab.protocol.naming import apply_naming
from trimtab.protocol.policy import FeatureNaming
from trimtab.protocol.topics import Topics, build_record_key
from trimtab.streams.clock import StreamClock, format_timestamp
from trimtab.streams.join.fingerprints import hash_predictions
from trimtab.streams.join.history_join import (
    NO_TAG,
    JoinedRows,
    KeyedLabels,
    KeyedVerdicts,
    NumberedPredictions,
    join_history,
)
from trimtab.streams.time_range import TimeRange

MAX_PARTITION_BYTES = 32_000_000
MAX_CHUNK_BYTES = 8_000_000
_TIME_SAMPLE_STEP = 128  # The chunks' boundaries are chosen from one in this many predictions.
_VERDICT_BATCH_RECORD_COUNT, _VERDICT_BATCH_ROW_COUNT = 1_000, 200_000


class JoinedHistory:
    """The distinct predictions of a time range. `open_joined_history` creates it. Times are epoch seconds."""

    def __init__(self, rows: SpillFile[JoinedRows], time_range: TimeRange, scan: BlockScan) -> None:
        self._rows = rows
        self.time_range = time_range
        self.seek_time = scan.seek_time
        # If it is set, retention has deleted the start of the range. It is infinite if no record is left.
        self.deleted_before = scan.deleted_before if (scan.deleted_before or -inf) > time_range.since else None
        self.last_label_time = -inf  # Of any prediction that was read, also outside the range.

    @property
    def row_count(self) -> int:
        return self._rows.row_count

    def read_chunks(self, newest_first: bool = False) -> Iterator[JoinedRows]:
        """Yield consecutive periods of about MAX_CHUNK_BYTES. The rows of each are in order of time, oldest first."""
        for bucket in self._rows.list_buckets()[:: -1 if newest_first else 1]:
            if rows := self._rows.read_bucket(bucket):
                yield rows[np.lexsort([rows.sequence_number, rows.predictions.time])]

    def describe_deletion(self) -> str | None:
        """Return a sentence for the user if retention has deleted part of the range."""
        if self.deleted_before is None:
            return None
        if self.deleted_before >= self.time_range.until:
            return "Kafka's retention has deleted the block topic's records for all of the requested range."
        time = format_timestamp(self.deleted_before)[:19]
        return (
            f"Kafka's retention has deleted the block topic's records before {time}Z, "
            "so any earlier predictions in the requested range are missing."
        )


@contextmanager
def open_joined_history(
    cluster: ClusterClient,
    topics: Topics,
    model: str,
    time_range: TimeRange,
    report_progress: ProgressCallback = lambda *_: None,
    with_shadow_verdicts: bool = False,
) -> Iterator[JoinedHistory]:
    """Read the predictions whose own time is in `time_range`, with the labels that have arrived by now.

    Positional features get their names, and the features that are now excluded are removed. `report_progress` is called
    with counts of records. Without `with_shadow_verdicts`, no row has one.
    """
    scan = BlockScan(cluster, topics.blocks, model)
    with closing(SpillFile(JoinedRows)) as rows:
        with closing(_SpilledEvents(time_range, _read_naming(cluster, topics, model))) as events:
            for block in scan.read_blocks(time_range.since, report_progress):
                events.add_block(block)
            if with_shadow_verdicts and events.has_unguarded_rows:
                for verdicts in _read_shadow_verdicts(cluster, topics, model, scan.seek_time):
                    events.verdicts.append_table(verdicts)
            history, boundaries = JoinedHistory(rows, time_range, scan), events.compute_chunk_boundaries()
            for joined in events.join_partitions(has_earlier_events=bool(scan.seek_time or scan.deleted_before)):
                history.last_label_time = float(np.fmax.reduce(joined.label_time, initial=history.last_label_time))
                joined = joined[time_range.contains_times(joined.predictions.time)]
                sort_keys = _build_sort_keys(joined.predictions.time, joined.sequence_number)
                rows.distribute_rows(joined, boundaries.searchsorted(sort_keys, "right"))
        yield history


class _SpilledEvents:
    def __init__(self, time_range: TimeRange, naming: FeatureNaming) -> None:
        self._time_range, self._naming = time_range, naming
        self._prediction_clock = StreamClock()
        self._sampled_sort_keys = [np.empty(0, complex)]
        self._predictions = SpillFile(NumberedPredictions)
        self._labels = SpillFile(KeyedLabels)
        self.verdicts = SpillFile(KeyedVerdicts)
        self.has_unguarded_rows = False

    def close(self) -> None:
        for spill_file in (self._predictions, self._labels, self.verdicts):
            spill_file.close()

    def add_block(self, block: Block) -> None:
        if block.labels:
            labels = KeyedLabels(hash_ids(block.labels.ids), block.labels.time, block.labels.label)
            self._labels.append_table(labels[labels.label.get_present_mask()])
        if not block.predictions:
            return
        apply_naming(named := replace(block.predictions, origin=None, context=None), self._naming)
        predictions = hash_predictions(named)
        predictions.time = self._prediction_clock.add_timestamps(predictions.time)
        sequence_numbers = self._predictions.row_count + np.arange(len(predictions))
        if (is_in_range := self._time_range.contains_times(predictions.time)).any():
            is_sampled = is_in_range & (sequence_numbers % _TIME_SAMPLE_STEP == 0)
            self._sampled_sort_keys.append(_build_sort_keys(predictions.time, sequence_numbers)[is_sampled])
            self.has_unguarded_rows |= predictions.served is None or not predictions.served.get_guard_mask().all()
        else:  # They are kept only so that their labels join no other prediction.
            predictions = replace(predictions, features={}, sparse_features=None, attributions={}, probabilities={})
        self._predictions.append_table(NumberedPredictions(predictions.key, sequence_numbers, predictions))

    def compute_chunk_boundaries(self) -> Array:
        sort_keys = np.sort(np.concatenate(self._sampled_sort_keys))
        step = max(len(sort_keys) * MAX_CHUNK_BYTES // max(self._predictions.byte_count, 1), 1)
        return sort_keys[step::step]

    def join_partitions(self, has_earlier_events: bool) -> Iterator[JoinedRows]:
        byte_count = self._predictions.byte_count + self._labels.byte_count + self.verdicts.byte_count
        if (partition_count := ceil(byte_count / MAX_PARTITION_BYTES)) > 1:
            self._predictions = _partition_by_key(self._predictions, partition_count)
            self._labels = _partition_by_key(self._labels, partition_count)
            self.verdicts = _partition_by_key(self.verdicts, partition_count)
        for index in range(partition_count):
            if predictions := self._predictions.read_bucket(index):
                labels, verdicts = self._labels.read_bucket(index), self.verdicts.read_bucket(index)
                yield join_history(predictions, labels, verdicts, has_earlier_events)


def _partition_by_key[T: (NumberedPredictions, KeyedLabels, KeyedVerdicts)](
    source: SpillFile[T], partition_count: int
) -> SpillFile[T]:
    """Return a new file with a bucket for each partition, and close `source`."""
    with closing(source), ExitStack() as cleanup_on_error:
        partitions = cleanup_on_error.enter_context(closing(SpillFile(source.table_type)))
        for table in source.read_tables():
            partitions.distribute_rows(table, table.key % partition_count)
        cleanup_on_error.pop_all()
        return partitions


def _build_sort_keys(times: Array, sequence_numbers: Array) -> Array:
    """Return complex numbers, which numpy orders by time and then by sequence number."""
    return np.asarray(times + 1j * sequence_numbers)


def _read_naming(cluster: ClusterClient, topics: Topics, model: str) -> FeatureNaming:
    subscription, key = PolicySubscription(model, ""), build_record_key(model, "naming")
    with cluster.open_reader([topics.policies], model) as reader:
        subscription.read_records((record.key, record.value) for record in reader.read_to_end() if record.key == key)
    return subscription.naming


def _read_shadow_verdicts(
    cluster: ClusterClient, topics: Topics, model: str, seek_time: float | None
) -> Iterator[KeyedVerdicts]:
    batch: list[KeyedVerdicts] = []
    record_key, row_count = build_verdicts_key(model), 0
    with cluster.open_reader([topics.history], model) as reader:
        if seek_time:
            reader.seek_to_time(seek_time)
        for record in reader.read_to_end():
            if record.key != record_key:
                continue
            verdicts = decode_msgpack(record.value, ShadowVerdicts)
            tags = np.full(len(verdicts.keys), NO_TAG) if verdicts.tags is None else verdicts.tags
            policy_versions = np.array(verdicts.policy_versions, np.int64)[verdicts.policy_indices]
            batch.append(KeyedVerdicts(verdicts.keys, tags.astype(np.int32), verdicts.reasons, policy_versions))
            row_count += len(tags)
            if len(batch) >= _VERDICT_BATCH_RECORD_COUNT or row_count >= _VERDICT_BATCH_ROW_COUNT:
                yield KeyedVerdicts.concat(batch)
                batch, row_count = [], 0
    if batch:
        yield KeyedVerdicts.concat(batch)
