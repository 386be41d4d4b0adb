"""The state of one model version, built from the records of the policy topic."""

import logging
from collections.abc import Iterable

import msgspec

from trimtab.estimators.estimator import Estimator
from trimtab.protocol.open_alerts import OpenAlerts
from trimtab.protocol.policy import FeatureNaming, Policy, PolicyBundle, hash_estimator
from trimtab.protocol.topics import READY_KEY, build_record_key

log = logging.getLogger("trimtab.guard")

type PolicyRecord = tuple[bytes | None, bytes | None]  # The key and the value.


class PolicySubscription:
    """Joins policies to their estimators, and tracks the model's naming and open alerts.

    A policy with a lower version, or alerts with a lower fencing epoch, are ignored. So the late records of a worker
    that has lost the partition cannot replace those of its successor.
    """

    def __init__(self, model: str, version: str, max_estimator_count: int = 8) -> None:
        self._max_estimator_count = max_estimator_count
        self._policy_key = build_record_key(model, "policy", version)
        self._estimator_key = build_record_key(model, "estimator", version)
        self._naming_key = build_record_key(model, "naming")
        self._alerts_key = build_record_key(model, "alerts")
        self._estimator_cache: dict[str, bytes] = {}  # JSON by estimator id, with the least recently used first.
        self._pending_policy: tuple[Policy, bytes] | None = None  # With its estimator's JSON.
        self._confirmed_bundle: PolicyBundle | None = None
        self.naming = FeatureNaming(1)
        self.alerts = OpenAlerts(1)
        self.is_ready = False  # True once a worker has published the naming, so that excluded features are known.
        self.refused_count = 0
        self.is_refusing = False  # True from a refusal until the next valid policy.

    @property
    def newest_version(self) -> int:
        if self._pending_policy:
            return self._pending_policy[0].version
        return self._confirmed_bundle.policy.version if self._confirmed_bundle else 0

    def read_records(self, records: Iterable[PolicyRecord]) -> None:
        """Apply (key, value) pairs in offset order. Tombstones and the keys of other models are skipped."""
        for key, value in records:
            if value is None:
                continue
            try:
                if key == self._policy_key:
                    self._queue_policy(msgspec.json.decode(value, type=Policy).restore_rules())
                elif key == self._estimator_key:
                    self._cache_estimator(hash_estimator(value), value)
                elif key == READY_KEY:
                    self.is_ready = True
                elif key == self._naming_key:
                    self.naming = msgspec.json.decode(value, type=FeatureNaming)
                elif key == self._alerts_key:
                    alerts = msgspec.json.decode(value, type=OpenAlerts)
                    if alerts.epoch >= self.alerts.epoch:
                        self.alerts = alerts
            except msgspec.DecodeError as error:
                self.record_refusal(error)

    def copy_pending_policy(self, source: PolicySubscription) -> None:
        """Start from the policy and the estimators that `source`, a subscription to the same version, has read."""
        self._estimator_cache, self._pending_policy = source._estimator_cache.copy(), source._pending_policy

    def take_bundle(self) -> PolicyBundle | None:
        """Return the pending bundle once, or None if none is newer than the last confirmed bundle."""
        if self._pending_policy is None:
            return None
        (policy, estimator_json), self._pending_policy = self._pending_policy, None
        if self._confirmed_bundle and self._confirmed_bundle.policy.estimator_id == policy.estimator_id:
            return PolicyBundle(policy, self._confirmed_bundle.estimator, self.naming)
        try:
            return PolicyBundle(policy, msgspec.json.decode(estimator_json, type=Estimator), self.naming)
        except msgspec.DecodeError as error:
            self.record_refusal(error)
            return None

    def confirm_bundle(self, bundle: PolicyBundle) -> None:
        """Record that `bundle` is in use. Later policies must have a higher version."""
        self._confirmed_bundle, self.is_refusing = bundle, False

    def record_refusal(self, error: Exception) -> None:
        """Count an invalid record, and log it if the count is a power of two."""
        self.refused_count, self.is_refusing = self.refused_count + 1, True
        if self.refused_count.bit_count() == 1:
            log.warning(
                "Refused an invalid policy (%d in total), and kept the last valid one: %s", self.refused_count, error
            )

    def _queue_policy(self, policy: Policy) -> None:
        estimator_json = self._estimator_cache.get(policy.estimator_id)
        if estimator_json and policy.version > self.newest_version:
            self._cache_estimator(policy.estimator_id, estimator_json)
            self._pending_policy = policy, estimator_json

    def _cache_estimator(self, estimator_id: str, estimator_json: bytes) -> None:
        self._estimator_cache.pop(estimator_id, None)
        self._estimator_cache[estimator_id] = estimator_json
        if len(self._estimator_cache) > self._max_estimator_count:
            del self._estimator_cache[next(iter(self._estimator_cache))]
