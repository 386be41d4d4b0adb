"""Models that predict a class."""

from collections.abc import Mapping
from typing import override

import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.table import Array
from trimtab.estimators.tasks.base import PredictionSetKind, Task


class Classification(Task):
    """A residual is 1 for a wrong class and 0 for the right one."""

    name = "classification"
    prediction_set = PredictionSetKind.CLASS_SET
    has_classes = True
    max_error = 1.0
    error_description = "the probability that the class is wrong"

    @override
    def get_scorable_mask(self, predictions: Column) -> Array:
        return predictions.get_present_mask()

    @override
    def encode_predictions(self, predictions: Column, class_encodings: Mapping[str, float]) -> Array:
        return predictions.to_classes().map_categories(lambda name: class_encodings.get(name, np.nan))

    @override
    def filter_outcomes(self, outcomes: Array) -> Array:
        return outcomes

    @override
    def compute_residuals(self, labels: Array, answers: Array) -> Array:
        return np.where(np.isnan(labels) | np.isnan(answers), np.nan, labels != answers)

    @override
    def resolve_tolerance(self, reference_errors: Array, configured_tolerance: float | None) -> float:
        return 0.0

    @override
    def build_split_targets(self, residuals: Array, typical_error: float) -> Array:
        return residuals

    @override
    def compute_loss(self, estimates: Array, residuals: Array, weights: Array, tail_probability: float) -> float:
        """The Brier score."""
        return float(weights @ (estimates[:, 0] - residuals) ** 2)
