"""The distribution of a numeric label: a location and a scale from trees, and an empirical shape."""

from typing import ClassVar, Self, override

import numpy as np
from scipy.optimize import brentq

from trimtab.calibration.context import ModelContext
from trimtab.calibration.quantiles import compute_decay_weights
from trimtab.columnar.table import Array
from trimtab.estimators.forest import Forest
from trimtab.quality.metrics.estimation.label_model import BaseLabelModel
from trimtab.quality.metrics.estimation.residual_forest import DEVIATION_INDEX, MEAN_INDEX, fit_residual_forest
from trimtab.quality.metrics.estimation.training_data import LabelModelRows

_MAX_HELD_OUT_ROW_COUNT = 2_000
_HALF_LIFE_ROWS = 1_500
# Residuals are clipped to this multiple of their 99th percentile, so that a corrupt label has a bounded effect.
_MAX_RESIDUAL_RATIO = 100.0
_MATCHED_HALF_LIFE_ROWS, _MAX_MATCHED_ROW_COUNT = 500, 2_000
_MIN_SPREAD_FACTOR, _MAX_SPREAD_FACTOR = 0.1, 10.0
_QUADRATURE_POINT_COUNT = 32


class RegressionLabelModel(BaseLabelModel, frozen=True, tag="regression"):
    prior_error_ratio: ClassVar[float] = 4.0  # Unlike a classifier, the model gives no score that follows its errors.

    forest: Forest
    standardized_residuals: Array  # Of the latest rows, sorted.

    @override
    @classmethod
    def fit_model(cls, context: ModelContext, data: LabelModelRows, rng: np.random.Generator) -> Self:
        residuals = data.samples.label - data.samples.prediction
        if typical_limit := float(np.quantile(np.abs(residuals), 0.99, method="lower")):
            residuals = residuals.clip(-_MAX_RESIDUAL_RATIO * typical_limit, _MAX_RESIDUAL_RATIO * typical_limit)
        split_targets = context.task.build_split_targets(residuals, typical_limit or 1.0)
        weights = data.samples.weight * compute_decay_weights(len(data), _HALF_LIFE_ROWS)

        def fit_first_rows(stop: int) -> Forest:
            return fit_residual_forest(data.inputs[:stop], split_targets[:stop], residuals[:stop], weights[:stop], rng)

        # Trees partly memorize their own rows, so the deviations are from a forest that has not seen them. The scales
        # are the final forest's, so that a recent rise in the errors does not count twice.
        split = len(data) - min(_MAX_HELD_OUT_ROW_COUNT, len(data) // 3)
        forest, held_out_inputs = fit_first_rows(len(data)), data.inputs[split:]
        deviations = residuals[split:] - fit_first_rows(split).predict_block(held_out_inputs)[:, MEAN_INDEX]
        scales = forest.predict_block(held_out_inputs)[:, DEVIATION_INDEX]
        deviations -= scales * (deviations.sum() / (scales.sum() or np.inf))
        shape = np.sort(deviations / np.where(scales > 0, scales, np.inf))
        latest = slice(-_MAX_MATCHED_ROW_COUNT, None)
        fitted = forest.predict_block(data.inputs[latest])
        shape = _match_latest_residuals(shape, fitted, residuals[latest], data.samples.weight[latest])
        return cls(forest, shape.astype(np.float32))

    @override
    def draw_labels(
        self, context: ModelContext, data: LabelModelRows, uniforms: Array, rng: np.random.Generator
    ) -> Array:
        fitted = self.forest.predict_block(data.inputs)
        noise = self.standardized_residuals[(uniforms * len(self.standardized_residuals)).astype(np.intp)]
        return np.asarray(data.samples.prediction + fitted[:, MEAN_INDEX] + fitted[:, DEVIATION_INDEX] * noise)


def _match_latest_residuals(shape: Array, fitted: Array, residuals: Array, weights: Array) -> Array:
    """Shift and scale the sorted `shape`, so that the model reproduces the mean and the MAE of the latest `residuals`.

    `fitted` is the forest's output for their rows. Trees average old rows with new ones, and one shape does not fit
    all inputs. Without this step, both cause an error that persists from window to window.
    """
    weights = weights * compute_decay_weights(len(residuals), _MATCHED_HALF_LIFE_ROWS)
    means, scales = fitted[:, MEAN_INDEX], fitted[:, DEVIATION_INDEX]
    if not weights @ scales > 0:
        return shape
    offset, shape = weights @ (residuals - means) / (weights @ scales), shape - shape.mean()
    points = np.array([group.mean() for group in np.array_split(shape, min(_QUADRATURE_POINT_COUNT, len(shape)))])

    def compute_excess_error(spread_factor: float) -> float:
        simulated = means[:, None] + scales[:, None] * (offset + spread_factor * points)
        return float(weights @ (np.abs(simulated).mean(axis=1) - np.abs(residuals)))

    if compute_excess_error(_MIN_SPREAD_FACTOR) >= 0:
        spread_factor = _MIN_SPREAD_FACTOR
    elif compute_excess_error(_MAX_SPREAD_FACTOR) <= 0:
        spread_factor = _MAX_SPREAD_FACTOR
    else:
        spread_factor = brentq(compute_excess_error, _MIN_SPREAD_FACTOR, _MAX_SPREAD_FACTOR, xtol=1e-3)
    return np.asarray(offset + spread_factor * shape)
