import numpy as np
import pytest
from scipy.stats import ks_2samp

from trimtab.detection.profile import Profile


@pytest.mark.parametrize("shift", [0, 0.3, 1, 3])
def test_shift_equals_the_kolmogorov_smirnov_distance(shift):
    reference, current = np.random.default_rng(0).normal([[[0]], [[shift]]], size=(2, 4_000, 1))
    profile = Profile.from_matrix(reference, np.array([False]))
    expected = ks_2samp(reference[:, 0], current[:, 0]).statistic
    assert profile.compute_shift(profile.compute_shares(current))[0] == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bins_equal_a_binary_search_for_values_next_to_an_edge(dtype):
    matrix = (np.random.default_rng(0).normal(size=(500, 3)) * [1, 1e-20, 1e30]).astype(dtype)
    profile = Profile.from_matrix(matrix, np.zeros(3, bool))
    edges = profile.edges.T.astype(dtype)
    values = np.vstack([edges, np.nextafter(edges, np.inf), np.nextafter(edges, -np.inf)])
    expected = [np.searchsorted(profile.edges[index], values[:, index].astype(float), "right") for index in range(3)]
    assert np.array_equal(profile.assign_bins(values).T, expected)
