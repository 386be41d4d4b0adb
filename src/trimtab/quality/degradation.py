"""The alerts `retrain` and `performance`: labels show more errors than the reference predicts for these inputs."""

from typing import ClassVar, Self, override

import numpy as np
from msgspec import field
from msgspec.structs import replace

from trimtab.columnar.table import Array
from trimtab.detection.detector import Detector
from trimtab.detection.findings import Finding, Findings, Resolution, StillFiring
from trimtab.detection.observations import LabelBatch
from trimtab.quality.cusum import CUSUM_THRESHOLD, ResolvedPeriod, add_resolved_period, select_counted_rows
from trimtab.quality.degradation_report import (
    DegradationSummary,
    report_degradation,
    report_degraded_slices,
    report_harder_inputs,
)
from trimtab.quality.expectation.events import Event
from trimtab.quality.expectation.reference_fit import ReferenceFit, hash_reference
from trimtab.quality.objectives import ObjectiveTests
from trimtab.quality.poisson_cusum import (
    PoissonCusum,
    WindowSpan,
    compute_event_increments,
    compute_increments,
    update_cusums,
)
from trimtab.settings import parse_duration
from trimtab.streams.rows import Rows

_ROWS_TO_VALIDATE = 1_000
_SUSPECTED_STATISTIC = 0.5
_MAX_DESCRIBED_EVENTS = 2


class DegradationDetector(Detector[LabelBatch]):
    """One CUSUM for each kind of error over all traffic, for each class and for each slice."""

    observation_type: ClassVar[type] = LabelBatch
    alert_kinds: ClassVar[tuple[str, ...]] = ("retrain", "performance")

    fit: ReferenceFit | None = None
    primary: PoissonCusum = field(default_factory=PoissonCusum)
    events: dict[str, PoissonCusum] = {}  # The other events, by description.
    slices: dict[str, PoissonCusum] = {}
    # Not adjusted for the inputs. It counts as a degradation only if the user set a tolerance.
    bad_share: PoissonCusum = field(default_factory=PoissonCusum)
    has_tolerance: bool = False
    has_been_normal: bool = False  # Whether _ROWS_TO_VALIDATE consecutive labels were ever normal.
    normal_row_count: int = 0
    alarm_row_count: int = 0  # Since the first current alarm became suspected.
    resolved_periods: list[ResolvedPeriod] = []
    summary: DegradationSummary | None = None  # Of the latest report.
    degraded_classes: list[str] = []  # Those whose predictions have become wrong more often.
    # After a checkpoint migration, an open alert is held for this many windows, while the tests collect evidence.
    grace_window_count: int = 0
    objectives: ObjectiveTests = field(default_factory=ObjectiveTests)

    @property
    def is_sustained(self) -> bool:
        """Whether the whole, or a class, is degraded."""
        return any(cusum.is_sustained for cusum in self._list_overall_cusums())

    @property
    def is_suspected(self) -> bool:
        """Whether any test is in alarm, or the primary one has begun to rise."""
        return self.is_sustained or self._has_degraded_slice() or self.primary.statistic > _SUSPECTED_STATISTIC

    @property
    def has_harder_inputs(self) -> bool:
        return self.bad_share.is_sustained and not self.is_suspected

    @override
    def create_successor(self, is_degraded: bool) -> Self:
        return type(self)(fit=self.fit)

    @override
    def evaluate_observation(self, observation: LabelBatch) -> Findings:
        context = observation.context
        is_counted = select_counted_rows(self.resolved_periods, observation.rows.time, observation.weights)
        if not is_counted.any():
            return {}
        reference_rows, is_same_version = observation.reference_rows, observation.is_baseline_version
        reference_hash = hash_reference(context, reference_rows, is_same_version=is_same_version)
        if not self.fit or self.fit.reference_hash != reference_hash:
            self.fit = ReferenceFit.from_reference(context, reference_rows, is_same_version=is_same_version)
        events = self._update_tests(
            observation, self.fit, observation.rows[is_counted], observation.weights[is_counted]
        )
        findings: Findings = {"retrain": None, "performance": None}
        if self.is_sustained:
            findings |= self._report_degradation(observation, self.fit, events)
        else:
            findings["performance"] = self._report_partial_problem(observation, self.fit)
        if broken_objectives := self.objectives.evaluate_batch(observation):
            findings["performance"] = _merge_findings(findings["performance"], broken_objectives)
        self.grace_window_count = max(self.grace_window_count - 1, 0)
        for kind in self.alert_kinds:
            if not findings[kind] and (alert := observation.alerts.get_alert(kind, observation.version)):
                if alert.severity == "info":
                    del findings[kind]  # EstimatedErrorDetector resolves it.
                elif self.grace_window_count and not self.is_sustained:
                    findings[kind] = StillFiring()
        return findings

    def _update_tests(self, batch: LabelBatch, fit: ReferenceFit, rows: Rows, weights: Array) -> list[Event]:
        """Add `rows` to every test, and return the events that were counted."""
        context, baseline = batch.context, batch.baseline
        # Scaled so that they sum to Kish's effective sample size, which makes weighted counts about Poisson.
        weights = weights * (weights.sum(dtype=float) / np.square(weights, dtype=float).sum())
        start, end = np.quantile(rows.time, [0.05, 0.95]).tolist()
        span = WindowSpan(start, end, len(rows), parse_duration(context.settings.harm_lasts))
        alarm_start, was_degraded = self._get_alarm_start(), self.is_sustained
        counts, slice_counts = fit.count_events(context, rows, weights)
        events, increments = compute_event_increments(counts)
        self.primary.add_increment(float(increments[0]), span)
        keys = [event.description for event in events[1:]]
        indices_by_key = {key: index for index, key in enumerate(keys)}
        self.events = update_cusums(self.events, keys, indices_by_key, increments[1:], span)
        increments = compute_increments(slice_counts.observed, slice_counts.expected, fit.slice_alarm_ratios)
        self.slices = update_cusums(self.slices, fit.slices.keys, fit.slices.indices_by_key, increments, span)
        expected_share = max(baseline.bad_share, baseline.alarm_share / 2)
        bad_count, alarm_ratio = weights @ baseline.find_bad_rows(rows), baseline.alarm_share / expected_share
        self.bad_share.add_increment(
            float(compute_increments(bad_count, expected_share * weights.sum(), alarm_ratio)), span
        )
        self.has_tolerance = context.settings.has_tolerance
        if was_degraded and not self.is_sustained:
            self.slices = {}  # They rose with the whole, and have less evidence from which to recover.
        if alarm_start is not None and self._get_alarm_start() is None:
            self.resolved_periods = add_resolved_period(self.resolved_periods, alarm_start, start, self.alarm_row_count)
        if self.is_suspected:
            self.normal_row_count, self.alarm_row_count = 0, self.alarm_row_count + len(rows)
        else:
            self.normal_row_count, self.alarm_row_count = self.normal_row_count + len(rows), 0
        self.has_been_normal |= self.normal_row_count >= _ROWS_TO_VALIDATE
        self.degraded_classes = (
            context.schema.classes
            if self.primary.is_sustained
            else [
                event.class_name
                for event, cusum in self._pair_with_cusums(events)
                if cusum.is_sustained and event.class_name is not None and event.alarm_ratio < 1
            ]
        )
        return events

    def _report_degradation(self, batch: LabelBatch, fit: ReferenceFit, events: list[Event]) -> Findings:
        alarms = self._pair_with_cusums(events)
        if self.has_tolerance:
            alarms.append((Event("errors beyond the tolerance", events[0].metric, 2.0), self.bad_share))
        if not any(cusum.is_at_threshold for _, cusum in alarms):
            for kind in self.alert_kinds:
                if (alert := batch.alerts.get_alert(kind, batch.version)) and alert.severity == "critical":
                    return {kind: StillFiring()}  # During recovery, the summary keeps describing the degradation.
        # An event that is halfway to its alarm is worth naming too: it often says which class is affected.
        alarms = [alarm for alarm in alarms if alarm[1].is_sustained or alarm[1].statistic > CUSUM_THRESHOLD / 2]
        alarms.sort(key=lambda alarm: (not alarm[1].is_sustained, -alarm[1].statistic))
        findings, self.summary = report_degradation(
            batch, fit, alarms[:_MAX_DESCRIBED_EVENTS], self.slices, self.has_been_normal
        )
        return findings

    def _report_partial_problem(self, batch: LabelBatch, fit: ReferenceFit) -> Finding | StillFiring | None:
        """Report degraded slices or harder inputs, unless the whole is about to be reported."""
        if self._has_degraded_slice():
            alert = batch.alerts.get_alert("performance", batch.version)
            is_open = bool(alert and alert.severity == "warning")
            is_current = any(cusum.is_at_threshold for cusum in self.slices.values())
            is_whole_rising = self.primary.statistic > CUSUM_THRESHOLD / 2
            finding = report_degraded_slices(batch, fit, self.slices) if is_current and not is_whole_rising else None
            return finding or (StillFiring() if is_open else None)
        return report_harder_inputs(batch, self.bad_share) if self.has_harder_inputs else None

    def _pair_with_cusums(self, events: list[Event]) -> list[tuple[Event, PoissonCusum]]:
        others = [(event, self.events[event.description]) for event in events[1:] if event.description in self.events]
        return [(events[0], self.primary), *others]

    def _list_overall_cusums(self) -> list[PoissonCusum]:
        return [self.primary, *self.events.values(), *([self.bad_share] if self.has_tolerance else [])]

    def _has_degraded_slice(self) -> bool:
        return any(cusum.is_sustained for cusum in self.slices.values())

    def _get_alarm_start(self) -> float | None:
        cusums = *self._list_overall_cusums(), *self.slices.values()
        return min((cusum.started_at for cusum in cusums if cusum.is_sustained), default=None)


def _merge_findings(
    degradation: Finding | StillFiring | Resolution | None, objectives: Finding
) -> Finding | StillFiring:
    """Both raise `performance`. A degradation leads, since it names the cause."""
    match degradation:
        case StillFiring():
            return degradation
        case Finding() if degradation.severity != "info":
            return replace(degradation, summary=f"{degradation.summary} {objectives.summary}")
    return objectives
