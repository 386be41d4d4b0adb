"""The labeled rows from which a version's label model is fitted."""

from collections.abc import Sequence

import numpy as np

from trimtab.calibration.context import ModelContext
from trimtab.columnar.table import Array, Table, pad_columns
from trimtab.quality.metrics.samples import Samples, encode_samples
from trimtab.streams.rows import Rows

_MAX_FEATURE_COUNT = 32
_SELECTION_ROW_COUNT = 2_000


class LabelModelRows(Table):
    """Encoded `samples`, and the inputs of a label model's trees."""

    inputs: Array
    samples: Samples

    @classmethod
    def from_rows(cls, context: ModelContext, rows: Rows, feature_indices: list[int]) -> LabelModelRows:
        samples = encode_samples(context, Samples.from_rows(rows))
        features = pad_columns(rows.features, max(feature_indices, default=-1) + 1)[:, feature_indices]
        inputs = np.column_stack([samples.prediction, rows.model_uncertainty, rows.reported_uncertainty, features])
        return cls(inputs.astype(np.float32), samples)


def build_training_data(context: ModelContext, sources: Sequence[Rows]) -> tuple[LabelModelRows, list[int]]:
    """Return the rows of `sources` that have valid outcomes, in order, and the indices of the selected features."""
    feature_indices = _select_features(context, Rows.concat([rows[-_SELECTION_ROW_COUNT:] for rows in sources]))
    data = LabelModelRows.concat([LabelModelRows.from_rows(context, rows, feature_indices) for rows in sources])
    return data[~np.isnan(data.samples.prediction + data.samples.label)], feature_indices


def _select_features(context: ModelContext, rows: Rows) -> list[int]:
    """Beyond _MAX_FEATURE_COUNT, keep the features that correlate most with the residual or with its magnitude."""
    if (feature_count := rows.features.shape[1]) <= _MAX_FEATURE_COUNT:
        return list(range(feature_count))
    rows = rows[-_SELECTION_ROW_COUNT:]
    residuals = np.nan_to_num(context.compute_residuals(rows))
    targets = _standardize_columns(np.column_stack([residuals, np.abs(residuals)]))
    correlations = np.abs(targets.T @ _standardize_columns(rows.features.astype(float))).max(axis=0)
    return sorted(np.argsort(-correlations, kind="stable")[:_MAX_FEATURE_COUNT].tolist())


def _standardize_columns(matrix: Array) -> Array:
    """A missing value becomes its column's mean."""
    is_present = ~np.isnan(matrix)
    means = matrix.sum(axis=0, where=is_present) / np.maximum(is_present.sum(axis=0), 1)
    deviations = np.where(is_present, matrix - means, 0)
    return np.asarray(deviations / np.maximum(np.linalg.norm(deviations, axis=0), 1e-300))
