"""A guard's current policy: holding it, replacing it and caching it."""

from time import time

from trimtab.guard.cache import PolicyCache
from trimtab.guard.subscription import PolicySubscription
from trimtab.protocol.policy import FeatureNaming, PolicyBundle
from trimtab.scoring.compiled_policy import CompiledPolicy, PolicyError, compile_policy
from trimtab.scoring.row_evaluator import SharedCounters

_CACHE_SAVE_INTERVAL_SECONDS = 5.0


class PolicyHolder:
    """Holds the compiled policy and the feature naming of one model version.

    Each is replaced by one assignment, so requests read them without a lock. This is a base class of `Guard`, not a
    member, so that `Guard.check` reads each with one attribute lookup.

    Names in `explicit_naming` take precedence over those that the worker publishes.
    """

    def __init__(self, model: str, version: str, explicit_naming: FeatureNaming) -> None:
        self.model, self.version = model, version
        self._explicit_naming = self._naming = explicit_naming
        self._policy: CompiledPolicy | None = None
        self._counters = SharedCounters()
        self._subscription = PolicySubscription(model, version)
        self._cache: PolicyCache | None = None
        self._received_at = self._saved_at = 0.0  # Unix times.

    def _open_cache(self, cache: PolicyCache) -> None:
        """Start with the policy in `cache`, if it has one, and save later policies there."""
        self._cache = cache
        if cache_entry := cache.load_bundle():
            self._try_replace_policy(*cache_entry)
            self._saved_at = self._received_at

    def _refresh_policy(self) -> FeatureNaming:
        """Apply what the subscription has read, and return the naming for outgoing telemetry."""
        self._merge_naming(self._subscription.naming)
        if (bundle := self._subscription.take_bundle()) and self._try_replace_policy(bundle, time()):
            self._subscription.confirm_bundle(bundle)
        if time() - self._saved_at > _CACHE_SAVE_INTERVAL_SECONDS:
            self._save_policy()
        return self._naming

    def _try_replace_policy(self, bundle: PolicyBundle, received_at: float) -> bool:
        """Return False, and keep the current policy, if `bundle` is invalid."""
        try:
            self._replace_policy(bundle, received_at)
        except PolicyError as error:
            self._subscription.record_refusal(error)
            return False
        return True

    def _replace_policy(self, bundle: PolicyBundle, received_at: float) -> None:
        """Raises PolicyError if `bundle` is invalid."""
        self._policy, self._received_at = compile_policy(bundle, self._counters, self._policy), received_at
        self._merge_naming(bundle.naming)

    def _merge_naming(self, published_naming: FeatureNaming) -> None:
        self._naming = FeatureNaming(
            format=1,
            features=self._explicit_naming.features or published_naming.features,
            classes=self._explicit_naming.classes or published_naming.classes,
            excluded=published_naming.excluded,
            threshold_classes=published_naming.threshold_classes,
        )

    def _save_policy(self) -> None:
        if self._cache and self._policy and self._received_at > self._saved_at:
            self._saved_at = time()
            self._cache.save_bundle(self._policy.bundle, self._received_at)

    def _reset_after_fork(self) -> None:
        """Keep the policy and the open alerts. Replace the counters, whose lock a thread of the parent may hold."""
        open_alerts = self._subscription.alerts
        self._subscription = PolicySubscription(self.model, self.version)
        self._subscription.alerts = open_alerts
        self._counters = SharedCounters()
        if self._policy:
            self._policy = compile_policy(self._policy.bundle, self._counters, self._policy)
