"""Close each full window, pass it to the detectors, and pass their findings to the alert tracker."""

from trimtab.calibration.baseline import QualityBaseline
from trimtab.calibration.context import ModelContext
from trimtab.calibration.reference import MIN_REFERENCE_ROWS
from trimtab.detection.observations import (
    LabelBatch,
    LabelWindow,
    SegmentWindow,
    StreamActivity,
    TrafficWindow,
    VersionTrafficWindow,
)
from trimtab.monitor.active_versions import is_serving
from trimtab.monitor.reference import accept_inputs, extend_reference_inputs, extend_reference_labels
from trimtab.monitor.state import MonitorState
from trimtab.monitor.version import ModelVersion
from trimtab.streams.rows import Rows

# Minimum window durations, so that consecutive windows of a busy model span a meaningful time.
_MIN_TRAFFIC_WINDOW_SECONDS = 2.0
_MIN_LABEL_WINDOW_SECONDS = 0.75
# At low traffic, a label batch closes before it has a full window of rows.
_SLOW_BATCH_ROWS, _SLOW_BATCH_SECONDS = 25, 6 * 3_600.0
_RECENT_ROW_COUNT = 4_000


def evaluate_traffic(state: MonitorState, context: ModelContext) -> None:
    """Evaluate the model's traffic window, and then each version's."""
    now, reference = state.schedule.now, state.reference
    is_reference_small = not reference.has_final_inputs and len(reference.inputs.rows) < MIN_REFERENCE_ROWS
    reports_drift = reference.has_final_inputs or state.has_suspected_degradation()
    rows = state.traffic_window.close_if_full(now, 0 if is_reference_small else _MIN_TRAFFIC_WINDOW_SECONDS)
    if rows is not None:
        if not is_reference_small:
            window = TrafficWindow(
                context=context,
                rows=rows,
                alerts=state.alerts,
                has_final_reference=reference.has_final_inputs,
                reports_drift=reports_drift,
            )
            _run_detectors(state, None, window, state.traffic_window.opened_at)
        if not state.alerts.get_state("data_quality", None):
            extend_reference_inputs(state, context, rows)
    for version in state.versions.values():
        if (rows := version.traffic_window.close_if_full(now, _MIN_TRAFFIC_WINDOW_SECONDS)) is not None:
            calibrator, is_degraded = version.calibrator, version.detectors.degradation.is_sustained
            is_tuned = state.settings.adapt and not version.pinned_bundle
            window = VersionTrafficWindow(
                context=context,
                rows=rows,
                alerts=state.alerts,
                has_final_reference=reference.has_final_inputs,
                reports_drift=reports_drift,
                version=version.name,
                is_baseline_version=version.is_baseline_version,
                is_degraded=is_degraded,
                has_harder_inputs=version.detectors.degradation.has_harder_inputs,
                features=state.detectors.features.summarize_features(),
                estimated_bad_share=None if is_degraded else calibrator.estimate_bad_share(context),
                constrained_segment=calibrator.segments.get_most_constrained() if is_tuned else None,
            )
            _run_detectors(state, version, window, version.traffic_window.opened_at)


def evaluate_labels(state: MonitorState, context: ModelContext) -> None:
    """Evaluate each version's label batch and label window. A normal window also extends a provisional reference."""
    now, reference = state.schedule.now, state.reference
    for version in state.versions.values():
        is_reference_small = not reference.has_final_labels and len(reference.labeled.rows) < MIN_REFERENCE_ROWS
        min_seconds = 0 if is_reference_small else _MIN_LABEL_WINDOW_SECONDS
        baseline = None if is_reference_small else state.baseline
        batch = version.label_batch
        rows = batch.close_if_full(now, min_seconds) or batch.close_if_full(now, _SLOW_BATCH_SECONDS, _SLOW_BATCH_ROWS)
        if rows and baseline:
            _run_detectors(state, version, _build_label_batch(state, context, baseline, version, rows), now)
            version.calibrator.degraded_classes = version.detectors.degradation.degraded_classes
            _resolve_replaced_versions(state, version, float(rows.time.min()))
        if rows := version.label_window.close_if_full(now, min_seconds):
            if baseline:
                _run_detectors(state, version, _build_label_window(state, context, version, rows), now)
            degradation = version.detectors.degradation
            is_validated = version.is_baseline_version or degradation.has_been_normal or not state.baseline
            if is_validated and not degradation.is_suspected:
                extend_reference_labels(state, context, rows)


def evaluate_activity(state: MonitorState) -> None:
    """Evaluate when predictions and labels have arrived. This runs at every update, even before the task is known."""
    activity = StreamActivity(
        settings=state.settings,
        totals=state.totals,
        now=state.schedule.now,
        event_time=state.schedule.event_time,
        first_prediction_time=state.first_prediction_time,
        prediction_time=state.prediction_clock.time,
        prediction_idle_seconds=state.prediction_clock.idle_seconds,
        prediction_pauses=state.prediction_pauses,
        join_pauses=state.join_pauses,
        label_delay_seconds=state.label_join.median_delay_seconds,
        predictions_at_last_join=state.predictions_at_last_join,
        labels_at_last_join=state.labels_at_last_join,
        last_prediction_id=state.last_prediction_id,
        last_label_id=state.last_label_id,
        late_labels=state.label_join.late_labels,
        has_label_topic=state.has_label_topic,
    )
    _run_detectors(state, None, activity, activity.now)


def _run_detectors(state: MonitorState, version: ModelVersion | None, observation: object, window_start: float) -> None:
    """Run the detectors of `version`, or of the model if it is None, that take this type of `observation`."""
    for detector in version.detectors if version else state.detectors:
        if detector.observation_type is type(observation):
            findings = detector.evaluate_observation(observation)
            state.alerts.apply_findings(findings, version.name if version else None, state.schedule.now, window_start)


def _build_label_batch(
    state: MonitorState, context: ModelContext, baseline: QualityBaseline, version: ModelVersion, rows: Rows
) -> LabelBatch:
    calibrator, has_objectives = version.calibrator, bool(state.settings.objectives)
    recent_rows = calibrator.labeled.rows[-_RECENT_ROW_COUNT:] if state.settings.adapt else rows
    return LabelBatch(
        context=context,
        baseline=baseline,
        rows=rows,
        weights=calibrator.compute_weights(rows),
        alerts=state.alerts,
        version=version.name,
        is_baseline_version=version.is_baseline_version,
        features=state.detectors.features.summarize_features(),
        reference_rows=state.reference.labeled.rows,
        recent_rows=recent_rows,
        recent_weights=calibrator.compute_weights(recent_rows),
        positive_class=state.metrics.resolve_positive_class(context, state.reference) if has_objectives else None,
        unobserved_class_counts=state.metrics.list_unobserved_class_counts(rows.time.max()) if has_objectives else [],
    )


def _build_label_window(state: MonitorState, context: ModelContext, version: ModelVersion, rows: Rows) -> LabelWindow:
    segments: dict[str, SegmentWindow | None] = dict.fromkeys(version.segment_label_windows)
    for name, window in version.segment_label_windows.items():
        if (segment_rows := window.close_if_full(state.schedule.now, _MIN_LABEL_WINDOW_SECONDS)) is not None:
            segments[name] = SegmentWindow(segment_rows, version.calibrator.compute_weights(segment_rows))
    return LabelWindow(
        context=context,
        rows=rows,
        weights=version.calibrator.compute_weights(rows),
        segments=segments,
        alerts=state.alerts,
        version=version.name,
    )


def _resolve_replaced_versions(state: MonitorState, evaluated: ModelVersion, batch_start_time: float) -> None:
    """Resolve the alerts of replaced versions. `retrain` ends only if the `evaluated` version's errors are normal.

    A version is not replaced by a shadow or a canary: it must have made no prediction since `batch_start_time`.
    """
    degradation = evaluated.detectors.degradation
    is_normal = degradation.has_been_normal and not degradation.is_suspected
    for version in state.versions.values():
        is_replaced = not is_serving(state, version)
        is_superseded = version.number < evaluated.number and version.last_prediction_time < batch_start_time
        if version is evaluated or not (is_replaced or is_superseded):
            continue
        if is_normal and version.detectors.degradation.is_sustained and state.alerts.get_state("retrain", version.name):
            version.reset_label_detectors(is_baseline_version=False)
            explanation = f"Version {evaluated.name} is as accurate as the reference."
            state.alerts.resolve_version(version.name, state.schedule.now, explanation)
            accept_inputs(state)  # The new version's traffic becomes the reference.
        elif is_replaced:
            explanation = "This version is no longer served."
            state.alerts.resolve_version(version.name, state.schedule.now, explanation, except_kind="retrain")
