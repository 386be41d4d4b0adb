"""The configuration topic: a log of versions on one partition, each with its content in chunks.

Kafka has no compare-and-swap, so publishers only append. Every reader derives the same version numbers from the order
of the records. A version's record follows its chunks and is never deleted.
"""

from collections.abc import Iterable, Sequence
from compression import zstd
from contextlib import suppress
from time import time
from typing import Any, Literal
from uuid import uuid4

import msgspec
from msgspec.structs import replace

from trimtab.broker.cluster import ClusterClient
from trimtab.errors import ConfigError

_PARTITION_INDEX = 0
_MAX_CHUNK_BYTES = 512_000
_ABANDONED_AFTER_SECONDS = 86_400.0  # Chunks this old that have no version's record are from a publisher that crashed.

type EndOffsets = dict[str, list[int]]  # By topic, then by partition index.
type PublishingCommand = Literal["run", "config apply"]


class ConfigVersion(msgspec.Struct, frozen=True, kw_only=True):
    """The record that completes a publication."""

    id: str
    content_hash: str
    chunk_count: int
    command: str  # A PublishingCommand. A later release may write others.
    published_at: float  # Unix seconds, by the publisher's clock.
    # Of each source topic that this version decodes differently or no longer reads, at the time of publication.
    end_offsets: EndOffsets = {}
    number: int = 0  # From 1. `ConfigLog` assigns it.


class ConfigLog:
    """The versions and the undeleted chunks among the records applied so far."""

    def __init__(self) -> None:
        self.versions: list[ConfigVersion] = []
        self._completed_ids: set[str] = set()  # Also of the publications that did not become versions.
        self._chunk_records: dict[bytes, Any] = {}  # By key.

    @property
    def current_version(self) -> ConfigVersion | None:
        return self.versions[-1] if self.versions else None

    def apply_records(self, records: Iterable[Any]) -> None:
        """Apply records in offset order. Those of other partitions, and those that are malformed, are ignored."""
        for record in records:
            key = record.key or b""
            if record.partition != _PARTITION_INDEX:
                continue
            if record.value is None:
                self._chunk_records.pop(key, None)
            elif key.startswith(b"chunk/"):
                self._chunk_records[key] = record
            elif key.startswith(b"version/"):
                with suppress(msgspec.DecodeError):
                    self._add_version(msgspec.json.decode(record.value, type=ConfigVersion))

    def _add_version(self, version: ConfigVersion) -> None:
        """Of several workers that start with the same new file at once, only the first publishes a version."""
        is_repeated = version.command == "run" and self.find_version(version.content_hash)
        if not is_repeated and version.id not in self._completed_ids:
            self.versions.append(replace(version, number=len(self.versions) + 1))
        self._completed_ids.add(version.id)

    def find_version(self, content_hash: str) -> ConfigVersion | None:
        """Return the latest version with this content."""
        return next((version for version in reversed(self.versions) if version.content_hash == content_hash), None)

    def list_versions_after(self, version: ConfigVersion | None) -> list[ConfigVersion]:
        """Return all versions if `version` is not in the log, as after the topic was recreated."""
        is_in_log = version and self.versions[version.number - 1 : version.number] == [version]
        return self.versions[version.number if version and is_in_log else 0 :]

    def read_content(self, version: ConfigVersion) -> bytes:
        """Raises ConfigError if a chunk is missing or corrupt."""
        try:
            keys = (_build_chunk_key(version.id, index) for index in range(version.chunk_count))
            return zstd.decompress(b"".join(self._chunk_records[key].value for key in keys))
        except (KeyError, zstd.ZstdError) as error:
            raise ConfigError(
                f"part of configuration version {version.number} is missing or corrupt. "
                "Publish it again with `trimtab config apply`."
            ) from error

    def list_obsolete_keys(self, now: float) -> list[bytes]:
        """Return the keys of the chunks that can never be current again. `now` is in Unix seconds."""
        current_id = self.current_version.id if self.current_version else None
        return [
            key
            for key, record in self._chunk_records.items()
            if (version_id := key.split(b"/")[1].decode(errors="replace")) != current_id
            and (version_id in self._completed_ids or now - record.timestamp / 1e3 > _ABANDONED_AFTER_SECONDS)
        ]


def _build_chunk_key(version_id: str, index: int) -> bytes:
    return f"chunk/{version_id}/{index}".encode()


def read_config_log(cluster: ClusterClient, topic: str) -> ConfigLog:
    """The log is empty if `topic` does not exist."""
    log = ConfigLog()
    if topic in cluster.list_topics():
        with cluster.open_reader([topic]) as reader:
            log.apply_records(reader.read_to_end())
    return log


def append_version(
    cluster: ClusterClient,
    topic: str,
    content: bytes,
    content_hash: str,
    command: PublishingCommand,
    end_offsets: EndOffsets,
) -> ConfigLog:
    """Publish `content`, delete the chunks of earlier versions, and return the log as it then is."""

    def send_records(records: Sequence[tuple[bytes, bytes | None]]) -> None:
        if records:
            cluster.send_records(topic, [(_PARTITION_INDEX, key, value) for key, value in records])

    version_id = uuid4().hex
    compressed_content = zstd.compress(content, options={zstd.CompressionParameter.checksum_flag: 1})
    starts = range(0, len(compressed_content), _MAX_CHUNK_BYTES)
    chunks = [compressed_content[start : start + _MAX_CHUNK_BYTES] for start in starts]
    send_records([(_build_chunk_key(version_id, index), chunk) for index, chunk in enumerate(chunks)])
    version = ConfigVersion(
        id=version_id,
        content_hash=content_hash,
        chunk_count=len(chunks),
        command=command,
        published_at=time(),
        end_offsets=end_offsets,
    )
    send_records([(f"version/{version_id}".encode(), msgspec.json.encode(version))])
    log = read_config_log(cluster, topic)
    send_records([(key, None) for key in log.list_obsolete_keys(time())])
    return log
