"""The kinds of input that a detector can take. Times are epoch seconds, in event time."""

import msgspec

from trimtab.calibration.baseline import QualityBaseline
from trimtab.calibration.context import ModelContext
from trimtab.calibration.tuner import Tuning
from trimtab.columnar.table import Array
from trimtab.detection.findings import AlertLookup
from trimtab.detection.pauses import PauseHistory
from trimtab.detection.profile import Profile
from trimtab.settings import Settings
from trimtab.status import Totals
from trimtab.streams.join.late_labels import LateLabels
from trimtab.streams.rows import Rows


class FeatureSummary(msgspec.Struct, frozen=True, kw_only=True):
    """The reference distribution of a model's features, and how the latest traffic window differed from it."""

    profile: Profile
    is_monitored: Array  # For each stored column. False for identifiers.
    shifts: dict[str, float]  # By feature, from 0 to 1.
    features_with_new_categories: list[str]


class TrafficWindow(msgspec.Struct, frozen=True, kw_only=True):
    """A window of predictions, without labels."""

    context: ModelContext
    rows: Rows
    alerts: AlertLookup
    has_final_reference: bool  # False while live traffic still extends the reference.
    # A provisional reference may lack normal daily variation, so drift from it counts only if errors have risen too.
    reports_drift: bool


class VersionTrafficWindow(TrafficWindow, frozen=True, kw_only=True):
    """A window of one version's predictions."""

    version: str
    is_baseline_version: bool
    is_degraded: bool  # Whether labels show a sustained rise in this version's errors.
    has_harder_inputs: bool  # Whether labels show more bad predictions only because the inputs have changed.
    features: FeatureSummary | None
    estimated_bad_share: float | None
    # The segment whose threshold is most constrained, with its tuning. None if the policy is pinned or frozen.
    constrained_segment: tuple[str, Tuning] | None


class SegmentWindow(msgspec.Struct, frozen=True):
    """A window of one segment's labeled rows."""

    rows: Rows
    weights: Array


class LabelWindow(msgspec.Struct, frozen=True, kw_only=True):
    """A window of one version's labeled rows, large enough to estimate a share from."""

    context: ModelContext
    rows: Rows
    weights: Array  # The number of requests that each row represents.
    segments: dict[str, SegmentWindow | None]  # Every current segment. None if its own window is not full.
    alerts: AlertLookup
    version: str


class LabelBatch(msgspec.Struct, frozen=True, kw_only=True):
    """One version's newly labeled rows, for tests that accumulate evidence. At low traffic it has only a few."""

    context: ModelContext
    baseline: QualityBaseline
    rows: Rows
    weights: Array
    alerts: AlertLookup
    version: str
    is_baseline_version: bool
    features: FeatureSummary | None
    reference_rows: Rows  # Labeled.
    recent_rows: Rows  # The latest labeled rows, for cause analysis.
    recent_weights: Array
    positive_class: str | None = None
    # For each recent window that has outcomes hidden by `unobserved_decisions`, their counts by predicted class.
    unobserved_class_counts: list[Array] = []


class StreamActivity(msgspec.Struct, frozen=True, kw_only=True):
    """When a model's predictions and labels have arrived."""

    settings: Settings
    totals: Totals
    now: float  # The latest event time, plus the time for which the monitor has been idle since.
    event_time: float
    first_prediction_time: float | None
    prediction_time: float | None  # The prediction stream's clock.
    prediction_idle_seconds: float  # Measured by the worker, so a backlog or the end of a file adds none.
    prediction_pauses: PauseHistory
    join_pauses: PauseHistory
    label_delay_seconds: float | None
    predictions_at_last_join: int
    labels_at_last_join: int
    last_prediction_id: bytes
    last_label_id: bytes
    late_labels: LateLabels
    has_label_topic: bool
