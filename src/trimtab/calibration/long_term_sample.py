"""A bounded sample of the labeled rows that the calibration set has evicted."""

from typing import Self

import msgspec
import numpy as np
from msgspec.structs import replace

from trimtab.columnar.hashing import mix_bits
from trimtab.columnar.table import Array, Table
from trimtab.streams.rows import Rows

MAX_ROW_COUNT = 8_000
MAX_FEATURE_VALUE_COUNT = 400_000  # Rows times features. It bounds the state of a model with many features.
_RETAINED_SHARE = 0.9  # Of the capacity, after thinning. The rest is room for later rows.
_MAX_BATCH_COUNT = 32
_MIN_AGE_ROWS = 4_000  # Added to each row's age, so that the latest rows are about equally likely to be retained.


class SampledRows(Table):
    """The columns of `Rows` that an estimator is fitted to."""

    row_number: Array  # Among all rows that were offered, from 1.
    features: Array
    prediction: Array
    model_uncertainty: Array
    reported_uncertainty: Array
    label: Array
    weight: Array  # It includes the inverse propensity weight.

    @classmethod
    def from_rows(cls, rows: Rows, weights: Array, first_row_number: int) -> Self:
        """The columns are copied, since a view would keep a whole calibration set in memory."""
        return cls(
            row_number=np.arange(first_row_number, first_row_number + len(rows), dtype=np.uint64),
            features=rows.features.copy(),
            prediction=rows.prediction.copy(),
            model_uncertainty=rows.model_uncertainty.copy(),
            reported_uncertainty=rows.reported_uncertainty.copy(),
            label=rows.label.copy(),
            weight=weights.astype(np.float32),
        )


class LongTermSample(msgspec.Struct):
    """A row's probability of being in the sample falls with the square root of its age, and ignores its error.

    So the sample spans the version's whole history at any traffic rate, and half of it is from the last quarter.
    """

    batches: list[SampledRows] = []  # Oldest first.
    offered_count: int = 0

    def add_rows(self, rows: Rows, weights: Array) -> None:
        """`weights` are those of `Calibrator.compute_weights`."""
        if not len(rows):
            return
        self.batches.append(SampledRows.from_rows(rows, weights, self.offered_count + 1))
        self.offered_count += len(rows)
        capacity = min(MAX_ROW_COUNT, MAX_FEATURE_VALUE_COUNT // max(rows.features.shape[1], 1))
        if sum(len(batch.label) for batch in self.batches) > capacity:
            sampled, retained_count = SampledRows.concat(self.batches), int(_RETAINED_SHARE * capacity)
            # A row's random factor is the same in every call, so repeated thinning does not compound.
            ages = self.offered_count + _MIN_AGE_ROWS - sampled.row_number
            priorities = mix_bits(sampled.row_number) * np.sqrt(ages)
            self.batches = [sampled[np.sort(priorities.argpartition(retained_count)[:retained_count])]]
        elif len(self.batches) > _MAX_BATCH_COUNT:
            self.batches = [SampledRows.concat(self.batches)]

    def build_rows(self) -> Rows:
        """Return the sample, oldest first. The columns that it does not store are missing."""
        if not self.batches:
            return Rows.create_empty(0)
        sampled = SampledRows.concat(self.batches)
        return replace(
            Rows.create_empty(len(sampled)),
            features=sampled.features,
            prediction=sampled.prediction,
            model_uncertainty=sampled.model_uncertainty,
            reported_uncertainty=sampled.reported_uncertainty,
            label=sampled.label,
            weight=sampled.weight,
        )
