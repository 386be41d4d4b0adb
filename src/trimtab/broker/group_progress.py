"""How far a consumer group has read, and whether it has members."""

from collections import Counter
from collections.abc import Collection

from kafka import TopicPartition

from trimtab.broker.cluster import ClusterClient
from trimtab.broker.config_log import EndOffsets
from trimtab.broker.range_reader import open_range_reader
from trimtab.errors import BrokerError


def get_end_offsets(cluster: ClusterClient, topics: Collection[str]) -> EndOffsets:
    """Return the last stable offsets of those of `topics` that exist."""
    end_offsets: EndOffsets = {}
    if topics:
        with open_range_reader(cluster) as reader:
            for (topic, _), offsets in sorted(reader.get_offset_ranges(list(topics)).items()):
                end_offsets.setdefault(topic, []).append(offsets.stop)
    return end_offsets


def count_uncommitted_records(cluster: ClusterClient, group: str, end_offsets: EndOffsets) -> Counter[str]:
    """Return, by topic, the distance from the offsets that `group` has committed to `end_offsets`.

    The result is empty if only transaction markers and aborted records remain, since no commit passes those.
    """
    limits = {
        TopicPartition(topic, index): offset
        for topic, offsets in end_offsets.items()
        for index, offset in enumerate(offsets)
    }
    with cluster.open_admin() as admin:
        commits = admin.list_group_offsets({group: list(limits)})[group]
    record_counts: Counter[str] = Counter()
    with open_range_reader(cluster) as reader:
        uncommitted_ranges = {}
        for partition, retained_offsets in reader.get_offset_ranges(list(end_offsets)).items():
            commit = commits.get(TopicPartition(*partition))
            start_offset = max(retained_offsets.start, commit.offset if commit else 0)
            end_offset = min(retained_offsets.stop, limits.get(TopicPartition(*partition), 0))
            uncommitted_ranges[partition] = range(start_offset, end_offset)
            record_counts[partition[0]] += len(uncommitted_ranges[partition])
        return +record_counts if any(reader.read_ranges(uncommitted_ranges)) else Counter()


def has_group_members(cluster: ClusterClient, group: str) -> bool:
    """Returns False if Kafka does not describe the group, as the embedded broker does not."""
    try:
        with cluster.open_admin() as admin:
            return bool(admin.describe_groups([group])[group]["members"])
    except BrokerError:
        return False
