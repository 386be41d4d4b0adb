"""Tables in a temporary file, for joins and sorts whose memory must not grow with their input."""

import os
from collections import defaultdict
from collections.abc import Iterator
from tempfile import TemporaryFile

import numpy as np

from trimtab.columnar.table import Array, Table, decode_msgpack, encode_msgpack


class SpillFile[T: Table]:
    """Tables of one type in numbered buckets. The file has no name, so it cannot outlive the process."""

    def __init__(self, table_type: type[T]) -> None:
        self.table_type = table_type
        self._file = TemporaryFile()  # noqa: SIM115  `close` closes it.
        self._extents: dict[int, list[tuple[int, int]]] = defaultdict(list)  # Offsets and sizes, by bucket.
        self.row_count = self.byte_count = 0

    def close(self) -> None:
        self._file.close()

    def append_table(self, table: T, bucket: int = 0) -> None:
        if len(table):
            offset = self._file.seek(0, os.SEEK_END)
            size = self._file.write(encode_msgpack(table))
            self._extents[bucket].append((offset, size))
            self.row_count, self.byte_count = self.row_count + len(table), self.byte_count + size

    def distribute_rows(self, table: T, buckets: Array) -> None:
        """Append each row to its entry of `buckets`, in order."""
        order = buckets.argsort(kind="stable")
        for indices in np.split(order, np.flatnonzero(np.diff(buckets[order])) + 1) if len(order) else ():
            self.append_table(table[indices], int(buckets[indices[0]]))

    def list_buckets(self) -> list[int]:
        return sorted(self._extents)

    def read_tables(self, bucket: int = 0) -> Iterator[T]:
        """Yield the bucket's tables in order of insertion. Their arrays are read-only."""
        for offset, size in self._extents.get(bucket, ()):
            self._file.seek(offset)
            yield decode_msgpack(self._file.read(size), self.table_type)

    def read_bucket(self, bucket: int) -> T | None:
        tables = list(self.read_tables(bucket))
        return self.table_type.concat(tables) if tables else None
