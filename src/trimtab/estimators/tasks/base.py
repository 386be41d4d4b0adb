"""The interface behind which everything that depends on a model's task is kept."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import StrEnum
from typing import Literal

from trimtab.columnar.column import Column
from trimtab.columnar.table import Array

TaskName = Literal["regression", "classification"]  # The keys of TASKS, for msgspec and type checkers.


class PredictionSetKind(StrEnum):
    """The form of a conformal prediction set. The value is its name in messages."""

    INTERVAL = "interval"
    CLASS_SET = "class set"

    @property
    def tail_count(self) -> int:
        """The number of sides on which a label can fall outside the set."""
        return 2 if self is PredictionSetKind.INTERVAL else 1


class Task(ABC):
    """A kind of model output. Instances are stateless.

    `outcomes`, `labels` and `answers` are encoded as `trimtab.columnar.outcomes` describes.

    `prediction_set` selects the code in `trimtab.scoring.prediction_sets`. For speed, that code inlines the one-row
    form of `get_scorable_mask` and `encode_predictions`, so tasks with the same `prediction_set` must agree on both.
    """

    name: TaskName
    prediction_set: PredictionSetKind
    has_classes: bool  # True if outcomes are classes, which may have probabilities. Otherwise they have a tolerance.
    max_error: float  # The upper bound of an absolute residual.
    error_description: str  # What the expected error of a prediction is, for messages.

    @abstractmethod
    def get_scorable_mask(self, predictions: Column) -> Array:
        """Return, for each row, whether its prediction is a valid value for this task."""

    @abstractmethod
    def encode_predictions(self, predictions: Column, class_encodings: Mapping[str, float]) -> Array:
        """Return each prediction as the number that estimators read, or NaN."""

    @abstractmethod
    def filter_outcomes(self, outcomes: Array) -> Array:
        """Return `outcomes` with NaN in place of each value that is not valid for this task."""

    @abstractmethod
    def compute_residuals(self, labels: Array, answers: Array) -> Array:
        """Return the signed error of each answer, or NaN where the label or the answer is not valid."""

    @abstractmethod
    def resolve_tolerance(self, reference_errors: Array, configured_tolerance: float | None) -> float:
        """Return the largest absolute residual that does not count as a bad prediction."""

    @abstractmethod
    def build_split_targets(self, residuals: Array, typical_error: float) -> Array:
        """Return the targets on which an error estimator's trees choose their splits, one row for each residual."""

    @abstractmethod
    def compute_loss(self, estimates: Array, residuals: Array, weights: Array, tail_probability: float) -> float:
        """Return an error estimator's weighted loss, summed over rows.

        `estimates` has three columns: the expected error, and the residual's quantiles at `tail_probability` and at
        1 - `tail_probability`.
        """
