"""Additive statistics of numeric predictions."""

from typing import Self, override

import numpy as np

from trimtab.columnar.table import Array
from trimtab.quality.metrics.samples import Samples
from trimtab.quality.metrics.statistics import BaseStatistics

_FIELD_COUNT = 8


class RegressionStatistics(BaseStatistics, tag="regression"):
    """Each array has one weighted sum for each group. An error is the prediction minus the label."""

    weight: Array
    error: Array
    absolute_error: Array
    squared_error: Array
    absolute_label: Array
    # A sum of squared labels would lose the variance of labels that are far from 0, such as timestamps.
    label_mean: Array
    label_squared_deviation: Array  # From `label_mean`.

    @override
    @classmethod
    def create_empty(cls, group_count: int, bin_budget: int) -> Self:
        return cls(*np.zeros((_FIELD_COUNT, group_count)))

    @override
    @classmethod
    def estimate_group_bytes(cls, class_count: int, bin_budget: int) -> int:
        return 8 * _FIELD_COUNT

    @override
    def add_samples(self, groups: Array, samples: Samples, class_count: int) -> None:
        weights, errors = samples.weight, samples.prediction - samples.label
        one_group_per_row = RegressionStatistics(
            label_counts=np.ones(len(samples)),
            weight=weights,
            error=weights * errors,
            absolute_error=weights * np.abs(errors),
            squared_error=weights * errors**2,
            absolute_label=weights * np.abs(samples.label),
            label_mean=samples.label,
            label_squared_deviation=np.zeros(len(samples)),
        )
        self.add_statistics(groups, one_group_per_row)

    @override
    def add_statistics(self, groups: Array, other: RegressionStatistics) -> None:
        """The mean and the squared deviation merge as in Chan's parallel algorithm for the variance."""

        def sum_groups(values: Array) -> Array:
            return np.bincount(groups, values, len(self.weight))

        weight = self.weight + sum_groups(other.weight)
        mean_shift = sum_groups(other.weight * (other.label_mean - self.label_mean[groups]))
        mean_shift /= np.where(weight > 0, weight, 1)
        self.label_mean = self.label_mean + mean_shift
        deviations = other.label_squared_deviation + other.weight * (other.label_mean - self.label_mean[groups]) ** 2
        self.label_squared_deviation = (
            self.label_squared_deviation + self.weight * mean_shift**2 + sum_groups(deviations)
        )
        self.weight = weight
        self.label_counts = self.label_counts + sum_groups(other.label_counts)
        self.error = self.error + sum_groups(other.error)
        self.absolute_error = self.absolute_error + sum_groups(other.absolute_error)
        self.squared_error = self.squared_error + sum_groups(other.squared_error)
        self.absolute_label = self.absolute_label + sum_groups(other.absolute_label)
