"""The monitor's stored form of predictions, with their verdicts and labels."""

from typing import Self

import msgspec
import numpy as np

from trimtab.columnar.table import Array, Index, Table


class Rows(Table):
    """`prediction`, `decision`, `label` and `fallback_answer` are encoded as `trimtab.columnar.outcomes` describes."""

    key: Array  # The hash of the id.
    ids: Array
    time: Array  # Epoch seconds.
    version: Array  # `ModelVersion.number`.
    features: Array  # One column for each of `Schema.stored_columns`.
    prediction: Array
    model_uncertainty: Array  # One minus the probability of the predicted class.
    other_class_shares: Array  # How that remainder divides among the classes.
    reported_uncertainty: Array  # The service's own `uncertainty` value.
    decision: Array
    # Set when the prediction is served.
    sequence_number: Array  # Among the requests of its version, from 1. It is 0 for a reference row.
    flagged_count: Array  # How many of the version's requests, up to this one, the policy flagged.
    is_uncovered: Array
    uncertainty: Array
    reason: Array
    lower: Array
    upper: Array
    class_set: Array  # Rows by classes.
    has_class_set: Array
    # Set later.
    weight: Array  # How many predictions the row represents, if the join has downsampled.
    label: Array
    labeled_at: Array
    # The estimator's output from before it was fitted to this label.
    expected_error: Array
    residual_low: Array
    residual_high: Array
    fallback_answer: Array
    fallback_cost: Array
    # The window and the segment in which the row's label counts: see `trimtab.quality.metrics.window`. -1 if none.
    metrics_key: Array = msgspec.field(default_factory=lambda: np.empty(0, np.int64))
    # See `HashedPredictions`. Both are 0 in a reference row, and in a row of an older checkpoint.
    output_hash: Array = msgspec.field(default_factory=lambda: np.empty(0, np.uint64))
    input_hash: Array = msgspec.field(default_factory=lambda: np.empty(0, np.uint64))

    def __post_init__(self) -> None:
        if len(self.input_hash) != len(self.key):
            self.output_hash = self.input_hash = np.zeros(len(self.key), np.uint64)
        if len(self.metrics_key) != len(self.key):  # Older checkpoints lack the column.
            self.metrics_key = np.full(len(self.key), -1, np.int64)

    @classmethod
    def create_empty(cls, row_count: int) -> Self:
        """Return rows whose values are all missing. Columns share arrays, so replace a column; never write into it."""
        nan64, nan32 = np.full(row_count, np.nan), np.full(row_count, np.nan, np.float32)
        zeros, all_false = np.zeros(row_count, np.int64), np.zeros(row_count, bool)
        no_columns = np.empty((row_count, 0), np.float32)
        return cls(
            key=zeros.view(np.uint64),
            ids=np.zeros(row_count, "S1"),
            time=nan64,
            version=np.zeros(row_count, np.int32),
            features=no_columns,
            prediction=nan64,
            model_uncertainty=nan32,
            other_class_shares=no_columns,
            reported_uncertainty=nan64,
            decision=nan64,
            sequence_number=zeros,
            flagged_count=zeros,
            is_uncovered=all_false,
            uncertainty=nan32,
            reason=np.zeros(row_count, np.uint8),
            lower=nan64,
            upper=nan64,
            class_set=np.empty((row_count, 0), bool),
            has_class_set=all_false,
            weight=np.ones(row_count, np.float32),
            label=nan64,
            labeled_at=np.full(row_count, -np.inf),
            expected_error=nan32,
            residual_low=nan32,
            residual_high=nan32,
            fallback_answer=nan64,
            fallback_cost=nan32,
        )


def create_empty_rows() -> Rows:
    return Rows.create_empty(0)


def sample_evenly(row_count: int, max_count: int) -> Index:
    """Return an index that selects at most `max_count` evenly spaced rows."""
    return slice(None) if row_count <= max_count else np.arange(max_count) * row_count // max_count
