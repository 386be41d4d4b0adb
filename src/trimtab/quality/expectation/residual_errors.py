"""Expected errors of numeric predictions: residuals in units of the error that is typical for their inputs."""

from typing import Self

import msgspec
import numpy as np

from trimtab.calibration.context import ModelContext
from trimtab.calibration.fitting.forest import ForestCandidate
from trimtab.calibration.fitting.inputs import fit_input_encoder
from trimtab.calibration.fitting.training_set import TrainingSet
from trimtab.columnar.table import Array
from trimtab.estimators.centroids import Centroids
from trimtab.estimators.estimator import Estimator
from trimtab.quality.expectation.events import Event, EventCounts
from trimtab.streams.rows import Rows

_EVENTS = [
    Event("large errors", "mae", 2.0),
    Event("predictions that are much too low", "bias", 3.0),
    Event("predictions that are much too high", "bias", 3.0),
    Event("extreme errors", "rmse", 8.0),
]
# If many residuals are equal, the share beyond a percentile can be 0.
_MIN_PROBABILITIES = np.array([0.025, 0.025, 0.025, 0.002])
_ERROR_UNIT_FRACTION = 0.01  # Of the median nonzero error. The scale does not distinguish errors below this.


class ResidualErrorModel(msgspec.Struct, frozen=True, kw_only=True, tag="residuals"):
    """Trees predict log(1 + error / `error_unit`), so small and large items are fitted equally well."""

    estimator: Estimator
    error_unit: float
    thresholds: tuple[float, float, float, float]  # Of the scaled residual, one for each event.
    probabilities: list[float]

    @classmethod
    def fit_reference(cls, context: ModelContext, rows: Rows) -> tuple[Self, EventCounts]:
        residuals = context.compute_residuals(rows)
        errors = np.abs(residuals)
        error_unit = _ERROR_UNIT_FRACTION * float(np.median(errors[errors > 0])) if errors.any() else 1e-9
        encoder = fit_input_encoder(context.schema, rows, rows, residuals, 0.0)
        # The trees do not read the distance, so there are no centroids to measure it from.
        estimator = Estimator(
            format=1,
            task=context.task_name,
            inputs=encoder,
            centroids=Centroids([1.0] * encoder.numeric_width, [], []),
            components=[],
            typical_error=0.0,
            description="",
        )
        training_set = TrainingSet(
            task=context.task,
            vectors=context.schema.build_requests(rows).build_vectors(estimator),
            residuals=np.log1p(errors / error_unit),
            weights=np.ones(len(rows)),
            tail_probability=0.1,
            seed=0,
        )
        fit = ForestCandidate().fit_component(training_set)
        scaled = residuals / np.exp(fit.held_out_errors)
        large, extreme = np.quantile(np.abs(scaled), [0.9, 0.995]).tolist()
        low, high = np.quantile(scaled, [0.1, 0.9]).tolist()
        thresholds = large, high, low, 2 * extreme
        model = cls(
            estimator=msgspec.structs.replace(estimator, components=[(1.0, fit.component)]),
            error_unit=error_unit,
            thresholds=thresholds,
            probabilities=np.maximum(_find_events(scaled, thresholds).mean(axis=1), _MIN_PROBABILITIES).tolist(),
        )
        return model, model._count_scaled_residuals(scaled, training_set.weights)

    def count_events(self, context: ModelContext, rows: Rows, weights: Array) -> EventCounts:
        vectors = context.schema.build_requests(rows).build_vectors(self.estimator)
        log_scales = self.estimator.estimate_errors(vectors).expected_error
        return self._count_scaled_residuals(context.compute_residuals(rows) / np.exp(log_scales), weights)

    def _count_scaled_residuals(self, scaled: Array, weights: Array) -> EventCounts:
        has_event = _find_events(scaled, self.thresholds)
        return EventCounts(
            events=_EVENTS,
            observed=has_event @ weights,
            expected=np.array(self.probabilities) * weights.sum(),
            is_primary_event=has_event[0],
            primary_probabilities=np.full(len(scaled), self.probabilities[0]),
        )


def _find_events(scaled: Array, thresholds: tuple[float, float, float, float]) -> Array:
    """Return a boolean matrix of events by rows."""
    large, high, low, extreme = thresholds
    return np.array([np.abs(scaled) > large, scaled > high, scaled < low, np.abs(scaled) > extreme])
