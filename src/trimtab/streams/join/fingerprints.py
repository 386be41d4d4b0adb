"""Hash the content of predictions, to tell a redelivered record from another prediction with the same id."""

from collections.abc import Collection, Mapping
from functools import lru_cache, partial
from zlib import crc32

import msgspec
import numpy as np
from msgspec.structs import astuple

from trimtab.columnar.column import Column
from trimtab.columnar.hashing import hash_ids, mix_bits
from trimtab.columnar.table import Array
from trimtab.protocol.blocks import Predictions

VERSION_BITS = np.uint64(2**32 - 1)  # Of `input_hash`.
FEATURE_BITS = ~VERSION_BITS
_SWAPPED_NAN_BITS = np.array(np.nan, ">f8").view("<u8")
_create_hashes = partial(np.empty, 0, np.uint64)


class HashedPredictions(Predictions):
    """Two predictions are duplicates exactly when both their `output_hash` and their `input_hash` are equal."""

    key: Array = msgspec.field(default_factory=_create_hashes)  # Of the id.
    output_hash: Array = msgspec.field(default_factory=_create_hashes)  # Of the id, the prediction and the stated time.
    # Of the features in FEATURE_BITS, and of the version in VERSION_BITS. Each part is 0 if the row has none.
    input_hash: Array = msgspec.field(default_factory=_create_hashes)


def hash_predictions(predictions: Predictions) -> HashedPredictions:
    """A row's hashes depend neither on the other rows nor on the order of the features."""
    row_count, hashed = len(predictions), HashedPredictions(*astuple(predictions))
    stated_times = predictions.time
    if predictions.has_kafka_time is not None:
        stated_times = np.where(predictions.has_kafka_time.get_present_mask(), np.nan, stated_times)
    outputs = {"prediction": predictions.prediction, "time": Column(stated_times)}
    hashed.key = hash_ids(predictions.ids)
    hashed.output_hash = mix_bits(hashed.key + _hash_columns(outputs, row_count))
    feature_hashes = _hash_columns(predictions.features, row_count)
    if (sparse := predictions.sparse_features) and sparse.names.categories:
        multipliers = _hash_names.__wrapped__(sparse.names.categories)[sparse.names.codes]
        np.add.at(feature_hashes, sparse.get_row_indices(), multipliers * _to_bits([sparse.values])[0])
    hashed.input_hash = mix_bits(feature_hashes) & FEATURE_BITS
    if predictions.version is not None:
        hashed.input_hash |= _hash_categories(predictions.version)
    return hashed


def combine_hashes(output_hash: Array, input_hash: Array) -> Array:
    return np.asarray(output_hash + mix_bits(input_hash))


def _hash_columns(columns: Mapping[str, Column], row_count: int) -> Array:
    """Return a multilinear hash of each row, to which a missing value adds nothing."""
    if not columns:
        return np.zeros(row_count, np.uint64)
    return np.asarray(np.einsum("c,cr->r", _hash_names(tuple(columns)), _to_bits(columns.values())))


def _to_bits(columns: Collection[Column]) -> Array:
    """Return a uint64 for each column and row, which is 0 for a missing value."""
    # Swapping the bytes puts a float's sign and exponent in the low bits, from which a product spreads them.
    bits = np.array([column.numbers for column in columns], ">f8").view("<u8")
    bits -= _SWAPPED_NAN_BITS
    for index, column in enumerate(columns):
        if column.codes is not None:
            bits[index] += _hash_categories(column)
    return bits


@lru_cache(maxsize=64)
def _hash_names(names: tuple[str, ...]) -> Array:
    return hash_ids(np.array([f"{name}.".encode() for name in names])) | 1


def _hash_categories(column: Column) -> Array:
    """Return the CRC-32 of each row's category as a uint64, or 0 if it has none."""
    if column.codes is None:
        return np.zeros(len(column), np.uint64)
    return np.array([*map(crc32, map(str.encode, column.categories)), 0], np.uint64)[column.codes]
