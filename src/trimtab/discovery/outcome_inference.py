"""Infer which fields hold the prediction, the class probabilities and the label."""

from typing import Any

import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.values import to_class_name, to_number
from trimtab.discovery.field_candidates import FieldCandidate
from trimtab.discovery.field_inference import infer_optional_field
from trimtab.discovery.id_inference import index_values_by_id
from trimtab.discovery.inferred_mapping import InferredMapping
from trimtab.discovery.name_matching import STRONG_MATCH, find_best_matches, score_name_match
from trimtab.protocol.probabilities import PROBABILITY_SUM_TOLERANCE

_MIN_LABELED_ROW_COUNT = 20  # To compute a skill score.
_MIN_SKILL_SCORE = 0.3  # To select a prediction by its skill score alone.
_MIN_SKILL_MARGIN = 0.2  # Over the second-best candidate, for the same purpose.
_PROBABILITY_PREFIXES = (["p"], ["prob"], ["proba"], ["probability"])  # The first token, as in `prob_fraud`.


def has_probability_vector(mapping: InferredMapping) -> bool:
    return any(candidate.is_probability_vector for candidate in mapping.candidates)


def find_label_matches(mapping: InferredMapping) -> list[FieldCandidate]:
    """Return the scalar candidates whose names strongly suggest a label."""
    return find_best_matches("label", mapping.get_scalar_candidates(), STRONG_MATCH)


def find_inline_labels(mapping: InferredMapping) -> list[FieldCandidate]:
    """Return the label candidates in a topic of predictions.

    A field named `label` may be a classifier's output, so it counts only if another field is clearly the prediction.
    """
    if mapping.is_request_response_format:
        return []
    has_clear_prediction = (
        "prediction" in mapping.mapping_keys
        or find_best_matches("prediction", mapping.candidates, STRONG_MATCH)
        or has_probability_vector(mapping)
    )
    return [
        candidate
        for candidate in find_label_matches(mapping)
        if has_clear_prediction or candidate.normalized_name not in ("label", "labels")
    ]


def infer_label(mapping: InferredMapping) -> FieldCandidate:
    current = mapping.get_mapped_candidate("label")
    if current and ("label" in mapping.mapping_keys or current.is_outcome):
        return mapping.assign_field("label", current)
    options = mapping.get_body_scalars()
    likely_options = find_best_matches("label", options) or [
        candidate
        for candidate in options
        if len(candidate.distinct_strings) > 1
        and not any(score_name_match(field, candidate) for field in ("id", "model", "row"))
    ]
    other_options = [candidate for candidate in options if candidate not in likely_options]
    return mapping.choose_candidate("label", likely_options + other_options, is_certain=len(likely_options) == 1)


def infer_prediction(
    mapping: InferredMapping, id_candidate: FieldCandidate, labels_by_id: dict[str, Any]
) -> FieldCandidate:
    """Map the prediction and any probabilities, and return the candidate from which the prediction is read.

    If the names are ambiguous, the prediction is the candidate that best matches `labels_by_id`.
    """
    current = mapping.get_mapped_candidate("prediction")
    probabilities = _infer_probabilities(mapping, current, labels_by_id)
    if current and ("prediction" in mapping.mapping_keys or current.is_outcome):
        return mapping.assign_field("prediction", current)
    inline_labels = find_inline_labels(mapping)
    options = [candidate for candidate in mapping.get_body_scalars() if candidate not in inline_labels]
    strong_matches = find_best_matches("prediction", options, STRONG_MATCH)
    if probabilities and not strong_matches:
        if current:
            mapping.mapping_keys["prediction"] = False
        return probabilities
    matches = strong_matches or [
        candidate
        for candidate in options
        if candidate.normalized_name == "label" or score_name_match("prediction", candidate)
    ]
    skill_scores = {candidate: _compute_skill_score(candidate, id_candidate, labels_by_id) for candidate in options}
    best_score, second_score, *_ = [*sorted(skill_scores.values(), reverse=True), 0.0, 0.0]
    if len(matches) == 1 and (strong_matches or skill_scores[matches[0]] >= best_score):
        return mapping.assign_field("prediction", matches[0])
    if best_score > max(_MIN_SKILL_SCORE, second_score + _MIN_SKILL_MARGIN):
        return mapping.assign_field("prediction", max(options, key=skill_scores.__getitem__))
    ranked_options = sorted(options, key=lambda candidate: (candidate not in matches, -skill_scores[candidate]))
    return mapping.choose_candidate("prediction", ranked_options, is_certain=len(ranked_options) == 1)


def _infer_probabilities(
    mapping: InferredMapping, prediction: FieldCandidate | None, labels_by_id: dict[str, Any]
) -> FieldCandidate | None:
    """Map `probabilities` to a vector, to one field for each class, or to a single score."""
    current = mapping.get_mapped_candidate("probabilities")
    if "probabilities" in mapping.mapping_keys or (prediction and prediction.is_probability_vector):
        return current
    vectors = [
        candidate
        for candidate in mapping.get_unused_candidates()
        if candidate.is_probability_vector and not score_name_match("attributions", candidate)
    ]
    if vectors:
        best_vector = current or (find_best_matches("probabilities", vectors) or vectors)[0]
        return mapping.assign_field("probabilities", best_vector)
    scores = [candidate for candidate in mapping.get_scalar_candidates() if candidate.is_unit_interval]
    scores_by_class = {
        str(score.steps[-1]).partition("_")[2]: score
        for score in scores
        if score.name_tokens[:1] in _PROBABILITY_PREFIXES
    }
    scores_by_class = _select_class_scores(mapping, scores_by_class, labels_by_id)
    if len(scores_by_class) > 1 and "" not in scores_by_class:
        mapping.mapping_keys["probabilities"] = {name: score.path_text for name, score in scores_by_class.items()}
        for score in scores_by_class.values():
            mapping.reserve_candidate(score)
        return next(iter(scores_by_class.values()))
    return infer_optional_field(mapping, "probabilities", scores)


def _select_class_scores(
    mapping: InferredMapping, scores_by_class: dict[str, FieldCandidate], labels_by_id: dict[str, Any]
) -> dict[str, FieldCandidate]:
    """Keep the scores if they sum to 1, and otherwise those whose class occurs. `p_value` names no class."""
    columns = [Column.from_values(score.record_values).numbers for score in scores_by_class.values()]
    if len(columns) < 2 or (np.abs(np.sum(columns, axis=0) - 1) <= PROBABILITY_SUM_TOLERANCE).mean() > 0.5:
        return scores_by_class
    outcomes = find_best_matches("prediction", mapping.get_scalar_candidates()) + find_label_matches(mapping)
    values = [*labels_by_id.values(), *[value for candidate in outcomes for value in candidate.row_values]]
    classes = {name.casefold() for name in Column.from_outcomes(values).list_classes()}
    return {name: score for name, score in scores_by_class.items() if (to_class_name(name) or "").casefold() in classes}


def _compute_skill_score(
    candidate: FieldCandidate, id_candidate: FieldCandidate, labels_by_id: dict[str, Any]
) -> float:
    """Return 1 - error / (the error of a constant prediction), clipped to [0, 1].

    It uses the error and not the correlation, because a feature may correlate with the label in other units.
    """
    values_by_id = index_values_by_id(id_candidate, candidate)
    pairs = [(value, labels_by_id[row_id]) for row_id, value in values_by_id.items() if row_id in labels_by_id]
    if len(pairs) < _MIN_LABELED_ROW_COUNT:
        return 0.0
    values = np.array([to_number(value) for value, _ in pairs])
    labels = np.array([to_number(label) for _, label in pairs])
    if np.isnan(labels).any():
        classes = [to_class_name(label) for _, label in pairs]
        error = np.mean([to_class_name(value) != to_class_name(label) for value, label in pairs])
        baseline_error = 1 - max(map(classes.count, set(classes))) / len(classes)
    else:
        error = np.abs(np.nan_to_num(values) - labels).mean()
        baseline_error = np.abs(labels - labels.mean()).mean()
    return float(max(1 - error / baseline_error, 0)) if baseline_error else 0.0
