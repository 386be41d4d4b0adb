"""One model version: its verdicts, its calibration and its policy."""

import msgspec
from msgspec import field
from msgspec.structs import replace

from trimtab.calibration.calibrator import Calibrator
from trimtab.calibration.context import ModelContext
from trimtab.calibration.fallback_value import FallbackStatistics
from trimtab.calibration.policy_reason import describe_tuning
from trimtab.calibration.thresholds import Thresholds
from trimtab.detection.observations import LabelBatch, LabelWindow
from trimtab.detection.window import Window
from trimtab.monitor.detectors import VersionDetectors
from trimtab.monitor.serving import ServingState
from trimtab.protocol.blocks import ServedVerdicts
from trimtab.protocol.policy import FeatureNaming, PolicyBundle
from trimtab.scoring.block_evaluator import Requests, Verdicts
from trimtab.streams.rows import Rows


class ModelVersion(msgspec.Struct):
    """Everything that the monitor keeps separately for each version of a model."""

    name: str
    number: int  # Its value in `Rows.version`.
    is_baseline_version: bool  # The reference's errors are this version's, so it needs no validation against them.
    calibrator: Calibrator = field(default_factory=Calibrator)
    serving: ServingState = field(default_factory=ServingState)
    pinned_bundle: PolicyBundle | None = None
    pinned_thresholds: Thresholds | None = None
    traffic_window: Window = field(default_factory=Window)
    label_batch: Window = field(default_factory=Window)
    label_window: Window = field(default_factory=Window)
    segment_label_windows: dict[str, Window] = {}
    detectors: VersionDetectors = field(default_factory=VersionDetectors)
    fallback_statistics: FallbackStatistics = field(default_factory=FallbackStatistics)
    last_prediction_count: int = 0  # The model's total when this version last made a prediction.
    first_prediction_count: int = 0  # The model's total when this version was created.
    last_prediction_time: float = 0.0
    has_new_rows: bool = False  # Since the last `update_policy`.
    first_prediction_time: float | None = None  # None in a checkpoint of an earlier release.

    def add_predictions(
        self,
        context: ModelContext,
        requests: Requests,
        rows: Rows,
        served: ServedVerdicts | None,
        *,
        needs_shadow_verdicts: bool,
    ) -> Verdicts | None:
        """Fill in the verdict columns of `rows`, and return the shadow verdicts if they are needed.

        If they are not needed, `served` must hold a guard's verdict for every row.
        """
        if not self.serving.request_count or rows.time[0] < (self.first_prediction_time or 0):
            self.first_prediction_time = float(rows.time[0])
        if needs_shadow_verdicts:
            scored, verdicts = self.serving.compute_shadow_verdicts(self.calibrator.draft, requests, rows)
        else:
            scored, verdicts = self.serving.score_served_rows(context, self.calibrator.draft, requests, rows), None
        if served is not None:
            self.serving.apply_served_verdicts(context, rows, served)
        self.serving.count_flagged_rows(rows)
        self.calibrator.add_traffic(context, scored)
        self.traffic_window.add_rows(rows, float(rows.time[0]))
        self.has_new_rows = True
        return verdicts

    def add_labels(self, context: ModelContext, rows: Rows) -> None:
        """Learn from this version's `rows`, which have just been joined with their labels."""
        requests_in_flight = self.serving.request_count - float(rows.sequence_number.mean())
        weights, now = self.calibrator.compute_weights(rows), float(max(rows.labeled_at[0], rows.time[0]))
        segments = self.calibrator.segments
        names = segments.by_name if len(segments.by_name) > 1 else ()
        self.segment_label_windows = {name: self.segment_label_windows.get(name) or Window() for name in names}
        for name, segment, index in segments.split_rows(context, rows):
            segment_rows = rows[index] if names else rows
            if not self.pinned_bundle:
                segment.conformal.update_corrections(context, segment_rows, weights[index], requests_in_flight)
            if names:
                self.segment_label_windows[name].add_rows(segment_rows, now)
        self.fallback_statistics.add_rows(context, rows)
        self.calibrator.add_labels(context, rows)
        self.label_batch.add_rows(rows, now)
        self.label_window.add_rows(rows, now)
        self.has_new_rows = True

    def reset_label_detectors(self, *, is_baseline_version: bool) -> None:
        summary = self.detectors.degradation.summary  # The retrain event of the current update may still need it.
        self.detectors.reset_detectors(LabelBatch, LabelWindow)
        self.detectors.degradation.summary = summary
        self.label_batch = Window()
        self.label_window, self.segment_label_windows, self.is_baseline_version = Window(), {}, is_baseline_version

    def update_policy(self, context: ModelContext, now: float, *, republish: bool) -> PolicyBundle | None:
        """Recalibrate, and return the bundle for `publish_policy` if it has changed or `republish` is set."""
        if self.has_new_rows or self.calibrator.needs_refit:
            self.calibrator.update_draft(context, now)
            self.has_new_rows = False
        bundle = self.pinned_bundle or self.calibrator.draft
        if bundle is None:
            return None
        reason_kind, reason = self._describe_policy(context)
        policy = replace(
            bundle.policy,
            model_version=self.name,
            reason=reason,
            reason_kind=reason_kind,
            version=0,
            time=0.0,
            score_rule=context.schema.score_rule,
            is_non_negative=not context.schema.has_negative_label,
        )
        published = self.serving.published
        if published and not republish and replace(published.policy, version=0, time=0.0) == policy:
            self.serving.previous = published
            return None
        return replace(bundle, policy=policy)

    def publish_policy(
        self, bundle: PolicyBundle, policy_version: int, naming: FeatureNaming, now: float
    ) -> PolicyBundle:
        """Return `bundle` with its version, time and naming, and use it for later shadow verdicts."""
        bundle = PolicyBundle(replace(bundle.policy, version=policy_version, time=now), bundle.estimator, naming)
        self.serving.publish_bundle(bundle)
        return bundle

    def _describe_policy(self, context: ModelContext) -> tuple[str, str]:
        """Return the policy's `reason_kind` and `reason`."""
        if self.pinned_bundle:
            pinned_version = self.pinned_bundle.policy.version
            return f"pinned/{pinned_version}", f"Pinned by an operator to policy {pinned_version}."
        if not context.settings.adapt:
            return "frozen", "Adaptation is off: the policy stays as it was calibrated on the reference."
        if not (constrained := self.calibrator.segments.get_most_constrained()):
            return "untuned", "No request has been scored yet."
        segment, tuning = constrained
        names_segment = segment and tuning.constraint != "target"
        reason_kind = f"{tuning.constraint}/{segment}" if names_segment else tuning.constraint
        return reason_kind, describe_tuning(context, segment, tuning)
