"""The partitions, replicas and configs of each of trimtab's own topics."""

from typing import Protocol

import msgspec

from trimtab.protocol.topics import Topics

MIN_DURABLE_REPLICATION_FACTOR = 3  # The lowest at which writes continue on two replicas while a broker is down.
# The values of each config, in order of preference. A second value is the minimum that Confluent Cloud accepts.
_COMPACTION_CONFIGS = frozendict(
    {
        # Compacted topics are read from the beginning. Small segments keep the part that is not yet compacted short.
        "segment.ms": ("600000", "14400000"),
        "segment.bytes": ("16000000", "52428800"),
        "min.cleanable.dirty.ratio": ("0.2",),
        # A reader that has a key's value must reach its tombstone before the log cleaner removes that.
        "delete.retention.ms": ("86400000",),
    }
)


class TopicSettings(Protocol):
    """The values of `[kafka]` that define trimtab's topics. `KafkaConfig` implements it."""

    @property
    def topics(self) -> Topics: ...
    @property
    def partitions(self) -> int: ...
    @property
    def replication_factor(self) -> int | None: ...


class TopicSpec(msgspec.Struct, frozen=True):
    partition_count: int
    replication_factor: int
    required_configs: dict[str, str]
    optional_configs: dict[str, tuple[str, ...]]  # The first value that the cluster accepts is set, if there is one.


def get_cleanup_policy(topics: Topics, topic: str) -> str:
    compacted_topics = (topics.checkpoints, topics.policies, topics.thresholds, topics.status, topics.config)
    return "compact" if topic in compacted_topics else "delete"


def build_topic_spec(kafka: TopicSettings, topic: str, broker_count: int) -> TopicSpec:
    topics = kafka.topics
    is_partitioned = topic in (topics.blocks, topics.checkpoints, topics.policies, topics.history)
    replication_factor = kafka.replication_factor or min(MIN_DURABLE_REPLICATION_FACTOR, broker_count)
    cleanup_policy = get_cleanup_policy(topics, topic)
    # A broker's default compression might be a codec that a guard does not have.
    optional_configs: dict[str, tuple[str, ...]] = {"compression.type": ("producer",)}
    if replication_factor >= MIN_DURABLE_REPLICATION_FACTOR:
        # An offset is committed once a write is acknowledged, so that write must survive the loss of the leader.
        optional_configs["min.insync.replicas"] = (str(replication_factor // 2 + 1),)
    if cleanup_policy == "compact":
        optional_configs.update(_COMPACTION_CONFIGS)
    return TopicSpec(
        partition_count=kafka.partitions if is_partitioned else 1,
        replication_factor=replication_factor,
        required_configs={"cleanup.policy": cleanup_policy},
        optional_configs=optional_configs,
    )
