"""The columns of a prediction that metrics need."""

from typing import Self

import numpy as np
from msgspec.structs import replace

from trimtab.calibration.context import ModelContext
from trimtab.columnar.table import Array, Table
from trimtab.protocol.verdict import IS_REJECTED
from trimtab.streams.rows import Rows


class Samples(Table):
    """Each column is that of `Rows` with the same name, until `encode_samples` converts the outcomes."""

    metrics_key: Array
    version: Array
    is_rejected: Array
    prediction: Array
    label: Array
    weight: Array
    model_uncertainty: Array
    other_class_shares: Array
    label_delay_seconds: Array

    @classmethod
    def from_rows(cls, rows: Rows) -> Self:
        return cls(
            metrics_key=rows.metrics_key,
            version=rows.version,
            is_rejected=IS_REJECTED[rows.reason],
            prediction=rows.prediction,
            label=rows.label,
            weight=rows.weight,
            model_uncertainty=rows.model_uncertainty,
            other_class_shares=rows.other_class_shares,
            label_delay_seconds=np.maximum(rows.labeled_at - rows.time, 0),
        )


def encode_samples(context: ModelContext, samples: Samples) -> Samples:
    return replace(
        samples,
        prediction=encode_outcomes(context, samples.prediction),
        label=encode_outcomes(context, samples.label),
        weight=samples.weight.astype(float),
    )


def encode_outcomes(context: ModelContext, outcomes: Array) -> Array:
    """Return each outcome as a number or as the index of its class, or NaN if it is not valid for the task."""
    if not context.task.has_classes:
        return context.task.filter_outcomes(outcomes)
    class_indices = context.schema.get_class_indices(outcomes)
    return np.where(class_indices < 0, np.nan, class_indices)
