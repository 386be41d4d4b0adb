"""The tables that the label join stores, apart from `Rows`. Times are epoch seconds."""

from functools import partial
from typing import Self

import numpy as np
from msgspec import field

from trimtab.columnar.table import Array, Table
from trimtab.streams.join.matching import Candidates
from trimtab.streams.rows import Rows

_BEFORE_ANY_TIME = -1e12
_create_column = partial(np.empty, 0)


class Outcomes(Table):
    """Labels, or the answers and costs of fallbacks."""

    key: Array
    time: Array
    value: Array
    cost: Array


class JoinedKeys(Table):
    """Predictions that have an outcome. They identify duplicates, and keep the label for other versions."""

    key: Array
    time: Array  # Of the label.
    value: Array = field(default_factory=_create_column)  # The label, or NaN if no other prediction may take it.
    prediction_time: Array = field(default_factory=_create_column)
    # These are as in `Rows`.
    version: Array = field(default_factory=_create_column)
    sequence_number: Array = field(default_factory=_create_column)
    output_hash: Array = field(default_factory=_create_column)
    input_hash: Array = field(default_factory=_create_column)

    def __post_init__(self) -> None:
        if len(self.value) != (row_count := len(self.key)):  # Older checkpoints have only `key` and `time`.
            self.value, self.prediction_time = np.full(row_count, np.nan), np.full(row_count, _BEFORE_ANY_TIME)
            self.version, self.sequence_number = np.zeros(row_count, np.int32), np.zeros(row_count, np.int64)
            self.output_hash = self.input_hash = np.zeros(row_count, np.uint64)

    @classmethod
    def from_rows(cls, rows: Rows) -> Self:
        """The result shares its arrays with `rows`."""
        return cls(
            key=rows.key,
            time=rows.labeled_at,
            value=rows.label,
            prediction_time=rows.time,
            version=rows.version,
            sequence_number=rows.sequence_number,
            output_hash=rows.output_hash,
            input_hash=rows.input_hash,
        )

    def get_latest_times(self) -> Array:
        return np.maximum(self.time, self.prediction_time)

    def to_candidates(self) -> Candidates:
        return Candidates(
            key=self.key,
            time=self.prediction_time,
            version=self.version,
            sequence_number=self.sequence_number,
            input_hash=self.input_hash,
        )

    def to_outcomes(self) -> Outcomes:
        return Outcomes(self.key, self.time, self.value, self.value)
