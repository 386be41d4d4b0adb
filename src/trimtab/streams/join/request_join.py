"""Join requests with responses by id, for servers that log them as separate events."""

from operator import attrgetter

import msgspec
import numpy as np
from msgspec.structs import replace

from trimtab.columnar.column import Column
from trimtab.columnar.hashing import hash_ids
from trimtab.columnar.table import Array, Table
from trimtab.protocol.blocks import Block, Predictions
from trimtab.status import Totals
from trimtab.streams.join.fingerprints import hash_predictions
from trimtab.streams.join.keyed_store import KeyedStore
from trimtab.streams.join.matching import find_distinct_indices, pair_occurrences

PAIRING_TIMEOUT_SECONDS = 60.0  # Longer than the reassignment of a dead worker's partitions.
_RETAINED_FRACTION = 0.9  # Of the capacity, when it is exceeded.


class PendingMessages(Table):
    """Requests or responses whose counterpart has not arrived."""

    key: Array
    received_at: Array  # By `RequestJoin.elapsed_seconds`.
    rows: Predictions


class RequestJoin(msgspec.Struct):
    """Its timeout uses processing time, since two workers that decode a backlog can be hours apart in event time."""

    requests: KeyedStore[PendingMessages] = msgspec.field(default_factory=KeyedStore)
    responses: KeyedStore[PendingMessages] = msgspec.field(default_factory=KeyedStore)
    elapsed_seconds: float = 0.0

    def join_block(self, block: Block, totals: Totals, max_pending: int) -> Block:
        """Return `block` with joined predictions in place of its requests and responses.

        At most `max_pending` requests, and as many responses, are kept for later blocks.
        """
        if block.requests is None and block.responses is None:
            return block
        tables = [block.predictions]
        if block.requests and (matches := self._match_rows(block.requests, self.requests, self.responses)):
            tables.append(_merge_pairs(*matches))
        if block.responses:
            responses = self._remove_duplicate_responses(block.responses)
            totals.duplicate_predictions += len(block.responses) - len(responses)
            if matches := self._match_rows(responses, self.responses, self.requests):
                tables.append(_merge_pairs(*reversed(matches)))
        if max(len(self.requests), len(self.responses)) > max_pending:
            tables.append(self._evict_messages(totals, -np.inf, int(max_pending * _RETAINED_FRACTION)))
        joined = [replace(table, origin=None, pair_keys=None) for table in tables if table]
        return replace(block, requests=None, responses=None, predictions=Predictions.concat(joined) if joined else None)

    def advance_time(self, elapsed_seconds: float, totals: Totals) -> Predictions | None:
        """Return the responses that timed out without a request. They count as predictions without features."""
        self.elapsed_seconds += elapsed_seconds
        return self._evict_messages(totals, self.elapsed_seconds - PAIRING_TIMEOUT_SECONDS, np.inf)

    def _remove_duplicate_responses(self, responses: Predictions) -> Predictions:
        """Requests are not deduplicated, since a shadow version may log the same request as the live one."""
        keys, responses = _get_pair_keys(responses), replace(responses, origin=None)
        pending = self.responses.get_rows(self.responses.find_positions(keys), replace)
        if not pending and len(np.unique(keys)) == len(keys):
            return responses
        hashed = hash_predictions(Predictions.concat([*[messages.rows for messages in pending], responses]))
        indices = find_distinct_indices(hashed.output_hash, hashed.input_hash) - (len(hashed) - len(responses))
        return responses[indices[indices >= 0]]

    def _match_rows(
        self, rows: Predictions, store: KeyedStore[PendingMessages], counterpart_store: KeyedStore[PendingMessages]
    ) -> tuple[Predictions, Predictions] | None:
        """Return the `rows` that have a counterpart, and those counterparts. The other rows are added to `store`.

        The requests and the responses of one id are paired in order of arrival.
        """
        keys = _get_pair_keys(rows)
        messages = PendingMessages(keys, np.full(len(keys), self.elapsed_seconds), replace(rows, origin=None))
        if not len(positions := counterpart_store.find_positions(keys)):
            store.add_rows(messages)
            return None
        counterpart_keys = np.concatenate(counterpart_store.get_rows(positions, attrgetter("key")))
        indices, counterpart_indices = pair_occurrences(keys, counterpart_keys)
        store.add_rows(messages[np.delete(np.arange(len(messages)), indices)])
        return messages.rows[indices], counterpart_store.pop_positions(positions[counterpart_indices]).rows

    def _evict_messages(self, totals: Totals, before: float, max_count: float) -> Predictions | None:
        """Evict from both stores, and return the evicted responses."""
        requests, responses = (_pop_oldest(store, before, max_count) for store in (self.requests, self.responses))
        totals.requests_unmatched += len(requests or ())
        totals.responses_unmatched += len(responses or ())
        return responses and replace(responses, pair_keys=None)


def _get_pair_keys(rows: Predictions) -> Array:
    id_keys = hash_ids(rows.ids)
    return id_keys if rows.pair_keys is None else np.where(rows.pair_keys.key, rows.pair_keys.key, id_keys)


def _pop_oldest(store: KeyedStore[PendingMessages], before: float, max_count: float) -> Predictions | None:
    """Remove the messages received earlier than `before`, and the oldest beyond `max_count`."""
    if not store.runs:
        return None
    positions = store.list_positions()
    received_at = np.concatenate([run.rows.received_at[run.is_live] for run in store.runs])
    positions = positions[(received_at < before) | (np.arange(len(positions)) < len(positions) - max_count)]
    return store.pop_positions(positions).rows if len(positions) else None


def _merge_pairs(requests: Predictions, responses: Predictions) -> Predictions:
    """The request's features take precedence, as does an id other than the pair's. The response's other fields do."""
    ids = np.where(hash_ids(requests.ids) == _get_pair_keys(requests), responses.ids, requests.ids)
    features = responses.features | {
        name: _coalesce_columns(column, responses.features.get(name)) or column
        for name, column in requests.features.items()
    }
    version = _coalesce_columns(responses.version, requests.version)
    sparse_features = requests.sparse_features or responses.sparse_features
    return replace(responses, ids=ids, features=features, version=version, sparse_features=sparse_features)


def _coalesce_columns(first: Column | None, second: Column | None) -> Column | None:
    return first.fill_missing(second) if first is not None and second is not None else first or second
