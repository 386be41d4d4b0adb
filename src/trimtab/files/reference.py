"""Read a reference file."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trimtab.columnar.column import Column
from trimtab.errors import InputError
from trimtab.files.database import open_database
from trimtab.files.log_file import LogFile
from trimtab.files.probability_columns import FileContext, list_classes, resolve_probability_columns
from trimtab.protocol.blocks import MAX_CLASS_COUNT, Predictions
from trimtab.settings import Settings
from trimtab.streams.decoding.bindings import TopicBinding
from trimtab.streams.decoding.label_values import translate_reference_labels

MAX_REFERENCE_ROW_COUNT = 5_000_000
# A partition column with such a name says when its rows were written, so it is not a feature.
_PERIOD_NAME_PATTERN = re.compile(
    r"(?i)(.*[^a-z])?(year|month|week|day|date|dt|ds|hour|hr|minute|time|ts|batch|run|part|partition)([^a-z].*)?"
)


def read_reference(
    path: Path, settings: Settings, bindings: Sequence[TopicBinding] = ()
) -> tuple[Predictions, Column | None]:
    """Return the predictions sorted by time, and their labels if the file has a label column."""
    with open_database() as database:
        file = LogFile(
            database,
            path,
            required_columns=["prediction"],
            bindings=bindings,
            categorical_features=settings.categorical_features,
        )
        if not 0 < file.row_count <= MAX_REFERENCE_ROW_COUNT:
            raise InputError(
                f"{path} has {file.row_count:,} rows. A reference needs 1 to {MAX_REFERENCE_ROW_COUNT:,} rows; "
                "a few thousand are enough."
            )
        probability_columns = resolve_probability_columns(file, settings, FileContext())
        chunk = file.read_chunk(0, file.row_count)
        predictions = chunk.build_predictions(probability_columns)
        labels = chunk.get_outcomes("label", probability_columns.positional_classes)
    if labels is not None:
        label_values = {name: value for binding in bindings for name, value in binding.label_values.items()}
        labels = translate_reference_labels(labels, label_values)
    for name in filter(_PERIOD_NAME_PATTERN.fullmatch, file.partition_features):
        predictions.features.pop(name, None)
    if "timestamp" not in file.column_names:
        predictions.time = np.zeros(len(predictions))
    order = predictions.time.argsort(kind="stable")
    return predictions[order], None if labels is None else labels[order]


def build_file_context(predictions: Predictions, labels: Column | None) -> FileContext:
    """Describe a reference, for reading the model's other files."""
    classes = dict.fromkeys([*predictions.probabilities, *list_classes(predictions.prediction), *list_classes(labels)])
    return FileContext(
        reference_features=frozenset(predictions.features),
        reference_probabilities=tuple(predictions.probabilities),
        classes=tuple(classes)[:MAX_CLASS_COUNT],
        has_reference_labels=labels is not None,
    )
