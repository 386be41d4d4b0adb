"""Deduplicate rows by their position in a user's topic, so that decoding a record twice changes nothing."""

from collections.abc import Iterator

import msgspec
import numpy as np
from msgspec.structs import replace

from trimtab.columnar.table import Array
from trimtab.protocol.blocks import TIMESTAMPED_TABLES, Block, Origin, Partition

_MAX_LOG_COUNT = 4  # For each topic. A former owner's late blocks can still come from a deleted topic.


class AppliedOffsets(msgspec.Struct):
    """How far each source partition has been applied. The first two dicts are keyed by "stream/log/partition".

    A log is one incarnation of a topic. The first has the topic's name, and each later one has "name#id".
    """

    offsets: dict[str, tuple[int, int]] = {}  # The last offset, and the highest Kafka timestamp up to it.
    row_indices: dict[str, int] = {}  # The last row of that record, since its rows may be split between blocks.
    log_names: dict[str, dict[str, str]] = {}  # By topic, and then by topic id, oldest first.

    def register_topic_id(self, topic: str, topic_id: str) -> bool:
        """Return whether `topic_id` is new and follows another id, which means that the topic was recreated."""
        log_names = self.log_names.setdefault(topic, {})
        if topic_id in log_names:
            return False
        log_names[topic_id] = f"{topic}#{topic_id}" if log_names else topic
        if len(log_names) > _MAX_LOG_COUNT:
            oldest_log_name = log_names.pop(next(iter(log_names)))
            for key in [key for key in self.offsets if key.split("/")[1] == oldest_log_name]:
                del self.offsets[key]
                self.row_indices.pop(key, None)
        return len(log_names) > 1

    def _get_log_name(self, topic: str, topic_id: str) -> str:
        """Rows with no id, as from a worker of an earlier release, belong to the newest log."""
        log_names = self.log_names.get(topic, {})
        return log_names.get(topic_id) or next(reversed(log_names.values()), topic)

    def get_next_offset(self, topic: str, topic_id: str, partition_index: int) -> int | None:
        """Return the offset after the last applied record, or None if the model's reading had not begun."""
        log_name = self._get_log_name(topic, topic_id)
        suffix = f"/{log_name}/{partition_index}"
        next_offsets = [offset + 1 for key, (offset, _) in self.offsets.items() if key.endswith(suffix)]
        return max(next_offsets, default=None if log_name == topic else 0)

    def remove_duplicates(self, block: Block) -> Block:
        """Return `block` without the rows that were applied before, and mark the others as applied.

        Register the block's topic ids first.
        """
        tables = {}
        for name in TIMESTAMPED_TABLES:
            # A change of mapping can turn responses into predictions, which must not count them again.
            stream = "predictions" if name == "responses" else name
            table = getattr(block, name)
            if table and table.origin and not (is_new := self._mark_applied(stream, table.origin)).all():
                tables[name] = table[is_new]
        skipped = [table[self._mark_applied("skipped", table.origin)] for table in block.skipped]
        return replace(block, skipped=skipped, **tables)

    def _mark_applied(self, stream: str, origin: Origin) -> Array:
        """Advance past the rows of `origin`, and return which of them were new."""
        is_new, topic_ids = np.ones(len(origin), bool), origin.get_topic_ids()
        for (topic, partition), indices in _split_sequential_reads(origin):
            log_name = self._get_log_name(topic, topic_ids.get(topic, ""))
            key, offsets = f"{stream}/{log_name}/{partition}", origin.offset[indices]
            last_offset, max_timestamp = self.offsets.get(key, (-1, -1))
            is_later_row = (offsets == last_offset) & (origin.row[indices] > self.row_indices.get(key, 0))
            # An old offset with a timestamp above all earlier ones means that the log was truncated, or was recreated
            # on a broker without topic ids.
            timestamps = origin.kafka_timestamp[indices]
            is_beyond = (offsets > last_offset) | is_later_row | (timestamps > max_timestamp)
            is_new[indices] = np.logical_or.accumulate(is_beyond)
            if is_new[indices[-1]]:
                self.offsets[key] = int(offsets[-1]), max(max_timestamp, int(timestamps.max()))
                self.row_indices[key] = int(origin.row[indices[-1]])
        return is_new


def _split_sequential_reads(origin: Origin) -> Iterator[tuple[Partition, Array]]:
    """Yield the row indices of each run of rising offsets. A consumer can seek back while its decoder buffers rows."""
    for partition, indices in origin.group_by_partition().items():
        offset_steps, rows = np.diff(origin.offset[indices]), origin.row[indices]
        is_rewind = (offset_steps < 0) | ((offset_steps == 0) & (rows[1:] <= rows[:-1]))
        for run_indices in np.split(indices, is_rewind.nonzero()[0] + 1):
            yield partition, run_indices
