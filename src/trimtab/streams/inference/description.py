"""Describe what was inferred about a model, in the same words for `init`, `check`, workers, `status` and `replay`."""

from collections.abc import Collection

from trimtab.columnar.values import format_number, to_feature_name
from trimtab.estimators.tasks import TASKS
from trimtab.settings import Settings
from trimtab.streams.inference.task import TaskInference, get_configured_task
from trimtab.streams.schema import Schema

_MAX_NOTE_FEATURE_COUNT = 20


def format_name_list(names: list[str], max_count: int = 8) -> str:
    omitted_count = len(names) - max_count
    return ", ".join(names[:max_count]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def describe_task(inference: TaskInference, schema: Schema, settings: Settings) -> str:
    if not (task_name := inference.task_name):
        return "not known yet"
    text = f"{task_name}{'' if get_configured_task(settings) else ' (inferred)'}"
    if rule := inference.score_rule:
        (first_class, second_class), threshold = rule.classes, format_number(rule.threshold)
        if inference.awaits_labels:
            return f"{text} by a score with the threshold {threshold}. Its classes are 0 and 1 until labels name them."
        return (
            f"{text} by a score: the prediction is the probability of {second_class}. "
            f"From {threshold} on it predicts {second_class}, and below that {first_class}."
        )
    if inference.awaits_labels:
        return (
            f"{text} for now. The predictions are from 0 to 1, so labels will show whether they are scores for two "
            "classes. To decide now, set decision_threshold and classes, or task."
        )
    if TASKS[task_name].has_classes and schema.classes:
        return f"{text}, with the classes {format_name_list(schema.classes)}"
    return text


def describe_feature_types(schema: Schema, identifiers: Collection[str]) -> str:
    """Name the numeric and the categorical features. `list_inference_notes` names the ignored ones."""
    names_by_type: dict[str, list[str]] = {"numeric": [], "categorical": []}
    for column in schema.stored_columns:
        if column.name not in schema.time_features and not (column.vocabulary and column.name in identifiers):
            names_by_type["categorical" if column.vocabulary else "numeric"].append(column.name)
    groups = [f"{len(names)} {kind}: {format_name_list(names)}" for kind, names in names_by_type.items() if names]
    return "; ".join(groups) or "none"


def list_inference_notes(
    inference: TaskInference, schema: Schema, settings: Settings, identifiers: Collection[str]
) -> list[str]:
    """Return a note for each group of ignored features, and for each setting that is missing or has no effect."""
    features = schema.feature_has_values
    declared_names = map(to_feature_name, settings.categorical_features)
    names_by_message = {
        "Ignored, because it has never had a numeric or text value": [name for name in features if not features[name]],
        "Ignored, because it looks like an identifier": list(identifiers),
        "Left out of drift and distance, because it advances with time": [
            f"{name} ({kind})" for name, kind in schema.time_features.items()
        ],
        "Read as a quantity, but looks like a code. If so, add it to categorical_features": schema.likely_codes,
        "In categorical_features, but not a feature": [
            name for name in declared_names if features and name not in features
        ],
    }
    notes = [
        f"{message}: {format_name_list(names, _MAX_NOTE_FEATURE_COUNT)}."
        for message, names in names_by_message.items()
        if names
    ]
    if settings.decision_threshold is not None and schema.classes and not inference.score_rule:
        notes.append("decision_threshold has no effect on a prediction that is a class. It applies to scores.")
    return notes + schema.feature_budget.list_notes(len(features))
