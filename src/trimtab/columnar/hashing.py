"""Deterministic hashes and random projections: one input gives the same result in every process and release."""

from functools import lru_cache
from zlib import crc32

import numpy as np

from trimtab.columnar.table import Array

PROJECTED_WIDTH = 32
MAX_EMBEDDING_WIDTH = 4_096
_GOLDEN_RATIO_64 = 0x9E3779B97F4A7C15  # 2**64 divided by the golden ratio, as in Fibonacci hashing.


def mix_bits(values: Array) -> Array:
    """Apply the SplitMix64 finalizer to uint64 values. It maps zero to zero, which lets `hash_ids` ignore padding."""
    values = (values ^ (values >> 30)) * 0xBF58476D1CE4E5B9
    values = (values ^ (values >> 27)) * 0x94D049BB133111EB
    return np.asarray(values ^ (values >> 31))


def hash_ids(ids: Array) -> Array:
    """Return a uint64 key for each id in an array of byte strings. The key does not depend on the array's item size."""
    chunk_count = -(-ids.itemsize // 8)
    chunks = ids.astype(f"S{chunk_count * 8}").view("<u8").reshape(len(ids), chunk_count)
    return mix_bits(mix_bits(chunks * _build_multipliers(chunk_count)).sum(axis=1, dtype=np.uint64))


@lru_cache(maxsize=32)
def _build_multipliers(count: int) -> Array:
    return mix_bits(np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN_RATIO_64) | 1


def hash_to_unit_interval(request_id: bytes, seed: int) -> float:
    """Hash an id to a uniform number in [0, 1). Different seeds give independent numbers."""
    state = crc32(request_id, seed) * _GOLDEN_RATIO_64 & 0xFFFFFFFFFFFFFFFF
    return ((state ^ state >> 32) * _GOLDEN_RATIO_64 & 0xFFFFFFFFFFFFFFFF) / 2**64


@lru_cache(maxsize=8)
def _build_projection_matrix(width: int) -> Array:
    sign_bits = mix_bits(np.arange(1, width * PROJECTED_WIDTH + 1, dtype=np.uint64) * _GOLDEN_RATIO_64) >> 63
    return np.asarray((sign_bits * 2.0 - 1).reshape(width, PROJECTED_WIDTH) / np.sqrt(PROJECTED_WIDTH))


def project_vectors(vectors: Array) -> Array:
    """Reduce the last axis to at most PROJECTED_WIDTH by a Rademacher random projection.

    It approximately preserves distances. The matrix depends only on the width, so a policy need not carry it.
    """
    width = vectors.shape[-1]
    return vectors if width <= PROJECTED_WIDTH else vectors @ _build_projection_matrix(width)
