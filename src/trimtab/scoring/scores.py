"""A binary classifier's score as the prediction: convert it to a class and two probabilities."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from trimtab.columnar.column import Column
from trimtab.columnar.table import Array
from trimtab.columnar.values import to_class_name, to_number
from trimtab.estimators.packed_features import Features
from trimtab.protocol.blocks import Predictions
from trimtab.protocol.policy import ScoreRule
from trimtab.scoring.prediction_sets.base import RowResult, RowSetPredictor

DEFAULT_DECISION_THRESHOLD = 0.5
DEFAULT_SCORE_CLASSES = ("0", "1")
_ROUNDING_TOLERANCE = 1e-6  # A float32 sum of probabilities can exceed 1.


def get_valid_scores(numbers: Array) -> Array:
    """Return `numbers` with NaN in place of each that is not from 0 to 1."""
    is_valid = (numbers >= -_ROUNDING_TOLERANCE) & (numbers <= 1 + _ROUNDING_TOLERANCE)
    return np.where(is_valid, numbers.clip(0, 1), np.nan)


def classify_scores(rule: ScoreRule, scores: Array) -> Column:
    """Return the predicted class of each of the valid `scores`."""
    return Column.from_outcomes([*rule.classes, None])[np.where(np.isnan(scores), 2, scores >= rule.threshold)]


def convert_scores(predictions: Predictions, rule: ScoreRule | None) -> Predictions:
    """Return `predictions` with a class and two probabilities in place of each score.

    A row that has a class and its probabilities keeps them. Any other prediction becomes missing.
    """
    if rule is None:
        return predictions
    scores = get_valid_scores(predictions.prediction.numbers)
    prediction, probabilities = classify_scores(rule, scores), [1 - scores, scores]
    if predictions.probabilities:
        missing = Column.create_empty(len(predictions))
        logged = [predictions.probabilities.get(name, missing).numbers for name in rule.classes]
        is_class = predictions.prediction.to_classes().map_categories(rule.classes.__contains__, 0) > 0
        is_kept, row_indices = is_class & ~np.isnan(logged).all(axis=0), np.arange(len(predictions))
        prediction = Column.concat([prediction, predictions.prediction])[row_indices + is_kept * len(predictions)]
        probabilities = list(np.where(is_kept, logged, probabilities))
    columns = dict(zip(rule.classes, map(Column, probabilities), strict=True))
    return replace(predictions, prediction=prediction, probabilities=columns)


def compile_score_predictor(rule: ScoreRule | None, predict_set: RowSetPredictor) -> RowSetPredictor:
    """Return `predict_set`, preceded by the one-row form of `convert_scores`."""
    if rule is None:
        return predict_set
    (first_class, second_class), threshold = rule.classes, rule.threshold

    def predict_from_score(
        features: Features,
        score: Any,
        probabilities: dict[Any, Any] | None,
        reported_uncertainty: float,
        time: float,
    ) -> RowResult | None:
        if probabilities and to_class_name(score) in rule.classes:
            named = {to_class_name(key): to_number(value) for key, value in probabilities.items()}
            if logged := {name: named[name] for name in rule.classes if name in named and named[name] == named[name]}:
                return predict_set(features, score, logged, reported_uncertainty, time)
        if type(score) is not float or not 0.0 <= score <= 1.0:
            score = to_number(score)
            if not -_ROUNDING_TOLERANCE <= score <= 1 + _ROUNDING_TOLERANCE:
                return None
            score = min(max(score, 0.0), 1.0)
        predicted_class = second_class if score >= threshold else first_class
        probabilities = {first_class: 1.0 - score, second_class: score}
        return predict_set(features, predicted_class, probabilities, reported_uncertainty, time)

    return predict_from_score
