"""The fitted part of a policy. It estimates a prediction's error, and its input's distance from covered inputs."""

from collections.abc import Mapping
from typing import Literal

import msgspec
import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.table import Array, Table
from trimtab.estimators.centroids import Centroids
from trimtab.estimators.curve import Curve
from trimtab.estimators.forest import Forest
from trimtab.estimators.inputs import (
    DISTANCE_INDEX,
    MODEL_UNCERTAINTY_INDEX,
    PREDICTION_INDEX,
    REPORTED_UNCERTAINTY_INDEX,
    InputEncoder,
)
from trimtab.estimators.neighbors import Neighbors
from trimtab.estimators.tasks import TASKS, TaskName
from trimtab.estimators.weekly_profile import WeeklyProfile

type Component = Forest | Curve | Neighbors  # Every subclass of BaseComponent. msgspec selects one by its tag.

NOVEL_CATEGORY_DISTANCE = 2.0  # The minimum distance of a row that InputEncoder marks as novel. Above 1 is uncovered.


class Estimates(Table):
    """An estimator's output for each row."""

    expected_error: Array  # See `Task.error_description`.
    residual_low: Array  # The residual's low and high quantiles, before conformal calibration.
    residual_high: Array
    distance: Array  # In radii of the nearest centroid.


class Estimator(msgspec.Struct, frozen=True):
    """An input encoder, the centroids of the covered inputs, and a weighted mean of components."""

    format: Literal[1]
    task: TaskName
    inputs: InputEncoder
    centroids: Centroids
    # Pairs of weight and component. If there are none, only the distance is estimated.
    components: list[tuple[float, Component]] = msgspec.field(name="parts")
    typical_error: float  # Added to the uncertainty for each unit of distance above 1.
    description: str = msgspec.field(name="why")  # Which components were selected, and why.
    # Unset if the errors do not depend on the time. See `Policy.hide_rules` for a guard of an earlier release.
    weekly_profile: WeeklyProfile | msgspec.UnsetType = msgspec.UNSET

    def build_vectors(
        self, features: Mapping[str, Column], prediction: Column, model_uncertainty: Array, reported_uncertainty: Array
    ) -> Array:
        """Return each row's complete input vector, as `trimtab.estimators.inputs` lays it out."""
        vectors, is_novel = self.inputs.encode_block(features, len(prediction))
        vectors[:, PREDICTION_INDEX] = TASKS[self.task].encode_predictions(prediction, self.inputs.class_encodings)
        vectors[:, MODEL_UNCERTAINTY_INDEX] = model_uncertainty
        vectors[:, REPORTED_UNCERTAINTY_INDEX] = reported_uncertainty
        distances = self.centroids.compute_distances(vectors[:, : self.inputs.numeric_width])
        vectors[:, DISTANCE_INDEX] = np.maximum(distances, is_novel * NOVEL_CATEGORY_DISTANCE)
        return vectors

    def estimate_errors(self, vectors: Array, times: Array | None = None) -> Estimates:
        """Return the estimates for the result of `build_vectors`. Without `times`, `weekly_profile` is not applied."""
        weighted_sum = np.zeros((len(vectors), 3))
        for weight, component in self.components:
            weighted_sum += weight * component.predict_block(vectors)
        estimates = Estimates(weighted_sum[:, 0], weighted_sum[:, 1], weighted_sum[:, 2], vectors[:, DISTANCE_INDEX])
        return estimates if times is None else self.apply_weekly_profile(estimates, times)

    def apply_weekly_profile(self, estimates: Estimates, times: Array) -> Estimates:
        """Return `estimates`, adjusted for the hour of each of the Unix `times`."""
        if not self.weekly_profile:
            return estimates
        error_factors, shifts, width_factors = self.weekly_profile.get_adjustments(times)
        widths = estimates.residual_high - estimates.residual_low
        low = estimates.residual_low + widths * (0.5 + shifts - 0.5 * width_factors)
        errors = np.minimum(estimates.expected_error * error_factors, TASKS[self.task].max_error)
        return Estimates(errors, low, low + widths * width_factors, estimates.distance)
