"""Class probabilities for many rows, completed where the model gave only some."""

from collections.abc import Mapping, Sequence

import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.table import Array, Table

CLASS_SET_TOLERANCE = 1e-7  # Absorbs rounding: probabilities are stored as float32 until their labels arrive.
MIN_TOTAL_PROBABILITY = 1e-300  # If the other classes have less probability in total, they get equal shares.


class ClassProbabilities(Table):
    """Each row's probabilities, factored into the probability of a wrong class and each other class's share of it."""

    predicted_index: Array  # An index into the classes, or -1.
    model_uncertainty: Array  # One minus the predicted class's probability. NaN if the model gave no probabilities.
    other_class_shares: Array  # Rows by classes. A row sums to 1, and is 0 at the predicted class.

    def compute_probabilities(self, error_probabilities: Array) -> Array:
        """Return probabilities by row and class, with `error_probabilities` in place of `model_uncertainty`."""
        is_predicted = np.arange(self.other_class_shares.shape[1]) == self.predicted_index[:, None]
        other_probabilities = np.nan_to_num(self.other_class_shares) * error_probabilities[:, None]
        return np.asarray(np.where(is_predicted, 1 - error_probabilities[:, None], other_probabilities))


def build_class_probabilities(
    prediction: Column, probabilities: Mapping[str, Column], classes: Sequence[str]
) -> ClassProbabilities:
    """Complete `probabilities`, which has a column for some or all of `classes`.

    The classes without a probability share the remainder equally. This handles both a binary classifier's single
    score and a prediction with no probabilities.
    """
    index_by_class = {name: index for index, name in enumerate(classes)}
    predicted_classes = prediction.to_classes()
    predicted_index = predicted_classes.map_categories(lambda name: index_by_class.get(name, -1), -1).astype(np.int32)
    matrix = np.full((len(prediction), len(classes)), np.nan)
    for name, column in probabilities.items():
        if name in index_by_class:
            matrix[:, index_by_class[name]] = column.numbers.clip(0, 1)
    is_missing = np.isnan(matrix)
    matrix[is_missing] = 0
    imputed_probability = np.maximum(1 - matrix.sum(axis=1), 0) / np.maximum(is_missing.sum(axis=1), 1)
    matrix += is_missing * imputed_probability[:, None]

    is_other_class = np.arange(len(classes)) != predicted_index[:, None]
    model_uncertainty = np.where(is_missing.all(axis=1), np.nan, 1 - (matrix * ~is_other_class).sum(axis=1))
    matrix *= is_other_class
    matrix[matrix.sum(axis=1) < MIN_TOTAL_PROBABILITY] = 1
    matrix *= is_other_class
    other_class_shares = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), MIN_TOTAL_PROBABILITY)
    return ClassProbabilities(predicted_index, model_uncertainty, other_class_shares)
