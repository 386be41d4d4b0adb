"""The alert `coverage`: the intervals or class sets that were served contain too few labels."""

from typing import ClassVar, override

import msgspec

from trimtab.calibration.conformal import find_misses
from trimtab.calibration.context import ModelContext
from trimtab.calibration.policy_reason import format_percent
from trimtab.columnar.table import Array
from trimtab.detection.descriptions import describe_segment
from trimtab.detection.detector import Detector
from trimtab.detection.findings import Finding, Findings, StillFiring
from trimtab.detection.observations import LabelWindow
from trimtab.quality.cusum import CusumDetector
from trimtab.settings import parse_duration
from trimtab.status import Cause
from trimtab.streams.rows import Rows

_MIN_COVERAGE_GAP = 0.05
_MAX_COVERAGE_GAP = 0.2


class CoverageDetector(Detector[LabelWindow]):
    """A CUSUM test on the miss rate, overall and for each segment."""

    observation_type: ClassVar[type] = LabelWindow
    alert_kinds: ClassVar[tuple[str, ...]] = ("coverage",)

    overall: CusumDetector = msgspec.field(default_factory=CusumDetector)
    segments: dict[str, CusumDetector] = {}

    @override
    def evaluate_observation(self, observation: LabelWindow) -> Findings:
        context = observation.context
        _add_window(self.overall, context, observation.rows, observation.weights)
        self.segments = {name: self.segments.get(name) or CusumDetector() for name in observation.segments}
        for name, window in observation.segments.items():
            if window:
                _add_window(self.segments[name], context, window.rows, window.weights)
        for segment, cusum in ((None, self.overall), *self.segments.items()):
            if cusum.is_sustained:
                is_recovering = not cusum.is_at_threshold and observation.alerts.get_alert(
                    "coverage", observation.version
                )
                return {"coverage": StillFiring() if is_recovering else _report_low_coverage(context, cusum, segment)}
        return {"coverage": None}


def _add_window(cusum: CusumDetector, context: ModelContext, rows: Rows, weights: Array) -> None:
    has_prediction_set, is_miss = find_misses(context, rows)
    if has_prediction_set.mean() > 0.5:
        # Calibration corrects small gaps by itself, so even the baseline share is above the target miss rate.
        target_miss_rate = 1 - context.settings.coverage
        gap = max(min(target_miss_rate, _MAX_COVERAGE_GAP), _MIN_COVERAGE_GAP)
        cusum.update_statistic(
            is_miss.sum(axis=0) > 0,
            baseline_share=target_miss_rate + gap / 2,
            alarm_share=target_miss_rate + 1.5 * gap,
            timestamps=rows.time,
            weights=weights * has_prediction_set,
            min_duration_seconds=parse_duration(context.settings.harm_lasts),
        )


def _report_low_coverage(context: ModelContext, cusum: CusumDetector, segment: str | None) -> Finding:
    settings, causes, scope = context.settings, [], ""
    if segment is not None:
        feature = settings.segments or ""
        causes = [Cause(feature, cusum.recent_share, describe_segment(context.schema, feature, segment))]
        scope = f" for {causes[0].detail}"
    summary = (
        f"{context.task.prediction_set.capitalize()}s contain {format_percent(1 - cusum.recent_share)} of labels"
        f"{scope}, and the target is {format_percent(settings.coverage)}. They widen as labels arrive, unless the "
        "policy is pinned or frozen. Do not rely on them until this alert resolves."
    )
    return Finding("warning", summary, causes, cusum.started_at)
