"""A monitor's whole state. docs/development.md says how a stored field may change."""

import msgspec
from msgspec import field

from trimtab.alerts.problems import ProblemTracker
from trimtab.alerts.tracker import AlertTracker
from trimtab.calibration.baseline import QualityBaseline
from trimtab.calibration.context import ModelContext
from trimtab.calibration.reference import Reference
from trimtab.detection.pauses import PauseHistory
from trimtab.detection.window import Window
from trimtab.monitor.detectors import ModelDetectors
from trimtab.monitor.schedule import UpdateSchedule
from trimtab.monitor.telemetry_checks import TelemetryChecks
from trimtab.monitor.version import ModelVersion
from trimtab.monitor.version_limit import VersionLimit
from trimtab.protocol.problems import ProblemReport
from trimtab.quality.metrics.estimation.estimator import MetricEstimator
from trimtab.quality.metrics.tracker import MetricsTracker
from trimtab.settings import Settings
from trimtab.status import Totals
from trimtab.streams.clock import StreamClock
from trimtab.streams.inference.feature_types import CodeInference
from trimtab.streams.inference.task import TaskInference
from trimtab.streams.join.label_join import LabelJoin
from trimtab.streams.join.request_join import RequestJoin
from trimtab.streams.schema import Schema


class MonitorState(msgspec.Struct):
    """A checkpoint stores exactly this. Times are epoch seconds, in event time."""

    model: str
    settings: Settings
    alerts: AlertTracker
    totals: Totals = field(default_factory=Totals)
    task_inference: TaskInference = field(default_factory=TaskInference)
    schema: Schema = field(default_factory=Schema)
    request_join: RequestJoin = field(default_factory=RequestJoin)
    label_join: LabelJoin = field(default_factory=LabelJoin)
    prediction_clock: StreamClock = field(default_factory=StreamClock)
    label_clock: StreamClock = field(default_factory=StreamClock)
    first_prediction_time: float | None = None
    prediction_pauses: PauseHistory = field(default_factory=PauseHistory)
    join_pauses: PauseHistory = field(default_factory=PauseHistory)
    predictions_at_last_join: int = 0
    labels_at_last_join: int = 0
    last_prediction_id: bytes = b""
    last_label_id: bytes = b""
    schedule: UpdateSchedule = field(default_factory=UpdateSchedule)
    expired_at: float = 0.0  # When pending rows were last expired.
    reference: Reference = field(default_factory=Reference)
    reference_hash: str | None = None  # Of the reference file's content.
    feature_order: list[str] = []  # The reference file's columns, for services that pass features by position.
    baseline: QualityBaseline | None = None
    traffic_window: Window = field(default_factory=Window)
    detectors: ModelDetectors = field(default_factory=ModelDetectors)
    versions: dict[str, ModelVersion] = {}
    created_version_count: int = 0
    policy_version: int = 0
    command_results: dict[str, str] = {}  # By command id.
    notes: list[str] = []
    obsolete_versions: list[str] = []  # Those from before a reset, until a worker has deleted their published records.
    metrics: MetricsTracker = field(default_factory=MetricsTracker)
    metric_estimator: MetricEstimator = field(default_factory=MetricEstimator)
    problems: ProblemTracker = field(default_factory=ProblemTracker)
    telemetry_checks: TelemetryChecks = field(default_factory=TelemetryChecks)
    has_label_topic: bool = False  # Whether the configuration names a source of labels.
    code_inference: CodeInference = field(default_factory=CodeInference)
    version_limit: VersionLimit = field(default_factory=VersionLimit)

    def get_context(self) -> ModelContext | None:
        """Return None until the task is known."""
        if not (task_name := self.task_inference.task_name):
            return None
        return ModelContext(
            model=self.model, settings=self.settings, task_name=task_name, schema=self.schema, baseline=self.baseline
        )

    def report_problem(self, report: ProblemReport) -> bool:
        """Return whether a problem began or ended. The `telemetry` alert follows at the next update."""
        return self.problems.apply_report(report, self.schedule.now if self.schedule.event_count else 0.0, self.totals)

    def has_suspected_degradation(self) -> bool:
        return any(version.detectors.degradation.is_suspected for version in self.versions.values())
