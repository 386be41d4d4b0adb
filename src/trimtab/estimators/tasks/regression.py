"""Models that predict a number."""

from collections.abc import Mapping
from math import inf
from typing import override

import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.outcomes import get_numeric_outcomes
from trimtab.columnar.table import Array
from trimtab.estimators.tasks.base import PredictionSetKind, Task

_DEFAULT_TOLERANCE_QUANTILE = 0.9
_LOG_ERROR_WEIGHT = 0.5
_ERROR_FLOOR_SHARE = 0.1  # Of the lower quartile of the nonzero errors. The logarithm barely separates smaller ones.


class Regression(Task):
    """A residual is the label minus the prediction, in the label's unit."""

    name = "regression"
    prediction_set = PredictionSetKind.INTERVAL
    has_classes = False
    max_error = inf
    error_description = "the expected absolute error"

    @override
    def get_scorable_mask(self, predictions: Column) -> Array:
        return ~np.isnan(predictions.numbers)

    @override
    def encode_predictions(self, predictions: Column, class_encodings: Mapping[str, float]) -> Array:
        return predictions.numbers

    @override
    def filter_outcomes(self, outcomes: Array) -> Array:
        return get_numeric_outcomes(outcomes)

    @override
    def compute_residuals(self, labels: Array, answers: Array) -> Array:
        return get_numeric_outcomes(labels) - get_numeric_outcomes(answers)

    @override
    def resolve_tolerance(self, reference_errors: Array, configured_tolerance: float | None) -> float:
        if configured_tolerance is not None:
            return configured_tolerance
        return float(np.quantile(reference_errors, _DEFAULT_TOLERANCE_QUANTILE))

    @override
    def build_split_targets(self, residuals: Array, typical_error: float) -> Array:
        """The winsorized residual and its magnitude, so that splits separate rows by both bias and spread.

        The third is the magnitude's logarithm, so that splits also separate small errors from much smaller ones.
        """
        winsorized = residuals.clip(*np.quantile(residuals, [0.01, 0.99])) / typical_error
        errors = np.abs(winsorized)
        error_floor = _ERROR_FLOOR_SHARE * (np.quantile(errors[errors > 0], 0.25) if errors.any() else 1)
        return np.column_stack([winsorized, errors, _LOG_ERROR_WEIGHT * np.log(errors + error_floor)])

    @override
    def compute_loss(self, estimates: Array, residuals: Array, weights: Array, tail_probability: float) -> float:
        """The pinball loss of the two quantiles."""
        differences = residuals[:, None] - estimates[:, 1:]
        levels = np.array([tail_probability, 1 - tail_probability])
        return float(weights @ np.maximum(levels * differences, (levels - 1) * differences).sum(axis=1))
