"""Sort events by time with an external distribution sort. Only the timestamps stay in memory."""

import os
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from trimtab.columnar.hashing import hash_ids
from trimtab.columnar.table import Array, decode_msgpack, encode_msgpack
from trimtab.protocol.blocks import TIMESTAMPED_TABLES, Block, Fallbacks, Labels, Predictions, SkippedRecords
from trimtab.replay.source import ReplayBatch
from trimtab.status import Totals
from trimtab.streams.join.request_join import RequestJoin

_EVENTS_PER_BLOCK = 20_000


class _Extent(NamedTuple):
    """The location of one encoded block in the spill file."""

    offset: int
    byte_count: int


class _SpilledTable(NamedTuple):
    name: str  # One of TIMESTAMPED_TABLES, or "fallbacks".
    extent: _Extent
    timestamps: Array


class ExternalSorter:
    """Writes blocks to `spill_file`, and reads their events back in time order.

    Rows with equal timestamps keep their insertion order. If that order is not reproducible, as between Kafka
    partitions, set `break_ties_by_id`.
    """

    def __init__(self, model: str, spill_file: IO[bytes], break_ties_by_id: bool = False) -> None:
        self._model, self._spill_file, self._break_ties_by_id = model, spill_file, break_ties_by_id
        self._spilled_tables: list[_SpilledTable] = []
        self._untimed_extents: list[_Extent] = []  # Skipped records, which have no timestamps.

    def add_block(self, block: Block) -> None:
        for name, table in block.get_tables(TIMESTAMPED_TABLES).items():
            extent = self._write_table(name, replace(table, origin=None))
            self._spilled_tables.append(_SpilledTable(name, extent, table.time.copy()))
        if block.fallbacks and block.fallbacks.time:
            extent = self._write_table("fallbacks", block.fallbacks)
            self._spilled_tables.append(_SpilledTable("fallbacks", extent, block.fallbacks.time.numbers.copy()))
        if block.skipped:
            self._untimed_extents.append(self._write_table("skipped", block.skipped))

    def read_tables(self, *table_names: str) -> Iterator[Any]:
        """Return the tables with these names that have been added so far, in that order. Each is read lazily."""
        spilled_tables = [table for table in self._spilled_tables if table.name in table_names]
        return (getattr(self._read_block(table.extent), table.name) for table in spilled_tables)

    def pop_tables(self, table_name: str) -> Iterator[Any]:
        """Like `read_tables`, but also remove them."""
        tables = self.read_tables(table_name)
        self._spilled_tables = [table for table in self._spilled_tables if table.name != table_name]
        return tables

    def count_rows(self, *table_names: str) -> int:
        return sum(len(table.timestamps) for table in self._spilled_tables if table.name in table_names)

    def read_sorted_blocks(self, max_pending: int) -> Iterator[ReplayBatch]:
        """Yield blocks in time order, with requests joined to responses. At most `max_pending` of each wait."""
        total_count, read_count, end_time = self.count_rows(*TIMESTAMPED_TABLES), 0, None
        skipped_tables = [table for extent in self._untimed_extents for table in self._read_block(extent).skipped]
        skipped = SkippedRecords.concat(skipped_tables) if skipped_tables else None
        if skipped and not total_count:
            yield ReplayBatch(Block(format=1, model=self._model, skipped=[skipped]), read_count, total_count)
        join, has_requests = RequestJoin(), bool(self.count_rows("requests"))
        for extents in self._partition_by_time():
            tables, fallbacks = self._read_bucket(extents)
            previous_count, read_count = read_count, read_count + sum(map(len, tables.values()))
            block = join.join_block(Block(format=1, model=self._model, **tables), Totals(), max_pending)
            block.fallbacks = fallbacks
            if skipped:  # In proportion to the events. All at once, a small share of them would look like an outage.
                start, stop = (len(skipped) * count // total_count for count in (previous_count, read_count))
                block.skipped = [skipped[start:stop]]
            previous_end_time, end_time = end_time, max(float(table.time[-1]) for table in tables.values())
            # A response waits for its request only while one can still arrive.
            expects_requests = has_requests and read_count < total_count
            elapsed_seconds = end_time - (previous_end_time or end_time) if expects_requests else np.inf
            if unmatched_responses := join.advance_time(elapsed_seconds, Totals()):
                block.predictions = self._merge_tables([*filter(None, [block.predictions]), unmatched_responses])
            if not has_requests:
                join = RequestJoin()  # Its clock has reached infinity.
            yield ReplayBatch(block, read_count, total_count)

    def _partition_by_time(self) -> list[list[_Extent]]:
        """Return consecutive time buckets of about _EVENTS_PER_BLOCK events each.

        A table that spans several buckets is split once, so the run time does not depend on how unordered the input is.
        """
        event_tables = [table for table in self._spilled_tables if table.name in TIMESTAMPED_TABLES]
        timestamps = np.concatenate([[], *[table.timestamps for table in event_tables]])
        start_times = np.unique(np.sort(timestamps)[::_EVENTS_PER_BLOCK])
        del timestamps  # It has one entry for every event.
        buckets: list[list[_Extent]] = [[] for _ in start_times]
        for spilled in self._spilled_tables:
            bucket_indices = start_times.searchsorted(spilled.timestamps, "right") - 1
            if bucket_indices.min() == bucket_indices.max():
                buckets[bucket_indices[0]].append(spilled.extent)
                continue
            table = getattr(self._read_block(spilled.extent), spilled.name)
            order = bucket_indices.argsort(kind="stable")
            for row_indices in np.split(order, np.flatnonzero(np.diff(bucket_indices[order])) + 1):
                buckets[bucket_indices[row_indices[0]]].append(self._write_table(spilled.name, table[row_indices]))
        return buckets

    def _read_bucket(self, extents: list[_Extent]) -> tuple[dict[str, Any], Fallbacks | None]:
        """Return one sorted table for each of TIMESTAMPED_TABLES that the bucket has, and its fallbacks."""
        tables_by_block = [self._read_block(extent).get_tables() for extent in extents]
        fallback_tables = [tables["fallbacks"] for tables in tables_by_block if "fallbacks" in tables]
        return {
            name: self._merge_tables(matching_tables)
            for name in TIMESTAMPED_TABLES
            if (matching_tables := [tables[name] for tables in tables_by_block if name in tables])
        }, Fallbacks.concat(fallback_tables) if fallback_tables else None

    def _merge_tables[Timestamped: (Predictions, Labels)](self, tables: list[Timestamped]) -> Timestamped:
        table = tables[0].concat(tables)
        return table[np.lexsort((hash_ids(table.ids), table.time) if self._break_ties_by_id else (table.time,))]

    def _write_table(self, name: str, table: Any) -> _Extent:
        return self._write_block(Block(format=1, model=self._model, **{name: table}))

    def _write_block(self, block: Block) -> _Extent:
        offset = self._spill_file.seek(0, os.SEEK_END)
        return _Extent(offset, self._spill_file.write(encode_msgpack(block)))

    def _read_block(self, extent: _Extent) -> Block:
        self._spill_file.seek(extent.offset)
        return decode_msgpack(self._spill_file.read(extent.byte_count), Block)
