"""Which predictions a label belongs to, when several share its id: an as-of join for each version."""

import numpy as np

from trimtab.columnar.hashing import mix_bits
from trimtab.columnar.table import Array, Table
from trimtab.protocol.blocks import Predictions
from trimtab.streams.join.fingerprints import (
    FEATURE_BITS,
    VERSION_BITS,
    HashedPredictions,
    combine_hashes,
    hash_predictions,
)
from trimtab.streams.join.keyed_store import encode_key_times, find_unseen_indices
from trimtab.streams.rows import Rows

SAME_REQUEST_SECONDS = 60.0  # Predictions with equal ids and features, at most this far apart, answer one request.


class Candidates(Table):
    """Predictions that a label may join."""

    key: Array
    time: Array
    version: Array
    sequence_number: Array  # It orders a version's predictions of equal time.
    input_hash: Array


def match_labels(
    candidates: Candidates, keys: Array, times: Array, max_lead_seconds: Array | float, has_recurring_ids: bool
) -> tuple[Array, Array]:
    """Return the pairs of a label, as an index into `keys` and `times`, and a prediction that it belongs to.

    A label belongs to each version's latest prediction that is not after it. If no version has one, it belongs to
    the next prediction, up to `max_lead_seconds` later. A shadow version may answer that same request after the label,
    so its next prediction is taken if it does, or if it is its first and ids do not recur.
    """
    if not len(candidates):
        return np.empty(0, int), np.empty(0, int)
    versions, queries = np.unique(candidates.version), encode_key_times(keys, times)
    neighbors = [_find_neighbors(candidates, candidates.version == version, keys, queries) for version in versions]
    previous, following = np.array(neighbors).swapaxes(0, 1)  # Each is versions by labels, with -1 for none.
    has_previous, has_following = previous >= 0, following >= 0
    previous_times = np.where(has_previous, candidates.time[previous], -np.inf)
    following_times = np.where(has_following, candidates.time[following], np.inf)
    label_indices, has_any_previous = np.arange(len(keys)), has_previous.any(axis=0)
    nearest = np.where(
        has_any_previous,
        previous[previous_times.argmax(axis=0), label_indices],
        following[following_times.argmin(axis=0), label_indices],
    )
    has_following &= has_any_previous | (following_times.min(axis=0) - times <= max_lead_seconds)

    def answers_request(indices: Array) -> Array:
        has_equal_features = (candidates.input_hash[indices] ^ candidates.input_hash[nearest]) & FEATURE_BITS == 0
        is_near = np.abs(candidates.time[indices] - candidates.time[nearest]) <= SAME_REQUEST_SECONDS
        return np.asarray(has_equal_features & is_near)

    takes_following = has_following & np.where(
        has_previous,
        answers_request(following) & ~answers_request(previous),
        answers_request(following) | (not has_recurring_ids),
    )
    targets = np.where(takes_following, following, previous).T
    return (targets >= 0).nonzero()[0], targets[targets >= 0]


def _find_neighbors(candidates: Candidates, is_selected: Array, keys: Array, queries: Array) -> tuple[Array, Array]:
    """Return the index of each label's previous and following prediction among those selected, or -1.

    Of predictions at exactly the label's time, the first is the previous one: a table with a label in each row gives
    the first label to it.
    """
    indices = is_selected.nonzero()[0]
    key_times = encode_key_times(candidates.key[indices], candidates.time[indices])
    order = np.lexsort([candidates.sequence_number[indices], key_times.imag, key_times.real])
    indices, key_times = np.append(indices[order], -1), np.append(key_times[order], np.inf)
    positions = key_times.searchsorted(queries)
    previous = indices[positions - (key_times[positions] != queries)]
    following = indices[key_times.searchsorted(queries, "right")]
    previous, following = (np.where(candidates.key[side] == keys, side, -1) for side in (previous, following))
    return previous, following


def select_first_labels(label_ranks: Array, prediction_indices: Array) -> Array:
    """Return the index of the pair with the lowest of `label_ranks` for each prediction, in order of that rank."""
    order = label_ranks.argsort(kind="stable")
    return np.asarray(order[np.sort(np.unique(prediction_indices[order], return_index=True)[1])])


def find_distinct_indices(output_hash: Array, input_hash: Array) -> Array:
    """Return the indices of the predictions that are not duplicates of earlier ones."""
    return find_unseen_indices(combine_hashes(output_hash, input_hash), np.zeros(len(output_hash), bool))


def select_distinct_predictions(predictions: Predictions) -> HashedPredictions:
    hashed = hash_predictions(predictions)
    return hashed[find_distinct_indices(hashed.output_hash, hashed.input_hash)]


def find_label_indices(
    predictions: Rows | HashedPredictions, keys: Array, times: Array, max_lead_seconds: float = np.inf
) -> Array:
    """Join two complete tables, of distinct predictions and of labels. Returns each prediction's label, or -1.

    If ids recur, a label joins a later prediction only up to `max_lead_seconds` after it.
    """
    versions = predictions.input_hash & VERSION_BITS
    candidates = Candidates(
        key=predictions.key,
        time=predictions.time,
        version=versions,
        sequence_number=np.arange(len(predictions)),
        input_hash=predictions.input_hash,
    )
    has_recurring_ids = len(np.unique(predictions.key + mix_bits(versions))) < len(predictions)
    if not has_recurring_ids:  # Every version then gets the id's first label, whatever the number of versions.
        order = times.argsort(kind="stable")
        unique_keys, first_indices = np.unique(keys[order], return_index=True)
        positions = unique_keys.searchsorted(predictions.key)
        is_labeled = np.isin(predictions.key, unique_keys)
        return np.where(is_labeled, np.append(order[first_indices], -1)[positions], -1)
    label_indices, prediction_indices = match_labels(candidates, keys, times, max_lead_seconds, has_recurring_ids)
    pairs, result = select_first_labels(times[label_indices], prediction_indices), np.full(len(predictions), -1)
    result[prediction_indices[pairs]] = label_indices[pairs]
    return result


def pair_occurrences(first_keys: Array, second_keys: Array) -> tuple[Array, Array]:
    """Pair the n-th occurrence of each key in one array with its n-th in the other. The first indices ascend."""
    if np.array_equal(first_keys, second_keys):
        return np.arange(len(first_keys)), np.arange(len(first_keys))
    _, first_indices, second_indices = np.intersect1d(
        _number_occurrences(first_keys), _number_occurrences(second_keys), assume_unique=True, return_indices=True
    )
    order = first_indices.argsort()
    return first_indices[order], second_indices[order]


def _number_occurrences(keys: Array) -> Array:
    """Return `keys`, made unique by a hash of how often each has occurred before."""
    order = keys.argsort(kind="stable")
    sorted_keys, occurrences = keys[order], np.empty(len(keys), np.uint64)
    occurrences[order] = np.arange(len(keys)) - sorted_keys.searchsorted(sorted_keys)
    return np.asarray(keys + mix_bits(occurrences))
