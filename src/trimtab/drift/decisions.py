"""The alerts `prediction_drift` and `decision_rate`: what a version predicts, and what the service then does."""

from typing import ClassVar, Self, override

import numpy as np

from trimtab.calibration.context import ModelContext
from trimtab.calibration.policy_reason import describe_tuning, format_percent
from trimtab.calibration.reference import MIN_REFERENCE_ROWS, WindowSample
from trimtab.columnar.table import Array
from trimtab.detection.descriptions import describe_causes
from trimtab.detection.detector import Detector, ReferenceChange
from trimtab.detection.findings import Finding, Findings
from trimtab.detection.observations import VersionTrafficWindow
from trimtab.detection.profile import MISSING_BIN, Profile
from trimtab.drift.class_rates import ClassRateTest
from trimtab.drift.output_shift import OutputShift, find_output_shift, find_score_shift
from trimtab.protocol.verdict import IS_MODEL_FAILURE, IS_REJECTED, REASON_CODES, WOULD_REJECT, Reason
from trimtab.status import Cause
from trimtab.streams.rows import Rows

_MIN_UNANSWERED_INCREASE = 0.2  # Above the reference's share of missing predictions.
# The model's share is averaged over this many windows, since a guard rejects little after a burst of rejections.
_MODEL_SHARE_WINDOW_COUNT = 5


class DecisionDriftDetector(Detector[VersionTrafficWindow]):
    """Monitors the distributions of predictions and decisions, the model's share and the rejection rate."""

    observation_type: ClassVar[type] = VersionTrafficWindow
    alert_kinds: ClassVar[tuple[str, ...]] = ("prediction_drift", "decision_rate")

    prediction_profile: Profile | None = None
    decision_profile: Profile | None = None
    decision_sample: WindowSample | None = None  # Live rows that become the profile, if the reference has no decisions.
    model_shares: list[float] = []  # Of the latest windows, if `max_model_share` is set.
    score_profile: Profile | None = None  # Of `Rows.model_uncertainty`.
    class_rates: ClassRateTest | None = None

    @override
    def fit_reference(self, context: ModelContext, reference_rows: Rows, change: ReferenceChange) -> None:
        predictions = context.task.filter_outcomes(reference_rows.prediction)
        self.prediction_profile = _build_profile(predictions, is_categorical=context.task.has_classes)
        self.score_profile = self.class_rates = None
        self.fit_missing_statistics(context, reference_rows)
        if not np.isnan(reference_rows.decision).all():
            self.decision_profile = _build_profile(reference_rows.decision, is_categorical=True)

    @override
    def fit_missing_statistics(self, context: ModelContext, reference_rows: Rows) -> None:
        if context.task.has_classes and self.prediction_profile and not self.score_profile:
            self.score_profile = _build_profile(reference_rows.model_uncertainty, is_categorical=False)
            if len(class_indices := _get_predicted_classes(context, reference_rows)):
                self.class_rates = ClassRateTest.from_reference(class_indices, len(context.schema.classes))

    @override
    def create_successor(self, is_degraded: bool) -> Self:
        return type(self)(
            prediction_profile=self.prediction_profile,
            decision_profile=self.decision_profile,
            score_profile=self.score_profile,
            class_rates=self.class_rates and self.class_rates.create_successor(),
        )

    @override
    def evaluate_observation(self, observation: VersionTrafficWindow) -> Findings:
        context, rows = observation.context, observation.rows
        self._learn_decision_profile(rows)
        predictions = context.task.filter_outcomes(rows.prediction)
        decision_shifts: list[OutputShift] = []
        prediction_causes: list[Cause] = []
        if observation.reports_drift:
            if shift := find_output_shift(
                context.schema, "decision", self.decision_profile, rows.decision, reports_stopped_values=True
            ):
                decision_shifts.append(shift)
            if shift := find_output_shift(context.schema, "prediction", self.prediction_profile, predictions):
                if context.task.has_classes:  # A predicted class is itself a decision.
                    decision_shifts.append(shift)
                else:
                    prediction_causes.append(shift.cause)
            if not decision_shifts:  # Otherwise `decision_rate` already reports the change.
                causes = (
                    self._check_class_rates(context, rows),
                    find_score_shift(self.score_profile, rows.model_uncertainty),
                )
                prediction_causes += filter(None, causes)
        share_finding, is_share_sustained = self._check_model_share(context, rows)
        if decision_shifts:
            decision_finding: Finding | None = _report_decision_shifts(decision_shifts, share_finding)
        else:
            decision_finding = (
                _check_unanswered_share(self.prediction_profile, rows, predictions)
                or (share_finding if is_share_sustained else None)
                or (_check_rejection_rate(observation) if observation.reports_drift else None)
            )
        return {"prediction_drift": _report_prediction_drift(prediction_causes), "decision_rate": decision_finding}

    def _check_class_rates(self, context: ModelContext, rows: Rows) -> Cause | None:
        if not self.class_rates:
            return None
        counts = np.bincount(_get_predicted_classes(context, rows), minlength=len(context.schema.classes))
        if not (change := self.class_rates.update_statistics(counts)):
            return None
        index, share, reference_share = change
        detail = (
            f"prediction = {context.schema.classes[index]} in {format_percent(share)} of requests, "
            f"was {format_percent(reference_share)}"
        )
        return Cause("prediction", abs(share - reference_share) / max(share, reference_share), detail)

    def _learn_decision_profile(self, rows: Rows) -> None:
        if self.decision_profile is None and not np.isnan(rows.decision).all():
            sample = self.decision_sample = self.decision_sample or WindowSample()
            sample.offer_window(rows)
            if len(sample.rows) >= 2 * MIN_REFERENCE_ROWS:
                self.decision_profile = _build_profile(sample.rows.decision, is_categorical=True)
                self.decision_sample = None

    def _check_model_share(self, context: ModelContext, rows: Rows) -> tuple[Finding | None, bool]:
        """Return a finding if this window exceeds `max_model_share`, and whether the latest windows' mean does."""
        max_share, rows = context.settings.max_model_share, rows[rows.reason != REASON_CODES[Reason.NO_POLICY]]
        if max_share is None or (share := compute_model_share(context, rows)) is None:
            return None, False
        shares = self.model_shares = [*self.model_shares, share][-_MODEL_SHARE_WINDOW_COUNT:]
        is_sustained = len(shares) == _MODEL_SHARE_WINDOW_COUNT and sum(shares) / len(shares) > max_share
        standard_error = np.sqrt(max_share * (1 - max_share) / len(rows))
        if share <= max_share + min(standard_error, (1 - max_share) / 2):
            return None, is_sustained
        summary = (
            f"The model makes {share:.1%} of decisions, above max_model_share ({format_percent(max_share)}). The "
            "fallback is rarely used and may no longer work: test it, or send it more requests."
        )
        return Finding("warning", summary), is_sustained


def compute_model_share(context: ModelContext, rows: Rows) -> float | None:
    """Return the share of `rows` whose decision is in `model_decisions` or, if that is unset, the share accepted."""
    if not context.settings.model_decisions:
        return float((~IS_REJECTED[rows.reason]).mean()) if len(rows) else None
    is_model_decision = context.match_decisions(rows, context.settings.model_decisions)
    is_model_decision[IS_MODEL_FAILURE[rows.reason]] = 0  # These rows have no decision, but the fallback answered.
    return None if np.isnan(is_model_decision).all() else float(np.nanmean(is_model_decision))


def _build_profile(outcomes: Array, *, is_categorical: bool) -> Profile:
    return Profile.from_matrix(outcomes[:, None], np.array([is_categorical]))


def _get_predicted_classes(context: ModelContext, rows: Rows) -> Array:
    class_indices = context.schema.get_class_indices(rows.prediction)
    return np.asarray(class_indices[class_indices >= 0])


def _report_prediction_drift(causes: list[Cause]) -> Finding | None:
    summary = f"Prediction drift: {describe_causes(causes)}. No action is needed unless labels show more errors."
    return Finding("info", summary, causes) if causes else None


def _report_decision_shifts(shifts: list[OutputShift], share_finding: Finding | None) -> Finding:
    summary = (
        f"The distribution of decisions changed: {shifts[0].cause.detail}. Check that downstream systems can handle "
        "this, then look for a changed feature or a new release."
    )
    if share_finding:  # The change may be the rise in the model's share.
        summary += f" {share_finding.summary}"
    return Finding("warning", summary, [shift.cause for shift in shifts], fires_immediately=shifts[0].is_large)


def _check_unanswered_share(profile: Profile | None, rows: Rows, predictions: Array) -> Finding | None:
    """Requests without a prediction go to the fallback regardless of `max_rejection`, and no label can score them."""
    has_failed = IS_MODEL_FAILURE[rows.reason]
    reference_share = float(profile.shares[0, MISSING_BIN]) if profile else 0.0
    share = float((has_failed | np.isnan(predictions)).mean())
    if share < reference_share + _MIN_UNANSWERED_INCREASE:
        return None
    is_mostly_failures = 2 * has_failed.mean() > share
    problem = "The model raised an error or timed out on" if is_mostly_failures else "There is no usable prediction in"
    advice = "Check that the fallback can handle them, then check the model's server."
    return Finding("warning", f"{problem} {format_percent(share)} of requests. {advice}")


def _check_rejection_rate(observation: VersionTrafficWindow) -> Finding | None:
    context, rows, segment = observation.context, observation.rows, observation.constrained_segment
    reasons = rows.reason[rows.reason != REASON_CODES[Reason.NO_POLICY]]
    if len(reasons) < len(rows) / 2 or not segment or segment[1].constraint == "fixed":
        return None
    rate, target = float(WOULD_REJECT[reasons].mean()), context.settings.target_rejection
    if abs(rate - target) <= max(target * 0.75, 4 * np.sqrt(max(target, 0.01) / len(reasons))):
        return None
    if segment[1].constraint != "target":
        explanation = describe_tuning(context, *segment)
    elif (uncovered_share := float(rows.is_uncovered.mean())) > target:  # The window predates the current policy.
        explanation = f"{format_percent(uncovered_share)} of inputs were unlike any labeled input."
    else:
        explanation = "The threshold is still adjusting."
    summary = f"{format_percent(rate)} of requests were rejected, and the target is {format_percent(target)}."
    return Finding("info", f"{summary} {explanation}")
