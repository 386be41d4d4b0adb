"""Fit the covered region: k-means clusters of the covered rows, each with a radius."""

import warnings

import numpy as np
from sklearn.cluster import KMeans
from sklearn.covariance import ledoit_wolf
from sklearn.exceptions import ConvergenceWarning

from trimtab.calibration.fitting.scaling import fit_robust_scaler
from trimtab.columnar.table import Array
from trimtab.estimators.centroids import Centroids
from trimtab.streams.rows import sample_evenly

_MAX_CLUSTER_COUNT = 8
_MIN_ROWS_PER_CLUSTER = 125  # On average. It sets the number of clusters.
_MAX_KMEANS_ROWS = 1_500
_MIN_CLUSTER_ROWS = 20  # Fewer rows do not cover a region.
_MIN_OUTLIERS_PER_THOUSAND = 10  # So that a few distant rows cannot extend a radius over another region.
_RADIUS_FACTOR = 1.15
_MIN_RADIUS_DEVIATIONS = 0.5
_MAX_COORDINATE_DEVIATIONS = 1e3
_MAX_INLIER_DEVIATIONS = 1e2
_MIN_WHITENED_VARIANCE = 1e-3


def fit_centroids(numbers: Array, *, whiten: bool, outlier_share: float, seed: int) -> tuple[Centroids, Array]:
    """Cluster the (row, feature) matrix `numbers`, and leave about `outlier_share` of the rows outside the radii.

    Returns the centroids, and each row's centroid index, which is -1 if its cluster was too small to keep.
    With `whiten` the distance is Mahalanobis, and otherwise Euclidean.
    """
    row_count, feature_count = numbers.shape
    if not feature_count:
        return Centroids(scale=[], centers=[[]], radii=[1.0]), np.zeros(row_count, int)
    medians, scale = fit_robust_scaler(numbers)
    points = np.nan_to_num((numbers - medians) * scale).clip(-_MAX_COORDINATE_DEVIATIONS, _MAX_COORDINATE_DEVIATIONS)
    inliers = points[np.abs(points).max(axis=1) < _MAX_INLIER_DEVIATIONS]
    sample = inliers[sample_evenly(len(inliers), _MAX_KMEANS_ROWS)] if len(inliers) >= _MIN_CLUSTER_ROWS else points
    cluster_count = int(np.clip(len(sample) // _MIN_ROWS_PER_CLUSTER, 1, _MAX_CLUSTER_COUNT))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # Fewer distinct rows than clusters.
        kmeans = KMeans(cluster_count, n_init=1, max_iter=8, random_state=seed).fit(sample)
    clusters = kmeans.predict(points)
    offsets = points - kmeans.cluster_centers_[clusters]
    centers, whitening = kmeans.cluster_centers_ + medians * scale, None
    if whiten:
        whitening = _fit_whitening(sample - kmeans.cluster_centers_[kmeans.labels_])
        offsets, centers = offsets @ whitening, centers @ whitening
    distances, sizes = np.linalg.norm(offsets, axis=1), np.bincount(clusters, minlength=cluster_count)
    largest_first = np.argsort(-sizes, kind="stable")
    retained = largest_first[sizes[largest_first] >= min(_MIN_CLUSTER_ROWS, sizes.max())]
    min_radius = max(float(np.quantile(distances, 0.9)), _MIN_RADIUS_DEVIATIONS)
    centroids = Centroids(
        scale=scale.tolist(),
        centers=centers[retained].tolist(),
        radii=[_compute_radius(distances[clusters == cluster], outlier_share, min_radius) for cluster in retained],
        whitening=None if whitening is None else whitening.tolist(),
        imputed_values=(medians * scale).tolist(),
    )
    centroid_indices = np.full(cluster_count, -1)
    centroid_indices[retained] = np.arange(len(retained))
    return centroids, centroid_indices[clusters]


def _compute_radius(distances: Array, outlier_share: float, min_radius: float) -> float:
    """Return one cluster's radius from the `distances` of its rows to its center."""
    row_count = len(distances)
    outlier_count = max(int(outlier_share * row_count), _MIN_OUTLIERS_PER_THOUSAND * row_count // 1_000, 1)
    max_inlier_distance = float(np.sort(distances)[-1 - min(outlier_count, row_count - 1)])
    return _RADIUS_FACTOR * max(max_inlier_distance, min_radius)


def _fit_whitening(offsets: Array) -> Array:
    """Return the whitening matrix of the Ledoit-Wolf covariance, with a minimum variance.

    The pseudo-inverse of the empirical covariance would ignore a change in a feature that has been constant.
    """
    variances, axes = np.linalg.eigh(ledoit_wolf(offsets, assume_centered=True)[0])
    return np.asarray(axes / np.sqrt(np.maximum(variances, _MIN_WHITENED_VARIANCE)))
