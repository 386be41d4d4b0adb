"""The interface between the two evaluators and a kind of prediction set."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self, override

import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.table import Array, Table
from trimtab.estimators.class_probabilities import ClassProbabilities
from trimtab.estimators.estimator import Estimates
from trimtab.estimators.packed_features import Features
from trimtab.protocol.policy import PolicyBundle, Rule
from trimtab.protocol.verdict import Quantiles

# These types are plain tuples because they are built for every request.
# (features, encoded prediction, model uncertainty, reported uncertainty, Unix time) -> the fields of Estimates.
type RowEstimator = Callable[[Features, float, float, float, float], tuple[float, float, float, float]]
# (expected error, distance, model uncertainty, numeric prediction, lower, upper, predicted class, class set,
# quantiles). An entry that does not apply or is not calibrated is None, empty or NaN, as its type allows.
type RowResult = tuple[
    float, float, float, float, float | None, float | None, str | None, tuple[str, ...] | None, Quantiles
]
# (features, prediction, probabilities, reported uncertainty, Unix time) -> the result, or None for an invalid
# prediction.
type RowSetPredictor = Callable[[Features, Any, dict[Any, Any] | None, float, float], RowResult | None]


class PredictionSets(Table):
    """Each row's interval or class set."""

    lower: Array  # NaN where the row has no interval.
    upper: Array
    class_set: Array  # Booleans, rows by classes.
    has_class_set: Array  # Distinguishes an empty class set from none.
    quantiles: dict[float, Column]  # By level. NaN where the row's rule lacks the level.

    @classmethod
    @override
    def create_empty(cls, row_count: int) -> Self:
        lower, upper = np.full((2, row_count), np.nan)
        return cls(lower, upper, np.zeros((row_count, 0), bool), np.zeros(row_count, bool), {})


class SetPredictor(ABC):
    """Computes one kind of prediction set. The two methods must agree up to rounding. Instances are stateless."""

    @abstractmethod
    def predict_block(
        self,
        bundle: PolicyBundle,
        predictions: Column,
        class_probabilities: ClassProbabilities,
        estimates: Estimates,
        rules: list[Rule],
        rule_indices: Array,
    ) -> PredictionSets:
        """Return the set of each row `i` under the rule `rules[rule_indices[i]]`."""

    @abstractmethod
    def compile_row_predictor(self, bundle: PolicyBundle, rule: Rule, estimate_row: RowEstimator) -> RowSetPredictor:
        """Return a function that coerces one prediction, calls `estimate_row`, and computes the set under `rule`."""


def has_adaptive_sets(bundle: PolicyBundle) -> bool:
    """Return whether sets are computed from the estimator's output. Otherwise they use only the model's output."""
    return bundle.policy.is_adaptive and bool(bundle.estimator.components)
