"""The configs with which trimtab creates its topics, and those that it accepts on existing topics."""

import shlex
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource
from kafka.errors import InvalidConfigurationError, PolicyViolationError
from msgspec.structs import astuple
from support.deployment import wait_until

from trimtab.broker.provisioning import create_missing_topics, create_topics
from trimtab.broker.topic_checks import find_config_violations, find_topic_problems
from trimtab.cli.main import main
from trimtab.config import KafkaConfig
from trimtab.errors import BrokerError

TOPICS = KafkaConfig().topics


class RestrictedCluster:
    """A cluster of three brokers, whose admin client raises `error_type` for a config that `is_allowed` rejects."""

    address = "kafka:9092"

    def __init__(self, is_allowed, error_type=PolicyViolationError):
        self.configs_by_topic = {}
        self._is_allowed, self._error_type = is_allowed, error_type

    def open_admin(self):
        methods = {"list_topics": list, "describe_cluster": lambda: {"brokers": [1, 2, 3]}}
        return nullcontext(SimpleNamespace(**methods, create_topics=self.create_topics))

    def create_topics(self, options_by_topic, validate_only):
        for topic, options in options_by_topic.items():
            if not all(self._is_allowed(name, value) for name, value in options["configs"].items()):
                raise self._error_type
            if not validate_only:
                self.configs_by_topic[topic] = options["configs"]


def is_allowed_by_confluent_cloud(name, value):
    ranges = {
        "segment.bytes": range(52_428_800, 2**30 + 1),
        "segment.ms": range(14_400_000, 2**63),
        "delete.retention.ms": range(60_566_400_001),
        "min.insync.replicas": range(1, 3),
    }
    return name == "cleanup.policy" or (name in ranges and int(value) in ranges[name])


def test_topics_are_created_within_the_limits_of_confluent_cloud():
    cluster = RestrictedCluster(is_allowed_by_confluent_cloud)
    assert create_missing_topics(cluster, KafkaConfig(), validate_only=True)
    assert not cluster.configs_by_topic
    create_missing_topics(cluster, KafkaConfig())
    assert set(cluster.configs_by_topic) == set(astuple(TOPICS))
    assert cluster.configs_by_topic[TOPICS.blocks] == {"cleanup.policy": "delete", "min.insync.replicas": "2"}
    assert cluster.configs_by_topic[TOPICS.checkpoints] == {
        "cleanup.policy": "compact",
        "min.insync.replicas": "2",
        "segment.bytes": "52428800",
        "segment.ms": "14400000",
        "delete.retention.ms": "86400000",
    }


def test_only_the_cleanup_policy_is_required():
    cluster = RestrictedCluster(lambda name, _: name == "cleanup.policy", InvalidConfigurationError)
    create_missing_topics(cluster, KafkaConfig())
    assert cluster.configs_by_topic[TOPICS.policies] == {"cleanup.policy": "compact"}
    cluster = RestrictedCluster(lambda _, value: value != "compact")
    with pytest.raises(BrokerError, match=r"(?s)PolicyViolation.*trimtab\.policies .*cleanup\.policy=compact"):
        create_missing_topics(cluster, KafkaConfig())
    assert TOPICS.policies not in cluster.configs_by_topic


@pytest.mark.parametrize(
    ("topic", "configs", "replica_count", "expected"),
    [
        (TOPICS.policies, {"cleanup.policy": "compact", "retention.ms": "1"}, 1, []),
        (TOPICS.policies, {"cleanup.policy": "compact,delete", "retention.ms": "-1"}, 1, []),
        (TOPICS.policies, {"cleanup.policy": "compact,delete", "retention.ms": "9"}, 1, [("cleanup.policy", True)]),
        (TOPICS.status, {"cleanup.policy": "delete, compact", "retention.bytes": "9"}, 1, [("cleanup.policy", True)]),
        (TOPICS.checkpoints, {"cleanup.policy": "delete", "retention.ms": "-1"}, 1, [("cleanup.policy", True)]),
        (TOPICS.checkpoints, {"delete.retention.ms": "100"}, 1, [("delete.retention.ms", False)]),
        (TOPICS.blocks, {"cleanup.policy": "compact"}, 1, [("cleanup.policy", True)]),
        (TOPICS.alerts, {"cleanup.policy": "compact"}, 1, [("cleanup.policy", False)]),
        (TOPICS.blocks, {"min.insync.replicas": "1", "delete.retention.ms": "0"}, 1, []),
        (TOPICS.blocks, {"min.insync.replicas": "1"}, 3, [("min.insync.replicas", False)]),
        (TOPICS.blocks, {"min.insync.replicas": "2"}, 3, []),
    ],
)
def test_configs_that_can_lose_data_are_found(topic, configs, replica_count, expected):
    violations = find_config_violations(TOPICS, topic, configs, replica_count)
    assert [(violation.name, violation.is_error) for violation in violations] == expected


@pytest.mark.real_kafka
def test_check_and_run_refuse_a_topic_that_is_not_compacted(deployment, capsys):
    deployment.write_config(partition_count=1)
    kafka = KafkaConfig(deployment.broker.address, deployment.prefix, partitions=1)
    admin = AdminClient({"bootstrap.servers": deployment.broker.address, "log_level": 0})

    def set_config(topic, assignment):
        entry = ConfigEntry(*assignment.split("="), incremental_operation=AlterConfigOpType.SET)
        (future,) = admin.incremental_alter_configs(
            [ConfigResource("topic", topic, incremental_configs=[entry])]
        ).values()
        future.result()

    create_topics(deployment.cluster, kafka)
    assert find_topic_problems(deployment.cluster, kafka.topics) == []
    set_config(kafka.topics.checkpoints, "cleanup.policy=delete")
    wait_until(lambda: find_topic_problems(deployment.cluster, kafka.topics))
    with pytest.raises(SystemExit, match="1 problem"):
        main(["check", f"--config={deployment.config_path}"])
    assert f"{kafka.topics.checkpoints} has cleanup.policy=delete" in capsys.readouterr().out
    with pytest.raises(BrokerError, match="retention deletes records") as error_info:
        create_topics(deployment.cluster, kafka)
    *_, topic, _, assignment = shlex.split(str(error_info.value))
    set_config(topic, assignment)
    wait_until(lambda: not find_topic_problems(deployment.cluster, kafka.topics))
