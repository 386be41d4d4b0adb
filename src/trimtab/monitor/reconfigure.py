"""Create a monitor's state, or adapt a restored one to the current settings."""

import numpy as np
from msgspec.structs import replace

from trimtab.alerts.tracker import AlertTracker
from trimtab.calibration.baseline import QualityBaseline
from trimtab.monitor.reinterpretation import apply_inference
from trimtab.monitor.state import MonitorState
from trimtab.protocol.naming import hash_feature_names, is_excluded
from trimtab.settings import Settings
from trimtab.streams.inference.task import TaskInference, get_configured_task

_MAX_EXACT_CODE = 2**24  # Features are stored as float32.


def create_state(model: str, settings: Settings) -> MonitorState:
    state = MonitorState(model, settings, AlertTracker(model))
    state.task_inference = TaskInference.from_settings(settings)
    state.schema.add_classes(settings.class_names)
    state.schema.hidden_name_hashes = hash_feature_names(settings.hide_values)
    state.schema.code_widths = state.code_inference.resolve_code_widths(settings)
    return state


def apply_settings(state: MonitorState, settings: Settings) -> MonitorState:
    """Return `state` under `settings`. It is reset if the task differs, or if it holds a newly excluded feature."""
    state.alerts.resolve_unknown_kinds(state.schedule.now)
    if (context := state.get_context()) and len(reference_rows := state.reference.inputs.rows):
        for detectors in (state.detectors, *[version.detectors for version in state.versions.values()]):
            for detector in detectors:
                detector.fit_missing_statistics(context, reference_rows)
    # A checkpoint of an earlier release lacks `has_negative_label`.
    state.schema.record_label_signs(state.reference.labeled.rows)
    for version in state.versions.values():
        state.schema.record_label_signs(version.calibrator.labeled.rows)
    if settings == state.settings:
        return state
    holds_excluded_feature = any(is_excluded(name, settings.exclude_features) for name in _list_features(state))
    if holds_excluded_feature or set(settings.hide_values).difference(state.settings.hide_values):
        state.alerts.redact_alerts(lambda name: is_excluded(name, settings.exclude_features), state.schedule.now)
    if holds_excluded_feature:
        return _reset_state(state, settings, "a feature that they held is now excluded")
    if cause := _find_reset_cause(state, settings):
        return _reset_state(state, settings, cause)
    if settings.default_label is None:
        state.label_join.held_predictions.keep_newest(0)  # Without their defaults, they are a biased sample.
    if _get_tolerances(settings) != _get_tolerances(state.settings) and state.baseline:
        labeled_rows = state.reference.labeled.rows
        state.baseline = QualityBaseline.from_reference(state.baseline.task_name, labeled_rows, settings)
    state.settings, previous_task_name = settings, state.task_inference.task_name
    state.schema.hidden_name_hashes = hash_feature_names(settings.hide_values)
    state.task_inference.update_task(settings)
    apply_inference(state, previous_task_name)
    state.schema.add_classes(settings.class_names)
    for version in state.versions.values():
        version.calibrator.needs_refit, version.calibrator.fitted_at = True, None
    return state


def _list_features(state: MonitorState) -> list[str]:
    """A policy that was rolled back may read features that the schema lacks."""
    bundles = filter(None, (version.pinned_bundle for version in state.versions.values()))
    return [*state.schema.feature_has_values, *(name for bundle in bundles for name in bundle.list_features())]


def _reset_state(state: MonitorState, settings: Settings, cause: str) -> MonitorState:
    """Keep only the totals, the policy version, the clock and the alerts' pending resolutions."""
    for alert in state.alerts.get_firing_alerts():
        state.alerts.resolve_alert(alert.kind, alert.model_version, state.schedule.now, "The model's state was reset.")
    return replace(
        create_state(state.model, settings),
        totals=state.totals,
        policy_version=state.policy_version,
        alerts=state.alerts,
        problems=state.problems,
        telemetry_checks=state.telemetry_checks,  # They end the problems that they opened.
        schedule=state.schedule,
        obsolete_versions=sorted({"", *state.versions, *state.obsolete_versions}),
        notes=[f"Calibration, the reference and pending rows were reset, because {cause}."],
    )


def _get_tolerances(settings: Settings) -> tuple[float | None, float | None]:
    return settings.tolerance, settings.relative_tolerance


def _find_reset_cause(state: MonitorState, settings: Settings) -> str | None:
    """Return why the stored rows cannot be read under `settings`, or None if they can."""
    inference, schema, task_name = state.task_inference, state.schema, get_configured_task(settings)
    if inference.is_final:
        if task_name not in (None, inference.task_name):
            return f"the task is now {task_name}"
        if inference.score_rule and settings.class_names not in ([], list(inference.score_rule.classes)):
            return "the score now has other classes"
        has_new_threshold = settings.decision_threshold is not None and state.settings.decision_threshold is None
        if has_new_threshold and not inference.score_rule:
            return "decision_threshold is now set"
    new_code_names = set(settings.categorical_features).difference(schema.code_widths)
    columns = schema.decode_features(state.reference.inputs.rows) if new_code_names else {}
    if any((np.abs(columns[name].numbers) > _MAX_EXACT_CODE).any() for name in new_code_names & columns.keys()):
        return "a feature in categorical_features was stored as rounded numbers"
    return None
