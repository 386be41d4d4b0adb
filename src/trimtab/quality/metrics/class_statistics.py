"""Additive statistics of predicted classes and their probabilities, for each class against the rest."""

from typing import Self, override

import numpy as np

from trimtab.columnar.table import Array, pad_columns
from trimtab.quality.metrics.samples import Samples
from trimtab.quality.metrics.statistics import BaseStatistics

MAX_RANKED_CLASS_COUNT = 128  # With more classes there is no histogram, so ranking metrics are undefined.
_MIN_BIN_COUNT, _MAX_BIN_COUNT = 32, 1_024
_MIN_SCORE = 1e-30  # Keeps the logits of 0 and 1 finite.
_LOGIT_SCALE = 3.0  # Half of the bins cover the logits between minus this value and this value.
_CLASS_SUM_NAMES = ("class_label_counts", "actual", "predicted", "true_positives", "squared_error")


class ClassStatistics(BaseStatistics, tag="classification"):
    """The arrays from `class_label_counts` to `squared_error` are groups by classes. All but the first are weighted."""

    class_label_counts: Array
    actual: Array
    predicted: Array
    true_positives: Array
    squared_error: Array  # Of the class's probability.
    scored_weight: Array  # For each group, the weight of the rows that have probabilities.
    # Groups by classes by 2 by bins: the class's probability in rows of another class (0) and of this class (1).
    histogram: Array
    bin_budget: int

    @property
    def weight(self) -> Array:
        """The total weight of each group, as a column."""
        return np.asarray(self.actual.sum(axis=1, keepdims=True))

    @override
    @classmethod
    def create_empty(cls, group_count: int, bin_budget: int) -> Self:
        no_classes = np.zeros((group_count, 0))
        return cls(
            label_counts=np.zeros(group_count),
            class_label_counts=no_classes,
            actual=no_classes,
            predicted=no_classes,
            true_positives=no_classes,
            squared_error=no_classes,
            scored_weight=np.zeros(group_count),
            histogram=np.zeros((group_count, 0, 2, _MAX_BIN_COUNT)),
            bin_budget=bin_budget,
        )

    @override
    @classmethod
    def estimate_group_bytes(cls, class_count: int, bin_budget: int) -> int:
        return 8 * class_count * (len(_CLASS_SUM_NAMES) + 2 * _get_bin_count(class_count, bin_budget))

    @override
    def add_samples(self, groups: Array, samples: Samples, class_count: int) -> None:
        self.extend_classes(class_count)
        shape, weights = self.actual.shape, samples.weight
        labels, predictions = samples.label.astype(np.intp), samples.prediction.astype(np.intp)

        def sum_cells(class_indices: Array, values: Array | None) -> Array:
            return np.bincount(groups * shape[1] + class_indices, values, self.actual.size).reshape(shape)

        self.label_counts = self.label_counts + np.bincount(groups, minlength=shape[0])
        self.class_label_counts = self.class_label_counts + sum_cells(labels, None)
        self.actual = self.actual + sum_cells(labels, weights)
        self.predicted = self.predicted + sum_cells(predictions, weights)
        self.true_positives = self.true_positives + sum_cells(labels, weights * (labels == predictions))
        has_scores = ~np.isnan(samples.model_uncertainty)
        if has_scores.all():
            self._add_scores(groups, samples)
        elif has_scores.any():
            self._add_scores(groups[has_scores], samples[has_scores])

    def _add_scores(self, groups: Array, samples: Samples) -> None:
        """This is most of the cost with many classes, so it works in the float32 of `Rows`, and in place."""
        group_count, class_count, _, bin_count = self.histogram.shape
        uncertainties, row_offsets = samples.model_uncertainty.clip(0, 1), np.arange(len(samples)) * class_count
        predicted_positions = row_offsets + samples.prediction.astype(np.intp)
        actual_positions = row_offsets + samples.label.astype(np.intp)
        scores = np.fmax(pad_columns(samples.other_class_shares, class_count) * uncertainties[:, None], 0).ravel()
        complements = 1 - scores
        scores[predicted_positions], complements[predicted_positions] = 1 - uncertainties, uncertainties
        errors = scores.copy()
        errors[actual_positions] = complements[actual_positions]
        cells = ((groups * class_count)[:, None] + np.arange(class_count)).ravel()
        weights = np.repeat(samples.weight, class_count)
        squared_errors = np.bincount(cells, weights * (errors * errors), self.actual.size)
        self.squared_error = self.squared_error + squared_errors.reshape(self.actual.shape)
        self.scored_weight = self.scored_weight + np.bincount(groups, samples.weight, group_count)
        if bin_count:
            cells *= 2 * bin_count
            cells += _find_bins(scores, complements, bin_count)
            cells[actual_positions] += bin_count
            counts = np.bincount(cells, weights, self.histogram.size)
            self.histogram = self.histogram + counts.reshape(self.histogram.shape)

    @override
    def add_statistics(self, groups: Array, other: ClassStatistics) -> None:
        self.extend_classes(other.actual.shape[1])
        class_count = self.actual.shape[1]
        bin_count = min(self.histogram.shape[3], other.histogram.shape[3])
        self.histogram = self._resize_histogram(class_count, bin_count)
        addends = {name: pad_zeros(getattr(other, name), class_count) for name in _CLASS_SUM_NAMES}
        addends |= {"label_counts": other.label_counts, "scored_weight": other.scored_weight}
        addends["histogram"] = other._resize_histogram(class_count, bin_count)
        membership = (np.arange(len(self.label_counts))[:, None] == groups).astype(float)
        for name, addend in addends.items():
            total = getattr(self, name)
            setattr(self, name, total + (membership @ addend.reshape(len(groups), -1)).reshape(total.shape))

    def extend_classes(self, class_count: int) -> None:
        """Add the classes that are new since the last rows, and merge bins to stay within `bin_budget`."""
        if class_count > self.actual.shape[1]:
            bin_count = min(_get_bin_count(class_count, self.bin_budget), self.histogram.shape[3])
            self.histogram = self._resize_histogram(class_count, bin_count)
            for name in _CLASS_SUM_NAMES:
                setattr(self, name, pad_zeros(getattr(self, name), class_count))

    def _resize_histogram(self, class_count: int, bin_count: int) -> Array:
        """Return the histogram with more classes or fewer bins. Earlier rows gave a new class a probability of 0."""
        group_count, old_class_count, _, old_bin_count = self.histogram.shape
        if (class_count, bin_count) == (old_class_count, old_bin_count):
            return self.histogram
        histogram = np.zeros((group_count, class_count, 2, bin_count))
        if bin_count:
            merged_shape = (group_count, old_class_count, 2, bin_count, old_bin_count // bin_count)
            histogram[:, :old_class_count] = self.histogram.reshape(merged_shape).sum(axis=4)
            [zero_bin] = _find_bins(np.zeros(1), np.ones(1), bin_count)
            histogram[:, old_class_count:, 0, zero_bin] = self.scored_weight[:, None]
        return histogram


def pad_zeros(counts: Array, length: int) -> Array:
    """Extend the last axis of `counts` to at least `length` entries."""
    if counts.shape[-1] >= length:
        return counts
    return np.concatenate([counts, np.zeros((*counts.shape[:-1], length - counts.shape[-1]))], axis=-1)


def _get_bin_count(class_count: int, bin_budget: int) -> int:
    """Return a power of two, so that adjacent bins merge exactly, or 0 beyond MAX_RANKED_CLASS_COUNT."""
    if class_count > MAX_RANKED_CLASS_COUNT:
        return 0
    affordable_count = min(max(bin_budget // max(class_count, 1), _MIN_BIN_COUNT), _MAX_BIN_COUNT)
    return 1 << affordable_count.bit_length() - 1


def _find_bins(scores: Array, complements: Array, bin_count: int) -> Array:
    """Bins are uniform in the softsign of the logit, which resolves scores near 0 and 1 as well as near 0.5."""
    logits = np.log((scores + _MIN_SCORE) / (np.abs(complements) + _MIN_SCORE))
    logits /= np.abs(logits) + _LOGIT_SCALE
    return np.asarray(((logits + 1) * (bin_count / 2)).astype(np.int32))
