"""Changes in the correlation between features, which can leave each marginal distribution unchanged."""

from functools import lru_cache
from typing import Self

import msgspec
import numpy as np

from trimtab.columnar.table import Array
from trimtab.detection.control_limits import compute_control_limits
from trimtab.detection.profile import BIN_COUNT, MISSING_BIN, split_windows

_MAX_COLUMN_COUNT = 128
_MIN_CHANGE = 0.2  # A change is half the difference of two correlations, so that it runs from 0 to 1.


class CorrelationChange(msgspec.Struct, frozen=True):
    column_indices: tuple[int, int]
    correlation: float
    reference_correlation: float


class CorrelationProfile(msgspec.Struct):
    """The reference's correlation, and the control limit of its change, for each pair of `column_indices`."""

    column_indices: Array
    reference_correlations: Array
    limits: Array

    @classmethod
    def from_bins(cls, bins: Array, is_categorical: Array, is_monitored: Array) -> Self:
        column_indices = np.flatnonzero(is_monitored)[:_MAX_COLUMN_COUNT]
        bins, is_categorical = bins[:, column_indices], is_categorical[column_indices]
        correlations = _compute_correlations(bins, is_categorical)
        changes = np.array(
            [np.abs(_compute_correlations(window, is_categorical) - correlations) / 2 for window in split_windows(bins)]
        )
        return cls(column_indices, correlations, compute_control_limits(changes, _MIN_CHANGE).astype(np.float32))

    def find_changed_pair(self, bins: Array, is_categorical: Array, is_stable: Array) -> CorrelationChange | None:
        """Return the pair that most exceeds its limit, among the columns whose own distribution `is_stable`."""
        correlations = _compute_correlations(bins[:, self.column_indices], is_categorical[self.column_indices])
        excess = np.abs(correlations - self.reference_correlations) / 2 - self.limits
        if not (excess > 0).any():
            return None
        first, second = (self.column_indices[side] for side in _get_pair_indices(len(self.column_indices)))
        excess *= is_stable[first] & is_stable[second]
        if not (excess > 0).any():
            return None
        pair = excess.argmax()
        return CorrelationChange(
            (int(first[pair]), int(second[pair])), float(correlations[pair]), float(self.reference_correlations[pair])
        )


@lru_cache(maxsize=16)
def _get_pair_indices(column_count: int) -> tuple[Array, Array]:
    first, second = np.triu_indices(column_count, 1)
    return first, second


def _compute_correlations(bins: Array, is_categorical: Array) -> Array:
    """Return the Pearson correlation of each pair's decile ranks. A categorical column counts as "is the mode"."""
    values = bins.astype(np.float32, "F")
    values.clip(1, BIN_COUNT - 2, out=values)
    if is_categorical.any():
        values[:, is_categorical] = bins[:, is_categorical] == 0
    if (is_missing := bins == MISSING_BIN).any():
        values[is_missing] = 0
        values -= values.sum(axis=0) / np.maximum(len(bins) - is_missing.sum(axis=0), 1).astype(np.float32)
        values[is_missing] = 0
    else:
        values -= values.sum(axis=0) / len(bins)
    products = values.T @ values
    norms = np.maximum(np.sqrt(products.diagonal()), 1e-9)
    return np.asarray((products / norms / norms[:, None])[_get_pair_indices(len(norms))], np.float32)
