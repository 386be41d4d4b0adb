"""The interface that each error estimator's fitter implements."""

from abc import ABC, abstractmethod

import msgspec

from trimtab.calibration.fitting.training_set import TrainingSet
from trimtab.columnar.table import Array
from trimtab.estimators.estimator import Component


class FitResult(msgspec.Struct, frozen=True):
    component: Component
    held_out_errors: Array  # The expected error of each training row, as if fitted without it. NaN if not computed.


class Candidate(ABC):
    """One method of estimating a prediction's error. Instances are stateless."""

    required_inputs = ""  # What `is_applicable` looks for. It completes the message "the predictions have no ...".

    @abstractmethod
    def fit_component(self, training_set: TrainingSet) -> FitResult:
        """Fit the component that guards evaluate. All randomness must derive from `training_set.seed`."""

    @abstractmethod
    def estimate_latency(self, input_count: int, max_row_count: int) -> float:
        """Return the microseconds to score one request, for a training set of up to `max_row_count` rows.

        This is a cost model and not a measurement, so that a replay is deterministic.
        """

    def is_applicable(self, training_set: TrainingSet) -> bool:
        """Whether `training_set` has the inputs that this method reads."""
        return True
