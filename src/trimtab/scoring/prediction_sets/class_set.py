"""Class sets: every class whose probability reaches its floor, which is a conformal quantile."""

from collections.abc import Callable
from functools import lru_cache
from math import inf, nan
from typing import Any, override

import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.table import Array
from trimtab.columnar.values import NULL_TEXTS, to_class_name, to_number
from trimtab.estimators.class_probabilities import CLASS_SET_TOLERANCE, MIN_TOTAL_PROBABILITY, ClassProbabilities
from trimtab.estimators.estimator import Estimates
from trimtab.estimators.packed_features import Features
from trimtab.protocol.policy import PolicyBundle, Rule
from trimtab.protocol.verdict import NO_QUANTILES
from trimtab.scoring.prediction_sets.base import (
    PredictionSets,
    RowEstimator,
    RowResult,
    RowSetPredictor,
    SetPredictor,
    has_adaptive_sets,
)

# (predicted class, the other classes' probabilities, probability of a wrong class) -> the set, predicted class first.
type _ClassSelector = Callable[[str, dict[str, float], float], tuple[str, ...]]

_to_class_name_cached = lru_cache(maxsize=4_096)(to_class_name)


class ClassSetPredictor(SetPredictor):
    """For adaptive sets, the estimator's expected error replaces the model's own probability of a wrong class.

    The classes other than the predicted one keep their relative probabilities. If the rule has `class_floors`, the
    likeliest class is in the set whatever its floor, so no set is empty.
    """

    @override
    def predict_block(
        self,
        bundle: PolicyBundle,
        predictions: Column,
        class_probabilities: ClassProbabilities,
        estimates: Estimates,
        rules: list[Rule],
        rule_indices: Array,
    ) -> PredictionSets:
        if has_adaptive_sets(bundle):
            error_probabilities = estimates.expected_error
        else:
            error_probabilities = np.nan_to_num(class_probabilities.model_uncertainty)
        probabilities = class_probabilities.compute_probabilities(error_probabilities)
        sets = PredictionSets.create_empty(len(predictions))
        is_calibrated = np.array([rule.min_class_probability is not None for rule in rules])[rule_indices]
        sets.has_class_set = is_calibrated & predictions.get_present_mask()
        floors = np.array([_get_floors(rule, probabilities.shape[1]) for rule in rules], float)[rule_indices]
        has_class_floors = np.array([bool(rule.class_floors) for rule in rules])[rule_indices]
        max_floors = np.where(has_class_floors, probabilities.max(axis=1, initial=0), np.inf)
        sets.class_set = probabilities >= np.minimum(floors, max_floors[:, None]) - CLASS_SET_TOLERANCE
        sets.class_set &= sets.has_class_set[:, None]
        return sets

    @override
    def compile_row_predictor(self, bundle: PolicyBundle, rule: Rule, estimate_row: RowEstimator) -> RowSetPredictor:
        is_adaptive, class_encodings = has_adaptive_sets(bundle), bundle.estimator.inputs.class_encodings
        missing_probabilities = dict.fromkeys(bundle.policy.classes, nan)
        select_classes = _compile_class_selector(rule, bundle.policy.classes)

        def predict_class_set(
            features: Features,
            prediction: Any,
            probabilities: dict[Any, Any] | None,
            reported_uncertainty: float,
            time: float,
        ) -> RowResult | None:
            predicted_class: str | None
            if type(prediction) is str:
                predicted_class = (
                    prediction if prediction in missing_probabilities else _to_class_name_cached(prediction)
                )
            else:
                predicted_class = (_to_class_name_cached if type(prediction) is int else to_class_name)(prediction)
            if predicted_class is None or (
                predicted_class not in missing_probabilities and predicted_class.casefold() in NULL_TEXTS
            ):
                return None
            model_uncertainty, other_probabilities = _complete_probabilities(
                predicted_class, probabilities, missing_probabilities
            )
            error, _, _, distance = estimate_row(
                features, class_encodings.get(predicted_class, nan), model_uncertainty, reported_uncertainty, time
            )
            classes = None
            if select_classes is not None:
                error_probability = error if is_adaptive else model_uncertainty
                if not is_adaptive and error_probability != error_probability:
                    error_probability = 0.0
                classes = select_classes(predicted_class, other_probabilities, error_probability)
            return error, distance, model_uncertainty, nan, None, None, predicted_class, classes, NO_QUANTILES

        return predict_class_set


def _complete_probabilities(
    predicted_class: str, probabilities: dict[Any, Any] | None, missing_probabilities: dict[str, float]
) -> tuple[float, dict[str, float]]:
    """Return the model uncertainty and the other classes' probabilities, as `build_class_probabilities` does.

    `missing_probabilities` maps each of the policy's classes to NaN.
    """
    if probabilities and probabilities.keys() == missing_probabilities.keys() and predicted_class in probabilities:
        for value in probabilities.values():
            if type(value) is not float or not 0.0 <= value <= 1.0:
                break
        else:  # The common case: nothing to convert or to impute.
            completed = missing_probabilities | probabilities
            return 1.0 - completed.pop(predicted_class), completed
    completed, valid_probabilities = missing_probabilities.copy(), {}
    completed[predicted_class] = nan
    for key, value in probabilities.items() if probabilities else ():
        if type(value) is not float or not 0.0 <= value <= 1.0:
            value = to_number(value)
            value = 0.0 if value < 0.0 else 1.0 if value > 1.0 else value  # Faster than `min` and `max`.
        if value == value and (name := key if key in missing_probabilities else _to_class_name_cached(key)) is not None:
            completed[name] = valid_probabilities[name] = value
    if missing_count := len(completed) - len(valid_probabilities):
        remainder = 1.0 - sum(valid_probabilities.values())
        imputed_probability = remainder / missing_count if remainder > 0.0 else 0.0
        completed = dict.fromkeys(completed, imputed_probability)
        completed.update(valid_probabilities)
    confidence = completed.pop(predicted_class)
    return (1.0 - confidence if valid_probabilities else nan), completed


def _get_floors(rule: Rule, class_count: int) -> list[float]:
    """Return a floor for each of `class_count` classes. A class that is newer than the rule gets the pooled floor."""
    pooled_floor = inf if rule.min_class_probability is None else rule.min_class_probability
    return [*rule.class_floors, *[pooled_floor] * (class_count - len(rule.class_floors))][:class_count]


def _compile_class_selector(rule: Rule, classes: list[str]) -> _ClassSelector | None:
    """Return None if `rule` has no calibrated sets."""
    if rule.min_class_probability is None:
        return None
    pooled_cutoff, holds_likeliest = rule.min_class_probability - CLASS_SET_TOLERANCE, bool(rule.class_floors)
    floors = _get_floors(rule, len(classes))
    cutoffs = {name: floor - CLASS_SET_TOLERANCE for name, floor in zip(classes, floors, strict=True)}
    # Below this probability of a wrong class, no class but the predicted one reaches its floor or is the likeliest.
    min_contested_error = min(pooled_cutoff, *cutoffs.values(), 0.5 - CLASS_SET_TOLERANCE)

    def select_classes(
        predicted_class: str, other_probabilities: dict[str, float], error_probability: float
    ) -> tuple[str, ...]:
        confidence = 1.0 - error_probability
        if error_probability < min_contested_error:
            return (predicted_class,) if holds_likeliest or confidence >= pooled_cutoff else ()
        if (total := sum(other_probabilities.values())) < MIN_TOTAL_PROBABILITY:
            other_probabilities, total = dict.fromkeys(other_probabilities, 1.0), len(other_probabilities) or 1.0
        scale, likeliest_cutoff = error_probability / total, inf
        if holds_likeliest:
            likeliest_cutoff = confidence
            if error_probability > 0.5 and other_probabilities:
                likeliest_cutoff = max(confidence, max(other_probabilities.values()) * scale)
            likeliest_cutoff -= CLASS_SET_TOLERANCE
        is_selected = confidence >= likeliest_cutoff or confidence >= cutoffs.get(predicted_class, pooled_cutoff)
        selected = [predicted_class] if is_selected else []
        min_cutoff = likeliest_cutoff if likeliest_cutoff < min_contested_error else min_contested_error
        for name, probability in other_probabilities.items():
            if (calibrated := probability * scale) >= min_cutoff and (
                calibrated >= likeliest_cutoff or calibrated >= cutoffs.get(name, pooled_cutoff)
            ):
                selected.append(name)
        return tuple(selected)

    return select_classes
