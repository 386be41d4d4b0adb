"""Reference histograms of columns, and the distance of a window from them."""

from typing import Self

import msgspec
import numpy as np

from trimtab.calibration.reference import WINDOW_ROW_COUNT
from trimtab.columnar.table import Array, pad_columns
from trimtab.detection.control_limits import compute_control_limits

# A numeric column has a bin below the reference's range, one for each decile, and one above the range.
# A categorical column has a bin for each of its 11 most frequent categories, and one for all others.
BIN_COUNT = 12
MISSING_BIN = BIN_COUNT
MIN_SHIFT = 0.25


class Profile(msgspec.Struct):
    """Each array has one entry or row for each column."""

    is_categorical: Array
    edges: Array  # Bin edges, or for a categorical column the codes that have their own bin.
    shares: Array  # The share of rows in each bin, with MISSING_BIN last.
    max_reference_shift: Array  # Over the windows of the reference.
    shift_limit: Array

    @classmethod
    def from_matrix(cls, matrix: Array, is_categorical: Array) -> Self:
        """Profile the reference `matrix`, whose rows are in time order."""
        sorted_matrix, present_counts = np.sort(matrix, axis=0), (~np.isnan(matrix)).sum(axis=0)
        levels = np.linspace(0, 1, BIN_COUNT - 1)
        edge_indices = np.round(levels * np.maximum(present_counts - 1, 0)[:, None]).astype(int)
        edges = np.take_along_axis(sorted_matrix.T, edge_indices, axis=1).astype(float)
        edges[:, -1] = np.nextafter(edges[:, -1], np.inf)
        for column_index in np.flatnonzero(is_categorical).tolist():
            codes, counts = np.unique(sorted_matrix[: present_counts[column_index], column_index], return_counts=True)
            frequent_codes = codes[np.argsort(-counts, kind="stable")[: BIN_COUNT - 1]].astype(float)
            padding = 0, BIN_COUNT - 1 - len(frequent_codes)
            edges[column_index] = np.pad(frequent_codes, padding, constant_values=np.nan)
        unset = np.zeros(0)
        profile = cls(
            is_categorical=is_categorical, edges=edges, shares=unset, max_reference_shift=unset, shift_limit=unset
        )
        bins = profile.assign_bins(matrix)
        profile.shares = compute_histograms(bins) / len(matrix)
        shifts = np.array(
            [profile.compute_shift(compute_histograms(window) / len(window)) for window in split_windows(bins)]
        )
        profile.max_reference_shift = shifts.max(axis=0)
        profile.shift_limit = compute_control_limits(shifts, MIN_SHIFT)
        return profile

    def assign_bins(self, matrix: Array) -> Array:
        """Return the bin index of each value. Columns that the reference lacks are ignored."""
        columns = np.ascontiguousarray(pad_columns(matrix, len(self.edges))[:, : len(self.edges)].T)
        # Comparing in the features' float32 is faster. Rounding each edge up gives the same bins as float64.
        with np.errstate(over="ignore"):
            edges = self.edges.T.astype(columns.dtype, "C")
            np.nextafter(edges, np.inf, out=edges, where=edges < self.edges.T)
        bins = (edges[:, :, None] <= columns).view(np.int8).sum(axis=0, dtype=np.int8)
        if self.is_categorical.any():
            matches = columns[self.is_categorical, :, None] == self.edges[self.is_categorical, None]
            bins[self.is_categorical] = np.where(matches.any(axis=2), matches.argmax(axis=2), BIN_COUNT - 1)
        bins[np.isnan(columns)] = MISSING_BIN
        return bins.T

    def compute_shares(self, matrix: Array) -> Array:
        """Return the share of the rows of `matrix` in each bin, in the shape of `shares`."""
        return compute_histograms(self.assign_bins(matrix)) / len(matrix)

    def compute_shift(self, shares: Array) -> Array:
        """Return each column's distance from the reference, from 0 to 1, ignoring missing values.

        It is the Kolmogorov-Smirnov distance for a numeric column, and the total variation for a categorical one.
        """
        distributions = np.array([shares, self.shares])[:, :, :BIN_COUNT]
        distributions /= np.maximum(distributions.sum(axis=2, keepdims=True), 1e-300)
        differences = distributions[0] - distributions[1]
        total_variation = np.abs(differences).sum(axis=1) / 2
        shift = np.where(self.is_categorical, total_variation, np.abs(differences.cumsum(axis=1)).max(axis=1))
        return np.where((shares[:, MISSING_BIN] < 0.75) & (self.shares[:, MISSING_BIN] < 0.99), shift, 0.0)


def compute_histograms(bins: Array, weights: Array | None = None) -> Array:
    """Return the row count, or the sum of `weights`, for each column and bin."""
    column_count = bins.shape[1]
    cell_indices = (bins + np.arange(column_count) * (BIN_COUNT + 1)).ravel("F")
    cell_weights = None if weights is None else np.tile(weights, column_count)
    return np.bincount(cell_indices, cell_weights, column_count * (BIN_COUNT + 1)).reshape(column_count, BIN_COUNT + 1)


def split_windows(matrix: Array) -> list[Array]:
    """Split the rows of a reference into consecutive windows of about WINDOW_ROW_COUNT."""
    windows: list[Array] = np.array_split(matrix, max(len(matrix) // WINDOW_ROW_COUNT, 1))
    return windows
