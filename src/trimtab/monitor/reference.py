"""Load, extend and replace the reference: the rows that define normal inputs and normal errors."""

from collections.abc import Callable

import numpy as np

from trimtab.calibration.context import ModelContext
from trimtab.calibration.fitting.fitter import MIN_LABEL_COUNT
from trimtab.calibration.reference import MIN_REFERENCE_ROWS, WINDOW_ROW_COUNT, Reference, WindowSample
from trimtab.columnar.column import Column
from trimtab.detection.detector import ReferenceChange
from trimtab.errors import InputError
from trimtab.monitor.active_versions import get_or_create_version, get_primary_version
from trimtab.monitor.intake import build_rows, encode_labels
from trimtab.monitor.reference_fitting import fit_baseline, refit_detectors
from trimtab.monitor.reinterpretation import infer_from_reference
from trimtab.monitor.state import MonitorState
from trimtab.protocol.blocks import Predictions
from trimtab.streams.inference.reencoding import restrict_to_score_classes
from trimtab.streams.rows import Rows

_INPUT_ALERT_KINDS = ("feature_drift", "prediction_drift", "data_quality", "decision_rate", "importance_drift")
_ERROR_ALERT_KINDS = ("retrain", "performance", "coverage")


def encode_reference(state: MonitorState, predictions: Predictions, labels: Column | None) -> tuple[Rows, ModelContext]:
    """Update the task and the schema from a file's rows. Raises InputError if they do not determine the task."""
    infer_from_reference(state, predictions, labels)
    inference = state.task_inference
    if not (context := state.get_context()):
        has_predictions = predictions.prediction.get_present_mask().any()
        message = inference.describe_unknown_task(state.settings)
        raise InputError(message if has_predictions else "The reference has no predictions.")
    rows, _ = build_rows(state, predictions)
    if labels is not None and not inference.awaits_labels:
        rows.label = encode_labels(state, labels)
        restrict_to_score_classes(state.schema, rows)
    elif labels is not None and inference.score_evidence.by_label:
        raise InputError(inference.describe_unknown_task(state.settings))
    return rows, context


def load_reference(state: MonitorState, predictions: Predictions, labels: Column | None) -> None:
    """Replace the reference with a file's rows. Raises InputError as `encode_reference` does."""
    rows, context = encode_reference(state, state.schema.select_features(predictions), labels)
    labeled_rows = rows[~np.isnan(context.compute_residuals(rows))]
    state.schema.record_label_signs(labeled_rows)
    # With less than one window of rows the reference stays provisional, and live rows extend it.
    state.reference = Reference(
        inputs=WindowSample.from_rows(rows),
        labeled=WindowSample.from_rows(labeled_rows),
        has_final_inputs=len(rows) >= WINDOW_ROW_COUNT,
        has_final_labels=len(labeled_rows) >= WINDOW_ROW_COUNT,
    )
    if len(labeled_rows):
        fit_baseline(state, context, labeled_rows)
    names = predictions.version
    if names and names.codes is not None:
        version = get_or_create_version(state, names.categories[names.codes[-1]])
    else:
        version = get_primary_version(state) or get_or_create_version(state, "")
    if len(labeled_rows):
        version.calibrator.load_reference(context, labeled_rows)
    if len(labeled_rows) < max(len(rows) / 2, MIN_LABEL_COUNT):
        version.calibrator.trust_rows(rows)
    refit_detectors(state, context, ReferenceChange.UPDATED, loaded_version=version)


def extend_reference_inputs(state: MonitorState, context: ModelContext, rows: Rows) -> None:
    """Add a traffic window to a provisional reference, unless labels suggest a degradation."""
    reference = state.reference
    if not state.has_suspected_degradation() and _offer_rows(reference.add_input_window, reference.inputs, rows):
        refit_detectors(state, context, ReferenceChange.UPDATED)
        for version in state.versions.values():
            if len(version.calibrator.labeled) < MIN_REFERENCE_ROWS:
                version.calibrator.trust_rows(reference.inputs.rows)


def extend_reference_labels(state: MonitorState, context: ModelContext, rows: Rows) -> None:
    """Add a label window to a provisional reference."""
    reference = state.reference
    if _offer_rows(reference.add_labeled_window, reference.labeled, rows):
        fit_baseline(state, context, reference.labeled.rows)


def select_live_inputs(state: MonitorState) -> Rows:
    """Return the latest requests of the versions that are serving, without the rows of a reference file."""
    recent_traffic = [
        version.calibrator.traffic.rows
        for version in state.versions.values()
        if state.totals.predictions - version.last_prediction_count < MIN_REFERENCE_ROWS
    ]
    return Rows.concat([Rows.create_empty(0), *[rows[rows.sequence_number > 0] for rows in recent_traffic]])


def select_live_labels(state: MonitorState) -> Rows:
    """Return the primary version's latest labeled rows, without those of a reference file."""
    primary = get_primary_version(state)
    rows = primary.calibrator.labeled.rows if primary else Rows.create_empty(0)
    return rows[np.flatnonzero(rows.sequence_number > 0)[-MIN_REFERENCE_ROWS:]]


def accept_inputs(state: MonitorState) -> bool:
    """Make the latest traffic the reference, and treat it as covered. Returns False if there is too little of it."""
    live_rows = select_live_inputs(state)
    if len(live_rows) < WINDOW_ROW_COUNT or not (context := state.get_context()):
        return False
    state.reference.inputs, state.reference.has_final_inputs = WindowSample.from_rows(live_rows), True
    for version in state.versions.values():
        version.calibrator.trust_rows(live_rows, context.capacity)
    refit_detectors(state, context, ReferenceChange.ACCEPTED)
    for alert in state.alerts.get_firing_alerts():
        if alert.kind in _INPUT_ALERT_KINDS:
            explanation = "The current traffic is now the reference."
            state.alerts.resolve_alert(alert.kind, alert.model_version, state.schedule.now, explanation)
    return True


def accept_errors(state: MonitorState, context: ModelContext) -> None:
    """Make the errors of `select_live_labels`, which must give at least WINDOW_ROW_COUNT rows, the baseline."""
    primary, labeled_rows = get_primary_version(state), select_live_labels(state)
    state.reference.labeled, state.reference.has_final_labels = WindowSample.from_rows(labeled_rows), True
    fit_baseline(state, context, labeled_rows)
    for version in state.versions.values():
        version.reset_label_detectors(is_baseline_version=version is primary)
        for kind in _ERROR_ALERT_KINDS:
            explanation = "An operator accepted these errors as normal."
            state.alerts.resolve_alert(kind, version.name, state.schedule.now, explanation)


def _offer_rows(add_window: Callable[[Rows], bool], sample: WindowSample, rows: Rows) -> bool:
    """Return whether `sample` changed. While it is small, `rows` are split into windows so that none is left out."""
    chunk_count = len(rows) // WINDOW_ROW_COUNT if len(sample.rows) < MIN_REFERENCE_ROWS else 1
    was_added = [add_window(rows[chunk]) for chunk in np.array_split(np.arange(len(rows)), chunk_count)]
    return any(was_added)
