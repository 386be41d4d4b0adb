"""Fit the estimator that the settings name: its input encoder, its centroids and its components."""

import msgspec
import numpy as np
from msgspec.structs import replace

from trimtab.calibration.context import ModelContext
from trimtab.calibration.fitting.centroids import fit_centroids
from trimtab.calibration.fitting.forest import ForestCandidate
from trimtab.calibration.fitting.forest_fitter import ForestFitter
from trimtab.calibration.fitting.inputs import fit_input_encoder
from trimtab.calibration.fitting.registry import CANDIDATES
from trimtab.calibration.fitting.selection import Ensemble, ModelSelection, list_ensembles_within_budget
from trimtab.calibration.fitting.training_set import TrainingSet, clip_outliers
from trimtab.calibration.fitting.weightings import DEFAULT_WEIGHTING
from trimtab.calibration.hourly_errors import HourlyErrors
from trimtab.calibration.long_term_sample import LongTermSample
from trimtab.columnar.table import Array
from trimtab.estimators.centroids import Centroids
from trimtab.estimators.estimator import Component, Estimator
from trimtab.estimators.forest import Forest
from trimtab.settings import parse_duration
from trimtab.streams.rows import Rows

MIN_LABEL_COUNT = 100
DISTANCE_ONLY_ESTIMATORS = ("euclidean", "mahalanobis")  # They have no components: the distance is the score.
_MIN_TAIL_PROBABILITY = 0.025  # A leaf has too few rows for a more extreme quantile.
_UNFITTED_DESCRIPTION = (
    f"not fitted yet: it needs {MIN_LABEL_COUNT} labels. Until then, the score is the model's own uncertainty, "
    "or else the distance from known inputs"
)


class EstimatorFitter(msgspec.Struct):
    """Fits one model version's estimators, and keeps the older rows and the held-out evidence that they use."""

    selection: ModelSelection = msgspec.field(default_factory=ModelSelection)
    candidate_components: dict[str, Component] = {}  # From the last fit, served or not.
    ensembles: list[Ensemble] = []  # Those among which the last fit selected.
    fit_count: int = 0  # It also seeds each fit.
    long_term: LongTermSample = msgspec.field(default_factory=LongTermSample)
    hourly_errors: HourlyErrors = msgspec.field(default_factory=HourlyErrors)
    forest_fitter: ForestFitter = msgspec.field(default_factory=ForestFitter)

    def evaluate_estimator(
        self, context: ModelContext, estimator: Estimator, held_out_rows: Rows, weights: Array
    ) -> None:
        """Record how the last fit's result, `estimator`, and its alternatives do on rows that it did not use."""
        if not len(held_out_rows):
            return
        held_out = self._build_training_set(context, estimator, held_out_rows, weights)
        self.forest_fitter.evaluate_weightings(held_out)
        if context.settings.adapt:
            unadjusted, profile = estimator.estimate_errors(held_out.vectors), estimator.weekly_profile or None
            self.hourly_errors.add_rows(held_out_rows.time, held_out.residuals, unadjusted, profile)
        if len(self.ensembles) > 1:
            estimates = {
                name: component.predict_block(held_out.vectors) for name, component in self.candidate_components.items()
            }
            self.selection.update_losses(estimates, self.ensembles, held_out)

    def clear_history(self) -> None:
        """Discard what was learned from the rows before the current calibration set."""
        self.long_term, self.hourly_errors, self.forest_fitter = LongTermSample(), HourlyErrors(), ForestFitter()

    def fit_estimator(
        self,
        context: ModelContext,
        labeled_rows: Rows,
        weights: Array,
        trusted_rows: Rows,
        *,
        has_changed: bool = False,
    ) -> tuple[Estimator, Array | None]:
        """Return the estimator, and each labeled row's held-out expected error if the estimator has components.

        `trusted_rows` count as covered without labels. `has_changed` says that the latest errors are much larger than
        the last estimator expected.
        """
        self.fit_count += 1
        estimator = self._fit_covered_region(context, labeled_rows, trusted_rows)
        if context.settings.estimator in DISTANCE_ONLY_ESTIMATORS:
            return replace(estimator, description=f"{context.settings.estimator}: as configured"), None
        if len(labeled_rows) < MIN_LABEL_COUNT:
            return estimator, None
        return self.fit_components(context, estimator, labeled_rows, weights, None, has_changed=has_changed)

    def fit_components(
        self,
        context: ModelContext,
        estimator: Estimator,
        labeled_rows: Rows,
        weights: Array,
        new_count: int | None,
        *,
        has_changed: bool = False,
    ) -> tuple[Estimator, Array]:
        """Return `estimator` with new components, and each labeled row's held-out expected error.

        With `new_count`, the number of labels since `estimator` was fitted, the trees keep their splits.
        """
        recent = self._build_training_set(context, estimator, labeled_rows, weights)
        recent = replace(recent, weights=weights * DEFAULT_WEIGHTING.compute_weights(len(weights), len(weights)))
        served_ensemble, description = self._select_ensemble(context, recent)
        fits = {}
        for name, candidate in CANDIDATES.items():
            if not any(name in ensemble for ensemble in self.ensembles):
                continue
            if isinstance(candidate, ForestCandidate):
                training_set = self._prepend_long_term_rows(context, estimator, replace(recent, weights=weights))
                fits[name] = self.forest_fitter.fit_forest(
                    training_set, len(weights), new_count, has_changed=has_changed
                )
            else:
                fits[name] = candidate.fit_component(recent)
        if not any(isinstance(fit.component, Forest) for fit in fits.values()):
            self.forest_fitter = ForestFitter()
        is_comparing = len(self.ensembles) > 1
        self.candidate_components = {name: fit.component for name, fit in fits.items()} if is_comparing else {}
        estimator = replace(
            estimator,
            components=[(weight, fits[name].component) for name, weight in served_ensemble.items()],
            typical_error=recent.typical_error,
            description=description,
            weekly_profile=(context.settings.adapt and self.hourly_errors.fit_profile()) or msgspec.UNSET,
        )
        weighted_errors = [weight * fits[name].held_out_errors for name, weight in served_ensemble.items()]
        return estimator, np.sum(weighted_errors, axis=0)

    def _prepend_long_term_rows(self, context: ModelContext, estimator: Estimator, recent: TrainingSet) -> TrainingSet:
        if not len(rows := self.long_term.build_rows()):
            return recent
        centroids = replace(estimator.centroids, centers=[], radii=[])  # The trees do not read the distance.
        older = self._build_training_set(context, replace(estimator, centroids=centroids), rows, rows.weight)
        return replace(
            recent,
            vectors=np.concatenate([older.vectors.T, recent.vectors.T], axis=1).T,  # Each input stays contiguous.
            residuals=np.append(older.residuals, recent.residuals),
            weights=np.append(older.weights, recent.weights),
        )

    def _select_ensemble(self, context: ModelContext, training_set: TrainingSet) -> tuple[Ensemble, str]:
        """Set `ensembles` to those that the settings allow, and return the one to serve with its description."""
        configured_name = context.settings.estimator
        latencies = {
            name: candidate.estimate_latency(training_set.vectors.shape[1], context.capacity)
            for name, candidate in CANDIDATES.items()
            if candidate.is_applicable(training_set)
        }
        if configured_name == "auto":
            budget_microseconds = parse_duration(context.settings.latency_budget) * 1e6
            self.ensembles = list_ensembles_within_budget(latencies, budget_microseconds)
            return self.selection.select_ensemble(self.ensembles)
        if configured_name in latencies:
            self.ensembles, description = [{configured_name: 1.0}], f"{configured_name}: as configured"
        else:
            self.ensembles = [{"distance": 1.0}]
            required_inputs = CANDIDATES[configured_name].required_inputs
            description = f"distance: `{configured_name}` is configured, but the predictions have no {required_inputs}"
        return self.ensembles[0], description

    def _build_training_set(
        self, context: ModelContext, estimator: Estimator, rows: Rows, weights: Array
    ) -> TrainingSet:
        return TrainingSet(
            task=context.task,
            vectors=context.schema.build_requests(rows).build_vectors(estimator),
            residuals=clip_outliers(context.compute_residuals(rows)),
            weights=weights.astype(float),
            tail_probability=max((1 - context.settings.coverage) / 2, _MIN_TAIL_PROBABILITY),
            seed=self.fit_count,
            invert_uncertainty=context.settings.invert_uncertainty,
        )

    def _fit_covered_region(self, context: ModelContext, labeled_rows: Rows, trusted_rows: Rows) -> Estimator:
        """Return an estimator without components, which computes only the distance from the covered inputs."""
        settings, covered_rows = context.settings, Rows.concat([trusted_rows, labeled_rows])
        outlier_share = min(settings.target_rejection, 0.1) / 10
        residuals = context.compute_residuals(labeled_rows)
        encoder = fit_input_encoder(context.schema, covered_rows, labeled_rows, residuals, outlier_share)
        vectors, _ = encoder.encode_block(context.schema.decode_features(covered_rows), len(covered_rows))
        centroids, centroid_indices = fit_centroids(
            vectors[:, : encoder.numeric_width],
            whiten=settings.estimator == "mahalanobis",
            outlier_share=outlier_share,
            seed=self.fit_count,
        )
        if settings.estimator in DISTANCE_ONLY_ESTIMATORS and context.baseline and context.max_risk is not None:
            is_bad, labeled_indices = (
                context.baseline.find_bad_rows(labeled_rows),
                centroid_indices[len(trusted_rows) :],
            )
            centroids = _drop_bad_clusters(centroids, labeled_indices, is_bad, context.baseline.alarm_share)
        return Estimator(
            format=1,
            task=context.task_name,
            inputs=encoder,
            centroids=centroids,
            components=[],
            typical_error=0.0,
            description=_UNFITTED_DESCRIPTION,
        )


def _drop_bad_clusters(centroids: Centroids, centroid_indices: Array, is_bad: Array, max_bad_share: float) -> Centroids:
    """Remove each cluster whose bad share is more than two standard errors above `max_bad_share`.

    If the distance is the only score, inputs in a region with bad predictions must have a large distance.
    """
    sizes, bad_counts = (
        np.bincount(centroid_indices + 1, weights, len(centroids.radii) + 1)[1:] for weights in (None, is_bad)
    )
    max_bad_counts = max_bad_share * sizes + 2 * np.sqrt(max_bad_share * (1 - max_bad_share) * sizes)
    retained = np.flatnonzero(bad_counts <= max_bad_counts).tolist()
    return replace(
        centroids,
        centers=[centroids.centers[index] for index in retained],
        radii=[centroids.radii[index] for index in retained],
    )
