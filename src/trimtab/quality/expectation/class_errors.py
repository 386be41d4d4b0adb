"""Expected errors of predicted classes, from the model's probabilities or else from the confusion matrix."""

from typing import Self

import msgspec
import numpy as np
from scipy.special import expit

from trimtab.calibration.context import ModelContext
from trimtab.columnar.table import Array, pad_columns
from trimtab.estimators.class_probabilities import ClassProbabilities
from trimtab.quality.expectation.events import Event, EventCounts
from trimtab.streams.rows import Rows

_PROBABILITY_EDGES = expit(np.arange(-7, 7.1, 0.5))  # Equal steps in log odds.
_BIN_COUNT = len(_PROBABILITY_EDGES) + 1
_CLASS_PRIOR_ROWS = 10.0  # The weight of all classes' rate in one class's bin.
_BIN_PRIOR_ROWS = 2.0  # The weight of the model's own probability in all classes' rate.
_MIN_ERROR_ALARM_RATIO, _MAX_ERROR_ALARM_RATIO = 1.5, 2.0
_FALSE_NEGATIVE_ALARM_RATIO, _TRUE_POSITIVE_ALARM_RATIO = 2.5, 0.3
# A label that had less than this probability is the counterpart of an extreme residual.
_UNLIKELY_PROBABILITY, _UNLIKELY_ALARM_RATIO = 0.02, 8.0


class ClassErrorModel(msgspec.Struct, frozen=True, kw_only=True, tag="classes"):
    """One-vs-rest histogram calibration. The schema's class list only grows, so class indices stay valid."""

    # The label's rate by class, by whether that class was predicted, and by bin. None without probabilities.
    label_rates: Array | None
    confusion_pairs: Array  # Each distinct (predicted class, label) of the reference.
    confusion_rates: Array  # Each pair's share among the rows with its predicted class.
    class_count: int
    error_rate: float
    error_alarm_ratio: float

    @classmethod
    def fit_reference(cls, context: ModelContext, rows: Rows) -> tuple[Self, EventCounts]:
        class_count = len(context.schema.classes)
        predicted, labels = (context.schema.get_class_indices(column) for column in (rows.prediction, rows.label))
        is_known = (predicted >= 0) & (labels >= 0)
        pairs, pair_counts = np.unique(np.column_stack([predicted, labels])[is_known], axis=0, return_counts=True)
        predicted_counts, label_counts = (np.bincount(column, pair_counts, class_count) for column in pairs.T)
        error_rate = float(np.mean(rows.prediction != rows.label))
        chance_error_rate = 1 - float(predicted_counts @ label_counts) / len(rows) ** 2
        chance_ratio = chance_error_rate / error_rate if error_rate else np.inf
        has_probabilities = is_known & ~np.isnan(rows.model_uncertainty)
        model = cls(
            label_rates=_fit_label_rates(context, rows[has_probabilities]) if has_probabilities.any() else None,
            confusion_pairs=pairs,
            confusion_rates=pair_counts / predicted_counts[pairs[:, 0]],
            class_count=class_count,
            error_rate=error_rate,
            error_alarm_ratio=min(max(chance_ratio, _MIN_ERROR_ALARM_RATIO), _MAX_ERROR_ALARM_RATIO),
        )
        return model, model.count_events(context, rows, np.ones(len(rows)))

    def count_events(self, context: ModelContext, rows: Rows, weights: Array) -> EventCounts:
        """A class that the reference lacks has no events of its own. Its errors count in the primary event."""
        predicted, labels = (context.schema.get_class_indices(column) for column in (rows.prediction, rows.label))
        class_indices = np.arange(self.class_count)
        is_predicted, is_label = predicted[:, None] == class_indices, labels[:, None] == class_indices
        label_probabilities = self._predict_labels(context, rows, predicted, is_predicted)
        is_error = rows.prediction != rows.label
        correct_probabilities = (label_probabilities * is_predicted).sum(axis=1)
        error_probabilities = np.where(label_probabilities.any(axis=1), 1 - correct_probabilities, self.error_rate)
        names = context.schema.classes[: self.class_count]
        masks = ~is_predicted, is_predicted, ~is_predicted & (label_probabilities < _UNLIKELY_PROBABILITY)
        events = [
            Event("wrong predictions", "accuracy", self.error_alarm_ratio),
            *[Event(f"missed cases of {name}", "recall", _FALSE_NEGATIVE_ALARM_RATIO, name) for name in names],
            *[Event(f"correct predictions of {name}", "precision", _TRUE_POSITIVE_ALARM_RATIO, name) for name in names],
            *[Event(f"confidently missed cases of {name}", "recall", _UNLIKELY_ALARM_RATIO, name) for name in names],
        ]
        observed, expected = (
            np.concatenate([[weights @ errors], *[weights @ (by_class * mask) for mask in masks]])
            for errors, by_class in ((is_error, is_label), (error_probabilities, label_probabilities))
        )
        return EventCounts(
            events=events,
            observed=observed,
            expected=expected,
            is_primary_event=is_error,
            primary_probabilities=error_probabilities,
            # When a rare class's recall collapses, each of its two events alone has only half of the evidence.
            joint_events=[
                (Event(f"errors on {name}", "recall", _FALSE_NEGATIVE_ALARM_RATIO, name), index, index + len(names))
                for index, name in enumerate(names, 1)
            ],
        )

    def _predict_labels(self, context: ModelContext, rows: Rows, predicted: Array, is_predicted: Array) -> Array:
        """Return each class's probability of being the label. A row is 0 if the reference says nothing about it."""
        distinct_predicted, inverse = np.unique(predicted, return_inverse=True)
        confusion = np.zeros((len(distinct_predicted), self.class_count))
        is_needed = np.isin(self.confusion_pairs[:, 0], distinct_predicted)
        pair_predicted, pair_labels = self.confusion_pairs[is_needed].T
        confusion[distinct_predicted.searchsorted(pair_predicted), pair_labels] = self.confusion_rates[is_needed]
        probabilities = confusion[inverse]
        has_probabilities = ~np.isnan(rows.model_uncertainty) & is_predicted.any(axis=1)
        if self.label_rates is not None and has_probabilities.any():
            scores = _get_model_probabilities(context, rows, predicted)[has_probabilities, : self.class_count]
            probabilities[has_probabilities] = self.label_rates[
                _get_cell_indices(scores, is_predicted[has_probabilities])
            ]
        return probabilities


def _get_model_probabilities(context: ModelContext, rows: Rows, predicted: Array) -> Array:
    uncertainty = rows.model_uncertainty.astype(float)
    shares = pad_columns(rows.other_class_shares, len(context.schema.classes))
    return ClassProbabilities(predicted, uncertainty, shares).compute_probabilities(uncertainty)


def _get_cell_indices(scores: Array, is_predicted: Array) -> Array:
    """Return the index into `label_rates` of each row and class."""
    return (2 * np.arange(scores.shape[1]) + is_predicted) * _BIN_COUNT + _PROBABILITY_EDGES.searchsorted(scores)


def _fit_label_rates(context: ModelContext, rows: Rows) -> Array:
    """Shrink each class's rate in a bin toward all classes' rate, and that toward the model's own probability."""
    class_indices = np.arange(class_count := len(context.schema.classes))
    predicted, labels = (context.schema.get_class_indices(column) for column in (rows.prediction, rows.label))
    scores = _get_model_probabilities(context, rows, predicted)
    cells = _get_cell_indices(scores, predicted[:, None] == class_indices).ravel()
    row_counts, label_counts = (
        np.bincount(cells, weights, class_count * 2 * _BIN_COUNT).reshape(class_count, 2, _BIN_COUNT)
        for weights in (None, (labels[:, None] == class_indices).ravel())
    )
    bin_centers = expit(np.arange(-7.25, 7.3, 0.5))
    pooled_rates = (label_counts.sum(axis=0) + _BIN_PRIOR_ROWS * bin_centers) / (
        row_counts.sum(axis=0) + _BIN_PRIOR_ROWS
    )
    return (
        ((label_counts + _CLASS_PRIOR_ROWS * pooled_rates) / (row_counts + _CLASS_PRIOR_ROWS))
        .ravel()
        .astype(np.float32)
    )
