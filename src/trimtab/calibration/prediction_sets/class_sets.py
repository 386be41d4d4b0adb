"""Conformal class sets: a set holds every class whose probability is at least a calibrated minimum."""

from typing import override

import numpy as np
from msgspec.structs import replace

from trimtab.calibration.context import ModelContext
from trimtab.calibration.interval_forecast import IntervalForecast
from trimtab.calibration.prediction_sets.base import PredictionSetMethod, SortedResiduals
from trimtab.calibration.quantiles import compute_conformal_quantile
from trimtab.columnar.table import Array, pad_columns
from trimtab.estimators.estimator import Estimates
from trimtab.protocol.policy import Rule
from trimtab.streams.rows import Rows


class ClassSetMethod(PredictionSetMethod):
    """The conformal score is the negated probability of the true class. There are no residual bounds.

    This calibrates the pooled floor. `trimtab.calibration.class_floors` calibrates that of each class.
    """

    has_width = False

    @override
    def find_misses(self, context: ModelContext, rows: Rows) -> tuple[Array, Array]:
        return rows.has_class_set, ~_select_label_column(context, rows, rows.class_set)[None]

    @override
    def calibrate_split(self, context: ModelContext, rows: Rows, rule: Rule) -> Rule:
        scores = -compute_label_probabilities(context, rows, np.nan_to_num(rows.model_uncertainty))
        quantile = compute_conformal_quantile(scores, rows.weight, context.settings.coverage)
        return replace(rule, min_class_probability=-quantile)

    @override
    def calibrate_adaptive(
        self,
        context: ModelContext,
        rows: Rows,
        weights: Array,
        levels: list[float],
        rule: Rule,
        forecast: IntervalForecast,
        *,
        use_estimates: bool,
    ) -> Rule:
        latest = slice(-context.conformal_row_count, None)
        rows = rows[latest]
        error_probabilities = rows.expected_error if use_estimates else np.nan_to_num(rows.model_uncertainty)
        scores = -compute_label_probabilities(context, rows, error_probabilities)
        return replace(rule, min_class_probability=-compute_conformal_quantile(scores, weights[latest], levels[0]))

    @override
    def update_stored_estimates(self, context: ModelContext, rows: Rows, refitted: Estimates) -> Rows:
        """Fill in missing estimates, as in a reference, since a rare class needs all of its labels for its floor."""
        expected_errors = np.where(np.isnan(rows.expected_error), refitted.expected_error, rows.expected_error)
        return replace(rows, expected_error=expected_errors.astype(np.float32))

    @override
    def compute_bound_deviations(self, rows: Rows, residuals: Array) -> list[Array]:
        return []

    @override
    def compute_residual_bounds(
        self,
        residuals: SortedResiduals,
        groups: Array,
        group_count: int,
        tail_probability: float,
        margin: float | Array,
    ) -> tuple[Array, Array]:
        zeros = np.zeros((len(residuals.weights), group_count))
        return zeros, zeros


def _select_label_column(context: ModelContext, rows: Rows, values_by_class: Array) -> Array:
    """Return each row's entry of a (row, class) matrix at its label, or 0 if the label is an unknown class."""
    padded = pad_columns(values_by_class, len(context.schema.classes))
    padded = np.hstack([padded, np.zeros((len(rows), 1), padded.dtype)])  # For the index -1.
    return np.asarray(padded[np.arange(len(rows)), context.schema.get_class_indices(rows.label)])


def compute_label_probabilities(context: ModelContext, rows: Rows, error_probabilities: Array) -> Array:
    """Return the probability of each row's label, given the probability that its predicted class is wrong."""
    shares = np.nan_to_num(_select_label_column(context, rows, rows.other_class_shares))
    return np.asarray(np.where(rows.label == rows.prediction, 1 - error_probabilities, shares * error_probabilities))
