"""The alert `performance` at the severity `info`: the estimated share of bad predictions is high."""

from typing import ClassVar, override

from trimtab.calibration.policy_reason import format_percent
from trimtab.detection.detector import Detector
from trimtab.detection.findings import Finding, Findings, Resolution
from trimtab.detection.observations import VersionTrafficWindow


class EstimatedErrorDetector(Detector[VersionTrafficWindow]):
    """Gives an early notice before labels arrive. Once labels show the cause, DegradationDetector reports it."""

    observation_type: ClassVar[type] = VersionTrafficWindow
    alert_kinds: ClassVar[tuple[str, ...]] = ("performance",)

    is_high: bool = False

    @override
    def evaluate_observation(self, observation: VersionTrafficWindow) -> Findings:
        alert = observation.alerts.get_alert("performance", observation.version)
        if observation.has_harder_inputs or (alert and alert.severity != "info"):
            return {}
        if observation.is_degraded:
            return {"performance": Resolution("Labels confirmed the estimate.")}
        estimate, baseline = observation.estimated_bad_share, observation.context.baseline
        if estimate is not None and baseline:
            # Hysteresis: it turns on above the alarm share, and off below it.
            normal, alarm = baseline.bad_share, baseline.alarm_share
            self.is_high = estimate >= ((normal + alarm) / 2 if self.is_high else 2 * alarm - normal)
            if self.is_high:
                summary = (
                    f"An estimate, not yet confirmed by labels: up to {format_percent(estimate)} of the latest "
                    f"predictions are bad, compared with {format_percent(normal)} in the reference."
                )
                return {"performance": Finding("info", summary)}
        return {"performance": Resolution("The estimate is normal again.")}
