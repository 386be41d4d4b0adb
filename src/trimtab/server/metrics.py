"""The server's Prometheus metrics. Only a version with a policy gets a label, so clients cannot add series."""

from collections import Counter
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from trimtab.protocol.verdict import Reason
from trimtab.server.guard_pool import GuardPool

_DURATION_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0)


class ServerMetrics:
    """Only the event loop may use it. `is_connected` returns the state of the Kafka thread."""

    def __init__(self, pool: GuardPool, is_connected: Callable[[], bool]) -> None:
        self._pool = pool
        self._is_connected = is_connected
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._durations = Histogram(
            "trimtab_server_request_duration_seconds",
            "The time from a request's headers to its response.",
            buckets=_DURATION_BUCKETS,
            registry=self._registry,
        )
        self._request_counts: Counter[tuple[str, int]] = Counter()
        self.verdict_counts = dict.fromkeys(Reason, 0)

    def record_request(self, endpoint_name: str, status: int, duration_seconds: float) -> None:
        self._request_counts[endpoint_name, status] += 1
        self._durations.observe(duration_seconds)

    def encode_text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("trimtab_server_requests", "API requests.", labels=["endpoint", "status"])
        for (endpoint_name, status), count in self._request_counts.items():
            requests.add_metric([endpoint_name, str(status)], count)
        verdicts = CounterMetricFamily("trimtab_server_verdicts", "Verdicts that were returned.", labels=["reason"])
        for reason, count in self.verdict_counts.items():
            verdicts.add_metric([reason.value], count)
        yield from (requests, verdicts)
        yield from self._collect_guard_metrics()

    def _collect_guard_metrics(self) -> Iterator[Metric]:
        pool, labels = self._pool, ["model", "version"]
        stats_by_guard = {guard: guard.stats() for guard in pool.list_guards()}
        versions = GaugeMetricFamily("trimtab_server_policy_version", "The policy in use.", labels=labels)
        ages = GaugeMetricFamily("trimtab_server_policy_age_seconds", "The time since its receipt.", labels=labels)
        for guard, stats in stats_by_guard.items():
            if stats.policy_age is not None:
                versions.add_metric([guard.model, guard.version], stats.policy_version)
                ages.add_metric([guard.model, guard.version], stats.policy_age)
        yield from (versions, ages)
        queued_count = sum(stats.queued for stats in stats_by_guard.values())
        yield GaugeMetricFamily("trimtab_server_kafka_connected", "1 if Kafka is reachable.", int(self._is_connected()))
        yield GaugeMetricFamily("trimtab_server_guards", "Model versions in memory.", len(stats_by_guard))
        yield CounterMetricFamily("trimtab_server_evicted_guards", "Guards evicted at a limit.", pool.eviction_count)
        yield GaugeMetricFamily("trimtab_server_queued_events", "Events that wait for Kafka.", queued_count)
        yield CounterMetricFamily("trimtab_server_dropped_events", "Events never sent.", pool.count_dropped_events())
