"""The state that a worker shares with its metrics server. It is immutable, because scrapes run on other threads."""

import msgspec

from trimtab.status import ModelStatus, ThresholdConstraint, Totals


class ModelSnapshot(msgspec.Struct, frozen=True):
    """A model's latest status, and the counts that this process keeps for it."""

    status: ModelStatus
    # Counters start from zero in each process. A total restored from a checkpoint can be lower than the last one
    # scraped, which Prometheus would read as a counter reset followed by a spike.
    totals_at_start: Totals
    retrain_trigger_count: int = 0
    policy_change_counts: dict[ThresholdConstraint, int] = {}  # By the constraint that began to set the threshold.

    def apply_status(self, status: ModelStatus, retrain_trigger_count: int) -> ModelSnapshot:
        """Return the snapshot that follows this one.

        A threshold changes several times per second, so only a new version or constraint counts as a policy change.
        """
        change_counts = dict(self.policy_change_counts)
        for name, version in status.versions.items():
            previous = self.status.versions.get(name)
            if version.limit and (previous is None or version.limit != previous.limit):
                change_counts[version.limit] = change_counts.get(version.limit, 0) + 1
        return ModelSnapshot(status, self.totals_at_start, retrain_trigger_count, change_counts)


class PartitionSnapshot(msgspec.Struct, frozen=True):
    """The progress on one partition of the block topic."""

    block_count: int
    unusable_block_count: int
    checkpointed_at: float | None  # Unix seconds.
    evicted_model_count: int = 0
    removed_models: tuple[str, ...] = ()  # The latest that an operator removed.


class DestinationSnapshot(msgspec.Struct, frozen=True):
    """The results of one notifier's requests."""

    is_retrying: bool = False
    failure_count: int = 0
    dropped_count: int = 0


class WorkerSnapshot(msgspec.Struct, frozen=True):
    """The input of one scrape or probe."""

    models: list[ModelSnapshot] = []
    consumer_lag: dict[tuple[str, int], int] = {}  # In records, by topic and partition.
    partitions: dict[int, PartitionSnapshot] = {}
    destinations: dict[str, DestinationSnapshot] = {}  # By the notifier's name.
    config_version: int | None = None  # The number of the version in use, or 0 if the group has no configuration.
    has_refused_config: bool = False  # Whether the group has a later version, which this worker cannot use.
    unready_reason: str | None = None  # Why the worker is not processing records now.
    unhealthy_reason: str | None = None  # Why the worker needs a restart.
