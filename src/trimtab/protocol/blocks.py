"""Telemetry as columnar blocks, which guards and decoders send and monitors read.

In every table, `ids` holds request ids as byte strings, and `time` holds Unix timestamps in seconds.
"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self, override

import msgspec
import numpy as np
from msgspec.structs import astuple, replace

from trimtab.columnar.column import Column
from trimtab.columnar.sparse import SparseColumns
from trimtab.columnar.table import Array, Table, decode_msgpack, encode_msgpack
from trimtab.protocol.policy import PolicyBundle
from trimtab.protocol.problems import ProblemReport
from trimtab.protocol.silences import Silence
from trimtab.protocol.topics import validate_model_name
from trimtab.protocol.verdict import Reason

MAX_MESSAGE_BYTES = 900_000  # By default, a broker rejects a message above 1 MB.
MAX_ID_BYTES = 256
MAX_FEATURE_COUNT = 2_048
MAX_CLASS_COUNT = 1_000
MAX_CONTEXT_BYTES = 64_000
NO_REASON_CODE = 255
NO_GUARD_POLICY_VERSION = -1  # The policy version of a verdict that a service computed without a guard.
CLASS_SEPARATOR = "\x1f"
TIMESTAMPED_TABLES = ("requests", "responses", "predictions", "labels")  # The fields of Block that are ordered by time.
_MAX_SKIPPED_RECORDS_PER_MESSAGE = 20_000
_MAX_TIMESTAMP_MAGNITUDE = 2.6e11  # In seconds. It is beyond the years 1 to 9999, which a monitor takes as valid.

type Partition = tuple[str, int]  # A topic's name and a partition number.


class ServedVerdicts(Table):
    """The verdicts that a service used, as opposed to those that a worker computes in shadow mode."""

    reason: Array  # A value of REASON_CODES, or NO_REASON_CODE if the row had no verdict.
    lower: Array
    upper: Array
    classes: Column  # Each class name is preceded by CLASS_SEPARATOR. A separator alone is the empty set.
    policy_version: Array

    @classmethod
    @override
    def create_empty(cls, row_count: int) -> Self:
        missing = np.full(row_count, np.nan)
        return cls(
            reason=np.full(row_count, NO_REASON_CODE, np.uint8),
            lower=missing,
            upper=missing,
            classes=Column(missing),
            policy_version=np.full(row_count, NO_GUARD_POLICY_VERSION),
        )

    def clear_unknown_reasons(self) -> None:
        """Treat a reason code of a later release as no verdict, so that the worker computes its own for that row."""
        if self.reason.dtype != np.uint8:
            raise ValueError(f"reason codes must be uint8, got {self.reason.dtype}")
        self.reason = np.where(self.reason < len(Reason), self.reason, NO_REASON_CODE)

    def get_guard_mask(self) -> Array:
        """Return, for each row, whether a guard gave its verdict. Other services report only whether they accepted."""
        return np.asarray((self.reason != NO_REASON_CODE) & (self.policy_version != NO_GUARD_POLICY_VERSION))


class Origin(Table):
    """The record in a user's topic that each row came from, so that a record that is read twice is applied once."""

    partition: Array
    offset: Array
    row: Array  # The row's index within its record.
    kafka_timestamp: Array = msgspec.field(name="stamp")  # Distinguishes a recreated topic's offsets from duplicates.
    topic: Array  # An index into `topics`.
    topics: tuple[str, ...]  # The same for all of a model's rows.
    topic_ids: tuple[str, ...] = ()  # Kafka's id of each of `topics`. An unknown id is empty or absent.

    def get_topic_ids(self) -> dict[str, str]:
        return {topic: topic_id for topic, topic_id in zip(self.topics, self.topic_ids, strict=False) if topic_id}

    def group_by_partition(self) -> dict[Partition, Array]:
        """Return the indices of each partition's rows, in ascending order."""
        partition_keys = self.topic.astype(np.int64) << 32 | self.partition
        order = partition_keys.argsort(kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(partition_keys[order])) + 1) if len(order) else []
        return {(self.topics[self.topic[indices[0]]], int(self.partition[indices[0]])): indices for indices in groups}


class PairKeys(Table):
    """The keys by which requests are joined with responses, for a server that does not log both under the row's id."""

    key: Array  # The hash of the server's id. 0 means the hash of the row's id.

    @classmethod
    @override
    def create_empty(cls, row_count: int) -> Self:
        return cls(np.zeros(row_count, np.uint64))


class Predictions(Table):
    """A model's inputs and outputs, one row for each request."""

    ids: Array
    time: Array
    prediction: Column
    features: dict[str, Column]
    probabilities: dict[str, Column] = msgspec.field(default_factory=dict)  # By class name.
    uncertainty: Column | None = None  # As the service reported it.
    version: Column | None = None  # The model version.
    decision: Column | None = None
    attributions: dict[str, Column] = msgspec.field(default_factory=dict)  # By feature name.
    context: Column | None = None  # JSON texts, which only `explain` reads.
    served: ServedVerdicts | None = None
    origin: Origin | None = None
    has_kafka_time: Column | None = None  # It has a value where the event states no time, so that `time` is Kafka's.
    sparse_features: SparseColumns | None = None  # Further features, which few rows have. See `expand_features`.
    pair_keys: PairKeys | None = None  # Only in `Block.requests` and `Block.responses`.


class Labels(Table):
    ids: Array
    time: Array
    label: Column
    origin: Origin | None = None


class Fallbacks(Table):
    """The answers that a fallback gave for rejected requests, and what each cost."""

    ids: Array
    answer: Column
    cost: Array
    time: Column | None = None  # The time of the prediction, where it is known.


class Notes(Table):
    """Annotations that a service adds to a request after serving it. Only `explain` reads them."""

    ids: Array
    time: Array
    text: Column  # JSON.


class SkippedRecords(Table):
    """Records in a user's topic that produced no row."""

    tombstone: Array  # False for a record that went to the dead-letter topic.
    origin: Origin


class StartOffset(msgspec.Struct, frozen=True):
    """Where a decoder began to read a partition of a user's topic, for which the group had no committed offset."""

    topic: str
    topic_id: str
    partition: int
    offset: Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class Command(msgspec.Struct):
    """An operator's command. It is sent with the model's telemetry, so it is applied once and in order."""

    action: str  # Such as pin, accept_inputs or silence. A later release may send ones that this one lacks.
    id: str
    version: str | None = None
    rollback: PolicyBundle | None = None
    silences: list[Silence] = []  # For silence.
    kinds: list[str] = []  # For end_silences. If it is empty, all silences end.


class Block(msgspec.Struct, omit_defaults=True):
    """A batch of one model's events."""

    format: Literal[1]
    model: str
    predictions: Predictions | None = None
    labels: Labels | None = None
    fallbacks: Fallbacks | None = None
    skipped: list[SkippedRecords] = []
    dropped: int = 0  # The number of events that the sending guard has dropped since its previous block.
    command: Command | None = None
    # For a server that logs requests and responses as separate events. They are joined by id into predictions.
    requests: Predictions | None = None
    responses: Predictions | None = None
    notes: Notes | None = None
    problems: list[ProblemReport] = []
    start_offsets: list[StartOffset] = []

    def get_tables(self, names: tuple[str, ...] = (*TIMESTAMPED_TABLES, "fallbacks", "notes")) -> dict[str, Any]:
        """Return those of the named fields that are not None, in the order of `names`."""
        return {name: table for name in names if (table := getattr(self, name)) is not None}

    def list_origins(self) -> list[Origin]:
        tables = *self.get_tables(TIMESTAMPED_TABLES).values(), *self.skipped
        return [table.origin for table in tables if table.origin is not None]

    def get_topic_ids(self) -> dict[str, str]:
        """Return Kafka's id of each source topic that has a known one."""
        topic_ids = {start.topic: start.topic_id for start in self.start_offsets if start.topic_id}
        for origin in self.list_origins():
            topic_ids |= origin.get_topic_ids()
        return topic_ids

    def count_events(self) -> int:
        return sum(map(len, self.get_tables().values()))


def decode_block(message: bytes) -> Block:
    """Decode and validate one Kafka message. Raises ValueError if it is not a valid block."""
    try:
        block = decode_msgpack(message, Block)
        validate_model_name(block.model)
        for table in (*block.get_tables().values(), *block.skipped):
            _validate_columns(table, len(table))
        for name, table in block.get_tables((*TIMESTAMPED_TABLES, "notes")).items():
            if table:
                _validate_ids_and_times(name, table.ids, table.time)
            if isinstance(table, Predictions) and table.served is not None:
                table.served.clear_unknown_reasons()
    except (TypeError, RecursionError) as error:
        raise ValueError(error) from error
    return block


def _validate_ids_and_times(table_name: str, ids: Array, timestamps: Array) -> None:
    if ids.dtype.kind != "S":
        raise ValueError(f"`{table_name}.ids` must be byte strings, got {ids.dtype}")
    is_in_range = np.abs(timestamps) <= _MAX_TIMESTAMP_MAGNITUDE
    if not is_in_range.all():
        raise ValueError(f"`{table_name}.time` must be Unix time in seconds, got {timestamps[~is_in_range][0]}")


def _validate_columns(table: Table | dict[str, Column], row_count: int) -> None:
    """Check recursively that every array has `row_count` entries, and that every code and index is in range."""
    for value in table.values() if isinstance(table, dict) else astuple(table):
        # This runs for every block, however small, and most columns are numeric. Those skip the recursive call.
        if type(value) is Column and value.codes is None:
            value = value.numbers
        if isinstance(value, np.ndarray):
            if value.shape != (row_count,):
                raise ValueError(f"each column of a table must have shape ({row_count},), got {value.shape}")
        elif type(value) is SparseColumns:
            _validate_sparse_columns(value, row_count)
        elif value is not None and isinstance(value, (dict, Table)):
            _validate_columns(value, row_count)
    if type(table) is Column and not (
        table.codes is None or ((table.codes >= -1) & (table.codes < len(table.categories))).all()
    ):
        raise ValueError(f"a column's `codes` must be -1 or an index into its {len(table.categories)} categories")
    if type(table) is Origin and not (table.topic.dtype.kind == "u" and (table.topic < len(table.topics)).all()):
        raise ValueError(f"`origin.topic` must be an unsigned index into its {len(table.topics)} topics")


def _validate_sparse_columns(columns: SparseColumns, row_count: int) -> None:
    counts, entry_count, name_codes = columns.entry_counts, len(columns.names), columns.names.codes
    _validate_columns({"names": columns.names, "values": columns.values}, entry_count)
    has_valid_counts = counts.shape == (row_count,) and counts.dtype.kind == "i" and (counts >= 0).all()
    if not has_valid_counts or counts.sum(dtype=float) != entry_count:
        raise ValueError(f"`entry_counts` must have {row_count} counts, whose sum is {entry_count}")
    if entry_count and (name_codes is None or (name_codes < 0).any()):
        raise ValueError("each entry of `sparse_features` must have a name")


def encode_block(block: Block) -> Iterator[bytes]:
    """Yield the block as Kafka messages, split as needed to fit MAX_MESSAGE_BYTES."""
    message = encode_msgpack(block := _replace_undecodable_times(block))
    if len(message) <= MAX_MESSAGE_BYTES:
        yield message
        return
    for skipped in block.skipped:
        for start in range(0, len(skipped), _MAX_SKIPPED_RECORDS_PER_MESSAGE):
            chunk = skipped[start : start + _MAX_SKIPPED_RECORDS_PER_MESSAGE]
            yield encode_msgpack(Block(1, block.model, skipped=[chunk]))
    block = replace(block, skipped=[])
    event_count = block.count_events()
    if event_count > 1:
        for chunk_block in _split_block(block, min(event_count, len(message) // MAX_MESSAGE_BYTES + 1)):
            yield from encode_block(chunk_block)
        return
    message = encode_msgpack(block)
    yield message if len(message) <= MAX_MESSAGE_BYTES else encode_msgpack(_strip_features(block))


def _replace_undecodable_times(block: Block) -> Block:
    """Give each time that `decode_block` would refuse a value that it accepts, and that a monitor counts as suspect.

    A block with no other times is unchanged, so that a clock in the wrong unit gets an error that says so.
    """
    tables = block.get_tables((*TIMESTAMPED_TABLES, "notes"))
    masks = {name: np.abs(table.time) <= _MAX_TIMESTAMP_MAGNITUDE for name, table in tables.items()}
    if all(mask.all() for mask in masks.values()) or not any(mask.any() for mask in masks.values()):
        return block
    times = {name: np.where(masks[name], table.time, _MAX_TIMESTAMP_MAGNITUDE) for name, table in tables.items()}
    return replace(block, **{name: replace(table, time=times[name]) for name, table in tables.items()})


def _strip_features(block: Block) -> Block:
    """Remove the features, attributions and context, so that an oversized row is still counted."""
    stripped_tables = {
        name: replace(table, features={}, sparse_features=None, attributions={}, context=None)
        for name, table in block.get_tables().items()
        if isinstance(table, Predictions)
    }
    return replace(block, **stripped_tables)


def _split_block(block: Block, chunk_count: int) -> Iterator[Block]:
    """Split by time into blocks of equal event count, so that predictions and labels stay interleaved.

    No table is reordered, since offsets must reach the monitor in ascending order. Fallbacks and notes come last.
    The first block carries the fields that are not tables.
    """
    tables, event_count = block.get_tables(), block.count_events()
    watermarks = [np.maximum.accumulate(table.time) for table in block.get_tables(TIMESTAMPED_TABLES).values()]
    ranks = np.argsort(np.argsort(np.concatenate([*watermarks, []]), kind="stable"))
    chunk_indices = np.concatenate([ranks, np.arange(len(ranks), event_count)]) * chunk_count // event_count
    table_boundaries = np.cumsum([len(table) for table in tables.values()])[:-1]
    # Within a table the chunk indices ascend, so each chunk has a slice of its rows.
    chunk_starts = [
        indices.searchsorted(np.arange(chunk_count + 1)).tolist()
        for indices in np.split(chunk_indices, table_boundaries)
    ]
    for chunk_index in range(chunk_count):
        chunk_tables = {
            name: table[starts[chunk_index] : starts[chunk_index + 1]]
            for (name, table), starts in zip(tables.items(), chunk_starts, strict=True)
            if starts[chunk_index] < starts[chunk_index + 1]
        }
        header = replace(block, **dict.fromkeys(tables)) if chunk_index == 0 else Block(1, block.model)
        yield replace(header, **chunk_tables)
