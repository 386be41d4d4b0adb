"""The checkpoint of one partition: a manifest and content-addressed chunks on a compacted topic.

Each key starts with the owner's fencing epoch, so a former owner can neither overwrite nor delete its successor's
records. Two workers that take over at the same time may choose the same epoch, so a chunk's name is a hash of its
writer's id as well as its content. Each model is saved on its own schedule, and only new chunks are written.
Nothing is pickled.
"""

from collections.abc import Callable, Collection, Mapping
from compression import zstd
from contextlib import suppress
from hashlib import sha256
from secrets import token_bytes
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from trimtab.agents.delivery import Message
from trimtab.agents.migrations import CHECKPOINT_FORMAT, migrate_checkpoint
from trimtab.agents.quarantine import ModelFailure, create_placeholder_state, merge_placeholder_state
from trimtab.columnar.table import Array, decode_array, encode_array
from trimtab.errors import BrokerError
from trimtab.monitor.state import MonitorState
from trimtab.settings import Settings
from trimtab.streams.applied_offsets import AppliedOffsets

_MAX_CHUNK_BYTES = 512_000
_MIN_CHUNKED_ARRAY_BYTES = 8_000  # A smaller array is stored inline, in its model's record.
_MIN_REWRITE_DISTANCE_BYTES = 2_000_000
_MANIFEST_NAME = "manifest"
_COMPRESSION_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}

type Chunk = bytes | memoryview
type CheckpointRecord = tuple[bytes, bytes | None]  # A key and a value. None is a tombstone.


class ModelCheckpoint(msgspec.Struct):
    """One model's state, with the offsets that it includes."""

    state: MonitorState
    applied_offsets: AppliedOffsets  # Of the source topics.
    offset: int = 0  # Of the block topic. The state includes the blocks before it. It may exceed `Manifest.offset`.
    failure: ModelFailure | None = None  # Set if the model is set aside. `state` is then a placeholder.


class CheckpointLocation(msgspec.Struct, frozen=True):
    """Where one model's checkpoint is stored."""

    epoch: int
    format: int
    root_chunk_names: list[str]


class _ManifestHeader(msgspec.Struct):
    """The one field that the manifests of all formats share."""

    format: int


class Manifest(msgspec.Struct):
    """The root record of a checkpoint. A checkpoint is complete once its manifest is written."""

    format: int
    offset: int  # The first offset of the block topic that some model's checkpoint does not include.
    models: dict[str, list[str]]  # The names of each model's root chunks.
    unsent: list[Message]  # Alerts, incidents and retrain triggers that the state has raised, not yet delivered.
    topic_id: str = ""  # Kafka's id of the block topic, to which the offsets refer. It is empty if it is unknown.
    epoch: int = 0
    retained: dict[str, CheckpointLocation] = {}  # The last checkpoint of each model that is set aside.

    def get_location(self, model: str) -> CheckpointLocation:
        return CheckpointLocation(self.epoch, self.format, self.models[model])


class RestoredPartition(NamedTuple):
    """A partition's latest complete checkpoint. `highest_epoch` also counts epochs that have no manifest yet."""

    highest_epoch: int
    manifest: Manifest
    checkpoints: dict[str, ModelCheckpoint]


def encode_checkpoint(checkpoint: ModelCheckpoint, chunks: dict[str, Chunk], writer_id: bytes = b"") -> list[str]:
    """Add the model's chunks to `chunks`, by name. Returns the names of the root chunks, which refer to the others.

    A chunk may be a view of an array of the state, so it is valid only until the state changes.
    """

    def store_chunks(data: Chunk) -> list[str]:
        new_chunks = [data[start : start + _MAX_CHUNK_BYTES] for start in range(0, len(data), _MAX_CHUNK_BYTES)]
        chunk_names = [sha256(writer_id + chunk).hexdigest()[:32] for chunk in new_chunks]
        chunks.update(zip(chunk_names, new_chunks, strict=True))
        return chunk_names

    def store_array(array: Array) -> tuple[Any, ...]:
        if array.nbytes < _MIN_CHUNKED_ARRAY_BYTES:
            return encode_array(array)
        data = array.ravel().view(np.uint8).data if array.flags.c_contiguous else array.tobytes()
        return array.dtype.str, array.shape, store_chunks(data)

    return store_chunks(msgspec.msgpack.encode(checkpoint, enc_hook=store_array))


def decode_checkpoint(
    root_chunk_names: list[str], read_chunk: Callable[[str], bytes], stored_format: int = CHECKPOINT_FORMAT
) -> ModelCheckpoint:
    """Invert `encode_checkpoint`, and migrate the result from `stored_format` to the current format."""

    def join_chunks(chunk_names: list[str]) -> bytes:
        return b"".join(map(read_chunk, chunk_names))

    def load_array(array_type: type, encoded_array: Any) -> Array:
        dtype, shape, data = encoded_array
        return decode_array(array_type, (dtype, shape, join_chunks(data) if isinstance(data, list) else data))

    document = migrate_checkpoint(msgspec.msgpack.decode(join_chunks(root_chunk_names)), stored_format)
    document["state"]["settings"] = _select_supported_settings(document["state"]["settings"])
    return msgspec.convert(document, ModelCheckpoint, dec_hook=load_array)


def _select_supported_settings(stored_settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the settings, and values of settings, that only a later release defines.

    The stored settings are only compared with the configuration, which then replaces them.
    """
    supported_settings: dict[str, Any] = {}
    for name, value in stored_settings.items():
        with suppress(msgspec.ValidationError):
            msgspec.convert(supported_settings | {name: value}, Settings)
            supported_settings[name] = value
    return supported_settings


def restore_partition(records: Mapping[bytes, bytes], only_model: str | None = None) -> RestoredPartition:
    """Decode the latest complete checkpoint from `records`, the last value of each key in the partition.

    A new owner deletes all of these records. Its epoch must therefore exceed every epoch among them, even that of a
    writer whose first manifest is still to come.
    """
    epoch_by_key = {key: _parse_epoch(key) for key in records}
    highest_epoch = max(epoch_by_key.values(), default=0)
    complete_epochs = [epoch for key, epoch in epoch_by_key.items() if key == _build_key(epoch, _MANIFEST_NAME)]
    if not complete_epochs:
        return RestoredPartition(highest_epoch, Manifest(CHECKPOINT_FORMAT, offset=0, models={}, unsent=[]), {})
    epoch = max(complete_epochs)
    try:
        manifest = replace(_decode_manifest(records[_build_key(epoch, _MANIFEST_NAME)]), epoch=epoch)
    except msgspec.DecodeError as error:
        raise BrokerError(
            f"the manifest of the checkpoint of epoch {epoch} is corrupt: {error}. "
            "To start again with no saved state, delete the checkpoint topic."
        ) from error
    models = [model for model in manifest.models if only_model in (None, model)]
    checkpoints = {model: _restore_model(records, manifest, model) for model in models}
    return RestoredPartition(highest_epoch, manifest, checkpoints)


def _restore_model(records: Mapping[bytes, bytes], manifest: Manifest, model: str) -> ModelCheckpoint:
    """Return a placeholder if the model's checkpoint cannot be read. If it was set aside, try its retained one."""

    def read_checkpoint(location: CheckpointLocation) -> ModelCheckpoint:
        def read_chunk(name: str) -> bytes:
            return zstd.decompress(records[_build_key(location.epoch, name)])

        return decode_checkpoint(location.root_chunk_names, read_chunk, location.format)

    try:
        checkpoint = read_checkpoint(manifest.get_location(model))
    except Exception as error:  # Damaged data can raise any error in a migration.
        failure = ModelFailure.from_restore_error(error, manifest.epoch)
        return ModelCheckpoint(create_placeholder_state(model, None), AppliedOffsets(), manifest.offset, failure)
    if not checkpoint.failure:
        return checkpoint
    try:  # A model that failed before its first checkpoint has none to retain.
        retained = read_checkpoint(manifest.retained[model]) if model in manifest.retained else checkpoint
    except Exception:
        return checkpoint
    state = merge_placeholder_state(retained.state, checkpoint.state)
    failure = replace(checkpoint.failure, is_resumable=True)
    return replace(retained, state=state, offset=max(retained.offset, checkpoint.offset), failure=failure)


def _decode_manifest(encoded_manifest: bytes) -> Manifest:
    stored_format = msgspec.msgpack.decode(encoded_manifest, type=_ManifestHeader).format
    if stored_format > CHECKPOINT_FORMAT:
        raise BrokerError(
            f"a checkpoint has format {stored_format}, from a later release. This release reads formats up to "
            f"{CHECKPOINT_FORMAT}: upgrade the worker."
        )
    return msgspec.msgpack.decode(encoded_manifest, type=Manifest)


class CheckpointWriter:
    """Builds the records of one owner's incremental checkpoints. Send chunks, then the manifest, then tombstones.

    `obsolete_keys` are those that previous owners wrote, and `restored` is the latest manifest among them. The first
    tombstones delete them, except those of an epoch with a retained checkpoint: a damaged one cannot list its chunks.
    """

    def __init__(
        self, epoch: int, obsolete_keys: list[bytes], topic_id: str = "", restored: Manifest | None = None
    ) -> None:
        self.topic_id = topic_id  # Of the block topic.
        self._epoch = epoch
        self._obsolete_keys = obsolete_keys
        self._writer_id = token_bytes(8)
        self._root_chunk_names: dict[str, list[str]] = {}  # By model.
        self._chunk_sizes: dict[str, dict[str, int]] = {}  # Uncompressed bytes, by model and chunk name.
        self._chunk_positions: dict[str, int] = {}  # The value of `bytes_written` when each live chunk was written.
        self.bytes_written = 0
        # By model: its last checkpoint that is no placeholder, and that checkpoint's chunks if this writer wrote them.
        self._locations = {model: restored.get_location(model) for model in restored.models} if restored else {}
        self._locations |= restored.retained if restored else {}
        self._referenced_chunk_names: dict[str, set[str]] = {}
        self._retained: dict[str, CheckpointLocation] = {}

    def forget_other_models(self, models: Collection[str]) -> bool:
        """Leave every model that is not in `models` out of later manifests. Returns whether there was any."""
        other_models = (self._root_chunk_names.keys() | self._locations.keys()) - set(models)
        for by_model in (
            self._root_chunk_names,
            self._chunk_sizes,
            self._locations,
            self._referenced_chunk_names,
            self._retained,
        ):
            for model in other_models:
                by_model.pop(model, None)
        return bool(other_models)

    def build_chunk_records(self, model: str, checkpoint: ModelCheckpoint) -> list[CheckpointRecord]:
        """Return the model's chunks that are new or due for a rewrite. Send them before the next manifest."""
        chunks: dict[str, Chunk] = {}
        self._root_chunk_names[model] = encode_checkpoint(checkpoint, chunks, self._writer_id)
        self._chunk_sizes[model] = {name: len(data) for name, data in chunks.items()}
        if not checkpoint.failure:
            self._locations[model] = CheckpointLocation(self._epoch, CHECKPOINT_FORMAT, self._root_chunk_names[model])
            self._referenced_chunk_names[model] = set(chunks)
            self._retained.pop(model, None)
        elif model in self._locations:
            self._retained[model] = self._locations[model]
        records: list[CheckpointRecord] = []
        rewrite_position = self._compute_rewrite_position()
        for name, data in chunks.items():
            if self._chunk_positions.get(name, rewrite_position) <= rewrite_position:
                compressed_data = zstd.compress(data, options=_COMPRESSION_OPTIONS)
                records.append((_build_key(self._epoch, name), compressed_data))
                self._chunk_positions[name] = self.bytes_written
                self.bytes_written += len(compressed_data)
        return records

    def find_models_to_rewrite(self) -> list[str]:
        """Return the models with old chunks. Rewriting those keeps the whole checkpoint near the end of the log.

        The embedded broker retains only the end of a log.
        """
        rewrite_position = self._compute_rewrite_position()
        return [
            model
            for model, chunk_sizes in self._chunk_sizes.items()
            if min(map(self._chunk_positions.__getitem__, chunk_sizes)) <= rewrite_position
        ]

    def _compute_rewrite_position(self) -> int:
        """Return the position, in bytes written, at or before which a live chunk must be written again."""
        live_byte_count = sum(sum(chunk_sizes.values()) for chunk_sizes in self._chunk_sizes.values())
        return self.bytes_written - max(_MIN_REWRITE_DISTANCE_BYTES, live_byte_count)

    def build_manifest_record(self, offset: int, unsent_alerts: list[Message]) -> CheckpointRecord:
        manifest = Manifest(
            format=CHECKPOINT_FORMAT,
            offset=offset,
            models=self._root_chunk_names,
            unsent=unsent_alerts,
            topic_id=self.topic_id,
            epoch=self._epoch,
            retained=self._retained,
        )
        return _build_key(self._epoch, _MANIFEST_NAME), msgspec.msgpack.encode(manifest)

    def build_tombstones(self) -> list[CheckpointRecord]:
        """Return a tombstone for each record that the manifest no longer refers to. Send them after the manifest."""
        retained_chunk_names = [self._referenced_chunk_names.get(model, ()) for model in self._retained]
        unused_chunk_names = self._chunk_positions.keys() - set().union(
            *self._chunk_sizes.values(), *retained_chunk_names
        )
        for name in unused_chunk_names:
            del self._chunk_positions[name]
        retained_epochs = {location.epoch for location in self._retained.values()}
        keys = [key for key in self._obsolete_keys if _parse_epoch(key) not in retained_epochs]
        self._obsolete_keys = [key for key in self._obsolete_keys if _parse_epoch(key) in retained_epochs]
        keys += [_build_key(self._epoch, name) for name in unused_chunk_names]
        return [(key, None) for key in keys]


def _parse_epoch(key: bytes) -> int:
    return int(key.partition(b"/")[0])


def _build_key(epoch: int, name: str) -> bytes:
    return f"{epoch}/{name}".encode()
