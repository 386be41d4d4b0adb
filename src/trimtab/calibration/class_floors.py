"""Mondrian conformal prediction by class: each class has its own floor, the minimum probability to enter a set."""

from typing import Self

import numpy as np

from trimtab.calibration.class_history import rank_from_latest
from trimtab.calibration.context import ModelContext
from trimtab.calibration.prediction_sets.class_sets import compute_label_probabilities
from trimtab.calibration.quantiles import compute_group_conformal_quantiles
from trimtab.columnar.table import Array, Table
from trimtab.estimators.class_probabilities import CLASS_SET_TOLERANCE
from trimtab.streams.rows import Rows

_MIN_EXPECTED_MISS_COUNT = 2  # The floor of a class with fewer expected misses shrinks toward the prior floor.
_FLOOR_DECIMALS = 8  # Rounding shortens a policy. Its error is below CLASS_SET_TOLERANCE.


class LabelScores(Table):
    """Labeled rows, oldest first, reduced to what the class floors depend on."""

    class_index: Array  # Of the label, or -1 if the row has no valid score.
    max_floor: Array  # The highest floor at which the row's set holds its label.
    weight: Array

    @classmethod
    def from_rows(cls, context: ModelContext, rows: Rows, weights: Array, *, use_estimates: bool) -> Self:
        errors = (rows.expected_error if use_estimates else np.nan_to_num(rows.model_uncertainty)).astype(float)
        probabilities = compute_label_probabilities(context, rows, errors)
        max_probabilities, is_contested = 1 - errors, errors > 0.5  # Otherwise the predicted class is the likeliest.
        max_shares = np.nan_to_num(rows.other_class_shares[is_contested]).max(axis=1, initial=0)
        max_probabilities[is_contested] = np.maximum(1 - errors[is_contested], errors[is_contested] * max_shares)
        is_likeliest = probabilities >= max_probabilities - CLASS_SET_TOLERANCE  # It is in the set at any floor.
        class_indices = np.where(np.isnan(errors), -1, context.schema.get_class_indices(rows.label))
        return cls(class_indices, np.where(is_likeliest, 1.0, probabilities), weights)


def compute_class_floors(context: ModelContext, scores: LabelScores, levels: Array, prior_floors: Array) -> Array:
    """Return the floor that covers each class at its entry of `levels`, from the latest labels of that class.

    The floor of a class with few labels is interpolated toward its entry of `prior_floors`.
    """
    class_count = len(prior_floors)
    is_recent = rank_from_latest(scores.class_index) < context.conformal_row_count // 2
    scores = scores[is_recent & (scores.class_index >= 0)]
    if not len(scores):
        return prior_floors
    floors = -compute_group_conformal_quantiles(scores.class_index, -scores.max_floor, scores.weight, levels)
    expected_miss_counts = np.bincount(scores.class_index, minlength=class_count) * context.miss_rate
    class_weights = np.minimum(expected_miss_counts / _MIN_EXPECTED_MISS_COUNT, 1)
    return np.asarray(class_weights * np.nan_to_num(floors) + (1 - class_weights) * prior_floors)


def encode_class_floors(floors: Array) -> list[float]:
    """Return `floors` in the form of `Rule.class_floors`."""
    return list(floors.round(_FLOOR_DECIMALS).tolist())
