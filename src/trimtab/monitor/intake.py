"""Encode a block's tables as rows, join them with their labels, and route them to their versions."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from trimtab.calibration.conformal import find_misses
from trimtab.columnar.column import Column
from trimtab.columnar.hashing import hash_ids
from trimtab.columnar.table import Array, Index, Table
from trimtab.monitor.active_versions import admit_version
from trimtab.monitor.reinterpretation import (
    conclude_inference,
    infer_from_joined_rows,
    infer_from_labels,
    infer_from_predictions,
    take_usable_rows,
)
from trimtab.monitor.state import MonitorState
from trimtab.protocol.blocks import Fallbacks, Labels, Predictions
from trimtab.protocol.problems import Fault, ProblemCause
from trimtab.protocol.verdict import IS_MODEL_FAILURE, IS_REJECTED, REASON_CODES, WOULD_REJECT, Reason
from trimtab.scoring.block_evaluator import Requests, Verdicts, build_requests
from trimtab.scoring.scores import convert_scores
from trimtab.streams.clock_skew import MIN_SKEW_SECONDS
from trimtab.streams.join.fingerprints import HashedPredictions, combine_hashes, hash_predictions
from trimtab.streams.join.join_tables import Outcomes
from trimtab.streams.join.matching import pair_occurrences
from trimtab.streams.rows import Rows

_GUARD_WITHOUT_SCORES = Fault(
    cause=ProblemCause.STALE_POLICY,
    subject="score",
    summary="A guard of an earlier release cannot read scores, so it rejects only uncovered inputs. Upgrade it.",
    lease_seconds=600.0,
)


class Decisions(Table):
    """Shadow verdicts, with the id and the time of each prediction."""

    ids: Array
    time: Array
    verdicts: Verdicts
    content_hash: Array  # It tells apart predictions that share an id.


def select_new_predictions(state: MonitorState, predictions: Predictions) -> HashedPredictions:
    """Remove a block's duplicates and the features over the budget. Its times must not have been corrected yet."""
    new_predictions = state.label_join.remove_duplicates(hash_predictions(predictions))
    state.totals.duplicate_predictions += len(predictions) - len(new_predictions)
    return state.schema.select_features(new_predictions)


def process_predictions(
    state: MonitorState, predictions: HashedPredictions, *, needs_shadow_verdicts: bool
) -> list[Decisions]:
    """Score and store `predictions`, which are new and in time order. Returns any shadow verdicts, by version."""
    totals = state.totals
    totals.predictions += len(predictions)
    if state.first_prediction_time is None or predictions.time[0] < state.first_prediction_time:
        state.first_prediction_time = float(predictions.time[0])
    state.prediction_pauses.add_timestamps(predictions.time)
    state.last_prediction_id = bytes(predictions.ids[-1])
    rows, requests = encode_predictions(state, predictions)
    rows.key, rows.output_hash, rows.input_hash = predictions.key, predictions.output_hash, predictions.input_hash
    context, chunks, decisions = state.get_context(), [], []
    metric_window = state.metrics.open_window(state.settings, float(predictions.time[0]))
    for name, index in _group_by_version(predictions):
        version = admit_version(state, name)
        version_rows, version_requests = (
            (rows, requests) if isinstance(index, slice) else (rows[index], requests[index])
        )
        version_rows.version = np.full(len(version_rows), version.number, np.int32)
        verdicts = Verdicts.create_empty(len(version_rows)) if needs_shadow_verdicts else None
        if context:
            served = None if predictions.served is None else predictions.served[index]
            verdicts = version.add_predictions(
                context, version_requests, version_rows, served, needs_shadow_verdicts=needs_shadow_verdicts
            )
            if served is not None and version.serving.has_guard_without_scores(served):
                state.report_problem(_GUARD_WITHOUT_SCORES)
        metric_window.add_predictions(context, version_rows, version.number, name)
        attributions = {feature: column[index] for feature, column in predictions.attributions.items()}
        version.detectors.importance.add_attributions(attributions)
        chunks.append(version_rows)
        if verdicts is not None:
            hashes = combine_hashes(version_rows.output_hash, version_rows.input_hash)
            decisions.append(Decisions(version_rows.ids, version_rows.time, verdicts, hashes))
    rows = Rows.concat(chunks)
    totals.rejections += int(IS_REJECTED[rows.reason].sum())
    totals.model_failures += int(IS_MODEL_FAILURE[rows.reason].sum())
    totals.would_reject += int(WOULD_REJECT[rows.reason].sum())
    totals.uncovered += int(rows.is_uncovered.sum())
    totals.no_policy += int((rows.reason == REASON_CODES[Reason.NO_POLICY]).sum())
    state.traffic_window.add_rows(rows, float(predictions.time[0]))
    _process_joined_rows(state, state.label_join.add_predictions(rows, totals))
    return decisions


def process_labels(state: MonitorState, labels: Labels) -> None:
    infer_from_labels(state, labels.label)
    values = encode_labels(state, labels.label)
    outcomes = Outcomes(hash_ids(labels.ids), labels.time, values, values)
    if (is_empty := np.isnan(values)).any():  # An empty label must not make a later, real one a duplicate.
        state.totals.labels_unusable += int(is_empty.sum())
        outcomes = outcomes[~is_empty]
    if len(outcomes):
        state.last_label_id = bytes(labels.ids[-1])
        _process_joined_rows(state, state.label_join.add_labels(outcomes, state.totals))


def process_fallbacks(state: MonitorState, fallbacks: Fallbacks, predictions: HashedPredictions | None) -> None:
    """`predictions` are those of the same block. A fallback needs its prediction's time if their id recurs."""
    keys, times = hash_ids(fallbacks.ids), np.full(len(fallbacks), state.schedule.now)
    if state.label_join.has_shared_ids and predictions and predictions.served is not None:
        # A guard reports a fallback after its rejection, so the block's last fallbacks are of its last rejections.
        reasons = predictions.served.reason
        rejected_indices = np.flatnonzero(np.isin(reasons, np.flatnonzero(IS_REJECTED)))[::-1]
        indices, matched_indices = pair_occurrences(keys[::-1], predictions.key[rejected_indices])
        times[::-1][indices] = predictions.time[rejected_indices[matched_indices]]
    if fallbacks.time is not None:  # The time of a clock that is far behind would make the fallback expire at once.
        stated_times = fallbacks.time.numbers
        times = np.where(stated_times > max(state.schedule.now - MIN_SKEW_SECONDS, 0), stated_times, times)
    answers = state.schema.encode_outcomes(fallbacks.answer)
    state.label_join.add_fallbacks(Outcomes(keys, times, answers, np.nan_to_num(fallbacks.cost)))


def encode_predictions(state: MonitorState, predictions: Predictions) -> tuple[Rows, Requests]:
    """Update the task and the feature types from live `predictions`, and return the result of `build_rows`."""
    infer_from_predictions(state, predictions)
    return build_rows(state, predictions)


def build_rows(state: MonitorState, predictions: Predictions) -> tuple[Rows, Requests]:
    """Update the schema, and return `predictions` in their stored form and in their scored form."""
    schema = state.schema
    predictions = convert_scores(predictions, schema.score_rule)
    if _has_open_classes(state):
        schema.add_classes(predictions.probabilities)
        predictions = replace(predictions, prediction=predictions.prediction.drop_null_texts(schema.classes))
        _add_classes(state, predictions.prediction)
    requests, rows = build_requests(predictions, schema.classes), Rows.create_empty(len(predictions))
    rows.ids, rows.time = predictions.ids, predictions.time
    rows.features = schema.encode_features(predictions.features, len(predictions))
    rows.prediction = schema.encode_outcomes(predictions.prediction)
    rows.reported_uncertainty = requests.reported_uncertainty
    rows.model_uncertainty = requests.class_probabilities.model_uncertainty.astype(np.float32)
    rows.other_class_shares = requests.class_probabilities.other_class_shares.astype(np.float32)
    if predictions.decision is not None:
        rows.decision = schema.encode_outcomes(predictions.decision)
    return rows, requests


def encode_labels(state: MonitorState, labels: Column) -> Array:
    """Update the classes, and return `labels` as encoded outcomes."""
    if _has_open_classes(state):
        labels = replace(labels, categories=match_class_case(labels.categories, state.schema.classes))
        labels = labels.drop_null_texts(state.schema.classes)
        _add_classes(state, labels)
    return state.schema.encode_outcomes(labels)


def _has_open_classes(state: MonitorState) -> bool:
    """Return whether a new value is a new class. A score has exactly two."""
    context = state.get_context()
    return context is not None and context.task.has_classes and not state.schema.score_rule


def _add_classes(state: MonitorState, outcomes: Column) -> None:
    names = outcomes.to_classes()
    if names.codes is not None:
        state.schema.add_classes(names.categories[code] for code in np.unique(names.codes).tolist() if code >= 0)


def match_class_case(names: tuple[str, ...], classes: list[str]) -> tuple[str, ...]:
    """Give each unknown name the letter case of a known class, since labels come from another system."""
    if not (unknown_names := set(names).difference(classes)):
        return names
    classes_by_folded_name = {name.casefold(): name for name in reversed(classes)}
    return tuple(classes_by_folded_name.get(name.casefold(), name) if name in unknown_names else name for name in names)


def _group_by_version(predictions: Predictions) -> Iterator[tuple[str, Index]]:
    """Yield each version's name and row indices. The index is a slice exactly when there is one version."""
    names = predictions.version
    if names is None or names.codes is None:
        yield "", slice(None)
        return
    codes = np.unique(names.codes).tolist()
    for code in codes:
        name = names.categories[code] if code >= 0 else ""
        yield name, slice(None) if len(codes) == 1 else np.flatnonzero(names.codes == code)


def _process_joined_rows(state: MonitorState, rows: Rows | None) -> None:
    if rows is None:
        return
    totals = state.totals
    state.join_pauses.add_timestamps(np.sort(np.maximum(rows.labeled_at, rows.time)))
    state.predictions_at_last_join, state.labels_at_last_join = totals.predictions, totals.labels
    infer_from_joined_rows(state, rows)
    if state.settings.default_label is None:
        learn_from_labeled_rows(state, rows)
    else:
        state.label_join.held_predictions.add_rows(rows)


def release_held_rows(state: MonitorState) -> None:
    """Decide the task with the labels so far, and learn from those that were held. Call it after the last event."""
    conclude_inference(state)
    learn_from_labeled_rows(state, Rows.create_empty(0))


def learn_from_labeled_rows(state: MonitorState, rows: Rows) -> None:
    """Count `rows` in the metrics and the totals, and pass them to their versions."""
    totals, rows = state.totals, take_usable_rows(state, rows)
    if not len(rows) or not (context := state.get_context()):
        return
    state.schema.record_label_signs(rows)
    state.metrics.add_labels(context, rows)
    if (is_unusable := np.isnan(context.compute_residuals(rows))).any():
        totals.labels_unusable += int(is_unusable.sum())
        rows = rows[~is_unusable]
    has_prediction_set, is_miss = find_misses(context, rows)
    totals.intervals_judged += int(has_prediction_set.sum())
    totals.intervals_covered += int((has_prediction_set & ~is_miss.any(axis=0)).sum())
    if state.baseline:
        is_accepted = ~IS_REJECTED[rows.reason]
        totals.accepted_judged += int(is_accepted.sum())
        totals.accepted_bad += int((is_accepted & state.baseline.find_bad_rows(rows)).sum())
    for version in state.versions.values():
        if (is_of_version := rows.version == version.number).any():
            version.add_labels(context, rows if is_of_version.all() else rows[is_of_version])
