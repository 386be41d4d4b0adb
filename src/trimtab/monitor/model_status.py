"""Build a model's status record."""

import numpy as np
from msgspec.structs import asdict

from trimtab.calibration.reference import WINDOW_ROW_COUNT
from trimtab.columnar.values import to_class_name
from trimtab.monitor.active_versions import get_primary_version, is_serving
from trimtab.monitor.default_labels import describe_invalid_default
from trimtab.monitor.label_mismatch import SCORE_ADVICE
from trimtab.monitor.metric_status import build_estimated_metrics, build_recent_metrics, describe_metric_problems
from trimtab.monitor.state import MonitorState
from trimtab.monitor.version_status import build_version_status, select_largest
from trimtab.quality.uncertainty_direction import describe_reversed_uncertainty
from trimtab.status import Condition, ModelStatus, VersionStatus
from trimtab.streams.clock import format_timestamp
from trimtab.streams.inference.description import describe_feature_types, describe_task, list_inference_notes

MAX_STATUS_FEATURES = 50


def build_model_status(state: MonitorState) -> ModelStatus:
    totals, settings, context, reference = state.totals, state.settings, state.get_context(), state.reference
    baseline, features = state.baseline, state.detectors.features.statistics
    condition, explanation = _get_condition(state)
    versions, identifiers = _build_version_statuses(state), _list_identifiers(state)
    positive_class = state.metrics.resolve_positive_class(context, reference) if context else None
    if len(versions) == 1:
        metrics = next(iter(versions.values())).metrics
    else:
        metrics = build_recent_metrics(state, context, None) if context else None
    return ModelStatus(
        **asdict(totals),
        model=state.model,
        task=state.task_inference.task_name,
        condition=condition,
        state=explanation,
        time=format_timestamp(state.schedule.event_time) if totals.predictions or totals.labels else None,
        rejection_rate=_compute_ratio(totals.would_reject, totals.predictions - totals.no_policy),
        coverage=_compute_ratio(totals.intervals_covered, totals.intervals_judged),
        risk=_compute_ratio(totals.accepted_bad, totals.accepted_judged),
        target_rejection=settings.target_rejection,
        max_rejection=settings.effective_max_rejection,
        target_coverage=settings.coverage,
        max_risk=baseline.get_max_risk(settings.max_risk) if baseline else settings.max_risk,
        tolerance=baseline.tolerance if baseline and context and not context.task.has_classes else None,
        relative_tolerance=baseline.relative_tolerance if baseline else None,
        reference="settled" if reference.has_final_inputs else "provisional" if len(reference.inputs.rows) else "none",
        waiting_predictions=len(state.label_join.pending_predictions),
        waiting_labels=len(state.label_join.pending_labels),
        label_delay=state.label_join.median_delay_seconds,
        policy_version=state.policy_version,
        versions=versions,
        drift=select_largest(features.shifts if features else {}, MAX_STATUS_FEATURES),
        missing=select_largest(features.missing_shares if features else {}, MAX_STATUS_FEATURES),
        alerts=state.alerts.get_firing_alerts(),
        incident=state.alerts.incident,
        silences=state.alerts.silences,
        default_label=to_class_name(settings.default_label),
        notes=[
            *state.notes,
            *_describe_absent_labels(state),
            *list_inference_notes(state.task_inference, state.schema, settings, identifiers),
            *_describe_mismatched_labels(state),
            *_describe_similar_categories(state),
            *describe_metric_problems(state, positive_class),
            *filter(None, [describe_invalid_default(state), _describe_reversed_uncertainty(state)]),
        ],
        commands=state.command_results,
        task_summary=describe_task(state.task_inference, state.schema, settings),
        feature_summary=describe_feature_types(state.schema, identifiers),
        positive_class=positive_class,
        metrics=metrics,
        problems=state.problems.list_problems(),
    )


def _build_version_statuses(state: MonitorState) -> dict[str, VersionStatus]:
    statuses = {}
    if context := state.get_context():
        for name, version in state.versions.items():
            status = statuses[name] = build_version_status(context, version, is_serving(state, version))
            status.metrics = build_recent_metrics(state, context, name)
            status.estimated_metrics = build_estimated_metrics(state, name)
    return statuses


def _compute_ratio(numerator: int, denominator: int) -> float | None:
    return numerator / denominator if denominator else None


def _get_condition(state: MonitorState) -> tuple[Condition, str]:
    """Return the model's condition, and a sentence that explains it."""
    if not state.task_inference.task_name and state.totals.predictions:
        return "starting", state.task_inference.describe_unknown_task(state.settings)
    if (alerts := state.alerts.get_firing_alerts()) and (severity := alerts[0].severity) != "info":
        return severity, alerts[0].summary
    primary = get_primary_version(state)
    if not primary or not primary.serving.published:
        count = state.totals.predictions
        return "starting", f"Waiting for rows: {count} of the {WINDOW_ROW_COUNT} that a first policy needs."
    policy = primary.serving.published.policy
    if policy.rule.lower_margin is None and policy.rule.min_class_probability is None:
        return "ok", f"{policy.reason} Not calibrated yet: intervals and sets need more labels."
    return "ok", policy.reason


def _describe_absent_labels(state: MonitorState) -> list[str]:
    if not state.has_label_topic or state.totals.labels or state.alerts.get_alert("labels_missing", None):
        return []
    label_window = state.settings.label_window
    return [f"No label has arrived yet. That becomes a warning once label_window ({label_window}) has passed."]


def _list_identifiers(state: MonitorState) -> list[str]:
    schema, features = state.schema, state.detectors.features.statistics
    columns = zip(schema.stored_columns, features.is_monitored if features else (), strict=False)
    return [
        column.name for column, is_monitored in columns if not (is_monitored or column.name in schema.time_features)
    ]


def _describe_mismatched_labels(state: MonitorState) -> list[str]:
    """Return a note if an inferred regression has only two values of its label."""
    context, labels = state.get_context(), state.reference.labeled.rows.label
    if not context or context.task.has_classes or state.settings.task:
        return []
    has_two_numbers = len(labels) >= WINDOW_ROW_COUNT and len(np.unique(labels)) == 2
    return [f"The labels look like classes, but the task is regression. {SCORE_ADVICE}"] if has_two_numbers else []


def _describe_reversed_uncertainty(state: MonitorState) -> str | None:
    if not (context := state.get_context()) or not (version := get_primary_version(state)):
        return None
    rows = version.calibrator.labeled.rows
    return describe_reversed_uncertainty(state.settings, rows.reported_uncertainty, context.compute_residuals(rows))


def _describe_similar_categories(state: MonitorState) -> list[str]:
    """`EU` and `eu` stay separate, as they are for the model. A reader may expect them to be merged, so say so."""
    for column in state.schema.stored_columns:
        by_folded_name: dict[str, str] = {}
        for category in column.vocabulary.codes if column.vocabulary else ():
            if (first := by_folded_name.setdefault(category.casefold().rstrip("."), category)) != category:
                explanation = "They count as two categories, as they do for the model."
                first_name, second_name = state.schema.format_categories(column.name, [first, category])
                return [f"{column.name} has both {first_name!r} and {second_name!r}. {explanation}"]
    return []
