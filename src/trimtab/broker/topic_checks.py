"""Check the configs of trimtab's existing topics, on which its guarantees depend."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from kafka.admin import ConfigResource
from msgspec.structs import astuple

from trimtab.broker.cluster import ClusterClient
from trimtab.broker.topic_specs import MIN_DURABLE_REPLICATION_FACTOR, get_cleanup_policy
from trimtab.protocol.topics import Topics

_MIN_DELETE_RETENTION_MS = 3_600_000
_MIN_IN_SYNC_REPLICA_COUNT = 2
_UNLIMITED = "-1"


class TopicProblem(NamedTuple):
    message: str
    is_error: bool  # True if data is lost in normal operation, and False if only after a failure.


class ConfigViolation(NamedTuple):
    name: str
    expected_value: str
    consequence: str  # Completes "..., so".
    is_error: bool = False


def find_topic_problems(cluster: ClusterClient, topics: Topics) -> list[TopicProblem]:
    """Return the problems of those of `topics` that exist, each with the command that fixes it."""
    with cluster.open_admin() as admin:
        existing_topics = sorted(set(astuple(topics)) & set(admin.list_topics()))
        if not existing_topics or not _has_controller(admin):
            return []
        replica_counts = {
            topic["name"]: min((len(partition["replica_nodes"]) for partition in topic["partitions"]), default=0)
            for topic in admin.describe_topics(existing_topics)
        }
        resources = [ConfigResource("topic", topic) for topic in existing_topics]
        entries_by_topic = admin.describe_configs(resources, config_filter="all")["topic"]
    problems = []
    for topic, entries in entries_by_topic.items():
        configs = {name: entry["value"] for name, entry in entries.items() if entry["value"] is not None}
        for violation in find_config_violations(topics, topic, configs, replica_counts[topic]):
            name = violation.name
            message = (
                f"{topic} has {name}={configs[name]}, so {violation.consequence}. Run: kafka-configs.sh "
                f"--bootstrap-server {shlex.quote(cluster.address)} --alter --entity-type topics "
                f"--entity-name {topic} --add-config {name}={violation.expected_value}"
            )
            problems.append(TopicProblem(message, violation.is_error))
    # kafka-python reports a refusal as a topic with no configs.
    if unchecked_topics := [topic for topic, entries in entries_by_topic.items() if not entries]:
        message = f"The configs of {', '.join(unchecked_topics)} were not checked. That needs the DescribeConfigs ACL."
        problems.append(TopicProblem(message, is_error=False))
    return problems


def _has_controller(admin: Any) -> bool:
    """The embedded broker has no controller, and no topic configs."""
    description = admin.describe_cluster()
    return any(broker["broker_id"] == description["controller_id"] for broker in description["brokers"])


def find_config_violations(
    topics: Topics, topic: str, configs: Mapping[str, str], replica_count: int
) -> Iterator[ConfigViolation]:
    """A config that is absent from `configs` is not checked."""
    expected_policy = get_cleanup_policy(topics, topic)
    policies = {policy.strip() for policy in configs.get("cleanup.policy", expected_policy).split(",")}
    if expected_policy == "compact":
        has_retention = any(configs.get(name, _UNLIMITED) != _UNLIMITED for name in ("retention.ms", "retention.bytes"))
        if "delete" in policies and has_retention:
            yield ConfigViolation("cleanup.policy", "compact", "retention deletes records that are in use", True)
        elif "compact" not in policies:
            yield ConfigViolation("cleanup.policy", "compact", "it grows without limit, and is read in full", True)
        if int(configs.get("delete.retention.ms", _MIN_DELETE_RETENTION_MS)) < _MIN_DELETE_RETENTION_MS:
            consequence = "a slow reader can miss a tombstone, and keep a deleted record"
            yield ConfigViolation("delete.retention.ms", "86400000", consequence)
    elif "compact" in policies:
        consequence = "compaction deletes records before they are read"
        yield ConfigViolation("cleanup.policy", "delete", consequence, is_error=topic == topics.blocks)
    in_sync_replica_count = int(configs.get("min.insync.replicas", _MIN_IN_SYNC_REPLICA_COUNT))
    if replica_count >= MIN_DURABLE_REPLICATION_FACTOR and in_sync_replica_count < _MIN_IN_SYNC_REPLICA_COUNT:
        consequence = "the failure of one broker can lose acknowledged records"
        yield ConfigViolation("min.insync.replicas", str(_MIN_IN_SYNC_REPLICA_COUNT), consequence)
