"""Decide whether version B of a model is worse than version A. It is a pure function of the two versions' rows."""

from math import isfinite
from typing import Literal

import msgspec
import numpy as np

from trimtab.calibration.context import ModelContext
from trimtab.columnar.table import Array
from trimtab.errors import ConfigError
from trimtab.quality.comparison.intervals import MIN_LABEL_COUNT, Intervals, MetricResampler, ResampledMetrics
from trimtab.quality.comparison.requests import MatchedRequests, match_requests
from trimtab.quality.comparison.rows import VersionRows
from trimtab.quality.comparison.slices import SliceDifference, find_slice_differences
from trimtab.quality.metrics.registry import METRICS_BY_TASK, Metric
from trimtab.quality.metrics.window import VERDICT_BIN_BUDGET

type ComparisonVerdict = Literal["better", "no_worse", "worse", "unknown"]

# If one version leaves out more of its requests than this beyond the other, no verdict in its favor is given.
_MAX_FAILURE_SHARE_GAP, _MAX_UNOBSERVED_SHARE_GAP = 0.01, 0.02


class Criterion(msgspec.Struct, frozen=True, kw_only=True):
    """Version B is worse if `metric` is worse than version A's by more than `margin`."""

    metric: str | None = None  # By default, mae for regression, f1 for two classes, and accuracy for more.
    margin: float = 0.05
    # A relative margin is a share of version A's error: its metric's distance from the best possible value.
    is_margin_relative: bool = True
    confidence: float = 0.95

    def resolve_metric(self, context: ModelContext) -> str:
        """Raises ConfigError if `metric` cannot rank two versions of this task."""
        if self.metric is None:
            return "mae" if not context.task.has_classes else "accuracy" if len(context.schema.classes) > 2 else "f1"
        metrics = METRICS_BY_TASK[context.task_name].metrics
        if self.metric not in (names := [name for name in metrics if metrics[name].higher_is_better is not None]):
            raise ConfigError(
                f"for {context.task_name}, the metric must be one of {', '.join(names)}, got {self.metric!r}."
            )
        return self.metric


class MetricDifference(msgspec.Struct, frozen=True, kw_only=True):
    """`difference` is `b - a`, and `lower` and `upper` bound it. An undefined value is None."""

    a: float | None
    b: float | None
    difference: float | None
    lower: float | None
    upper: float | None


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    """Each list of counts has that of version A, and that of version B."""

    verdict: ComparisonVerdict
    reason: str
    metric: str | None  # None while the model's task is unknown.
    positive_class: str | None = None
    margin: float | None  # In the metric's unit.
    confidence: float
    prediction_counts: list[int]
    label_counts: list[int]  # Of the rows that are compared.
    paired_count: int  # The labeled requests that both versions answered.
    metrics: dict[str, MetricDifference]
    slices: list[SliceDifference] = []
    tested_slice_count: int = 0
    notes: list[str] = []


def compare_versions(
    context: ModelContext,
    a: VersionRows,
    b: VersionRows,
    criterion: Criterion = Criterion(),  # noqa: B008  It is immutable.
    *,
    positive_class: str | None = None,
    window_count: float = 1.0,
) -> Comparison:
    """Compare version `b` with version `a`. The verdict stays valid if this is called again with more rows.

    If older rows are dropped between calls, pass as `window_count` all rows so far divided by those that are left.
    The error rate is divided by its square, so that its sum over all positions of a sliding window is finite.
    """
    metric_name, metrics = criterion.resolve_metric(context), METRICS_BY_TASK[context.task_name].metrics
    metric, metric_index = metrics[metric_name], list(metrics).index(metric_name)
    error_rate = (1 - criterion.confidence) / max(window_count, 1) ** 2
    has_scores = not all(np.isnan(rows.samples.model_uncertainty).all() for rows in (a, b))
    versions = a.drop_pending_rows(), b.drop_pending_rows()
    matched = match_requests(*versions)
    resampler = MetricResampler(context, versions, positive_class, VERDICT_BIN_BUDGET if has_scores else 0)
    label_counts, notes = matched.requests.count_labels(), _describe_unobserved_requests(matched)
    verdict: ComparisonVerdict
    if resampled := resampler.resample_metrics(matched.requests):
        values, differences = resampled.values, resampled.compute_intervals(lambda a, b: b - a, error_rate)
        verdict, reason = _decide_verdict(resampled, metric, metric_index, criterion, error_rate)
        if objection := _find_objection(verdict, a, b, matched):
            verdict, reason = "unknown", objection
        slices, tested_slice_count = find_slice_differences(resampler, matched.requests, metric_name, error_rate)
    else:
        labeled = [rows.samples[~np.isnan(rows.samples.prediction + rows.samples.label)] for rows in (a, b)]
        values = np.array([*map(resampler.compute_metrics, labeled)])
        differences = Intervals(values[1] - values[0], *np.full((2, len(metrics)), np.nan))
        verdict, reason = "unknown", _describe_shortage(label_counts, [*map(len, labeled)])
        label_counts, slices, tested_slice_count = [*map(len, labeled)], [], 0
    columns = (map(_to_optional, column.tolist()) for column in (*values, *differences))
    return Comparison(
        verdict=verdict,
        reason=reason,
        metric=metric_name,
        positive_class=positive_class,
        margin=_to_optional(float(_compute_margins(values[0], metric, criterion)[metric_index])),
        confidence=criterion.confidence,
        prediction_counts=[len(a), len(b)],
        label_counts=label_counts,
        paired_count=matched.paired_count,
        metrics={
            name: MetricDifference(a=a_value, b=b_value, difference=difference, lower=lower, upper=upper)
            for name, a_value, b_value, difference, lower, upper in zip(metrics, *columns, strict=True)
        },
        slices=slices,
        tested_slice_count=tested_slice_count,
        notes=notes,
    )


def _to_optional(value: float) -> float | None:
    return value if isfinite(value) else None


def _compute_margins(a_values: Array, metric: Metric[object], criterion: Criterion) -> Array:
    if not criterion.is_margin_relative:
        return np.full(a_values.shape, criterion.margin)
    return criterion.margin * (metric.maximum - a_values if metric.higher_is_better else a_values - metric.minimum)


def _decide_verdict(
    resampled: ResampledMetrics, metric: Metric[object], index: int, criterion: Criterion, error_rate: float
) -> tuple[ComparisonVerdict, str]:
    """A relative margin is itself an estimate, so the excess over it must also be significant."""
    sign = -1 if metric.higher_is_better else 1
    margin = _compute_margins(resampled.values[0], metric, criterion)[index]
    harm = resampled.compute_intervals(lambda a, b: sign * (b - a), error_rate)
    excess = resampled.compute_intervals(
        lambda a, b: sign * (b - a) - _compute_margins(a, metric, criterion), error_rate
    )
    if harm.upper[index] < 0:
        return "better", "The whole interval of the difference is in its favor."
    if harm.upper[index] < margin and excess.upper[index] < 0:
        return "no_worse", "The interval of the difference rules out a loss as large as the margin."
    if harm.lower[index] > margin and excess.lower[index] > 0:
        return "worse", "The whole interval of the difference is beyond the margin."
    if np.isnan(harm.upper[index]):
        return "unknown", "The metric is undefined for a version, or depends on too few of its labels."
    if margin == 0 and criterion.is_margin_relative:
        return "unknown", "The relative margin is 0, so only a real difference decides. Give an absolute margin."
    return "unknown", "A loss as large as the margin is neither ruled out nor shown. More labels are needed."


def _find_objection(verdict: ComparisonVerdict, a: VersionRows, b: VersionRows, matched: MatchedRequests) -> str | None:
    """Return why `verdict` may result from the requests that the metrics of the favored version leave out."""
    if verdict == "unknown":
        return None
    if matched.awaits_labels:
        return "No rejected request has a label yet, and more requests are needed to tell whether any will."
    favored_index = 0 if verdict == "worse" else 1
    a_share, b_share = (float(np.isnan(rows.samples.prediction).mean()) for rows in (a, b))
    if favored_index and b_share - a_share > _MAX_FAILURE_SHARE_GAP:
        return (
            f"The second version gave no valid prediction for {b_share:.1%} of its requests, and the first for "
            f"{a_share:.1%}. The metrics leave those out."
        )
    shares = matched.unobserved_unpaired_shares
    if shares[favored_index] - shares[1 - favored_index] > _MAX_UNOBSERVED_SHARE_GAP:
        return (
            f"Rejected requests have no labels, and the first version rejected {shares[0]:.1%} and the second "
            f"{shares[1]:.1%}, which favors the one that rejected more. Set audit to 0.05 or more, or use a shadow."
        )
    return None


def _describe_shortage(comparable_counts: list[int], label_counts: list[int]) -> str:
    if min(label_counts) < MIN_LABEL_COUNT or 2 * min(comparable_counts) > min(label_counts):
        counts = " and ".join(f"{count:,}" for count in comparable_counts)
        return f"Each version needs {MIN_LABEL_COUNT} labels from the same period, and they have {counts}."
    return (
        "The versions served at different times, so a difference may come from the traffic and not from the versions. "
        "Serve both at once: split the traffic, or run one as a shadow."
    )


def _describe_unobserved_requests(matched: MatchedRequests) -> list[str]:
    notes = []
    if share := matched.unobserved_paired_share:
        notes.append(f"{share:.1%} of the paired requests are left out, because rejected requests have no labels.")
    if any(matched.unobserved_unpaired_shares):
        notes.append("Rejected requests have no labels, so each version is measured on the requests that it accepted.")
    return notes
