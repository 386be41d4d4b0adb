"""Read a JSON or Parquet file as a dump of a topic's records."""

from collections.abc import Collection, Generator
from pathlib import Path

import msgspec
from duckdb import DuckDBPyConnection

from trimtab.errors import InputError
from trimtab.files.readers import read_json_rows
from trimtab.protocol.blocks import TIMESTAMPED_TABLES, Block
from trimtab.streams.decoding.bindings import NO_TOPIC
from trimtab.streams.decoding.decoders import DecodeResult, ModelDecoder
from trimtab.streams.decoding.documents import DocumentBatch, parse_documents
from trimtab.streams.decoding.paths import FieldPath

_NO_TIMESTAMP_MILLISECONDS = -1


class _FileRecord(msgspec.Struct, gc=False):
    """One line or row of a file, with the attributes of a Kafka record."""

    offset: int  # The row number, from 1.
    value: bytes
    partition: int = 0
    timestamp: int = _NO_TIMESTAMP_MILLISECONDS
    key: None = None
    headers: tuple[()] = ()


class RecordReader:
    """Decodes each row as a Kafka record. If no row has a timestamp, its number is its time in seconds."""

    def __init__(self, decoder: ModelDecoder, flagged_fields: Collection[str]) -> None:
        """`flagged_fields` are those that a flag names, so that the file must have them."""
        self._decoder, self._flagged_fields = decoder, flagged_fields
        self.has_timestamps = False  # Known after the first block.

    def read_blocks(self, database: DuckDBPyConnection, path: Path) -> Generator[Block]:
        """Raises InputError for a row that would be a dead letter.

        Yields nothing if the file should be read as a table, which is faster and accepts more number and date formats.
        """
        row_count, first_row_number = 0, 0
        for lines in read_json_rows(database, path):
            records = [_FileRecord(row_number, line) for row_number, line in enumerate(lines, row_count + 1)]
            documents, unreadable_records = parse_documents(NO_TOPIC, records, self._format_name, None)
            decoded = self._decoder.decode_documents(documents, unreadable_records)
            if not row_count and self._is_table(documents, decoded):
                return
            errors = [(record.offset, str(cause)) for record, cause in decoded.skipped_records if cause]
            tables = decoded.block.get_tables(TIMESTAMPED_TABLES).values()
            if tables and not first_row_number:
                first_row_number = min(table.origin.offset[0] for table in tables)
                self.has_timestamps = any((table.time != _NO_TIMESTAMP_MILLISECONDS / 1e3).any() for table in tables)
            for table in tables:
                lacks_timestamp = table.time == _NO_TIMESTAMP_MILLISECONDS / 1e3
                if self.has_timestamps and lacks_timestamp.any():
                    errors.append((table.origin.offset[lacks_timestamp][0], "it has no timestamp"))
                elif not self.has_timestamps:
                    errors += [] if lacks_timestamp.all() else [(first_row_number, "it has no timestamp")]
                    table.time = table.origin.offset.astype(float)
            if errors:
                row_number, message = min(errors)
                raise InputError(f"{path}: row {row_number}: {message}.")
            row_count += len(lines)
            yield decoded.block

    @property
    def _format_name(self) -> str:
        return self._decoder.bindings[0].format_name

    def _is_table(self, documents: DocumentBatch, decoded: DecodeResult) -> bool:
        """Judge by the first batch. The table reader also explains a mapping that fits no row."""
        bindings = self._decoder.bindings
        is_mapping_flat = self._format_name == "json" and all(
            path.is_flat for binding in bindings for path in binding.iter_paths()
        )
        has_nested_fields = any(
            type(body) is dict and {"features", "probabilities"} & body.keys() for body in documents.bodies
        )
        id_path = bindings[0].fields["id"]
        ids = documents.extract_column(id_path) if isinstance(id_path, FieldPath) else None
        if any(type(value) is int and value.bit_length() > 64 for value in ids or ()):
            return False  # DuckDB would round them.
        if decoded.block.predictions and decoded.block.predictions.sparse_features:
            return False  # A table would have a column for every feature name.
        flagged_paths = [
            path
            for binding in bindings
            for name, field in binding.fields.items()
            if name in self._flagged_fields
            for path in (field.values() if isinstance(field, dict) else [field])
        ]
        return (
            (is_mapping_flat and (not has_nested_fields or "probabilities" in self._flagged_fields))
            or bool(decoded.skipped_records and not decoded.block.get_tables())
            or any(documents.extract_column(path) is None for path in flagged_paths)
        )
