"""Each fitted component agrees with an independent implementation of its method."""

import numpy as np
from scipy.spatial.distance import mahalanobis
from sklearn.covariance import LedoitWolf
from sklearn.tree import ExtraTreeRegressor

from trimtab.calibration.fitting.centroids import fit_centroids
from trimtab.calibration.fitting.forest import build_forest, flatten_tree
from trimtab.calibration.fitting.neighbors import NeighborsCandidate
from trimtab.calibration.fitting.training_set import TrainingSet
from trimtab.estimators.tasks import TASKS


def test_forest_selects_the_same_leaf_as_scikit_learn():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(3_000, 5))
    vectors[:, 2] = 0.7  # A split can separate only its missing values, and float32 rounds it down.
    vectors[rng.random(vectors.shape) < [0, 0.3, 0.3, 0, 0]] = np.nan
    targets = np.nan_to_num(vectors[:2_000], nan=3).sum(axis=1)
    regressor = ExtraTreeRegressor(max_leaf_nodes=64, random_state=0).fit(vectors[:2_000], targets)
    vectors[2_000:2_200, 0] = np.nan
    leaf_by_node, splits = flatten_tree(regressor.tree_, np.arange(5))
    forest = build_forest([splits], [np.arange(64.0)[:, None] * [1, 0, 0]])  # Each leaf's error is its number.
    expected_leaves = leaf_by_node[regressor.apply(vectors)].tolist()
    assert forest.predict_block(vectors)[:, 0].round().tolist() == expected_leaves
    predict_row = forest.compile_row_predictor()
    assert [round(predict_row(vector)[0]) for vector in vectors.tolist()] == expected_leaves


def make_correlated_rows():
    return np.random.default_rng(0).normal(size=(200, 3)) @ [[1, 0.9, 0], [0, 0.3, 0], [0, 0, 50]]


def test_mahalanobis_distance_uses_the_ledoit_wolf_covariance():
    rows = make_correlated_rows()
    centroids, _ = fit_centroids(rows, whiten=True, outlier_share=0.01, seed=0)
    scaled_rows = rows * centroids.scale
    covariance = LedoitWolf().fit(scaled_rows)
    expected = [mahalanobis(row, covariance.location_, covariance.precision_) for row in scaled_rows]
    np.testing.assert_allclose(centroids.compute_distances(rows) * centroids.radii[0], expected)


def test_mahalanobis_distance_detects_a_change_in_a_constant_feature():
    rows = np.column_stack([make_correlated_rows(), np.full(200, 7.0)])
    centroids, _ = fit_centroids(rows, whiten=True, outlier_share=0.01, seed=0)
    assert (centroids.compute_distances(np.array([[0, 0, 0, 7.0], [0, 0, 0, 8.0]])) > 1).tolist() == [False, True]


def test_weighted_bounds_approximate_the_kernel_weighted_quantiles():
    rng = np.random.default_rng(0)
    vectors = np.column_stack([rng.random((2_000, 4)), np.full((2_000, 4), np.nan)])
    residuals = rng.normal(0, 1 + 5 * vectors[:, 0])
    training_set = TrainingSet(
        task=TASKS["regression"],
        vectors=vectors,
        residuals=residuals,
        weights=np.ones(2_000),
        tail_probability=0.05,
        seed=0,
    )
    component = NeighborsCandidate().fit_component(training_set).component
    sorted_residuals, requests, rank_errors = np.sort(residuals), vectors[:50] + 0.01, []
    for vector, (_, *bounds) in zip(requests, component.predict_block(requests), strict=True):
        point = (vector[:4] - component.center) * component.scale
        squared_distances = ((point - np.array(component.points)) ** 2).sum(axis=1)
        weights = np.exp((squared_distances.min() - squared_distances) / 2) + component.prior_weight / 2_000
        expected = np.quantile(sorted_residuals, [0.05, 0.95], weights=weights, method="inverted_cdf")
        rank_errors += np.abs(sorted_residuals.searchsorted(expected) - sorted_residuals.searchsorted(bounds)).tolist()
    assert max(rank_errors) <= 25  # A group has 20 rows.
