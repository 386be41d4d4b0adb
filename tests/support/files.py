"""Reads log files as a replay does, without running a monitor."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from support.decoding import get_column_values
from trimtab.config import ModelConfig, convert_config
from trimtab.files.probability_columns import FileContext
from trimtab.files.reference import build_file_context, read_reference
from trimtab.protocol.blocks import Labels, Predictions
from trimtab.replay.column_overrides import ColumnOverrides
from trimtab.replay.file_source import FileSource


@dataclass
class FileEvents:
    predictions: Predictions
    labels: Labels | None
    notes: list[str]

    def get_probabilities(self):
        return {name: get_column_values(column) for name, column in self.predictions.probabilities.items()}


def list_ids(table):
    return np.strings.decode(table.ids).tolist()


def read_events(predictions, labels=None, reference=None, *, model_table=None, probability_columns=(), **columns):
    """The first three arguments are paths. `columns` are the column flags, such as `prediction="score"`."""
    model = convert_config(model_table or {}, ModelConfig)
    paths = [path and Path(path) for path in (predictions, labels, reference)]
    source = FileSource(*paths, model.build_bindings(), ColumnOverrides.from_flags(columns, [*probability_columns]))
    context = build_file_context(*read_reference(paths[2], model, source.bindings)) if reference else FileContext()
    blocks = [batch.block for batch in source.read_blocks("m", model, model.build_naming([]), context)]
    label_tables = [block.labels for block in blocks if block.labels]
    return FileEvents(
        Predictions.concat([block.predictions for block in blocks if block.predictions]),
        Labels.concat(label_tables) if label_tables else None,
        source.notes,
    )
