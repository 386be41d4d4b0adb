"""Join predictions with their labels by id, in either order of arrival.

Ids that occur once take a plain hash join. The others take the rule of `match_labels`.
"""

from collections.abc import Iterator
from enum import IntEnum

import msgspec
import numpy as np
from msgspec.structs import replace

from trimtab.columnar.hashing import mix_bits
from trimtab.columnar.table import Array, compact_tables
from trimtab.status import Totals
from trimtab.streams.join.fingerprints import FEATURE_BITS, VERSION_BITS, HashedPredictions, combine_hashes
from trimtab.streams.join.join_tables import JoinedKeys, Outcomes
from trimtab.streams.join.keyed_store import KeyedStore, find_unseen_indices
from trimtab.streams.join.late_labels import LateLabels
from trimtab.streams.join.matching import SAME_REQUEST_SECONDS, match_labels, select_first_labels
from trimtab.streams.join.outages import LabelOutages
from trimtab.streams.rows import Rows

_DOWNSAMPLED_FRACTION = 0.75  # Of the capacity.
_DELAY_SAMPLE_SIZE = 100

type _HashedTable = HashedPredictions | Rows | JoinedKeys


class _Source(IntEnum):
    """Where a prediction or a label is stored. Of labels with equal times, the one with the lowest value is first."""

    JOINED = 0
    PENDING = 1
    SURPLUS = 2
    NEW = 3
    DEFAULTED = 4


class LabelJoin(msgspec.Struct):
    """A symmetric hash join with bounded state. Times are epoch seconds."""

    pending_predictions: KeyedStore[Rows] = msgspec.field(default_factory=KeyedStore)
    pending_labels: KeyedStore[Outcomes] = msgspec.field(default_factory=KeyedStore)
    pending_fallbacks: KeyedStore[Outcomes] = msgspec.field(default_factory=KeyedStore)
    joined_keys: KeyedStore[JoinedKeys] = msgspec.field(default_factory=KeyedStore)
    median_delay_seconds: float | None = None  # From prediction to label, in the latest joined batch.
    # Further labels of an id. Each counts as a duplicate, but its own prediction may still arrive.
    surplus_labels: KeyedStore[Outcomes] = msgspec.field(default_factory=KeyedStore)
    has_shared_ids: bool = False  # Two predictions have had the same id.
    has_recurring_ids: bool = False  # Two predictions of one version have.
    sampled_until: float | None = None  # The time of the latest row that was sampled out, until it would have expired.
    late_labels: LateLabels = msgspec.field(default_factory=LateLabels)
    # The next three are used only with `default_label`.
    held_predictions: KeyedStore[Rows] = msgspec.field(default_factory=KeyedStore)  # Labeled, but not yet mature.
    defaulted_keys: KeyedStore[JoinedKeys] = msgspec.field(default_factory=KeyedStore)  # To recognize a late label.
    outages: LabelOutages = msgspec.field(default_factory=LabelOutages)

    def remove_duplicates(self, predictions: HashedPredictions) -> HashedPredictions:
        """Return those of `predictions` that are new. All of them must then be passed to `add_predictions`."""
        sorted_keys = np.sort(predictions.key)
        stores = self.pending_predictions, self.joined_keys, self.held_predictions, self.defaulted_keys
        if _are_unique(sorted_keys) and not any(store.may_contain_keys(sorted_keys).any() for store in stores):
            return predictions
        hashes = _hash_content(predictions)
        is_seen = np.any([store.contains_hashes(hashes, _hash_content) for store in stores], axis=0)
        # A response that is delivered again has lost the features, and perhaps the version, of its request.
        has_no_features, has_no_input = predictions.input_hash & FEATURE_BITS == 0, predictions.input_hash == 0
        for is_partial, hash_rows in ((has_no_features, _hash_without_features), (has_no_input, _get_output_hash)):
            if is_partial.any():
                for store in stores:
                    is_seen |= is_partial & store.contains_hashes(hash_rows(predictions), hash_rows)
        neighbors, _, _ = self._gather_predictions(predictions.key, predictions.time)
        is_seen |= _match_unhashed_rows(predictions, neighbors[neighbors.output_hash == 0])
        if len(new_indices := find_unseen_indices(hashes, is_seen)) < len(predictions):
            predictions = predictions[new_indices]
        self.has_shared_ids = self.has_shared_ids or _repeats_any(predictions.key, neighbors.key)
        self.has_recurring_ids = self.has_recurring_ids or _repeats_any(
            _hash_id_and_version(predictions), _hash_id_and_version(neighbors)
        )
        return predictions

    def add_predictions(self, rows: Rows, totals: Totals) -> Rows | None:
        """Store `rows`, which must have no duplicates, and return those whose label had already arrived."""
        if self.has_shared_ids or (self.surplus_labels.runs and self.surplus_labels.may_contain_keys(rows.key).any()):
            self.pending_predictions.add_rows(rows)
            return self._join_stored_labels(rows, totals)
        if not (matches := self.pending_labels.pop_rows(rows.key)):
            self.pending_predictions.add_rows(rows)
            return None
        indices, labels = matches
        self.pending_predictions.add_rows(rows[np.delete(np.arange(len(rows)), indices)])
        totals.labels_joined += len(labels)
        return self._attach_labels(rows[indices], labels)

    def add_labels(self, labels: Outcomes, totals: Totals) -> Rows | None:
        """Return the predictions that `labels` join. A prediction's first label stands."""
        self.late_labels.add_labels(labels.key, labels.time)
        if self._needs_matching(np.sort(labels.key)):
            return self._join_new_labels(labels, totals)
        totals.labels += len(labels)
        if not (matches := self.pending_predictions.pop_rows(labels.key)):
            self.pending_labels.add_rows(labels)
            return None
        indices, rows = matches
        if len(indices) < len(labels):
            self.pending_labels.add_rows(labels[np.delete(np.arange(len(labels)), indices)])
            labels = labels[indices]
        totals.labels_joined += len(labels)
        return self._attach_labels(rows, labels)

    def add_fallbacks(self, fallbacks: Outcomes) -> None:
        self.pending_fallbacks.add_rows(fallbacks)

    def pop_mature_rows(self, before: float) -> Rows | None:
        """Remove and return the pending and held predictions that are earlier than `before`, in time order."""
        stores = self.pending_predictions, self.held_predictions
        tables = [table for store in stores for table in store.pop_matching_rows(lambda rows: rows.time < before)]
        if not tables:
            return None
        rows = _sort_by_arrival(Rows.concat(tables))
        self._attach_fallbacks(rows)
        return rows

    def mark_defaulted(self, rows: Rows, time: float) -> None:
        """Count a label for any of `rows` as late, for one more `label_window` from `time`."""
        self.defaulted_keys.add_rows(replace(JoinedKeys.from_rows(rows), time=np.full(len(rows), time)))

    def expire_rows(self, before: float, totals: Totals) -> None:
        """Remove everything with a time earlier than `before`."""
        for rows in self.pending_predictions.pop_matching_rows(lambda rows: rows.time < before):
            totals.predictions_expired += len(rows)
            self.late_labels.add_expired_predictions(rows.key, rows.time)
        totals.labels_expired += self.pending_labels.discard_rows(lambda rows: rows.time < before)
        self.pending_fallbacks.discard_rows(lambda rows: rows.time < before)
        self.surplus_labels.discard_rows(lambda rows: rows.time < before)
        self.joined_keys.discard_rows(lambda rows: rows.get_latest_times() < before)
        self.defaulted_keys.discard_rows(lambda rows: rows.time < before)
        self.outages.discard_before(before)
        if self.sampled_until is not None and self.sampled_until < before:
            self.sampled_until = None

    def enforce_capacity(self, max_row_count: int, totals: Totals) -> None:
        if len(self.pending_predictions) + len(self.held_predictions) > max_row_count:
            self._downsample_predictions(int(max_row_count * _DOWNSAMPLED_FRACTION), totals)
        totals.labels_expired += self.pending_labels.keep_newest(max_row_count)
        self.pending_fallbacks.keep_newest(max_row_count)
        self.surplus_labels.keep_newest(max_row_count)
        for keys in (self.joined_keys, self.defaulted_keys):
            if len(keys) > max_row_count * 1.25:  # In batches, since each trim scans the oldest run.
                keys.keep_newest(max_row_count)

    def _needs_matching(self, sorted_keys: Array) -> bool:
        """Return False if each of these labels is its id's first, and has at most one prediction."""
        stores = self.joined_keys, self.pending_labels, self.defaulted_keys
        return (
            not _are_unique(sorted_keys)
            or any(store.may_contain_keys(sorted_keys).any() for store in stores if store.runs)
            or self._get_max_lead_seconds() < np.inf
            or (self.has_shared_ids and self.pending_predictions.has_repeated_keys(sorted_keys))
        )

    def _get_max_lead_seconds(self) -> float:
        """A label whose prediction was sampled out must not join the next prediction of a recurring id."""
        return SAME_REQUEST_SECONDS if self.has_recurring_ids and self.sampled_until is not None else np.inf

    def _join_new_labels(self, labels: Outcomes, totals: Totals) -> Rows | None:
        rows, is_matched, is_used = self._join_labels(labels, np.full(len(labels), _Source.NEW), totals)
        is_surplus = ~is_used
        waiting_indices = find_unseen_indices(labels.key, is_matched | self.pending_labels.contains_keys(labels.key))
        is_surplus[waiting_indices] = False
        self.pending_labels.add_rows(labels[waiting_indices])
        self.surplus_labels.add_rows(labels[is_surplus])
        totals.labels += int((~is_surplus).sum())
        totals.duplicate_labels += int(is_surplus.sum())
        return rows

    def _join_stored_labels(self, new_rows: Rows, totals: Totals) -> Rows | None:
        """Match again the labels that are next to `new_rows` in time, since one of those may now be their latest."""
        stores = {_Source.PENDING: self.pending_labels, _Source.SURPLUS: self.surplus_labels}
        positions = {source: store.find_neighbors(new_rows.key, new_rows.time) for source, store in stores.items()}
        tables = [table for source, store in stores.items() for table in store.get_rows(positions[source], replace)]
        joined_positions = self.joined_keys.find_neighbors(new_rows.key, new_rows.time)
        joined_tables = self.joined_keys.get_rows(joined_positions, JoinedKeys.to_outcomes)
        if not (tables := tables + [table[~np.isnan(table.value)] for table in joined_tables]):
            return None
        labels = Outcomes.concat(tables)
        stored_counts = [*map(len, positions.values())]
        sources = np.repeat([*stores, _Source.JOINED], [*stored_counts, len(labels) - sum(stored_counts)])
        rows, _, is_used = self._join_labels(labels, sources, totals)
        for source, store in stores.items():
            if len(used_positions := positions[source][is_used[sources == source]]):
                store.pop_positions(used_positions)
        totals.labels += int((is_used & (sources == _Source.SURPLUS)).sum())
        return rows

    def _join_labels(self, labels: Outcomes, label_sources: Array, totals: Totals) -> tuple[Rows | None, Array, Array]:
        """Give each unlabeled prediction the first of `labels` that belongs to it.

        Returns the joined rows, whether each label belongs to any prediction, and whether it became one's label.
        """
        candidates, sources, positions = self._gather_predictions(labels.key, labels.time)
        max_lead_seconds = np.where(label_sources == _Source.SURPLUS, 0, self._get_max_lead_seconds())
        label_indices, indices = match_labels(
            candidates.to_candidates(), labels.key, labels.time, max_lead_seconds, self.has_recurring_ids
        )
        is_matched, is_used = np.zeros((2, len(labels)), bool)
        is_matched[label_indices] = True
        is_reused = (label_sources[label_indices] == _Source.JOINED) & (sources[indices] == _Source.PENDING)
        if is_reused.any():
            is_reused[is_reused] = self._find_used_labels(
                labels[label_indices[is_reused]], candidates[indices[is_reused]]
            )
            label_indices, indices = label_indices[~is_reused], indices[~is_reused]
        pairs = select_first_labels(np.lexsort([label_sources, labels.time]).argsort()[label_indices], indices)
        late_pairs, pairs = (
            pairs[sources[indices[pairs]] == source] for source in (_Source.DEFAULTED, _Source.PENDING)
        )
        is_used[label_indices[pairs]] = True
        totals.labels_joined += int((is_used & (label_sources != _Source.JOINED)).sum())
        rows = self.pending_predictions.pop_positions(positions[indices[pairs]]) if len(pairs) else None
        if len(late_pairs):
            late_indices = label_indices[late_pairs]
            totals.labels_late += len(np.unique(late_indices[~is_used[late_indices]]))
            is_used[late_indices] = True
            defaulted = self.defaulted_keys.pop_positions(positions[indices[late_pairs]])
            no_values = np.full(len(defaulted), np.nan)
            self.joined_keys.add_rows(replace(defaulted, time=labels.time[late_indices], value=no_values))
        return rows and self._attach_labels(rows, labels[label_indices[pairs]]), is_matched, is_used

    def _find_used_labels(self, labels: Outcomes, predictions: JoinedKeys) -> Array:
        """Return which `labels` have joined another prediction of that version, and did not just overtake this one.

        A label from a clock that is ahead would otherwise join every later prediction of its id.
        """
        hashes = _hash_label_and_version(replace(predictions, time=labels.time))
        is_distant = labels.time - predictions.prediction_time > SAME_REQUEST_SECONDS
        return np.asarray(is_distant & self.joined_keys.contains_hashes(hashes, _hash_label_and_version))

    def _gather_predictions(self, keys: Array, times: Array) -> tuple[JoinedKeys, Array, Array]:
        """Return each version's predictions that are next to these events, with each one's source and position."""
        positions = {_Source.PENDING: self.pending_predictions.find_neighbors(keys, times, by_version=True)}
        tables = self.pending_predictions.get_rows(positions[_Source.PENDING], JoinedKeys.from_rows)
        for source, store in ((_Source.JOINED, self.joined_keys), (_Source.DEFAULTED, self.defaulted_keys)):
            positions[source] = store.find_neighbors(keys, times, "prediction_time", by_version=True)
            tables += store.get_rows(positions[source], replace)
        predictions = JoinedKeys.concat(tables or [JoinedKeys.from_rows(Rows.create_empty(0))])
        sources = np.repeat([*positions], [*map(len, positions.values())])
        return predictions, sources, np.concatenate([*positions.values()])

    def _attach_labels(self, rows: Rows, labels: Outcomes) -> Rows:
        delays = np.sort(labels.time[-_DELAY_SAMPLE_SIZE:] - rows.time[-_DELAY_SAMPLE_SIZE:])
        self.median_delay_seconds = float(delays[len(delays) // 2])
        self.late_labels.first_arrival_time = None
        rows.label, rows.labeled_at = labels.value, labels.time
        self._attach_fallbacks(rows)
        self.joined_keys.add_rows(JoinedKeys.from_rows(rows))
        return rows

    def _attach_fallbacks(self, rows: Rows) -> None:
        """`rows` must have been removed from `pending_predictions`."""
        for indices, fallbacks in self._match_fallbacks(rows):
            rows.fallback_answer, rows.fallback_cost = rows.fallback_answer.copy(), rows.fallback_cost.copy()
            rows.fallback_answer[indices], rows.fallback_cost[indices] = fallbacks.value, fallbacks.cost

    def _match_fallbacks(self, rows: Rows) -> Iterator[tuple[Array, Outcomes]]:
        """Yield indices into `rows` with their fallbacks, if any has one. A fallback is matched as a label is."""
        store = self.pending_fallbacks
        if not self.has_shared_ids:
            yield from filter(None, [store.pop_rows(rows.key)])
        elif tables := store.get_rows(store.find_neighbors(rows.key, rows.time), replace):
            fallbacks = Outcomes.concat(tables)
            # The predictions of later fallbacks may not have been added yet.
            fallbacks = fallbacks[fallbacks.time <= np.maximum(rows.time, rows.labeled_at).max()]
            neighbors, _, _ = self._gather_predictions(fallbacks.key, fallbacks.time)
            candidates = JoinedKeys.concat([JoinedKeys.from_rows(rows), neighbors]).to_candidates()
            fallback_indices, indices = match_labels(
                candidates, fallbacks.key, fallbacks.time, np.inf, self.has_recurring_ids
            )
            pairs = select_first_labels(fallbacks.time[fallback_indices], indices)
            pairs = pairs[indices[pairs] < len(rows)]
            yield indices[pairs], fallbacks[fallback_indices[pairs]]

    def _downsample_predictions(self, kept_count: int, totals: Totals) -> None:
        """Keep each row with a probability inversely proportional to its age, and weight it by the inverse.

        Labels with a short delay then all join, and labels with a long delay still join an unbiased sample. Held
        predictions are sampled with the others, so that the probability does not depend on the label.
        """
        tables = [store.drain_rows() for store in (self.pending_predictions, self.held_predictions) if store.runs]
        if len(tables) > 1:
            tables = [_sort_by_arrival(compact_tables(tables))]
        (rows,) = tables
        uniform_draws = (mix_bits(rows.key) + 0.5) / 2.0**64
        ages = np.cumsum(rows.weight[::-1], dtype=float)[::-1]  # In predictions.
        priorities = uniform_draws * ages
        cutoff = np.partition(priorities, kept_count)[kept_count]
        kept_indices = (priorities < cutoff).nonzero()[0]
        totals.predictions_sampled_out += len(rows) - len(kept_indices)
        self.sampled_until = float(rows.time[priorities >= cutoff].max())
        del rows  # `compact_tables` then holds the only reference.
        rows = compact_tables(tables, kept_indices)
        rows.weight = np.maximum(rows.weight, ages[kept_indices] / cutoff).astype(np.float32)
        if (is_labeled := ~np.isnan(rows.label)).any():
            self.held_predictions.add_rows(rows[is_labeled])
            rows = rows[~is_labeled]
        self.pending_predictions.add_rows(rows)


def _sort_by_arrival(rows: Rows) -> Rows:
    """Equal times are ordered by sequence number, and not by store, which would depend on the label."""
    return rows[np.lexsort([rows.sequence_number, rows.time])]


def _are_unique(sorted_keys: Array) -> bool:
    return not (sorted_keys[1:] == sorted_keys[:-1]).any()


def _repeats_any(new_keys: Array, known_keys: Array) -> bool:
    return not _are_unique(np.sort(new_keys)) or bool(np.isin(new_keys, known_keys).any())


def _hash_content(rows: _HashedTable) -> Array:
    return combine_hashes(rows.output_hash, rows.input_hash)


def _hash_without_features(rows: _HashedTable) -> Array:
    return combine_hashes(rows.output_hash, rows.input_hash & VERSION_BITS)


def _get_output_hash(rows: _HashedTable) -> Array:
    return rows.output_hash


def _hash_id_and_version(rows: _HashedTable) -> Array:
    return combine_hashes(rows.key, rows.input_hash & VERSION_BITS)


def _hash_label_and_version(rows: JoinedKeys) -> Array:
    return combine_hashes(_hash_id_and_version(rows), rows.time.astype(float).view(np.uint64))


def _match_unhashed_rows(predictions: HashedPredictions, unhashed: JoinedKeys) -> Array:
    """Return which `predictions` may repeat rows from an older checkpoint: those not known to be later than them."""
    if not unhashed:
        return np.zeros(len(predictions), bool)
    unhashed = unhashed[np.lexsort([unhashed.get_latest_times(), unhashed.key])]
    latest = unhashed[unhashed.key.searchsorted(predictions.key, "right") - 1]
    is_later = predictions.time > latest.get_latest_times()
    if predictions.has_kafka_time is not None:
        is_later &= ~predictions.has_kafka_time.get_present_mask()
    return np.asarray((latest.key == predictions.key) & ~is_later)
