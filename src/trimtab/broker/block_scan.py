"""Read a model's predictions and labels from the block topic, as its monitor took them. Times are epoch seconds."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from math import inf
from typing import Any

from msgspec.structs import replace

from trimtab.broker.cluster import ClusterClient, TopicReader
from trimtab.protocol.blocks import Block, Predictions, decode_block
from trimtab.status import Totals
from trimtab.streams.applied_offsets import AppliedOffsets
from trimtab.streams.coalescing import coalesce_blocks
from trimtab.streams.join.request_join import RequestJoin

type ProgressCallback = Callable[[int, int], None]  # It takes the completed and the total count.

# Reading begins this long before the range, in Kafka's time, since an event's clock may be ahead of Kafka's.
_SEEK_MARGIN_SECONDS = 3_600.0
_MAX_BATCH_BYTES = 4_000_000
_MAX_BATCH_BLOCK_COUNT = 1_000
_MAX_PENDING_MESSAGE_COUNT = 100_000  # Of requests, and of responses, that wait for their counterpart.


def decode_model_block(record: Any, model: str) -> Block | None:
    """Return None for another model's record, and for an invalid one, which a worker has made a dead letter."""
    if record.key == model.encode():
        with suppress(ValueError):
            return decode_block(record.value or b"")
    return None


class BlockScan:
    """One pass over a model's partition, up to the end offset that it has when the pass begins."""

    def __init__(self, cluster: ClusterClient, topic: str, model: str) -> None:
        self._cluster, self._topic, self._model = cluster, topic, model
        self.seek_time: float | None = None  # The Kafka timestamp at which the pass began, if it skipped records.
        self.deleted_before: float | None = None  # Kafka has deleted events up to this time, which were to be read.

    def read_blocks(self, since: float, report_progress: ProgressCallback) -> Iterator[Block]:
        """Yield large blocks with every retained event from `since` on, and some earlier ones.

        Requests are joined with their responses. A source record that was decoded twice occurs once.
        """
        request_join = RequestJoin()
        with self._cluster.open_reader([self._topic], self._model) as reader:
            self._seek_to_range(reader, since)
            for batch in self._read_batches(self._read_records(reader, report_progress)):
                for block in coalesce_blocks(batch):
                    yield request_join.join_block(block, Totals(), _MAX_PENDING_MESSAGE_COUNT)
        yield Block(1, self._model, request_join.advance_time(inf, Totals()))

    def count_records(self, start_times: Iterable[float]) -> list[int]:
        """Return about how many records of the partition `read_blocks` reads for each value of `since`."""
        record_counts = []
        with self._cluster.open_reader([self._topic], self._model) as reader:
            for since in start_times:
                reader.seek_to_time(since - _SEEK_MARGIN_SECONDS)
                record_counts.append(sum(map(len, reader.get_unread_offsets())))
        return record_counts

    def _decode_predictions(self, record: Any) -> Predictions | None:
        block = decode_model_block(record, self._model)
        return (block.predictions or block.responses) if block else None

    def _seek_to_range(self, reader: TopicReader, since: float) -> None:
        """Stay at the beginning if the events' clock is far ahead of Kafka's, as that of a simulation may be."""
        seek_time = since - _SEEK_MARGIN_SECONDS
        if seek_time <= 0 or not reader.seek_to_time(seek_time):
            return
        clock_leads = (
            float(rows.time.max()) - record.timestamp / 1e3
            for record in reader.read_to_end()
            if (rows := self._decode_predictions(record))
        )
        if next(clock_leads, inf) < _SEEK_MARGIN_SECONDS:
            self.seek_time = seek_time
        reader.seek_to_time(self.seek_time or 0.0)

    def _read_records(self, reader: TopicReader, report_progress: ProgressCallback) -> Iterator[Any]:
        """Also set `deleted_before`, from the first record and the first prediction after a gap in the offsets."""
        [offsets] = reader.get_unread_offsets()
        next_offset = offsets.start if self.seek_time else 0
        awaits_prediction = False
        for record in reader.read_to_end():
            if record.offset > next_offset:
                self.deleted_before, awaits_prediction = record.timestamp / 1e3, True
            if awaits_prediction and (rows := self._decode_predictions(record)):
                # The events of a backlog are older than their record.
                self.deleted_before, awaits_prediction = min(self.deleted_before or inf, float(rows.time.min())), False
            next_offset = record.offset + 1
            report_progress(min(next_offset - offsets.start, len(offsets)), len(offsets))
            yield record
        if not offsets and offsets.stop:
            self.deleted_before = inf

    def _read_batches(self, records: Iterable[Any]) -> Iterator[list[Block]]:
        applied_offsets = AppliedOffsets()
        batch: list[Block] = []
        byte_count = 0
        for record in records:
            if not (block := decode_model_block(record, self._model)):
                continue
            for topic, topic_id in block.get_topic_ids().items():
                applied_offsets.register_topic_id(topic, topic_id)
            batch.append(applied_offsets.remove_duplicates(replace(block, fallbacks=None, notes=None, skipped=[])))
            byte_count += len(record.value)
            if byte_count >= _MAX_BATCH_BYTES or len(batch) >= _MAX_BATCH_BLOCK_COUNT:
                yield batch
                batch, byte_count = [], 0
        yield batch
