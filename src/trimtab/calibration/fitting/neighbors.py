"""The estimator `weighted`: quantiles of the calibration set's residuals, weighted by a Gaussian kernel."""

from typing import override

import numpy as np

from trimtab.calibration.fitting.candidate import Candidate, FitResult
from trimtab.calibration.fitting.scaling import fit_robust_scaler
from trimtab.calibration.fitting.training_set import TrainingSet
from trimtab.columnar.table import Array
from trimtab.estimators.inputs import DISTANCE_INDEX
from trimtab.estimators.neighbors import MAX_BANDWIDTHS, Neighbors
from trimtab.streams.rows import sample_evenly

_MAX_STORED_VALUES = 64_000  # Points times inputs. It keeps a policy within one Kafka message.
_MAX_GROUP_COUNT = 100
_EFFECTIVE_NEIGHBOR_COUNT = 40  # The bandwidth gives the median row this effective sample size.
_BANDWIDTH_SAMPLE_ROWS = 64
_MAX_HELD_OUT_ROWS = 1_000
_HELD_OUT_CHUNK_COUNT = 8
_PRIOR_WEIGHT = 0.5


class NeighborsCandidate(Candidate):
    """Stores the latest rows, sorted by residual into equal groups, so that a weighted quantile is fast."""

    @override
    def fit_component(self, training_set: TrainingSet) -> FitResult:
        input_indices = np.flatnonzero(~np.isnan(training_set.vectors[:, :DISTANCE_INDEX]).all(axis=0))
        max_point_count = min(len(training_set.residuals), _MAX_STORED_VALUES // max(len(input_indices), 1))
        group_count = min(_MAX_GROUP_COUNT, max_point_count // 2)
        group_size = max_point_count // group_count
        row_indices = np.arange(len(training_set.residuals))[-group_size * group_count :]
        row_indices = row_indices[training_set.residuals[row_indices].argsort(kind="stable")]
        residuals, weights = training_set.residuals[row_indices], training_set.weights[row_indices]
        numbers = training_set.vectors[row_indices][:, input_indices]
        center, scale = fit_robust_scaler(numbers)
        scale = scale / _select_bandwidth(_scale_points(numbers, center, scale))
        # The outer groups end at their medians. Otherwise one outlier would widen every interval that reaches them.
        low_edge, high_edge = residuals[group_size // 2], residuals[-1 - group_size // 2]
        component = Neighbors(
            input_indices=input_indices.tolist(),
            center=center.tolist(),
            scale=scale.tolist(),
            points=_scale_points(numbers, center, scale).round(2).tolist(),
            log_weights=np.log(weights / weights.max()).round(2).tolist(),
            group_errors=np.abs(residuals).reshape(group_count, -1).mean(axis=1).tolist(),
            group_edges=np.concatenate([[low_edge], residuals[group_size::group_size], [high_edge]]).tolist(),
            tail_probability=training_set.tail_probability,
            margin=training_set.margin,
            prior_weight=_PRIOR_WEIGHT,
        )
        return FitResult(component, _compute_held_out_errors(component, training_set.vectors, row_indices))

    @override
    def estimate_latency(self, input_count: int, max_row_count: int) -> float:
        point_count = min(max_row_count, _MAX_STORED_VALUES // input_count)
        return 10 + 0.1 * input_count + point_count * (0.003 + 0.0002 * input_count)


def _scale_points(numbers: Array, center: Array, scale: Array) -> Array:
    return np.nan_to_num((numbers - center) * scale).clip(-MAX_BANDWIDTHS, MAX_BANDWIDTHS)


def _select_bandwidth(points: Array) -> float:
    """Return the smallest bandwidth on a grid that reaches _EFFECTIVE_NEIGHBOR_COUNT, in the units of `points`."""
    sample = points[sample_evenly(len(points), _BANDWIDTH_SAMPLE_ROWS)]
    squared_distances = (sample**2).sum(axis=1)[:, None] - 2 * sample @ points.T + (points**2).sum(axis=1)
    squared_distances = np.sort(squared_distances, axis=1)[:, 1 : 20 * _EFFECTIVE_NEIGHBOR_COUNT]
    squared_distances -= squared_distances[:, :1]
    for bandwidth in np.geomspace(0.1, 10, 25).tolist():
        weights = np.exp(-squared_distances / (2 * bandwidth**2))
        effective_counts = weights.sum(axis=1) ** 2 / (weights**2).sum(axis=1)
        if np.median(effective_counts) >= min(_EFFECTIVE_NEIGHBOR_COUNT, len(points) / 4):
            break
    return float(bandwidth)


def _compute_held_out_errors(component: Neighbors, vectors: Array, row_indices: Array) -> Array:
    """Return leave-one-out expected errors. `row_indices` holds the index in `vectors` of each stored point.

    Each one costs a pass over all points, so all but the latest _MAX_HELD_OUT_ROWS are NaN.
    """
    held_out_errors, point_indices = np.full(len(vectors), np.nan), np.full(len(vectors), -1)
    point_indices[row_indices] = np.arange(len(row_indices))
    for chunk in np.array_split(np.sort(row_indices)[-_MAX_HELD_OUT_ROWS:], _HELD_OUT_CHUNK_COUNT):
        log_weights = component.compute_log_weights(vectors[chunk])
        log_weights[np.arange(len(chunk)), point_indices[chunk]] = -np.inf
        held_out_errors[chunk] = component.predict_from_log_weights(log_weights)[:, 0]
    return held_out_errors
