"""Divide a source topic between two versions of the configuration, at the offsets where the later one was published.

A worker never decodes a later record with the earlier version. It switches once the group has committed every earlier
record, so that neither a dropped topic nor an outdated format loses its last records.
"""

from collections.abc import Callable, Iterable
from time import monotonic, sleep

from msgspec.structs import replace

from trimtab.agents.fetch import Fetch
from trimtab.broker.config_log import ConfigVersion, EndOffsets
from trimtab.broker.group_progress import count_uncommitted_records
from trimtab.config import KafkaConfig
from trimtab.protocol.blocks import Partition
from trimtab.streams.clock import format_timestamp
from trimtab.streams.decoding.timestamps import parse_time_option

DRAIN_TIMEOUT_SECONDS = 60.0  # Twice the longest time for which the decoder's rate limit delays a record.
_MAX_HANDOVER_SECONDS = 3 * DRAIN_TIMEOUT_SECONDS
_POLL_INTERVAL_SECONDS = 1.0


def compute_offset_limits(later_versions: Iterable[ConfigVersion]) -> EndOffsets:
    """Return the offsets at which a worker must stop decoding, given the versions after its own, oldest first."""
    limits: EndOffsets = {}
    for version in later_versions:
        limits = version.end_offsets | limits
    return limits


class OffsetLimiter:
    """Removes from each fetch the records that a later version must decode."""

    def __init__(self, fetch_offset_limits: Callable[[], EndOffsets]) -> None:
        self._fetch_offset_limits = fetch_offset_limits
        self.finished_partitions: set[Partition] = set()  # Those at their limit. Clear it when the consumer rewinds.

    def limit_fetch(self, fetch: Fetch) -> Fetch:
        """The limits are read after the fetch, so they include every version that precedes one of its records."""
        limits = self._fetch_offset_limits() if any(fetch.records.values()) else {}
        records_by_partition = dict(fetch.records)
        for partition, records in fetch.records.items():
            topic, index = partition
            if partition in self.finished_partitions:
                records_by_partition[partition] = []
            elif records and topic in limits:
                limit = limits[topic][index] if index < len(limits[topic]) else 0
                if records[-1].offset >= limit:
                    records_by_partition[partition] = [record for record in records if record.offset < limit]
                    self.finished_partitions.add(partition)
        # With a lag, a finished partition would hold back the watermark of the others.
        lag = fetch.lag | dict.fromkeys(self.finished_partitions, 0)
        return replace(fetch, records=records_by_partition, lag=lag)


def anchor_start_time(kafka: KafkaConfig, version: ConfigVersion | None, now: float) -> KafkaConfig:
    """During a handover, evaluate `kafka.start` at the time of publication, so that "latest" skips no later record."""
    if not version or version.number == 1 or not 0 < now - version.published_at < _MAX_HANDOVER_SECONDS:
        return kafka
    start_timestamp = parse_time_option(kafka.start, version.published_at)
    return replace(kafka, start=format_timestamp(start_timestamp)) if start_timestamp else kafka


def wait_until_drained(kafka: KafkaConfig, limits: EndOffsets, is_group_reading: Callable[[], bool]) -> dict[str, int]:
    """Wait until the group has committed `limits`, has stopped reading, or has had DRAIN_TIMEOUT_SECONDS.

    Returns the number of records that remain, by topic.
    """
    cluster, deadline = kafka.create_cluster_client(), monotonic() + DRAIN_TIMEOUT_SECONDS
    while limits and (record_counts := count_uncommitted_records(cluster, kafka.prefix, limits)):
        if monotonic() > deadline or not is_group_reading():
            return record_counts
        sleep(_POLL_INTERVAL_SECONDS)
    return {}
