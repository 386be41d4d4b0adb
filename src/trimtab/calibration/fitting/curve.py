"""The estimators `reported`, `distance` and `plain`: isotonic regression of the error on one input, or on none."""

from typing import override

import numpy as np
from scipy.optimize import isotonic_regression

from trimtab.calibration.fitting.candidate import Candidate, FitResult
from trimtab.calibration.fitting.training_set import TrainingSet
from trimtab.estimators.curve import Curve
from trimtab.estimators.inputs import DISTANCE_INDEX, MODEL_UNCERTAINTY_INDEX, REPORTED_UNCERTAINTY_INDEX

_MAX_BIN_COUNT = 16
_ROWS_PER_BIN = 100
# Of the typical error. It preserves the input's order where the isotonic fit is flat.
_MIN_KNOT_INCREMENT_SHARE = 1e-3


class ConstantCandidate(Candidate):
    """The same estimate for every request."""

    @override
    def fit_component(self, training_set: TrainingSet) -> FitResult:
        return _fit_constant(training_set)

    @override
    def estimate_latency(self, input_count: int, max_row_count: int) -> float:
        return 0.1


class DistanceCandidate(Candidate):
    """A curve over the distance to the nearest centroid."""

    @override
    def fit_component(self, training_set: TrainingSet) -> FitResult:
        return _fit_curve(training_set, DISTANCE_INDEX)

    @override
    def estimate_latency(self, input_count: int, max_row_count: int) -> float:
        return 1.5 + 0.02 * input_count


class ReportedCandidate(Candidate):
    """A curve over the `uncertainty` that the service reports, or else over that from its class probabilities."""

    required_inputs = "uncertainty or class probabilities"

    @override
    def fit_component(self, training_set: TrainingSet) -> FitResult:
        is_reported = _has_input(training_set, REPORTED_UNCERTAINTY_INDEX)
        return _fit_curve(training_set, REPORTED_UNCERTAINTY_INDEX if is_reported else MODEL_UNCERTAINTY_INDEX)

    @override
    def estimate_latency(self, input_count: int, max_row_count: int) -> float:
        return 0.4

    @override
    def is_applicable(self, training_set: TrainingSet) -> bool:
        return _has_input(training_set, REPORTED_UNCERTAINTY_INDEX) or _has_input(training_set, MODEL_UNCERTAINTY_INDEX)


def _has_input(training_set: TrainingSet, input_index: int) -> bool:
    return not np.isnan(training_set.vectors[:, input_index]).all()


def _fit_constant(training_set: TrainingSet) -> FitResult:
    estimate = training_set.summarize_all_rows()
    curve = Curve(input_index=0, knots=[], values=[], default_estimate=estimate)
    return FitResult(curve, np.full(len(training_set.residuals), estimate[0]))


def _fit_curve(training_set: TrainingSet, input_index: int) -> FitResult:
    """Fit a piecewise linear curve with one knot for each quantile bin of the input."""
    inputs = training_set.vectors[:, input_index]
    is_present = ~np.isnan(inputs)
    if not is_present.any():
        return _fit_constant(training_set)
    bin_count = int(np.clip(is_present.sum() // _ROWS_PER_BIN, 2, _MAX_BIN_COUNT))
    bin_edges = np.unique(np.quantile(inputs[is_present], np.arange(1, bin_count) / bin_count))
    # Each nonempty bin is a group. Rows without the input form one more group, which gets no knot.
    _, groups = np.unique(np.where(is_present, bin_edges.searchsorted(inputs), bin_count), return_inverse=True)
    group_count = int(groups[is_present].max()) + 1
    estimates = training_set.summarize_groups(groups, group_count + 1)[:group_count]
    is_increasing = not (training_set.invert_uncertainty and input_index == REPORTED_UNCERTAINTY_INDEX)
    row_counts = np.bincount(groups)[:group_count]
    estimates[:, 0] = isotonic_regression(estimates[:, 0], weights=row_counts, increasing=is_increasing).x
    medians = [np.median(inputs[groups == group]) for group in range(group_count)]
    # Knots at the minimum and the maximum preserve the order of the rows beyond the outer medians.
    knots, first_indices = np.unique([inputs[is_present].min(), *medians, inputs[is_present].max()], return_index=True)
    estimates = np.vstack([estimates[:1], estimates, estimates[-1:]])[first_indices]
    ranks = np.arange(len(knots))[:: 1 if is_increasing else -1]
    estimates[:, 0] += _MIN_KNOT_INCREMENT_SHARE * training_set.typical_error * ranks
    estimates[:, 0] /= max(estimates[:, 0].max() / training_set.task.max_error, 1)
    curve = Curve(
        input_index=input_index,
        knots=knots.tolist(),
        values=[tuple(estimate) for estimate in estimates.tolist()],
        default_estimate=training_set.summarize_all_rows(),
    )
    return FitResult(curve, curve.predict_block(training_set.vectors)[:, 0])
