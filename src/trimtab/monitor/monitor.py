"""The monitor's interface and its event loop. Workers, replay, `Loop` and the tests all drive this class."""

import msgspec
import numpy as np
from msgspec.structs import replace

from trimtab.alerts.retrain import RetrainEvent, RetrainMetric, build_retrain_event
from trimtab.calibration.thresholds import Thresholds, compute_thresholds, find_service_score
from trimtab.columnar.column import Column
from trimtab.monitor.active_versions import get_primary_version, report_refused_versions
from trimtab.monitor.commands import execute_command
from trimtab.monitor.default_labels import release_mature_rows
from trimtab.monitor.evaluation import evaluate_activity, evaluate_labels, evaluate_traffic
from trimtab.monitor.intake import (
    Decisions,
    process_fallbacks,
    process_labels,
    process_predictions,
    select_new_predictions,
)
from trimtab.monitor.label_mismatch import report_label_mismatch
from trimtab.monitor.metric_windows import (
    close_complete_window,
    close_elapsed_window,
    close_idle_window,
    find_window_boundaries,
    release_all_windows,
)
from trimtab.monitor.model_status import build_model_status
from trimtab.monitor.reconfigure import apply_settings, create_state
from trimtab.monitor.reference import load_reference
from trimtab.monitor.state import MonitorState
from trimtab.protocol.blocks import Block, Labels, Predictions
from trimtab.protocol.naming import apply_naming
from trimtab.protocol.open_alerts import OpenAlert, OpenAlerts
from trimtab.protocol.policy import VERSIONS_PER_EPOCH, FeatureNaming, PolicyBundle
from trimtab.protocol.problems import ProblemReport
from trimtab.quality.metrics.window import MetricWindow
from trimtab.settings import Settings, parse_duration
from trimtab.status import Alert, Incident, ModelStatus
from trimtab.streams.clock import StreamClock
from trimtab.streams.clock_skew import MIN_SKEW_SECONDS
from trimtab.streams.join.fingerprints import HashedPredictions

_IDLE_STREAM_SECONDS = 600.0  # A stream that has been idle this long no longer holds back the expiry watermark.
_EXPIRIES_PER_LABEL_WINDOW = 20


class MonitorOutput(msgspec.Struct):
    """What one call to the monitor produced, for its driver to publish."""

    predictions: HashedPredictions | None = None  # The block's, as the monitor took them. Only with `always_shadow`.
    decisions: list[Decisions] = []
    policies: list[PolicyBundle] = []
    alerts: list[Alert] = []
    incidents: list[Incident] = []
    retrains: list[RetrainEvent] = []
    metric_windows: list[MetricWindow] = []  # Those that became final or were evicted, in order.


class Monitor:
    """One model's monitor. It does no I/O, reads no clock and uses only seeded random numbers.

    The same sequence of calls therefore gives the same output.
    """

    def __init__(
        self, model: str, settings: Settings, state: MonitorState | None = None, always_shadow: bool = False
    ) -> None:
        """`state` comes from a checkpoint. With `always_shadow`, rows with a guard's verdict get a shadow one too."""
        self._always_shadow = always_shadow
        self._thresholds_by_version: dict[str, Thresholds] = {}  # So that the status shows what was published.
        settings = replace(settings, exclude_features=settings.build_naming([]).excluded)
        self.state = create_state(model, settings) if state is None else apply_settings(state, settings)

    def set_reference(self, predictions: Predictions, labels: Column | None, file_hash: str = "") -> MonitorOutput:
        """Load a reference, unless one with this `file_hash` was loaded last: a restart must keep what came since."""
        state, output = self.state, MonitorOutput()
        if state.reference_hash != file_hash:
            feature_order = state.settings.build_naming(list(predictions.features)).features
            apply_naming(predictions := replace(predictions), self.get_naming())
            load_reference(state, predictions, labels)
            state.reference_hash, state.feature_order = file_hash, feature_order
            state.metrics.rarer_class, state.metric_estimator.models = None, {}
            self._run_update(output)
        return output

    def process_block(
        self, block: Block, single_update_seconds: float = 0.0, is_lagging: bool = False
    ) -> MonitorOutput:
        """Process a block's events in time order, and run each update that falls due.

        A block that spans less than `single_update_seconds` gets only one update, at its end. With `is_lagging`,
        updates are less frequent, unless the block needs shadow verdicts, which depend on them.
        """
        state, output = self.state, MonitorOutput()
        block = state.request_join.join_block(block, state.totals, state.settings.max_pending)
        state.totals.guard_drops += block.dropped
        dead_letter_count = sum(int((~skipped.tombstone).sum()) for skipped in block.skipped)
        state.totals.dead_letters += dead_letter_count
        state.totals.tombstones += sum(map(len, block.skipped)) - dead_letter_count
        predictions = None
        if block.predictions:
            apply_naming(named_predictions := replace(block.predictions, origin=None), self.get_naming())
            predictions = select_new_predictions(state, named_predictions)
        predictions = self._sort_by_time(predictions, state.prediction_clock, MIN_SKEW_SECONDS)
        # Labels may carry the times of their predictions, which are spread over `label_window`.
        label_skew_seconds = max(MIN_SKEW_SECONDS, parse_duration(state.settings.label_window))
        labels = self._sort_by_time(block.labels, state.label_clock, label_skew_seconds)
        if self._always_shadow:
            output.predictions = predictions
        if block.fallbacks:
            process_fallbacks(state, block.fallbacks, predictions)
        is_catching_up = is_lagging and not (predictions and self._needs_shadow_verdicts(predictions))
        self._process_events(predictions, labels, single_update_seconds, is_catching_up, output)
        if block.command:
            execute_command(state, block.command)
        reports = state.telemetry_checks.check_events(predictions, labels, dead_letter_count, block.dropped)
        has_problem_changes = [state.report_problem(report) for report in (*block.problems, *reports)]
        if block.command or any(has_problem_changes):
            self._run_update(output)
        return output

    def report_problem(self, report: ProblemReport) -> MonitorOutput:
        """Open, renew or end one cause of the `telemetry` alert."""
        return self.process_block(Block(1, self.state.model, problems=[report]))

    def advance_time(self, elapsed_seconds: float) -> MonitorOutput:
        """Record elapsed time whose events are still to be processed. It runs no update for idleness."""
        state = self.state
        unmatched_responses = state.request_join.advance_time(elapsed_seconds, state.totals)
        output = MonitorOutput()
        if unmatched_responses:
            output = self.process_block(Block(1, state.model, unmatched_responses))
        state.prediction_clock.idle_seconds += elapsed_seconds
        state.label_clock.idle_seconds += elapsed_seconds
        state.problems.advance_time(elapsed_seconds)
        for report in state.telemetry_checks.advance_time(elapsed_seconds, state.versions):
            state.report_problem(report)
        return output

    def process_tick(self, elapsed_seconds: float) -> MonitorOutput:
        """Record elapsed time without events, so that slow traffic is evaluated and missing traffic is detected."""
        output = self.advance_time(elapsed_seconds)
        output.metric_windows += close_idle_window(self.state)
        if self.state.schedule.add_idle_time(elapsed_seconds):
            self._run_update(output)
        return output

    def expire_silences(self, wall_time: float) -> MonitorOutput | None:
        """End the silences that have expired at `wall_time`, in Unix seconds. Returns None if there are none."""
        if not self.state.alerts.end_silences(lambda silence: silence.has_expired(wall_time)):
            return None
        self._run_update(output := MonitorOutput())
        return output

    def release_metric_windows(self) -> list[MetricWindow]:
        """Return the windows that no output has had yet, with their labels so far. Call it after the last event."""
        return release_all_windows(self.state)

    def claim_epoch(self, epoch: int) -> MonitorOutput:
        """Republish every policy under a new fencing epoch, above any that a previous owner can still publish."""
        state, output = self.state, MonitorOutput()
        state.policy_version = max(epoch, state.policy_version // VERSIONS_PER_EPOCH + 1) * VERSIONS_PER_EPOCH
        self._run_update(output, republish=True)
        return output

    def get_status(self) -> ModelStatus:
        status = build_model_status(self.state)
        for name, version_status in status.versions.items():
            thresholds = self.get_thresholds(name) if find_service_score(self.state.versions[name].calibrator) else None
            if thresholds and thresholds.score != "trimtab":
                version_status.service_score, version_status.service_threshold = thresholds.score, thresholds.threshold
        return status

    def get_open_alerts(self) -> OpenAlerts:
        alerts = tuple(
            replace(
                msgspec.convert(alert, OpenAlert, from_attributes=True),
                features=tuple(cause.feature for cause in alert.causes),
            )
            for alert in self.state.alerts.get_firing_alerts()
        )
        return OpenAlerts(1, self.state.policy_version // VERSIONS_PER_EPOCH, alerts)

    def get_policy(self) -> PolicyBundle | None:
        """Return the primary version's latest policy."""
        version = get_primary_version(self.state)
        return version.serving.published if version else None

    def get_thresholds(self, version_name: str) -> Thresholds | None:
        """Return a version's record for the thresholds topic, or None if it has no policy."""
        context, version = self.state.get_context(), self.state.versions.get(version_name)
        if not context or not version or not version.serving.published:
            return None
        policy = version.serving.published.policy
        if version.pinned_thresholds:
            return replace(version.pinned_thresholds, policy_version=policy.version, reason=policy.reason)
        thresholds = self._thresholds_by_version.get(version_name)
        if not thresholds or thresholds.policy_version != policy.version:
            thresholds = compute_thresholds(context, version.calibrator, policy)
            cached_entries = (self._thresholds_by_version | {version_name: thresholds}).items()
            self._thresholds_by_version = {name: entry for name, entry in cached_entries if name in self.state.versions}
        return thresholds

    def get_naming(self) -> FeatureNaming:
        return self.state.settings.build_naming(self.state.feature_order)

    def _needs_shadow_verdicts(self, predictions: Predictions) -> bool:
        return self._always_shadow or predictions.served is None or not predictions.served.get_guard_mask().all()

    def _sort_by_time[T: (HashedPredictions, Labels)](
        self, table: T | None, clock: StreamClock, min_skew_seconds: float
    ) -> T | None:
        """Replace implausible timestamps, advance the stream's `clock`, and return the rows in time order."""
        if not table:
            return table
        times = clock.add_timestamps(table.time, self.state.schedule.now, min_skew_seconds)
        self.state.totals.suspect_timestamps += int(np.count_nonzero(times != table.time))
        table = replace(table, time=times, origin=None)
        return table if (times[1:] >= times[:-1]).all() else table[times.argsort(kind="stable")]

    def _process_events(
        self,
        predictions: HashedPredictions | None,
        labels: Labels | None,
        single_update_seconds: float,
        is_catching_up: bool,
        output: MonitorOutput,
    ) -> None:
        """Merge the two tables by time, in steps that end at each update, so that no verdict uses a later event."""
        state = self.state
        times = np.concatenate([[], *[table.time for table in (predictions, labels) if table]])
        order = times.argsort(kind="stable")
        times, prediction_counts = times[order], np.cumulative_sum(order < len(predictions or ()), include_initial=True)
        start = 0
        while start < len(times):
            events_until_due = state.schedule.count_events_until_due(
                times[start:], 0.0 if start else single_update_seconds, is_catching_up
            )
            stop = len(times) if events_until_due is None else start + events_until_due
            state.schedule.add_events(times[start:stop])
            prediction_start, prediction_stop = int(prediction_counts[start]), int(prediction_counts[stop])
            label_start, label_stop = start - prediction_start, stop - prediction_stop
            self._process_step(
                predictions[prediction_start:prediction_stop] if predictions else None,
                labels[label_start:label_stop] if labels else None,
                output,
            )
            state.label_join.enforce_capacity(state.settings.max_pending, state.totals)
            if events_until_due is not None:
                self._run_update(output)
            start = stop

    def _process_step(
        self, predictions: HashedPredictions | None, labels: Labels | None, output: MonitorOutput
    ) -> None:
        """Process the events between two updates.

        A window of metrics closes after exactly the labels that are earlier than the prediction at its boundary.
        """
        state, start = self.state, 0
        if predictions:
            for boundary in find_window_boundaries(state, predictions):
                time = float(predictions.time[boundary])
                self._add_predictions(predictions[start:boundary], output)
                if labels and (label_count := int(labels.time.searchsorted(time))):
                    process_labels(state, labels[:label_count])
                    labels = labels[label_count:]
                output.metric_windows += close_elapsed_window(state, time)
                self._add_predictions(predictions[boundary : (start := boundary + 1)], output)
                output.metric_windows += close_complete_window(state)
            self._add_predictions(predictions[start:] if start else predictions, output)
        if labels:
            process_labels(state, labels)

    def _add_predictions(self, predictions: HashedPredictions, output: MonitorOutput) -> None:
        if predictions:
            needs_shadow_verdicts = self._needs_shadow_verdicts(predictions)
            output.decisions += process_predictions(
                self.state, predictions, needs_shadow_verdicts=needs_shadow_verdicts
            )

    def _run_update(self, output: MonitorOutput, republish: bool = False) -> None:
        """Run the detectors, recalibrate each version, and add the new policies and alerts to `output`."""
        state, now = self.state, self.state.schedule.now
        state.schedule.mark_updated()
        self._expire_pending_rows()
        if context := state.get_context():
            evaluate_traffic(state, context)
            evaluate_labels(state, context)
            report_label_mismatch(state, context)
        evaluate_activity(state)
        report_refused_versions(state)
        if context := state.get_context():  # `evaluate_labels` may have changed the baseline.
            for version in state.versions.values():
                if bundle := version.update_policy(context, now, republish=republish):
                    state.policy_version += 1
                    output.policies.append(version.publish_policy(bundle, state.policy_version, self.get_naming(), now))
        alert_time = now if state.schedule.event_count else now + state.problems.reported_at
        state.alerts.apply_findings(state.problems.evaluate_problems(now), None, alert_time, alert_time)
        alerts, incident = state.alerts.take_changes(alert_time)
        output.alerts += alerts
        output.incidents += [incident] if incident else []
        output.retrains += [
            self._build_retrain_event(alert) for alert in alerts if alert.kind == "retrain" and alert.state == "firing"
        ]

    def _build_retrain_event(self, alert: Alert) -> RetrainEvent:
        version = self.state.versions[alert.model_version or ""]
        summary, baseline = version.detectors.degradation.summary, self.state.baseline
        assert summary and baseline  # The detector sets its summary whenever it fires `retrain`.
        change = summary.metric_change
        metric = RetrainMetric(change.metric, change.class_name, change.value, change.reference_value)
        return build_retrain_event(
            alert,
            version.calibrator.labeled,
            metric,
            started_at=summary.started_at,
            observed_share=summary.bad_share,
            expected_share=baseline.bad_share,
        )

    def _expire_pending_rows(self) -> None:
        """The watermark is the slower stream's time, so that a backlog on one stream expires nothing early."""
        state, window_seconds = self.state, parse_duration(self.state.settings.label_window)
        all_clocks = state.prediction_clock, state.label_clock
        started_clocks = [clock for clock in all_clocks if clock.recent_timestamps]
        active_clocks = [clock for clock in started_clocks if clock.idle_seconds < _IDLE_STREAM_SECONDS]
        has_idle_stream = any(clock.idle_seconds >= _IDLE_STREAM_SECONDS for clock in all_clocks)
        if active_clocks and (len(started_clocks) == len(all_clocks) or has_idle_stream):
            watermark = min(*[clock.get_watermark(window_seconds) for clock in active_clocks], state.schedule.now)
            if state.settings.default_label is not None:
                release_mature_rows(state, watermark)
            elif abs(watermark - state.expired_at) > window_seconds / _EXPIRIES_PER_LABEL_WINDOW:
                state.label_join.expire_rows(watermark - window_seconds, state.totals)
                state.expired_at = watermark
