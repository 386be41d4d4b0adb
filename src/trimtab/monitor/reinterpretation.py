"""Pass evidence to `trimtab.streams.inference`, and adapt the state when its result changes.

Pending predictions and the reference's inputs are always kept.
"""

from collections.abc import Sequence

import numpy as np

from trimtab.calibration.calibrator import Calibrator
from trimtab.calibration.context import ModelContext
from trimtab.calibration.reference import MIN_REFERENCE_ROWS, WindowSample
from trimtab.columnar.column import Column
from trimtab.detection.detector import ReferenceChange
from trimtab.estimators.tasks import TaskName
from trimtab.monitor.detectors import VersionDetectors
from trimtab.monitor.reference_fitting import fit_baseline, refit_detectors
from trimtab.monitor.state import MonitorState
from trimtab.protocol.blocks import Predictions
from trimtab.quality.metrics.estimation.estimator import MetricEstimator
from trimtab.quality.metrics.window import KEYS_PER_WINDOW
from trimtab.streams.inference.feature_types import CodeInference
from trimtab.streams.inference.reencoding import (
    change_code_widths,
    change_score_rule,
    decode_scores,
    find_row_tables,
    restrict_to_score_classes,
)
from trimtab.streams.rows import Rows, create_empty_rows

_MAX_HELD_ROW_COUNT = 2_000


def infer_from_predictions(state: MonitorState, predictions: Predictions) -> None:
    """Call this before `predictions` are encoded. Only a model's first rows, or a new feature's, can show codes."""
    task_name, features = state.task_inference.task_name, predictions.features
    state.task_inference.observe_predictions(predictions, state.settings)
    if state.reference.has_final_inputs or state.totals.predictions - len(predictions) >= MIN_REFERENCE_ROWS:
        has_values = state.schema.feature_has_values
        features = {name: column for name, column in features.items() if column.categories and not has_values.get(name)}
        new_features = CodeInference()
        new_features.observe_features(features, len(predictions))
        state.code_inference.add_widths(new_features.padded_widths)
    else:
        state.code_inference.observe_features(features, len(predictions))
    apply_inference(state, task_name)


def infer_from_labels(state: MonitorState, labels: Column) -> None:
    if not (inference := state.task_inference).is_final:
        task_name = inference.task_name
        inference.observe_labels(labels, state.settings)
        apply_inference(state, task_name)


def infer_from_joined_rows(state: MonitorState, rows: Rows) -> None:
    """`rows` have just been joined with their labels. They may be rewritten in place."""
    if (inference := state.task_inference).awaits_labels:
        task_name, labels = inference.task_name, state.schema.decode_outcomes(rows.label)
        inference.observe_scored_labels(decode_scores(state.schema, rows), labels, state.settings)
        apply_inference(state, task_name, [rows])


def infer_from_reference(state: MonitorState, predictions: Predictions, labels: Column | None) -> None:
    task_name, codes = state.task_inference.task_name, CodeInference()
    state.task_inference.observe_table(predictions, labels, state.settings)
    codes.observe_features(predictions.features, len(predictions))
    state.code_inference.add_widths(codes.padded_widths)
    apply_inference(state, task_name)


def conclude_inference(state: MonitorState) -> None:
    """Decide with the evidence so far."""
    task_name = state.task_inference.task_name
    state.task_inference.update_task(state.settings, is_last_evidence=True)
    apply_inference(state, task_name)


def take_usable_rows(state: MonitorState, rows: Rows) -> Rows:
    """Return the labeled `rows`, after any that were held. While labels must name a score's classes, hold them all."""
    inference = state.task_inference
    if inference.awaits_labels or len(inference.held_rows):
        inference.held_rows = Rows.concat([inference.held_rows, rows])
        if inference.awaits_labels and len(inference.held_rows) > _MAX_HELD_ROW_COUNT:
            conclude_inference(state)
        if inference.awaits_labels:
            state.totals.labels_unusable += max(len(inference.held_rows) - _MAX_HELD_ROW_COUNT, 0)
            inference.held_rows = inference.held_rows[-_MAX_HELD_ROW_COUNT:]
            return create_empty_rows()
        rows, inference.held_rows = inference.held_rows, create_empty_rows()
    restrict_to_score_classes(state.schema, rows)
    return rows


def apply_inference(
    state: MonitorState, previous_task_name: TaskName | None, other_tables: Sequence[Rows] = ()
) -> None:
    """Bring the schema, the stored rows and `other_tables` in line with the inferred task and feature types."""
    schema, rule = state.schema, state.task_inference.score_rule
    code_widths = state.code_inference.resolve_code_widths(state.settings)
    has_new_task = previous_task_name not in (None, state.task_inference.task_name)
    if not has_new_task and rule == schema.score_rule and code_widths == schema.code_widths:
        return
    tables = find_row_tables([state, *other_tables])
    has_new_classes = has_new_task or (rule and rule.classes) != (schema.score_rule and schema.score_rule.classes)
    has_new_rows = has_new_task or rule != schema.score_rule
    if rule != schema.score_rule:
        change_score_rule(schema, rule, tables)
    if has_new_classes and not rule:
        schema.classes = state.settings.class_names
    changed_names = {name for name, _ in code_widths.items() ^ schema.code_widths.items()}
    if any(column.name in changed_names for column in schema.stored_columns):
        change_code_widths(schema, code_widths, tables)
        has_new_rows = True
    schema.code_widths = code_widths
    if has_new_classes:
        _discard_label_state(state, find_row_tables([state.label_join, state.task_inference, *other_tables]))
    if has_new_rows:
        _refit_to_new_rows(state)


def _discard_label_state(state: MonitorState, pending_tables: list[Rows]) -> None:
    """Discard the policies, and all that was learned from labels under another task."""
    state.reference.labeled, state.reference.has_final_labels, state.baseline = WindowSample(), False, None
    for version in state.versions.values():
        trusted_rows = version.calibrator.trusted_rows
        version.calibrator = Calibrator()
        if len(trusted_rows):
            version.calibrator.trust_rows(trusted_rows)
        version.pinned_bundle = version.pinned_thresholds = None
        version.serving.published = version.serving.previous = None
        version.reset_label_detectors(is_baseline_version=version.is_baseline_version)
    state.metrics.buffered_samples, state.metrics.rarer_class = [], None
    for window in state.metrics.windows:
        window.estimates = {}
        for part in window.versions.values():
            part.by_verdict, part.by_segment, part.unobserved, part.class_row_counts = None, None, None, np.zeros(0)
    if context := state.get_context():
        _count_pending_rows(state, context, Rows.concat([create_empty_rows(), *pending_tables]))


def _count_pending_rows(state: MonitorState, context: ModelContext, rows: Rows) -> None:
    """Count each of `rows` once in its window of metrics, by its new class."""
    rows = rows[np.unique(rows.key ^ rows.version.astype(np.uint64) ^ rows.time.view(np.uint64), return_index=True)[1]]
    window_indices = rows.metrics_key // KEYS_PER_WINDOW
    for window in state.metrics.windows:
        window_rows = rows[np.flatnonzero(window_indices == window.index)]
        if context.task.has_classes:
            for name, index in window.split_versions(window_rows.version):
                class_indices = context.schema.get_class_indices(window_rows.prediction[index])
                window.versions[name].class_row_counts = np.bincount(class_indices + 1, window_rows.weight[index])[1:]
        if context.settings.unobserved_decisions:
            window.count_unobserved_rows(context, window_rows[context.find_unobserved_rows(window_rows)], 1)


def _refit_to_new_rows(state: MonitorState) -> None:
    """Refit everything that was fitted to the stored rows before they were rewritten."""
    state.metric_estimator = MetricEstimator()
    for version in state.versions.values():
        version.detectors = VersionDetectors()
        version.calibrator.fitter.clear_history()
        version.calibrator.needs_refit, version.calibrator.fitted_at = True, None
        explanation = "The model's predictions or features are now read differently."
        state.alerts.resolve_version(version.name, state.schedule.now, explanation)
    if context := state.get_context():
        if state.baseline:
            fit_baseline(state, context, state.reference.labeled.rows)
        if len(state.reference.inputs.rows):
            refit_detectors(state, context, ReferenceChange.UPDATED)
