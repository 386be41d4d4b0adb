"""Infer from a sample what a monitor infers from a stream, for `init` and `check`."""

import msgspec
from msgspec.structs import replace

from trimtab.columnar.column import Column
from trimtab.estimators.tasks import TASKS
from trimtab.protocol.blocks import Predictions
from trimtab.scoring.scores import convert_scores
from trimtab.settings import Settings
from trimtab.streams.inference.description import describe_feature_types, describe_task, list_inference_notes
from trimtab.streams.inference.feature_types import CodeInference, infer_feature_roles, is_identifier
from trimtab.streams.inference.task import TaskInference
from trimtab.streams.rows import Rows
from trimtab.streams.schema import Schema

type LabeledTable = tuple[Predictions, Column | None]  # Row `i` of the labels belongs to row `i` of the predictions.


class SampleInference(msgspec.Struct, frozen=True, kw_only=True):
    task: TaskInference
    task_summary: str
    feature_summary: str
    notes: list[str]


def infer_from_sample(
    settings: Settings, sample: LabeledTable, all_labels: Column | None, reference: LabeledTable | None = None
) -> SampleInference:
    """`all_labels` include those without a prediction in `sample`. As in a worker, a `reference` decides first."""
    task, codes = TaskInference.from_settings(settings), CodeInference()
    if reference:
        task.observe_table(*reference, settings)
    if all_labels is not None:
        task.observe_labels(all_labels, settings)
    task.observe_table(*sample, settings)
    predictions, labels = reference or sample
    codes.observe_features(predictions.features, len(predictions))
    schema = Schema(classes=settings.class_names, code_widths=codes.resolve_code_widths(settings))
    if task.task_name and TASKS[task.task_name].has_classes:
        converted = convert_scores(predictions, task.score_rule)
        schema.add_classes([*converted.probabilities, *converted.prediction.list_classes()])
        schema.add_classes(labels.list_classes() if labels is not None and not task.score_rule else ())
    features = schema.encode_features(predictions.features, len(predictions))
    rows = replace(Rows.create_empty(len(predictions)), time=predictions.time, features=features)
    infer_feature_roles(schema, rows, settings)
    identifiers = [name for name, column in schema.decode_features(rows).items() if is_identifier(column)]
    return SampleInference(
        task=task,
        task_summary=describe_task(task, schema, settings),
        feature_summary=describe_feature_types(schema, identifiers),
        notes=list_inference_notes(task, schema, settings, identifiers),
    )
