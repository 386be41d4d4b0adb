import numpy as np
import pytest
from scipy.stats import kstest

from trimtab.columnar.hashing import hash_ids, hash_to_unit_interval, project_vectors
from trimtab.protocol.events import encode_ids


def test_id_hashes_are_distinct():
    ids = [f"request-{index:09}" for index in range(300_000)]
    assert len(np.unique(hash_ids(encode_ids(ids)))) == len(ids)


def test_id_hash_does_not_depend_on_the_other_ids_in_the_array():
    assert hash_ids(encode_ids(["a"]))[0] == hash_ids(encode_ids(["a", "b" * 100]))[0]


def test_unit_interval_hashes_of_sequential_ids_are_uniform_and_independent_across_seeds():
    first_hashes, second_hashes = (
        np.array([hash_to_unit_interval(b"%d" % index, seed) for index in range(20_000)]) for seed in (1, 2)
    )
    assert kstest(first_hashes, "uniform").pvalue > 0.01
    assert kstest(second_hashes[first_hashes < 0.1], "uniform").pvalue > 0.01


def test_projection_preserves_norms():
    vectors = np.random.default_rng(0).normal(size=(500, 1_024))
    norm_ratios = np.linalg.norm(project_vectors(vectors), axis=1) / np.linalg.norm(vectors, axis=1)
    assert norm_ratios.mean() == pytest.approx(1, abs=0.03)
    assert norm_ratios.std() < 0.15
