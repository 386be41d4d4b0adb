"""The joint shift of an embedding's dimensions, each of which may move too little to exceed its own limit."""

from typing import Self

import msgspec
import numpy as np
from scipy.special import ndtr

from trimtab.calibration.reference import WINDOW_ROW_COUNT
from trimtab.columnar.table import Array
from trimtab.detection.control_limits import compute_control_limits
from trimtab.detection.profile import BIN_COUNT, MIN_SHIFT, MISSING_BIN, split_windows
from trimtab.protocol.events import EMBEDDING_NAMES
from trimtab.status import Cause
from trimtab.streams.schema import Schema

_MIN_ROW_COUNT = WINDOW_ROW_COUNT // 4
_RIDGE_VARIANCE = 0.8  # A tenth of the variance of decile ranks, so that no direction of tiny variance dominates.


class EmbeddingProfile(msgspec.Struct, frozen=True, kw_only=True):
    """The Mahalanobis distance of a window's mean from the reference's, over decile ranks, which ignore outliers."""

    column_indices: Array
    mean_ranks: Array
    precision_matrix: Array
    shift_limit: float

    @classmethod
    def from_bins(cls, schema: Schema, bins: Array) -> Self | None:
        """Return None if the reference has too few embeddings."""
        columns = schema.stored_columns[: bins.shape[1]]
        column_indices = np.flatnonzero([column.name in EMBEDDING_NAMES for column in columns])
        if len(column_indices) < 2 or len(ranks := _get_ranks(bins[:, column_indices])) < 2 * WINDOW_ROW_COUNT:
            return None
        profile = cls(
            column_indices=column_indices,
            mean_ranks=ranks.mean(axis=0),
            precision_matrix=np.linalg.inv(np.cov(ranks.T) + _RIDGE_VARIANCE * np.eye(len(column_indices))),
            shift_limit=1.0,
        )
        shifts = np.array([[_to_shift(profile._compute_distance(window))] for window in split_windows(ranks)])
        return msgspec.structs.replace(profile, shift_limit=float(compute_control_limits(shifts, MIN_SHIFT)[0]))

    def find_shift(self, bins: Array) -> Cause | None:
        if len(ranks := _get_ranks(bins[:, self.column_indices])) < _MIN_ROW_COUNT:
            return None
        distance = self._compute_distance(ranks)
        if (shift := _to_shift(distance)) <= self.shift_limit:
            return None
        return Cause("embedding", shift, f"the embedding's mean has moved by {distance:.1f} standard deviations")

    def _compute_distance(self, ranks: Array) -> float:
        """The distance that sampling alone would give, at most, is subtracted."""
        difference = ranks.mean(axis=0) - self.mean_ranks
        return float(max(difference @ self.precision_matrix @ difference - len(difference) / len(ranks), 0) ** 0.5)


def _get_ranks(bins: Array) -> Array:
    return bins[(bins != MISSING_BIN).all(axis=1)].clip(1, BIN_COUNT - 2).astype(float)


def _to_shift(distance: float) -> float:
    """Return the Kolmogorov-Smirnov distance of two normal distributions whose means are `distance` apart."""
    return float(2 * ndtr(distance / 2) - 1)
