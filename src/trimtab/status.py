"""The records that a monitor reports: the source of the status topic, `trimtab status`, alerts and metrics."""

from typing import Literal

import msgspec

from trimtab.protocol.silences import Silence

COMMAND_SUCCEEDED = "done"  # A command's outcome, when it succeeded.
ALL_TRAFFIC_SLICE, ACCEPTED_SLICE, REJECTED_SLICE = "", "verdict=accepted", "verdict=rejected"
Severity = Literal["info", "warning", "critical"]
Condition = Literal["starting", "ok", "warning", "critical"]
ThresholdConstraint = Literal["target", "fixed", "risk", "uncovered", "cap", "pinned", "frozen"]


class Cause(msgspec.Struct, frozen=True):
    """A feature that explains an alert."""

    feature: str
    effect: float  # The effect size, from 0 to 1.
    detail: str


class Alert(msgspec.Struct, frozen=True):
    """One state change of an alert. `time` is when it changed and `since` when it began, as ISO 8601."""

    id: str
    model: str
    model_version: str | None  # None if the alert concerns all versions.
    kind: str
    severity: Severity
    state: Literal["firing", "resolved"]
    time: str
    since: str
    summary: str
    causes: list[Cause]
    incident: str | None = None  # The id of the model's incident that was open at this change.
    resolution: str | None = None  # Why it resolved. `summary` then has this and the last summary.


class Incident(msgspec.Struct, frozen=True):
    """Open while a model has any alert above `info`. Its kind, severity and summary are the most severe alert's."""

    id: str
    model: str
    kind: str
    severity: Severity
    state: Literal["firing", "resolved"]
    time: str
    since: str
    summary: str
    alerts: list[Alert]
    silenced: bool = False  # Whether silences include all of its alerts above `info`.
    notified: bool = True  # False if it has been silenced since it began.


class Problem(msgspec.Struct, frozen=True):
    """One open cause of a model's `telemetry` alert."""

    cause: str
    subject: str  # Such as the name of a topic. It is empty if the problem concerns the whole model.
    summary: str
    record_count: int  # The records lost since the problem began, or 0.


class Totals(msgspec.Struct):
    """Exact counts since the first event."""

    predictions: int = 0
    rejections: int = 0
    would_reject: int = 0  # Rejections, plus those that `observe` suppressed.
    no_policy: int = 0
    uncovered: int = 0
    labels: int = 0
    labels_joined: int = 0
    labels_unusable: int = 0  # Joined, but the label or its prediction is not valid for the task.
    labels_expired: int = 0
    labels_defaulted: int = 0  # Predictions that were given `default_label`.
    labels_late: int = 0  # They arrived after their prediction's `label_window` had ended with no label.
    predictions_expired: int = 0
    predictions_sampled_out: int = 0
    duplicate_predictions: int = 0
    duplicate_labels: int = 0
    suspect_timestamps: int = 0
    intervals_judged: int = 0  # Labeled predictions that were served an interval or a class set.
    intervals_covered: int = 0
    accepted_judged: int = 0  # Accepted predictions that have a label.
    accepted_bad: int = 0
    dead_letters: int = 0
    tombstones: int = 0
    requests_unmatched: int = 0  # Logged separately from their responses, which never arrived.
    responses_unmatched: int = 0  # These count as predictions with no features.
    guard_drops: int = 0
    model_failures: int = 0  # Requests on which the model raised or timed out, as guards report them.
    losses: int = 0  # One-off losses, each of which raised `telemetry`.
    records_lost: int = 0  # The Kafka records of those losses, where their number is known.


class RecentRates(msgspec.Struct):
    """Shares over the latest rows, and their mean interval width. An undefined value is None."""

    rejection_rate: float | None = None
    uncovered_share: float | None = None
    coverage: float | None = None
    risk: float | None = None
    bad_share: float | None = None
    interval_width: float | None = None
    model_share: float | None = None


class CurvePoint(msgspec.Struct, frozen=True):
    """The result of one threshold on the calibration set. `accepted` and `bad` are row counts."""

    threshold: float
    rejection: float
    accepted: int
    bad: int
    risk: float  # Weighted by the number of requests that each label represents.
    effective_count: float | None = None  # The number of equally weighted rows that would give `risk` this precision.


class BoundedCurvePoint(CurvePoint, frozen=True, kw_only=True):
    """A point with the Clopper-Pearson confidence interval of its risk."""

    risk_low: float
    risk_high: float


class CertifiedCurve(msgspec.Struct, frozen=True):
    points: list[BoundedCurvePoint]
    max_risk: float
    confidence: float
    certified: BoundedCurvePoint | None  # The highest threshold whose risk is certified to be below `max_risk`.


class FallbackValue(msgspec.Struct, frozen=True):
    """Gains are in the units of the model's error. A positive gain means that rejecting lowered the total loss."""

    rejections_judged: int  # Rejections that have both a label and a fallback report.
    total_gain: float
    gain_per_rejection: float
    best_target: float | None  # The `target_rejection` with the largest estimated gain.


class SliceMetrics(msgspec.Struct, frozen=True):
    """For a class, `row_count` counts its predictions and `label_count` its labels."""

    row_count: int
    label_count: int
    values: dict[str, float]  # By metric. An undefined value is absent.


class RecentMetrics(msgspec.Struct, frozen=True):
    """Realized metrics of the latest windows with labels. `start` and `end` are times of predictions, as ISO 8601."""

    start: str
    end: str
    slices: dict[str, SliceMetrics]  # By a name such as "region=eu". ALL_TRAFFIC_SLICE is always present.


class MetricEstimate(msgspec.Struct, frozen=True):
    """An estimate from before the labels arrived, with its 90% bounds."""

    estimate: float
    lower: float
    upper: float


class EstimatedMetrics(msgspec.Struct, frozen=True):
    """Estimates for all traffic of the latest window that has any. `start` and `end` are ISO 8601."""

    start: str
    end: str
    values: dict[str, MetricEstimate]  # By metric.


class VersionStatus(msgspec.Struct):
    predictions: int
    recent: RecentRates
    policy_version: int = 0
    guard_policy_version: int = 0
    guarded: bool = False  # Whether a guard has reported, even if it had no policy yet.
    threshold: float | None = None
    limit: ThresholdConstraint | None = None  # What determined the threshold.
    reason: str = ""
    estimator: str = ""
    calibration_rows: int = 0
    label_rate_ratio: float = 1.0  # The label rate of unflagged requests, divided by that of flagged ones.
    estimated_bad_share: float | None = None  # Of the latest requests, which have no labels yet.
    importance: dict[str, float] = {}
    segments: dict[str, RecentRates] = {}
    risk_curve: list[CurvePoint] = []
    fallback: FallbackValue | None = None
    serving: bool = True  # False once other versions have replaced it.
    verdicts: dict[str, float] = {}  # Shares of the latest requests, by the verdict's reason.
    decisions: dict[str, float] = {}  # Shares by `decision`, else by predicted class, else by model or fallback.
    metrics: RecentMetrics | None = None
    estimated_metrics: EstimatedMetrics | None = None
    # The `score` and `threshold` of the thresholds topic, if the service logs its own score. `threshold` is a guard's.
    service_score: str | None = None
    service_threshold: float | None = None


class ModelStatus(Totals, kw_only=True):
    format: Literal[1] = 1
    model: str
    task: str | None
    condition: Condition = "ok"
    state: str  # The reason for the condition.
    time: str | None
    rejection_rate: float | None
    coverage: float | None
    risk: float | None
    target_rejection: float
    max_rejection: float
    target_coverage: float
    max_risk: float | None
    tolerance: float | None
    reference: Literal["none", "provisional", "settled"]
    waiting_predictions: int
    waiting_labels: int
    label_delay: float | None  # In seconds.
    policy_version: int
    versions: dict[str, VersionStatus]
    drift: dict[str, float]
    missing: dict[str, float] = {}  # The share of the latest requests that lack each feature.
    alerts: list[Alert]
    incident: Incident | None
    notes: list[str]
    reported_at: float | None = None  # Unix seconds, by the worker's clock.
    commands: dict[str, str] = {}  # The outcome of the latest commands, by id.
    relative_tolerance: float | None = None
    task_summary: str = ""  # How the predictions are read, for people.
    feature_summary: str = ""  # Which features are numeric and which categorical, for people.
    positive_class: str | None = None  # Of two classes, the one that the metrics describe.
    metrics: RecentMetrics | None = None  # Of all versions together.
    problems: list[Problem] = []
    config_version: int = 0  # Of the group's configuration, as the reporting worker uses it. 0 if there is none.
    configured: bool = False  # Whether that version has a table for the model.
    silences: list[Silence] = []
    default_label: str | None = None  # The setting, as a class name.
