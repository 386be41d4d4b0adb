"""The input of a comparison."""

from typing import Self

import numpy as np

from trimtab.calibration.context import ModelContext
from trimtab.columnar.column import Column
from trimtab.columnar.hashing import hash_ids
from trimtab.columnar.table import Array, Table
from trimtab.estimators.class_probabilities import build_class_probabilities
from trimtab.estimators.tasks import TaskName
from trimtab.protocol.verdict import IS_FLAGGED
from trimtab.quality.metrics.samples import Samples, encode_samples
from trimtab.settings import Settings
from trimtab.streams.rows import Rows
from trimtab.streams.schema import Schema


class VersionRows(Table):
    """All predictions of one version, with or without a label, in any order."""

    key: Array  # The hash of the request's id.
    time: Array  # Epoch seconds.
    is_flagged: Array  # The request's verdict or decision may have kept it from getting a label.
    samples: Samples  # Encoded: a prediction or a label is a number or a class index, or NaN.
    features: Array  # As in `Rows`.

    def drop_pending_rows(self) -> Self:
        """Remove the rows after the latest labeled one. Their labels are not missing, but still to come."""
        return self[self.time <= self.time.max(where=~np.isnan(self.samples.label), initial=-np.inf)]

    @classmethod
    def from_rows(cls, context: ModelContext, rows: Rows) -> Self:
        is_flagged = IS_FLAGGED[rows.reason]
        if context.settings.unobserved_decisions:
            is_flagged |= context.find_unobserved_rows(rows)
        samples = encode_samples(context, Samples.from_rows(rows))
        return cls(key=rows.key, time=rows.time, is_flagged=is_flagged, samples=samples, features=rows.features)

    @classmethod
    def from_arrays(
        cls,
        ids: Array,
        times: Array,
        predictions: Array,
        labels: Array,
        *,
        probabilities: Array | None = None,
        weights: Array | None = None,
        is_flagged: Array | None = None,
    ) -> Self:
        """Build rows without features, for the context of `create_array_context`.

        `ids` are integers or ASCII strings. A class is its index, and a missing label is NaN. `probabilities` is a
        matrix of rows by classes. `weights` holds the number of requests that each row represents.
        """
        rows = Rows.create_empty(len(ids))
        rows.time, rows.prediction, rows.label = (np.asarray(array, float) for array in (times, predictions, labels))
        rows.weight = np.ones(len(ids)) if weights is None else np.asarray(weights, float)
        if probabilities is not None:
            columns = {str(index): Column(column) for index, column in enumerate(probabilities.T)}
            encoded = build_class_probabilities(Column(rows.prediction), columns, list(columns))
            rows.model_uncertainty, rows.other_class_shares = encoded.model_uncertainty, encoded.other_class_shares
        return cls(
            key=hash_ids(np.asarray(ids).astype("S")),
            time=rows.time,
            is_flagged=np.zeros(len(ids), bool) if is_flagged is None else is_flagged,
            samples=Samples.from_rows(rows),
            features=rows.features,
        )


def create_array_context(task_name: TaskName, class_count: int = 0) -> ModelContext:
    """Return the context for `VersionRows.from_arrays`. Of two classes, that with index 1 is the positive one."""
    schema = Schema(classes=[*map(str, range(class_count))])
    return ModelContext(model="", settings=Settings(), task_name=task_name, schema=schema, baseline=None)
