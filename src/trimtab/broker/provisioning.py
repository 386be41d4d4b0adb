"""Create trimtab's own topics."""

import logging
import shlex
from time import sleep
from typing import Any

from kafka.errors import (
    InvalidConfigurationError,
    InvalidRequestError,
    KafkaError,
    PolicyViolationError,
    TopicAlreadyExistsError,
    UnknownBrokerIdError,
)
from msgspec.structs import astuple

from trimtab.broker.cluster import ClusterClient
from trimtab.broker.topic_checks import find_topic_problems
from trimtab.broker.topic_specs import TopicSettings, TopicSpec, build_topic_spec
from trimtab.errors import BrokerError

logger = logging.getLogger("trimtab.worker")
_REFUSED_CONFIG_ERRORS = (PolicyViolationError, InvalidConfigurationError, InvalidRequestError)
_MAX_METADATA_POLL_COUNT = 50
_METADATA_POLL_INTERVAL_SECONDS = 0.2


def _create_topic(admin: Any, topic: str, spec: TopicSpec, validate_only: bool) -> None:
    """Hosted clusters restrict topic configs. After a refusal, each optional config is validated separately."""

    def send_request(configs: dict[str, str], validate_only: bool) -> None:
        options = {"num_partitions": spec.partition_count, "replication_factor": spec.replication_factor}
        options_by_topic = {topic: options | {"configs": spec.required_configs | configs}}
        admin.create_topics(options_by_topic, validate_only=validate_only)

    def is_accepted(name: str, value: str) -> bool:
        try:
            send_request({name: value}, validate_only=True)
        except _REFUSED_CONFIG_ERRORS:
            return False
        return True

    try:
        send_request({name: values[0] for name, values in spec.optional_configs.items()}, validate_only)
    except _REFUSED_CONFIG_ERRORS:
        accepted_configs = {
            name: accepted_value
            for name, values in spec.optional_configs.items()
            if (accepted_value := next((value for value in values if is_accepted(name, value)), None))
        }
        send_request(accepted_configs, validate_only)


def _format_create_command(address: str, topic: str, spec: TopicSpec) -> str:
    """The command has the values that the most clusters accept."""
    configs = spec.required_configs | {name: values[-1] for name, values in spec.optional_configs.items()}
    return (
        f"kafka-topics.sh --bootstrap-server {shlex.quote(address)} --create --topic {topic} "
        f"--partitions {spec.partition_count} --replication-factor {spec.replication_factor} "
        + " ".join(f"--config {name}={value}" for name, value in configs.items())
    )


def create_missing_topics(cluster: ClusterClient, kafka: TopicSettings, validate_only: bool = False) -> list[str]:
    """Return the topics that were missing. With `validate_only`, only ask Kafka whether it would create them.

    If Kafka refuses any, raises `BrokerError` with the commands that an administrator can run.
    """
    create_commands, error_names = [], set()
    with cluster.open_admin() as admin:
        missing_topics = sorted(set(astuple(kafka.topics)) - set(admin.list_topics()))
        broker_count = len(admin.describe_cluster()["brokers"]) if missing_topics else 0
        for topic in missing_topics:
            spec = build_topic_spec(kafka, topic, broker_count)
            try:
                _create_topic(admin, topic, spec, validate_only)
            except TopicAlreadyExistsError:
                pass  # Another worker has just created it.
            except UnknownBrokerIdError:  # The embedded broker has no controller.
                if not validate_only:
                    cluster.auto_create_topic(topic)
            except KafkaError as error:
                error_names.add(type(error).__name__)
                create_commands.append(_format_create_command(cluster.address, topic, spec))
    if create_commands:
        raise BrokerError(
            f"Kafka does not let trimtab create its topics ({', '.join(sorted(error_names))}). Ask an administrator "
            "to run these commands, and to grant the ACLs in docs/security.md:\n" + "\n".join(create_commands)
        )
    return missing_topics


def create_topics(cluster: ClusterClient, kafka: TopicSettings) -> dict[str, int]:
    """Create the missing topics, wait until Kafka reports them all, and return the partition count of each.

    Raises `BrokerError` if an existing topic has a config that loses data.
    """
    topics, topic_names = kafka.topics, astuple(kafka.topics)
    create_missing_topics(cluster, kafka)
    for _ in range(_MAX_METADATA_POLL_COUNT):
        if len(partition_counts := cluster.get_partition_counts(topic_names)) == len(topic_names):
            break
        sleep(_METADATA_POLL_INTERVAL_SECONDS)
    else:
        unavailable_topics = ", ".join(set(topic_names) - set(partition_counts))
        raise BrokerError(f"Kafka created trimtab's topics, but reports no partitions for: {unavailable_topics}")
    if partition_counts[topics.blocks] != partition_counts[topics.checkpoints]:
        raise BrokerError(
            f"{topics.blocks} has {partition_counts[topics.blocks]} partitions and {topics.checkpoints} has "
            f"{partition_counts[topics.checkpoints]}. The counts must be equal, and must not change. "
            "Set a new kafka.prefix."
        )
    problems = find_topic_problems(cluster, topics)
    if error_messages := [problem.message for problem in problems if problem.is_error]:
        raise BrokerError("\n".join(error_messages))
    for problem in problems:
        logger.warning("%s", problem.message)
    return partition_counts
