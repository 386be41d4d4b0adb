"""Intervals and quantiles, by conformalized quantile regression with a margin for each tail and each level."""

from math import inf, nan
from typing import Any, override

import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.table import Array
from trimtab.columnar.values import MAX_MAGNITUDE, to_number
from trimtab.estimators.class_probabilities import ClassProbabilities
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

_MIN_PREDICTION = -MAX_MAGNITUDE


class IntervalPredictor(SetPredictor):
    """Adds the estimated residual quantiles to the prediction, and extends each side by the rule's margin.

    A negative margin can make the bounds cross. They are then swapped. Quantiles cannot cross, because their margins
    ascend. Quantiles are clipped here, and bounds by the evaluators, after they have measured the width.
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
        margins = np.array([(rule.lower_margin, rule.upper_margin) for rule in rules], float)  # None becomes NaN.
        lower_margins, upper_margins = margins[rule_indices].T
        if has_adaptive_sets(bundle):
            low, high = estimates.residual_low, estimates.residual_high
            margin_unit = high - low
        else:
            low, high, margin_unit = 0, 0, 1
        lower = predictions.numbers + (low - lower_margins * margin_unit)
        upper = predictions.numbers + (high + upper_margins * margin_unit)
        sets = PredictionSets.create_empty(len(predictions))
        sets.lower, sets.upper = np.minimum(lower, upper), np.maximum(lower, upper)
        margins_by_rule = [dict(rule.quantile_margins) for rule in rules]
        for level in sorted(set().union(*margins_by_rule)):
            level_margins = np.array([by_level.get(level, nan) for by_level in margins_by_rule])[rule_indices]
            values = predictions.numbers + (high + level_margins * np.abs(margin_unit))
            sets.quantiles[level] = Column(np.maximum(values, _get_min_quantile(bundle)))
        return sets

    @override
    def compile_row_predictor(self, bundle: PolicyBundle, rule: Rule, estimate_row: RowEstimator) -> RowSetPredictor:
        is_adaptive, lower_margin, upper_margin = has_adaptive_sets(bundle), rule.lower_margin, rule.upper_margin
        quantile_margins, min_quantile = rule.quantile_margins, _get_min_quantile(bundle)

        def predict_interval(
            features: Features, prediction: Any, _: object, reported_uncertainty: float, time: float
        ) -> RowResult | None:
            if type(prediction) is not float or not _MIN_PREDICTION < prediction < MAX_MAGNITUDE:
                prediction = to_number(prediction)
                if prediction != prediction:
                    return None
            error, low, high, distance = estimate_row(features, prediction, nan, reported_uncertainty, time)
            if lower_margin is None or upper_margin is None:
                return error, distance, nan, prediction, None, None, None, None, NO_QUANTILES
            if is_adaptive:
                margin_unit = high - low
            else:
                low, high, margin_unit = 0, 0, 1
            lower = prediction + (low - lower_margin * margin_unit)
            upper = prediction + (high + upper_margin * margin_unit)
            if lower > upper:
                lower, upper = upper, lower
            if not quantile_margins:
                return error, distance, nan, prediction, lower, upper, None, None, NO_QUANTILES
            margin_unit, quantiles = abs(margin_unit), {}
            for level, margin in quantile_margins:
                value = prediction + (high + margin * margin_unit)
                quantiles[level] = min_quantile if value < min_quantile else value
            return error, distance, nan, prediction, lower, upper, None, None, frozendict(quantiles)

        return predict_interval


def _get_min_quantile(bundle: PolicyBundle) -> float:
    return 0.0 if bundle.policy.is_non_negative else -inf
