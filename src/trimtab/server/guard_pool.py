"""The server's guards, one for each model version, and the limits on their number."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from http import HTTPStatus
from operator import attrgetter
from threading import Lock
from time import monotonic

from trimtab.guard.cache import PolicyCache
from trimtab.guard.channel import GuardChannel
from trimtab.guard.subscription import PolicyRecord
from trimtab.guard.telemetry import ROWS_PER_BLOCK
from trimtab.protocol.topics import READY_KEY, validate_model_name
from trimtab.server.errors import RequestError
from trimtab.server.policy_store import PolicyStore
from trimtab.server.queue_budget import QueueBudget
from trimtab.server.served_guard import ServedGuard

log = logging.getLogger("trimtab.server")
# Limits on the guards that have no policy, since a client can make up any number of names.
MAX_NEW_VERSION_COUNT = 8  # For each model that the workers know.
MAX_UNKNOWN_GUARD_COUNT = 64  # For all other models together.
_IDLE_SECONDS = 60.0  # After this time without a request, a guard may be evicted for one of lower priority.
# A block takes as much CPU time as tens of requests, whatever its size. These limit the blocks that are not full.
_MIN_BLOCK_INTERVAL_SECONDS = 0.25  # For each guard.
MAX_PARTIAL_BLOCK_COUNT = 10  # For all guards, in each cycle of the Kafka thread.
_MAX_DELAYED_BUDGET_SHARE = 0.25  # Above this share of the queue budget, no block is delayed.


class GuardPool:
    """The `ChannelGroup` of the server's Kafka thread. Guards are created and evicted only on the event loop.

    Only `models` are served, or any model if it is empty. `create_cache` takes a model and a version.
    """

    description = "The server"

    def __init__(
        self, models: Collection[str], max_guard_count: int, create_cache: Callable[[str, str], PolicyCache]
    ) -> None:
        self._models = frozenset(models)
        self._max_guard_count = max_guard_count
        self._create_cache = create_cache
        self._store = PolicyStore(self._models)
        self._budget = QueueBudget()
        self._guards: dict[str, dict[str, ServedGuard]] = {}  # By model and version.
        self._lock = Lock()  # For `_store`, for changes to `_guards`, and for the Kafka thread's reads of it.
        self._evicted_drop_count = 0
        self.eviction_count = 0

    def validate_model(self, model: str) -> None:
        if model in self._guards:
            return
        try:
            validate_model_name(model)
        except ValueError as error:
            raise RequestError(HTTPStatus.NOT_FOUND, f"In the path, {error}") from None
        if self._models and model not in self._models:
            raise RequestError(HTTPStatus.NOT_FOUND, f"The model {model!r} is not among this server's --model flags")

    def acquire_guard(self, model: str, version: str, guards_in_use: Collection[ServedGuard] = ()) -> ServedGuard:
        """Return the version's guard, which may replace any but `guards_in_use`. Raises RequestError at a limit."""
        guard = self._guards.get(model, {}).get(version) or self._add_guard(model, version, guards_in_use)
        guard.used_at = monotonic()
        return guard

    def acquire_guards(self, model: str, versions: Collection[str]) -> list[ServedGuard]:
        """Return a guard for each of `versions`. None of them replaces another."""
        guards: list[ServedGuard] = []
        for version in versions:
            guards.append(self.acquire_guard(model, version, guards))
        return guards

    def acquire_any_guard(self, model: str) -> ServedGuard:
        """Return a guard for events that have no version. The choice is stable, so that they stay in order."""
        if guards := self._guards.get(model):
            return max(guards.values(), key=attrgetter("has_policy"))
        return self.acquire_guard(model, "")

    def list_guards(self) -> list[ServedGuard]:
        with self._lock:
            return self._list_guards()

    def count_dropped_events(self) -> int:
        return self._evicted_drop_count + sum(guard.stats().dropped for guard in self.list_guards())

    def list_channels(self) -> Sequence[GuardChannel]:
        return [guard.channel for guard in self.list_guards()]

    def select_due_channels(self, channels: Sequence[GuardChannel]) -> Iterator[GuardChannel]:
        partial_block_count, drained_before = 0, monotonic() - _MIN_BLOCK_INTERVAL_SECONDS
        for channel in channels:
            if len(channel.telemetry) >= ROWS_PER_BLOCK or self._budget.used_share > _MAX_DELAYED_BUDGET_SHARE:
                yield channel
            elif channel.drained_at <= drained_before and partial_block_count < MAX_PARTIAL_BLOCK_COUNT:
                partial_block_count += 1
                yield channel

    def select_partitions(self, partition_count: int) -> Iterable[int]:
        with self._lock:
            return self._store.select_partitions(partition_count)

    def read_records(self, partition_index: int, records: Iterable[PolicyRecord]) -> None:
        for key, value in records:
            with self._lock:
                if key == READY_KEY and value is not None:
                    self._store.mark_ready(partition_index)
                    models = [model for model in self._guards if self._store.get_partition(model) == partition_index]
                else:
                    models = [*filter(None, [self._store.store_record(partition_index, key or b"", value)])]
                for model in models:
                    for guard in self._guards.get(model, {}).values():
                        guard.channel.read_records(partition_index, [(key, value)])

    def _list_guards(self) -> list[ServedGuard]:
        return [guard for guards in self._guards.values() for guard in guards.values()]

    def _add_guard(self, model: str, version: str, guards_in_use: Collection[ServedGuard]) -> ServedGuard:
        with self._lock:  # The guard must not miss a record between the copy of the store and its registration.
            subscription = self._store.create_subscription(model, version)
            guard = ServedGuard(model, version, subscription, self._create_cache(model, version), self._budget)
            if self._store.has_model(model):  # Otherwise a cached policy keeps its own naming.
                guard.channel.refresh_policy()
            self._enforce_limits(guard, guards_in_use)
            self._guards.setdefault(model, {})[version] = guard
        return guard

    def _is_known(self, model: str) -> bool:
        return model in self._models or self._store.has_model(model)

    def _enforce_limits(self, new_guard: ServedGuard, guards_in_use: Collection[ServedGuard]) -> None:
        """Evict a guard if `new_guard` would exceed a limit. Raises RequestError if none may be evicted."""
        guards = self._list_guards()
        limits = [(guards, self._max_guard_count, "guards (--max-guards)")]
        if not new_guard.has_policy:
            waiting_guards = [guard for guard in guards if not guard.has_policy]
            if self._is_known(new_guard.model):
                peers = [guard for guard in waiting_guards if guard.model == new_guard.model]
                limits.insert(0, (peers, MAX_NEW_VERSION_COUNT, "values of `model_version` with no policy"))
            else:
                peers = [guard for guard in waiting_guards if not self._is_known(guard.model)]
                limits.insert(0, (peers, MAX_UNKNOWN_GUARD_COUNT, "guards of models that no worker knows"))
        for peers, max_count, description in limits:
            if len(peers) >= max_count:
                candidates = [peer for peer in peers if peer not in guards_in_use and self._may_evict(peer, new_guard)]
                if not candidates:
                    message = f"The server has reached its limit of {max_count} {description}, and all are in use"
                    raise RequestError(HTTPStatus.TOO_MANY_REQUESTS, message)
                self._evict_guard(min(candidates, key=self._get_eviction_key))
                return

    def _get_priority(self, guard: ServedGuard) -> tuple[bool, bool, bool]:
        """A made-up model can get a policy too, so the configuration is the last criterion."""
        return guard.has_policy, self._is_known(guard.model), self._store.is_configured(guard.model)

    def _get_eviction_key(self, guard: ServedGuard) -> tuple[bool, tuple[bool, ...], float]:
        return guard.channel.has_unsent_data(), self._get_priority(guard), guard.used_at

    def _may_evict(self, guard: ServedGuard, new_guard: ServedGuard) -> bool:
        """Queued events are dropped only for a guard of higher priority."""
        priority, new_priority = self._get_priority(guard), self._get_priority(new_guard)
        if guard.channel.has_unsent_data():
            return priority < new_priority
        return not guard.has_policy or priority <= new_priority or monotonic() - guard.used_at > _IDLE_SECONDS

    def _evict_guard(self, guard: ServedGuard) -> None:
        del self._guards[guard.model][guard.version]
        if not self._guards[guard.model]:
            del self._guards[guard.model]
        stats = guard.stats()
        self._evicted_drop_count += stats.dropped + stats.queued
        if stats.queued:
            message = "A limit on guards was reached, so %d queued events of model %s were dropped."
            log.warning(message, stats.queued, guard.model)
        self._budget.release_bytes(guard.channel.telemetry)
        self.eviction_count += 1
