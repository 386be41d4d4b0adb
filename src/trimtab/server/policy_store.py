"""The latest records of the policy topic, so that a guard has its policy at its first request."""

from collections.abc import Collection, Iterable

import msgspec

from trimtab.connection.client import get_model_partition
from trimtab.guard.subscription import PolicySubscription
from trimtab.protocol.topics import READY_KEY, build_record_key

_MAX_ESTIMATOR_COUNT = 2  # That of the newest policy, and one whose policy has not been read yet.


class _ModelRecords(msgspec.Struct):
    naming: bytes | None = None
    subscriptions: dict[str, PolicySubscription] = {}  # By version.


class PolicyStore:
    """Holds the records of `models`, or of all models if it is empty. It is not thread-safe."""

    def __init__(self, models: Collection[str]) -> None:
        self._models = models
        self._records_by_model: dict[str, _ModelRecords] = {}
        self._partition_count = 1
        self._ready_partitions: set[int] = set()  # Those on which every model's excluded features have been read.

    def has_model(self, model: str) -> bool:
        """Return whether `model` is in the workers' configuration or has a policy."""
        return model in self._records_by_model

    def is_configured(self, model: str) -> bool:
        """Workers publish a naming only for the models in their configuration."""
        return model in self._records_by_model and bool(self._records_by_model[model].naming)

    def select_partitions(self, partition_count: int) -> Iterable[int]:
        self._partition_count, self._ready_partitions = partition_count, set()
        return set(map(self.get_partition, self._models)) or range(partition_count)

    def get_partition(self, model: str) -> int:
        return get_model_partition(model, self._partition_count)

    def mark_ready(self, partition_index: int) -> None:
        self._ready_partitions.add(partition_index)

    def store_record(self, partition_index: int, key: bytes, value: bytes | None) -> str | None:
        """Return the record's model, or None if the record is ignored.

        After partitions are added, a model's former partition holds outdated records.
        """
        model, kind, version = [*key.decode(errors="replace").split("/", 2), "", ""][:3]
        if (self._models and model not in self._models) or self.get_partition(model) != partition_index:
            return None
        records = self._records_by_model.setdefault(model, _ModelRecords())
        if kind == "naming":
            records.naming = value
        elif value is None and kind in ("policy", "estimator"):
            records.subscriptions.pop(version, None)
        elif kind in ("policy", "estimator"):
            if version not in records.subscriptions:
                records.subscriptions[version] = PolicySubscription(model, version, _MAX_ESTIMATOR_COUNT)
            records.subscriptions[version].read_records([(key, value)])
        if not records.naming and not records.subscriptions:
            del self._records_by_model[model]
        return model

    def create_subscription(self, model: str, version: str) -> PolicySubscription:
        """Return a subscription in the state that it would have after reading the model's partition."""
        subscription = PolicySubscription(model, version)
        if records := self._records_by_model.get(model):
            subscription.read_records([(build_record_key(model, "naming"), records.naming)])
            if source := records.subscriptions.get(version):
                subscription.copy_pending_policy(source)
        if self._ready_partitions and self.get_partition(model) in self._ready_partitions:
            subscription.read_records([(READY_KEY, b"")])
        return subscription
