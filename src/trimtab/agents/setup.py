"""Everything that a worker checks and prepares before it uses a configuration."""

import msgspec

from trimtab.agents.incident_source import get_notifier_group
from trimtab.agents.problem_reporter import ProblemReporter
from trimtab.agents.references import LoadedReference
from trimtab.broker.config_log import ConfigVersion
from trimtab.config import Config
from trimtab.protocol.policy import FeatureNaming
from trimtab.protocol.topics import READY_KEY, build_record_key


class WorkerSetup(msgspec.Struct, frozen=True):
    """What stays constant while a worker uses one configuration. `references` and `namings` are by model."""

    config: Config
    references: dict[str, LoadedReference]
    namings: dict[str, FeatureNaming]
    partition_counts: dict[str, int]  # For each of trimtab's own topics.
    problem_reporter: ProblemReporter = msgspec.field(default_factory=ProblemReporter)
    config_version: ConfigVersion | None = None  # None while the group has no configuration.

    @property
    def config_version_number(self) -> int:
        return self.config_version.number if self.config_version else 0


def publish_namings(setup: WorkerSetup) -> None:
    """Send what guards wait for. This also updates the policy topic's partition count, which an operator may change."""
    cluster, topic = setup.config.kafka.create_cluster_client(), setup.config.kafka.topics.policies
    setup.partition_counts.update(cluster.get_partition_counts([topic]))
    naming_records = [
        (model, build_record_key(model, "naming"), msgspec.json.encode(naming))
        for model, naming in setup.namings.items()
    ]
    ready_records = [(index, READY_KEY, b"{}") for index in range(setup.partition_counts[topic])]
    cluster.send_records(topic, [*naming_records, *ready_records])


def prepare_worker(setup: WorkerSetup) -> None:
    """Check the secrets and the source topics, publish each model's naming, and create the destinations' groups."""
    config, partition_counts = setup.config, setup.partition_counts
    config.require_secrets()
    cluster, topics = config.kafka.create_cluster_client(), config.kafka.topics
    cluster.require_topics(config.get_source_topics())
    publish_namings(setup)
    for destination in config.notify.resolve_webhook_urls():  # A new destination does not receive old incidents.
        group = get_notifier_group(config.kafka, destination)
        cluster.start_group_at_end(group, topics.incidents, partition_counts[topics.incidents])
