"""Find the problems in a model's decoded sample, and say how to fix each."""

import re
from collections import Counter
from collections.abc import Iterator

import msgspec
import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.table import Array
from trimtab.config import ModelConfig
from trimtab.discovery.decoded_sample import DecodedSample, DecodedTopicSample
from trimtab.estimators.tasks import TASKS
from trimtab.protocol.blocks import Labels, Predictions
from trimtab.quality.uncertainty_direction import describe_reversed_uncertainty
from trimtab.scoring.scores import convert_scores
from trimtab.settings import parse_duration
from trimtab.streams.decoding.bindings import TopicBinding
from trimtab.streams.inference.description import format_name_list
from trimtab.streams.inference.sample import SampleInference
from trimtab.streams.inference.task import TaskInference

_MAX_DEAD_LETTER_SHARE = 0.05  # Of a topic's records. A larger share is an error.
_MAX_REPORTED_CAUSE_COUNT = 3
_MAX_CLOCK_SKEW_SECONDS = 1
_PADDED_BASE64 = re.compile(r"([A-Za-z0-9+/]{4}){0,3}([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)")


class Diagnostic(msgspec.Struct, frozen=True, kw_only=True):
    message: str
    is_error: bool  # True if a worker would give wrong results, or none.
    is_mapping_issue: bool = False  # True if another mapping could fix it.


def diagnose_model(
    model_name: str,
    model: ModelConfig,
    sample: DecodedSample,
    inference: SampleInference | None,
    reference: Predictions | None,
) -> Iterator[Diagnostic]:
    for topic, topic_sample in sample.topics.items():
        bindings = [binding for binding in model.build_bindings() if binding.topic == topic]
        yield from _diagnose_topic(model_name, topic, topic_sample, bindings)
    if not (predictions := sample.predictions) or not inference:
        return
    yield from _diagnose_features(sample, predictions)
    yield from _diagnose_decimals(predictions, sample.labels)
    yield from _diagnose_predictions(model, inference.task, predictions)
    if reference:
        yield from _diagnose_reference(predictions, reference)
    if sample.labels:
        yield from _diagnose_label_join(model, sample, predictions, sample.labels)
        yield from _diagnose_label_values(model, inference.task, predictions, sample.labels)
        yield from _diagnose_uncertainty(model, inference.task, sample)
    else:
        message = "There are no labels, so trimtab cannot compute intervals, risk or retrain triggers."
        yield Diagnostic(message=message, is_error=False)


def _create_mapping_error(message: str) -> Diagnostic:
    return Diagnostic(message=message, is_error=True, is_mapping_issue=True)


def _diagnose_topic(
    model_name: str, topic: str, sample: DecodedTopicSample, bindings: list[TopicBinding]
) -> Iterator[Diagnostic]:
    if not sample.record_count:
        yield Diagnostic(message=f"{topic} is empty, so its mapping was not tested.", is_error=False)
        return
    dead_letter_diagnostics = list(_diagnose_dead_letters(topic, sample))
    yield from dead_letter_diagnostics
    has_dead_letter_error = any(diagnostic.is_error for diagnostic in dead_letter_diagnostics)
    for binding in bindings:
        if sample.row_counts[binding.role]:
            yield from _diagnose_missing_paths(sample, binding)
        elif not has_dead_letter_error and not (binding.role == "labels" and binding.is_topic_shared):
            yield _diagnose_empty_binding(model_name, sample, binding)


def _diagnose_dead_letters(topic: str, sample: DecodedTopicSample) -> Iterator[Diagnostic]:
    """Report the most common kinds of cause, each with its latest record."""
    dead_letters = [(record, cause) for record, cause in sample.skipped_records if cause]
    counts_by_kind = Counter(cause.kind for _, cause in dead_letters)
    examples_by_kind = {cause.kind: (record, cause) for record, cause in dead_letters}
    decoded_count = min(sample.row_counts.total(), sample.record_count)
    is_error = len(dead_letters) > _MAX_DEAD_LETTER_SHARE * (len(dead_letters) + decoded_count)
    for kind, count in counts_by_kind.most_common(_MAX_REPORTED_CAUSE_COUNT):
        record, cause = examples_by_kind[kind]
        message = (
            f"{count:,} of {sample.record_count:,} records of {topic} would be dead letters. "
            f"Partition {record.partition}, offset {record.offset}: {cause}."
        )
        yield Diagnostic(message=message, is_error=is_error, is_mapping_issue=is_error)


def _diagnose_missing_paths(sample: DecodedTopicSample, binding: TopicBinding) -> Iterator[Diagnostic]:
    """Report each explicitly configured path at which no record has a value."""
    for field, mapped_paths in binding.fields.items():
        if field not in binding.explicit_fields:
            continue
        paths = mapped_paths.values() if isinstance(mapped_paths, dict) else [mapped_paths]
        if missing_paths := [path.text for path in paths if sample.documents.extract_column(path) is None]:
            message = (
                f"No record of {binding.topic} has {format_name_list(missing_paths)}. "
                f"Check {binding.source_key}.{field}."
            )
            yield Diagnostic(message=message, is_error=field in ("timestamp", "features"), is_mapping_issue=True)


def _diagnose_empty_binding(model_name: str, sample: DecodedTopicSample, binding: TopicBinding) -> Diagnostic:
    """Report a binding that selects no record, with the values that the records have at its filters' paths."""
    sentences = [f"{binding.topic} has no {binding.source_key} for the model {model_name}."]
    for path in [*filter(None, [binding.model_path]), *[path for path, _ in binding.filters]]:
        values = sorted(map(str, sample.documents.group_by_path(path)))
        sentences.append(f"The values of {path.text} are: {format_name_list(values)}.")
    if binding.role == "requests":
        sentences.append("If requests are not logged, set requests = false.")
    return _create_mapping_error(" ".join(sentences))


def _diagnose_features(sample: DecodedSample, predictions: Predictions) -> Iterator[Diagnostic]:
    has_requests = any(topic_sample.row_counts["requests"] for topic_sample in sample.topics.values())
    if has_requests and sample.unmatched_response_count == len(predictions):
        yield _create_mapping_error(
            "No response matches a request. Check that requests.id and predictions.id hold the same id."
        )
    elif not predictions.features:
        message = "There are no features, so alerts cannot name a feature as the cause. Set predictions.features."
        yield Diagnostic(message=message, is_error=False)
    if empty_features := [name for name, column in predictions.features.items() if not column.get_present_mask().any()]:
        message = (
            f"These features never have a value: {format_name_list(empty_features)}. "
            "A feature cannot be a list: map each element separately, or map the list as the embedding."
        )
        yield Diagnostic(message=message, is_error=False)


def _diagnose_decimals(predictions: Predictions, labels: Labels | None) -> Iterator[Diagnostic]:
    columns = {**predictions.features, "prediction": predictions.prediction}
    if labels:
        columns["label"] = labels.label
    if encoded_names := [name for name, column in columns.items() if _is_base64_decimal(column)]:
        message = (
            f"These fields look like decimals in base64, without their scale: {format_name_list(encoded_names)}. "
            "Set decimal.handling.mode=double in Debezium, or decimal.format=NUMERIC or schemas.enable=true in Connect."
        )
        yield Diagnostic(message=message, is_error=True)


def _is_base64_decimal(column: Column) -> bool:
    match_count = sum(bool(_PADDED_BASE64.fullmatch(category)) for category in column.categories)
    return len(column.categories) > 3 and 2 * match_count > len(column.categories)


def _diagnose_predictions(model: ModelConfig, task: TaskInference, predictions: Predictions) -> Iterator[Diagnostic]:
    if not predictions.prediction.get_present_mask().any():
        yield _create_mapping_error("Every prediction is empty.")
    elif not task.task_name:
        yield Diagnostic(message=task.describe_unknown_task(model), is_error=True)
    if 10 * len(np.unique(predictions.ids)) < 3 * len(predictions):
        yield _create_mapping_error(
            "Most ids repeat, and each id is counted only once. Set predictions.id to a field with unique values."
        )


def _diagnose_reference(predictions: Predictions, reference: Predictions) -> Iterator[Diagnostic]:
    live_features, reference_features = predictions.features.keys(), reference.features.keys()
    if live_features and (unshared_features := sorted(live_features ^ reference_features)):
        message = (
            f"These features are only in the reference, or only in the topic: {format_name_list(unshared_features)}."
        )
        yield Diagnostic(message=message, is_error=live_features.isdisjoint(reference_features))


def _diagnose_label_join(
    model: ModelConfig, sample: DecodedSample, predictions: Predictions, labels: Labels
) -> Iterator[Diagnostic]:
    if not (joined := sample.join_labels()):
        prediction_id, label_id = (bytes(table.ids[-1]).decode(errors="replace") for table in (predictions, labels))
        message = f"No label matches a prediction. Example ids: prediction {prediction_id!r}, label {label_id!r}."
        if not sample.is_complete:
            message += " If labels arrive much later, a larger --records may find their predictions."
        yield Diagnostic(message=message, is_error=sample.is_complete, is_mapping_issue=True)
        return
    joined_predictions, joined_labels = joined
    median_delay_seconds = np.median(joined_labels.time - joined_predictions.time)
    if median_delay_seconds < -_MAX_CLOCK_SKEW_SECONDS:
        message = "Labels have earlier timestamps than their predictions. Check the time zones and labels.timestamp."
        yield Diagnostic(message=message, is_error=True)
    elif median_delay_seconds > parse_duration(model.label_window):
        message = f"Most labels arrive later than label_window ({model.label_window}). Increase label_window."
        yield Diagnostic(message=message, is_error=True)


def _diagnose_label_values(
    model: ModelConfig, task: TaskInference, predictions: Predictions, labels: Labels
) -> Iterator[Diagnostic]:
    if task.awaits_labels and task.score_evidence.by_label:
        yield Diagnostic(message=task.describe_unknown_task(model), is_error=False)
    if task.awaits_labels or not task.task_name:
        return
    if TASKS[task.task_name].has_classes:
        predictions = convert_scores(predictions, task.score_rule)
        predicted_classes = list(dict.fromkeys([*predictions.prediction.list_classes(), *predictions.probabilities]))
        label_classes = labels.label.list_classes()
        if label_classes and set(map(str.casefold, predicted_classes)).isdisjoint(map(str.casefold, label_classes)):
            yield _create_mapping_error(
                f"No predicted class ({format_name_list(predicted_classes)}) "
                f"occurs in the labels ({format_name_list(label_classes)}). Set classes."
            )
    elif labels.label.get_present_mask().any() and np.isnan(labels.label.numbers).all():
        yield _create_mapping_error("The predictions are numbers, but the labels are not.")


def _diagnose_uncertainty(model: ModelConfig, task: TaskInference, sample: DecodedSample) -> Iterator[Diagnostic]:
    if not task.task_name or not (joined := sample.join_labels()):
        return
    predictions, labels = convert_scores(joined[0], task.score_rule), joined[1]
    if predictions.uncertainty is None:
        return
    class_codes: dict[str, int] = {}

    def encode_outcomes(column: Column, has_classes: bool) -> Array:
        if not has_classes:
            return column.numbers
        return column.to_classes().map_categories(
            lambda name: class_codes.setdefault(name.casefold(), len(class_codes))
        )

    model_task = TASKS[task.task_name]
    outcomes = (encode_outcomes(column, model_task.has_classes) for column in (labels.label, predictions.prediction))
    residuals = model_task.compute_residuals(*outcomes)
    if message := describe_reversed_uncertainty(model, predictions.uncertainty.numbers, residuals):
        yield Diagnostic(message=message, is_error=True)
