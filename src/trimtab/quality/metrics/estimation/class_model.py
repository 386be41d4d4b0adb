"""The distribution of a class label: isotonic calibration of the model's score, and trees on its residual."""

from typing import Self, override

import msgspec
import numpy as np
from sklearn.isotonic import IsotonicRegression

from trimtab.calibration.context import ModelContext
from trimtab.columnar.table import Array, pad_columns
from trimtab.estimators.forest import Forest
from trimtab.quality.metrics.estimation.label_model import BaseLabelModel
from trimtab.quality.metrics.estimation.residual_forest import MEAN_INDEX, fit_residual_forest
from trimtab.quality.metrics.estimation.training_data import LabelModelRows
from trimtab.quality.metrics.samples import Samples

_MAX_CLASS_CURVE_COUNT = 8
_MIN_CURVE_ROW_COUNT = 50
_MISSING_UNCERTAINTY = -1.0  # Rows without probabilities share one point of a curve.
_CONFUSION_ROW_COUNT = 2_000
_MIN_GROUP_PROBABILITY = 2**-10


class CalibrationCurve(msgspec.Struct, frozen=True):
    """The knots of an increasing function from `model_uncertainty` to the probability of a wrong class."""

    predicted_class: int | None  # The index of the class whose predictions it calibrates, or None for all others.
    uncertainties: list[float]
    error_probabilities: list[float]


class ClassLabelModel(BaseLabelModel, frozen=True, tag="classification"):
    curves: list[CalibrationCurve]  # The first has no `predicted_class`.
    forest: Forest
    # The class indices of the latest errors, sorted by prediction.
    wrong_predictions: Array
    wrong_labels: Array

    @override
    @classmethod
    def fit_model(cls, context: ModelContext, data: LabelModelRows, rng: np.random.Generator) -> Self:
        samples = data.samples
        prediction_counts = np.bincount(samples.prediction.astype(np.intp))
        curves = [_fit_curve(None, samples)] + [
            _fit_curve(class_index, samples[samples.prediction == class_index])
            for class_index in np.argsort(-prediction_counts, kind="stable")[:_MAX_CLASS_CURVE_COUNT].tolist()
            if prediction_counts[class_index] >= _MIN_CURVE_ROW_COUNT
        ]
        is_wrong = samples.label != samples.prediction
        residuals = is_wrong - _apply_curves(curves, samples)
        error_indices = np.flatnonzero(is_wrong)[-_CONFUSION_ROW_COUNT:]
        error_indices = error_indices[samples.prediction[error_indices].argsort(kind="stable")]
        return cls(
            curves=curves,
            forest=fit_residual_forest(data.inputs, residuals, residuals, samples.weight, rng),
            wrong_predictions=samples.prediction[error_indices].astype(np.int16),
            wrong_labels=samples.label[error_indices].astype(np.int16),
        )

    @override
    def draw_labels(
        self, context: ModelContext, data: LabelModelRows, uniforms: Array, rng: np.random.Generator
    ) -> Array:
        samples = data.samples
        corrections = self.forest.predict_block(data.inputs)[:, MEAN_INDEX]
        error_probabilities = _apply_corrections(_apply_curves(self.curves, samples), corrections)
        draw_indices, row_indices = np.nonzero(uniforms < error_probabilities)
        labels = np.tile(samples.prediction, (len(uniforms), 1))
        labels[draw_indices, row_indices] = self._draw_other_classes(
            samples, row_indices, len(context.schema.classes), rng
        )
        return labels

    def _draw_other_classes(
        self, samples: Samples, row_indices: Array, class_count: int, rng: np.random.Generator
    ) -> Array:
        """Draw the label of a wrong prediction for each of `row_indices`.

        It follows the row's probabilities, or else earlier errors with the same prediction, or else is uniform.
        """
        predictions, uniforms = samples.prediction[row_indices], rng.random(len(row_indices))
        labels = (predictions + 1 + np.floor(uniforms * (class_count - 1))) % class_count
        starts = self.wrong_predictions.searchsorted(predictions)
        error_counts = self.wrong_predictions.searchsorted(predictions, "right") - starts
        error_indices = starts + (uniforms * error_counts).astype(np.intp)
        labels[error_counts > 0] = self.wrong_labels[error_indices[error_counts > 0]]
        # One cumulative sum over all rows, so that a single binary search serves every draw.
        shares = np.fmax(pad_columns(samples.other_class_shares, class_count), 0)
        cumulative_shares = np.cumulative_sum(shares.ravel(), dtype=float, include_initial=True)
        lower, upper = cumulative_shares[row_indices * class_count], cumulative_shares[(row_indices + 1) * class_count]
        positions = cumulative_shares.searchsorted(lower + uniforms * (upper - lower), "right") - 1
        has_scores = ~np.isnan(samples.model_uncertainty[row_indices]) & (upper > lower)
        return np.where(has_scores, positions % class_count, labels)


def _apply_corrections(probabilities: Array, corrections: Array) -> Array:
    """Add `corrections`, and remove negative results without changing the sum over rows of similar `probabilities`.

    Clipping alone would turn the trees' noise into predicted errors on the many rows that are almost never wrong.
    """
    groups = (-np.log2(probabilities.clip(_MIN_GROUP_PROBABILITY, 1))).astype(np.intp)
    corrected = probabilities + corrections
    clipped = np.maximum(corrected, 0)
    factors = np.maximum(np.bincount(groups, corrected), 0) / np.maximum(np.bincount(groups, clipped), 1e-300)
    return np.asarray(clipped * factors[groups])


def _get_uncertainties(samples: Samples) -> Array:
    return np.asarray(np.nan_to_num(samples.model_uncertainty.astype(float), nan=_MISSING_UNCERTAINTY))


def _fit_curve(predicted_class: int | None, samples: Samples) -> CalibrationCurve:
    is_wrong = (samples.label != samples.prediction).astype(float)
    regression = IsotonicRegression().fit(_get_uncertainties(samples), is_wrong, samples.weight)
    return CalibrationCurve(predicted_class, regression.X_thresholds_.tolist(), regression.y_thresholds_.tolist())


def _apply_curves(curves: list[CalibrationCurve], samples: Samples) -> Array:
    uncertainties, probabilities = _get_uncertainties(samples), np.empty(len(samples))
    for curve in curves:
        index = slice(None) if curve.predicted_class is None else samples.prediction == curve.predicted_class
        probabilities[index] = np.interp(uncertainties[index], curve.uncertainties, curve.error_probabilities)
    return probabilities
