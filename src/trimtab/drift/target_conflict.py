"""The alert `target_conflict`: `target_rejection`, `max_risk` and `max_rejection` cannot all be met."""

from typing import ClassVar, override

from trimtab.calibration.policy_reason import describe_tuning
from trimtab.detection.detector import Detector
from trimtab.detection.findings import Finding, Findings
from trimtab.detection.observations import VersionTrafficWindow

_CAPPED_WINDOWS_TO_WARN = 8  # Labels often cover a harmless shift in fewer windows.


class TargetConflictDetector(Detector[VersionTrafficWindow]):
    """Reports which setting the tuner could not meet."""

    observation_type: ClassVar[type] = VersionTrafficWindow
    alert_kinds: ClassVar[tuple[str, ...]] = ("target_conflict",)

    capped_window_count: int = 0  # Consecutive windows in which `max_rejection` limited the threshold.

    @override
    def evaluate_observation(self, observation: VersionTrafficWindow) -> Findings:
        segment = observation.constrained_segment
        constraint = segment[1].constraint if segment else None
        self.capped_window_count = self.capped_window_count + 1 if constraint == "cap" else 0
        if not segment or constraint not in ("cap", "risk", "uncovered"):
            return {"target_conflict": None}
        tuning = segment[1]
        is_class_limited = tuning.class_limited_rejection is not None
        if 2 * tuning.uncovered_share > tuning.uncapped_rejection:
            advice = (
                "These inputs will be accepted once labels show that their predictions are good. If you already know "
                "that, run `trimtab reference accept`."
            )
        elif is_class_limited:
            advice = "Retrain the model, or raise max_class_rejection if the fallback can decide that class."
        elif constraint == "cap":
            advice = "Retrain or roll back the model, or raise max_rejection if the fallback can handle more requests."
        else:
            advice = "Retrain the model to lower the rejection rate, or raise max_risk."
        unmet_setting = "max_risk" if constraint == "cap" or is_class_limited else "target_rejection"
        summary = f"{unmet_setting} cannot be met. {describe_tuning(observation.context, *segment)} {advice}"
        is_warning = self.capped_window_count >= _CAPPED_WINDOWS_TO_WARN
        return {"target_conflict": Finding("warning" if is_warning else "info", summary, fires_immediately=is_warning)}
