"""Prometheus metrics, collected at each scrape from the models that this worker owns."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, get_args, override

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from trimtab.alerts.tracker import HYSTERESIS_BY_KIND
from trimtab.outputs.snapshots import DestinationSnapshot, ModelSnapshot, PartitionSnapshot, WorkerSnapshot
from trimtab.status import MetricEstimate, ModelStatus, SliceMetrics, ThresholdConstraint, VersionStatus

type _Sample = tuple[tuple[str, ...], float | None]  # The label values, and the value if it is defined.


class _ScalarMetric[Source](NamedTuple):
    """A metric with one series for each model, version, partition or destination."""

    help_text: str
    get_value: Callable[[Source], float | None]


class _BreakdownMetric[Source](NamedTuple):
    """A metric with one more label. `get_values` returns the metric's value for each value of that label."""

    help_text: str
    label_name: str
    get_values: Callable[[Source], Mapping[str, float | None]]


CONDITION_CODES = frozendict(ok=0, starting=1, warning=2, critical=3)
# Each key is a field of `Totals`.
_COUNTER_HELP_TEXTS = frozendict(
    predictions="Predictions, excluding duplicates.",
    rejections="Predictions sent to the fallback.",
    would_reject="Rejections, including those that observe mode did not apply.",
    uncovered="Predictions whose input is unlike every labeled input, such as a new category.",
    labels="Labels, excluding duplicates.",
    labels_joined="Labels that were joined to their prediction.",
    labels_unusable="Labels that were empty, or not valid for the task.",
    labels_expired="Labels that expired with no matching prediction.",
    labels_defaulted="Predictions that were given default_label.",
    labels_late="Labels that arrived too late to replace default_label.",
    predictions_expired="Predictions that got no label within label_window.",
    predictions_sampled_out="Predictions dropped from the join at max_pending. If above zero, the join is a sample.",
    duplicate_predictions="Predictions that repeat the id, version, time and values of an earlier one.",
    duplicate_labels="Labels of a prediction that was already labeled.",
    suspect_timestamps="Events whose timestamp was invalid or from a skewed clock, and was replaced.",
    intervals_judged="Labeled predictions that were served an interval or a class set.",
    intervals_covered="Labeled predictions whose interval or class set contained the label.",
    accepted_judged="Labeled predictions that were accepted.",
    accepted_bad="Labeled predictions that were accepted and were bad.",
    dead_letters="Records that could not be decoded.",
    tombstones="Records with no value.",
    requests_unmatched="Separately logged requests whose response never arrived.",
    responses_unmatched="Responses whose request never arrived. They count as predictions with no features.",
    model_failures="Requests on which the model raised an exception or timed out.",
    guard_drops="Events that guards could not send.",
    losses="One-off losses, such as unread records that Kafka deleted.",
    records_lost="The Kafka records of one-off losses, where their number is known.",
)
_MODEL_GAUGES: frozendict[str, _ScalarMetric[ModelStatus]] = frozendict(
    condition=_ScalarMetric(
        "0 is ok, 1 is starting, 2 is warning and 3 is critical.", lambda status: CONDITION_CODES[status.condition]
    ),
    target_rejection_ratio=_ScalarMetric("The target_rejection setting.", lambda status: status.target_rejection),
    max_rejection_ratio=_ScalarMetric("The max_rejection in effect.", lambda status: status.max_rejection),
    max_risk_ratio=_ScalarMetric("The max_risk in effect.", lambda status: status.max_risk),
    target_coverage_ratio=_ScalarMetric("The coverage setting.", lambda status: status.target_coverage),
    waiting_predictions=_ScalarMetric("Predictions waiting for a label.", lambda status: status.waiting_predictions),
    waiting_labels=_ScalarMetric("Labels waiting for a prediction.", lambda status: status.waiting_labels),
    label_delay_seconds=_ScalarMetric(
        "The recent median time from a prediction to its label.", lambda status: status.label_delay
    ),
)
_MODEL_BREAKDOWNS: frozendict[str, _BreakdownMetric[ModelStatus]] = frozendict(
    open_problems=_BreakdownMetric[ModelStatus](
        "The open problems of a telemetry alert, by cause.",
        "cause",
        lambda status: Counter(problem.cause for problem in status.problems),
    ),
    open_problem_records=_BreakdownMetric[ModelStatus](
        "The records that the open problems of a telemetry alert have lost, by cause.",
        "cause",
        lambda status: sum((Counter({problem.cause: problem.record_count}) for problem in status.problems), Counter()),
    ),
    silenced=_BreakdownMetric[ModelStatus](
        "1 for each kind of alert whose notifications are silenced.",
        "kind",
        lambda status: {
            kind: 1 for silence in status.silences for kind in HYSTERESIS_BY_KIND if silence.includes_kind(kind)
        },
    ),
    positive_class=_BreakdownMetric(
        "1 for the class that a binary classifier's quality metrics describe.",
        "class",
        lambda status: {} if status.positive_class is None else {status.positive_class: 1},
    ),
    feature_drift_ratio=_BreakdownMetric(
        "A feature's distance from the reference. Only the 50 largest are exported.",
        "feature",
        lambda status: status.drift,
    ),
    feature_missing_ratio=_BreakdownMetric(
        "The share of recent requests that lack a feature. Only the 50 largest are exported.",
        "feature",
        lambda status: status.missing,
    ),
)
_VERSION_GAUGES: frozendict[str, _ScalarMetric[VersionStatus]] = frozendict(
    rejection_ratio=_ScalarMetric(
        "The share of recent requests that were rejected.", lambda version: version.recent.rejection_rate
    ),
    uncovered_ratio=_ScalarMetric(
        "The share of recent inputs that are unlike every labeled input.",
        lambda version: version.recent.uncovered_share,
    ),
    risk_ratio=_ScalarMetric(
        "The share of recent accepted, labeled predictions that were bad.", lambda version: version.recent.risk
    ),
    bad_ratio=_ScalarMetric(
        "The share of recent labeled predictions that were bad, whether accepted or rejected.",
        lambda version: version.recent.bad_share,
    ),
    estimated_bad_ratio=_ScalarMetric(
        "The share of recent predictions that are bad, estimated before their labels arrive.",
        lambda version: version.estimated_bad_share,
    ),
    model_share_ratio=_ScalarMetric(
        "The share of recent requests that the model decided.", lambda version: version.recent.model_share
    ),
    coverage_ratio=_ScalarMetric(
        "The share of recent labels that were in their interval or class set.", lambda version: version.recent.coverage
    ),
    interval_width=_ScalarMetric(
        "The mean width of recent intervals, in the label's units.", lambda version: version.recent.interval_width
    ),
    threshold=_ScalarMetric("The uncertainty above which a prediction is rejected.", lambda version: version.threshold),
    policy_version=_ScalarMetric(
        "The version of the latest published policy.", lambda version: version.policy_version or None
    ),
    guard_policy_version=_ScalarMetric(
        "The policy version that guards last reported using.", lambda version: version.guard_policy_version or None
    ),
    calibration_rows=_ScalarMetric(
        "Labeled rows in the rolling calibration set.", lambda version: version.calibration_rows
    ),
)
_VERSION_BREAKDOWNS: frozendict[str, _BreakdownMetric[VersionStatus]] = frozendict(
    verdict_ratio=_BreakdownMetric(
        "The share of recent requests with each verdict reason.", "reason", lambda version: version.verdicts
    ),
    decision_ratio=_BreakdownMetric(
        "The share of recent requests with each of the 10 most frequent decisions or predicted classes.",
        "decision",
        lambda version: version.decisions,
    ),
    feature_importance_ratio=_BreakdownMetric(
        "A feature's share of the importance in recent predictions. Only the 20 largest are exported.",
        "feature",
        lambda version: version.importance,
    ),
    quality_estimate=_BreakdownMetric(
        "An estimate of a metric, such as recall or mae, for the latest window, from before its labels arrived.",
        "metric",
        lambda version: {name: value.estimate for name, value in _get_estimates(version).items()},
    ),
    quality_estimate_lower=_BreakdownMetric(
        "The lower end of the 90% bounds of quality_estimate.",
        "metric",
        lambda version: {name: value.lower for name, value in _get_estimates(version).items()},
    ),
    quality_estimate_upper=_BreakdownMetric(
        "The upper end of the 90% bounds of quality_estimate.",
        "metric",
        lambda version: {name: value.upper for name, value in _get_estimates(version).items()},
    ),
    threshold_limit=_BreakdownMetric(
        "1 for the constraint that sets the threshold now, and 0 for the others.",
        "limit",
        lambda version: {constraint: constraint == version.limit for constraint in get_args(ThresholdConstraint)},
    ),
    segment_rejection_ratio=_BreakdownMetric[VersionStatus](
        "The recent rejection rate in one segment.",
        "segment",
        lambda version: {name: rates.rejection_rate for name, rates in version.segments.items()},
    ),
    segment_risk_ratio=_BreakdownMetric[VersionStatus](
        "The recent risk in one segment.",
        "segment",
        lambda version: {name: rates.risk for name, rates in version.segments.items()},
    ),
    segment_coverage_ratio=_BreakdownMetric[VersionStatus](
        "The recent coverage in one segment.",
        "segment",
        lambda version: {name: rates.coverage for name, rates in version.segments.items()},
    ),
)
_SLICE_GAUGES: frozendict[str, _ScalarMetric[SliceMetrics]] = frozendict(
    quality_labels=_ScalarMetric(
        "The labels from which a slice's quality is computed.", lambda metrics: metrics.label_count
    ),
)
_SLICE_BREAKDOWNS: frozendict[str, _BreakdownMetric[SliceMetrics]] = frozendict(
    quality=_BreakdownMetric(
        "A realized metric, such as recall or mae, over the latest labeled windows. An empty slice is all traffic.",
        "metric",
        lambda metrics: metrics.values,
    ),
)
_PARTITION_METRICS: frozendict[str, _ScalarMetric[PartitionSnapshot]] = frozendict(
    blocks_total=_ScalarMetric(
        "Records read from a partition of the block topic.", lambda partition: partition.block_count
    ),
    unusable_blocks_total=_ScalarMetric(
        "Records of the block topic that became dead letters.", lambda partition: partition.unusable_block_count
    ),
    evicted_models_total=_ScalarMetric(
        "Unconfigured models with few events that a full partition evicted.",
        lambda partition: partition.evicted_model_count,
    ),
    last_checkpoint_timestamp_seconds=_ScalarMetric(
        "The Unix time of a partition's latest checkpoint.", lambda partition: partition.checkpointed_at
    ),
)
_DESTINATION_METRICS: frozendict[str, _ScalarMetric[DestinationSnapshot]] = frozendict(
    destination_retrying=_ScalarMetric(
        "1 while a notification waits for a destination that has failed.", lambda destination: destination.is_retrying
    ),
    destination_failures_total=_ScalarMetric(
        "Requests to a destination that failed.", lambda destination: destination.failure_count
    ),
    notifications_dropped_total=_ScalarMetric(
        "Notifications that a destination refused permanently.", lambda destination: destination.dropped_count
    ),
)


class WorkerCollector(Collector):
    """Builds all of trimtab's metrics from one snapshot per scrape."""

    def __init__(self, get_snapshot: Callable[[], WorkerSnapshot]) -> None:
        self._get_snapshot = get_snapshot

    @override
    def collect(self) -> Iterator[Metric]:
        snapshot = self._get_snapshot()
        statuses = [model.status for model in snapshot.models]
        yield from _collect_counters(snapshot.models)
        yield from _collect_model_metrics(statuses)
        yield from _collect_alert_metrics(statuses)
        yield from _collect_version_metrics(statuses)
        yield from _collect_worker_metrics(snapshot)


def _get_estimates(version: VersionStatus) -> dict[str, MetricEstimate]:
    return version.estimated_metrics.values if version.estimated_metrics else {}


def _build_family(name: str, help_text: str, label_names: list[str], samples: Iterable[_Sample]) -> Metric:
    """Build a counter if `name` ends in `_total`, and otherwise a gauge."""
    family_type = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = family_type(f"trimtab_{name}", help_text, labels=label_names)
    for label_values, value in samples:
        if value is not None:  # An undefined value is omitted, because 0 would be read as a measurement.
            family.add_metric(label_values, value)
    return family


def _build_scalar_families[Source](
    metrics: Mapping[str, _ScalarMetric[Source]], label_names: list[str], sources: Mapping[tuple[str, ...], Source]
) -> Iterator[Metric]:
    """The keys of `sources` are the values of `label_names`."""
    for name, metric in metrics.items():
        samples = ((label_values, metric.get_value(source)) for label_values, source in sources.items())
        yield _build_family(name, metric.help_text, label_names, samples)


def _build_breakdown_families[Source](
    metrics: Mapping[str, _BreakdownMetric[Source]], label_names: list[str], sources: Mapping[tuple[str, ...], Source]
) -> Iterator[Metric]:
    """The keys of `sources` are the values of `label_names`."""
    for name, metric in metrics.items():
        samples = (
            ((*label_values, key), value)
            for label_values, source in sources.items()
            for key, value in metric.get_values(source).items()
        )
        yield _build_family(name, metric.help_text, [*label_names, metric.label_name], samples)


def _collect_counters(snapshots: list[ModelSnapshot]) -> Iterator[Metric]:
    for field, help_text in _COUNTER_HELP_TEXTS.items():
        counts_since_start = (
            ((snapshot.status.model,), getattr(snapshot.status, field) - getattr(snapshot.totals_at_start, field))
            for snapshot in snapshots
        )
        yield _build_family(f"{field}_total", help_text, ["model"], counts_since_start)
    trigger_counts = (((snapshot.status.model,), snapshot.retrain_trigger_count) for snapshot in snapshots)
    yield _build_family("retrain_triggers_total", "Retrain triggers sent.", ["model"], trigger_counts)
    yield _build_family(
        "policy_changes_total",
        "Policies for a new version or with a new constraint on the threshold, by constraint.",
        ["model", "limit"],
        (
            ((snapshot.status.model, constraint), snapshot.policy_change_counts.get(constraint, 0))
            for snapshot in snapshots
            for constraint in get_args(ThresholdConstraint)
        ),
    )


def _collect_model_metrics(statuses: list[ModelStatus]) -> Iterator[Metric]:
    sources: dict[tuple[str, ...], ModelStatus] = {(status.model,): status for status in statuses}
    yield from _build_scalar_families(_MODEL_GAUGES, ["model"], sources)
    yield from _build_breakdown_families(_MODEL_BREAKDOWNS, ["model"], sources)


def _collect_alert_metrics(statuses: list[ModelStatus]) -> Iterator[Metric]:
    alerts = [
        ((alert.model, alert.model_version or "", alert.kind), alert) for status in statuses for alert in status.alerts
    ]
    yield _build_family(
        "alert_firing",
        "1 for each firing alert.",
        ["model", "version", "kind", "severity"],
        (((*label_values, alert.severity), 1) for label_values, alert in alerts),
    )
    yield _build_family(
        "alert_cause_ratio",
        "The effect size, from 0 to 1, of each of the 5 strongest causes of a firing alert.",
        ["model", "version", "kind", "feature"],
        (
            ((*label_values, feature), effect)
            for label_values, alert in alerts
            # Several segments of one feature can be causes. A series must be unique, so keep the first.
            for feature, effect in {cause.feature: cause.effect for cause in reversed(alert.causes)}.items()
        ),
    )


def _collect_version_metrics(statuses: list[ModelStatus]) -> Iterator[Metric]:
    """Replaced versions are omitted, because their last values would stay on every chart forever."""
    sources: dict[tuple[str, ...], VersionStatus] = {
        (status.model, name): version
        for status in statuses
        for name, version in status.versions.items()
        if version.serving
    }
    yield from _build_scalar_families(_VERSION_GAUGES, ["model", "version"], sources)
    yield from _build_breakdown_families(_VERSION_BREAKDOWNS, ["model", "version"], sources)
    yield from _collect_quality_metrics(sources)


def _collect_quality_metrics(versions: Mapping[tuple[str, ...], VersionStatus]) -> Iterator[Metric]:
    """The keys of `versions` are the model's name and the version's. The status limits the number of slices."""
    slices = {
        (*label_values, name): metrics
        for label_values, version in versions.items()
        if version.metrics
        for name, metrics in version.metrics.slices.items()
    }
    yield from _build_scalar_families(_SLICE_GAUGES, ["model", "version", "slice"], slices)
    yield from _build_breakdown_families(_SLICE_BREAKDOWNS, ["model", "version", "slice"], slices)


def _collect_worker_metrics(snapshot: WorkerSnapshot) -> Iterator[Metric]:
    yield _build_family("worker_ready", "1 while /readyz passes.", [], [((), not snapshot.unready_reason)])
    yield _build_family("config_version", "The configuration version in use.", [], [((), snapshot.config_version)])
    yield _build_family(
        "config_refused",
        "1 while this worker cannot use the group's current configuration.",
        [],
        [((), snapshot.has_refused_config)],
    )
    lags = (((topic, str(partition)), lag) for (topic, partition), lag in snapshot.consumer_lag.items())
    yield _build_family("consumer_lag_records", "Records not yet fetched.", ["topic", "partition"], lags)
    sources: dict[tuple[str, ...], PartitionSnapshot] = {
        (str(index),): partition for index, partition in snapshot.partitions.items()
    }
    yield from _build_scalar_families(_PARTITION_METRICS, ["partition"], sources)
    destinations: dict[tuple[str, ...], DestinationSnapshot] = {
        (name,): destination for name, destination in snapshot.destinations.items()
    }
    yield from _build_scalar_families(_DESTINATION_METRICS, ["destination"], destinations)
