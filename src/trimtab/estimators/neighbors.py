"""Residual quantiles over the calibration set, weighted by a Gaussian kernel around the input."""

from functools import cached_property
from typing import NamedTuple, override

import msgspec
import numpy as np

from trimtab.columnar.table import Array
from trimtab.estimators.component import BaseComponent, RowPredictor

MAX_BANDWIDTHS = 50.0  # Coordinates are clipped to this many bandwidths. Beyond it only the direction matters.
_CHUNK_ROW_COUNT = 128  # The weights of this many rows fit in the CPU cache.


class _Arrays(NamedTuple):
    """The fields of `Neighbors` as numpy arrays."""

    kernel: Array  # `[*coordinates, 1] @ kernel` is each point's log weight, plus a constant.
    input_indices: Array
    center: Array
    scale: Array
    group_errors: Array
    group_edges: Array


class Neighbors(BaseComponent, frozen=True, dict=True, tag="neighbours"):
    """Points are sorted by residual into groups of equal size, so a quantile needs only each group's total weight."""

    input_indices: list[int] = msgspec.field(name="inputs")
    center: list[float] = msgspec.field(name="centre")
    scale: list[float]  # After centering and scaling, one unit is the kernel's bandwidth.
    points: list[list[float]]  # Centered and scaled.
    log_weights: list[float]  # The logarithm of each point's sample weight.
    group_errors: list[float] = msgspec.field(name="errors")  # Each group's mean absolute residual.
    group_edges: list[float] = msgspec.field(name="edges")  # The residuals that bound the groups.
    tail_probability: float = msgspec.field(name="tail")
    margin: float  # Added on each side, so that no interval is empty.
    # Spread evenly over the groups, so that a single neighbor cannot decide the result. The heaviest point weighs 1.
    prior_weight: float = msgspec.field(name="prior")

    @cached_property
    def _arrays(self) -> _Arrays:
        points = np.array(self.points).reshape(len(self.log_weights), len(self.input_indices))
        # -|x - p|² / 2 = x·p - |p|² / 2 - |x|² / 2. The last term is the same for every point p, so it is omitted.
        return _Arrays(
            kernel=np.vstack([points.T, self.log_weights - (points**2).sum(axis=1) / 2]),
            input_indices=np.array(self.input_indices, int),
            center=np.array(self.center),
            scale=np.array(self.scale),
            group_errors=np.array(self.group_errors),
            group_edges=np.array(self.group_edges),
        )

    def compute_log_weights(self, vectors: Array) -> Array:
        """Return the unnormalized log weight of each point, for one vector or for each row of a matrix."""
        arrays = self._arrays
        coordinates = (vectors[..., arrays.input_indices] - arrays.center) * arrays.scale
        coordinates = np.where(coordinates == coordinates, coordinates, 0).clip(-MAX_BANDWIDTHS, MAX_BANDWIDTHS)
        return np.asarray(coordinates @ arrays.kernel[:-1] + arrays.kernel[-1])

    def predict_from_log_weights(self, log_weights: Array) -> Array:
        """Return the three estimates for each row of `log_weights`, which has one column for each point."""
        group_errors, edges = self._arrays.group_errors, self._arrays.group_edges
        row_count, group_count = len(log_weights), len(group_errors)
        weights = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
        group_weights = weights.reshape(row_count, group_count, -1).sum(axis=2) + self.prior_weight / group_count
        group_weights /= group_weights.sum(axis=1, keepdims=True)
        cumulative_weights, row_indices, quantiles = group_weights.cumsum(axis=1), np.arange(row_count), []
        for level in (self.tail_probability, 1 - self.tail_probability):
            groups = (cumulative_weights < level).sum(axis=1)
            fraction_above = (cumulative_weights[row_indices, groups] - level) / group_weights[row_indices, groups]
            quantiles.append(edges[groups + 1] - fraction_above * (edges[groups + 1] - edges[groups]))
        return np.column_stack([group_weights @ group_errors, quantiles[0] - self.margin, quantiles[1] + self.margin])

    @override
    def predict_block(self, vectors: Array) -> Array:
        chunks = np.array_split(vectors, len(vectors) // _CHUNK_ROW_COUNT + 1)
        return np.concatenate([self.predict_from_log_weights(self.compute_log_weights(chunk)) for chunk in chunks])

    @override
    def compile_row_predictor(self) -> RowPredictor:
        kernel, group_errors, edges = self._arrays.kernel, self._arrays.group_errors, self.group_edges
        axes = list(zip(self.input_indices, self.center, self.scale, strict=True))
        group_count, tail_probability, margin = len(group_errors), self.tail_probability, self.margin
        group_prior = self.prior_weight / group_count
        group_ones = np.ones(kernel.shape[1] // group_count)  # A dot product with ones is a sum.

        def predict_row(vector: list[float]) -> tuple[float, float, float]:
            coordinates = [(vector[input_index] - center) * scale for input_index, center, scale in axes]
            coordinates = [  # Clip, and replace NaN with 0.
                value if -MAX_BANDWIDTHS < value < MAX_BANDWIDTHS else MAX_BANDWIDTHS * ((value > 0) - (value < 0))
                for value in map(float, coordinates)
            ]
            log_weights = np.dot([*coordinates, 1.0], kernel)
            log_weights -= log_weights[log_weights.argmax()]
            group_weights = np.exp(log_weights, out=log_weights).reshape(group_count, -1).dot(group_ones) + group_prior
            cumulative_weights = group_weights.cumsum()
            total_weight, quantiles = cumulative_weights.item(-1), []
            for level in (tail_probability * total_weight, (1 - tail_probability) * total_weight):
                group = int(cumulative_weights.searchsorted(level))
                fraction_above = (cumulative_weights.item(group) - level) / group_weights.item(group)
                quantiles.append(edges[group + 1] - fraction_above * (edges[group + 1] - edges[group]))
            return float(group_weights.dot(group_errors)) / total_weight, quantiles[0] - margin, quantiles[1] + margin

        return predict_row
