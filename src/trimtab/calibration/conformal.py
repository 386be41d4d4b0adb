"""Conformal calibration of intervals and class sets. `prediction_sets` holds what differs between the two.

A rolling conformal quantile provides most of the adaptation, and is stable at any label delay. Adaptive conformal
inference, a slow correction of the quantile's level from the misses of the served sets, removes the coverage error
that remains under drift.
"""

import msgspec
import numpy as np

from trimtab.calibration.context import ModelContext
from trimtab.calibration.interval_forecast import IntervalForecast
from trimtab.calibration.prediction_sets import get_set_method
from trimtab.calibration.quantiles import has_enough_rows
from trimtab.columnar.table import Array
from trimtab.protocol.policy import Rule
from trimtab.streams.rows import Rows

# For each label, as a share of the miss rate. An interval's forecast follows fast changes, so its step is smaller.
_INTERVAL_STEP_SIZE, _CLASS_STEP_SIZE = 0.008, 0.02
_STEP_GROWTH = 1.5  # For each unit of negative correction, so that lasting undercoverage is corrected sooner.
_MAX_LOOP_GAIN = 0.2  # The largest total correction by all labels in flight. A larger one would oscillate.
_MIN_CORRECTION, _MAX_CORRECTION = -1.5, 1.0
# A correction stays within this distance below its EWMA. So one burst of misses does not keep intervals wide for long,
# and recurring ones are still made up for.
_MAX_CORRECTION_DROP, _CORRECTION_HALF_LIFE_LABELS = 0.7, 1_000
# A class that is usually the likeliest is covered beyond the target at any floor, and a rare one is covered below it by
# a guard that knows only the pooled floor. Narrower bounds limit the integral windup in both cases.
_MIN_CLASS_CORRECTION, _MAX_CLASS_CORRECTION = -0.75, 0.25


def find_misses(context: ModelContext, rows: Rows) -> tuple[Array, Array]:
    """Return a mask of the rows that were served a set, and a (tail, row) mask of the labels outside theirs."""
    return get_set_method(context.task).find_misses(context, rows)


def calibrate_split_conformal(context: ModelContext, rows: Rows, rule: Rule) -> Rule:
    """Return `rule` with split conformal set parameters, or unchanged if there are too few `rows`."""
    if not has_enough_rows(len(rows), 1 - context.settings.coverage):
        return rule
    return get_set_method(context.task).calibrate_split(context, rows, rule)


class AdaptiveConformal(msgspec.Struct):
    """The state of adaptive conformal inference for one segment."""

    # For each tail, the relative change to the target miss rate.
    level_corrections: list[float] = msgspec.field(default_factory=lambda: [0.0, 0.0])
    mean_corrections: list[float] = msgspec.field(default_factory=lambda: [0.0, 0.0])  # Their EWMAs, at most 0.
    class_corrections: list[float] = []  # The change for each class's floor, in the order of `Schema.classes`.
    forecast: IntervalForecast = msgspec.field(default_factory=IntervalForecast)

    def update_corrections(self, context: ModelContext, rows: Rows, weights: Array, requests_in_flight: float) -> None:
        """Take one gradient step on the misses of newly labeled `rows`.

        `requests_in_flight` is the number of requests that were served between these rows and their labels.
        """
        has_set, misses_by_tail = find_misses(context, rows)
        if not has_set.any():
            return
        weights, miss_rate = weights[has_set] / weights[has_set].mean(), context.miss_rate
        step_size = miss_rate * (_CLASS_STEP_SIZE if context.task.has_classes else _INTERVAL_STEP_SIZE)
        max_step_size = _MAX_LOOP_GAIN / (requests_in_flight + len(weights))
        if context.task.has_classes:
            # The served sets follow the class floors, so their misses say nothing about the pooled floor.
            self.level_corrections = [0.0, 0.0]
            class_indices = context.schema.get_class_indices(rows.label[has_set])
            gradients = weights * (1 - misses_by_tail[0, has_set] / miss_rate)
            steps = (
                min(step_size, max_step_size)
                * np.bincount(class_indices + 1, gradients, len(context.schema.classes) + 1)[1:]
            )
            corrections = self._get_class_corrections(context) + steps
            self.class_corrections = corrections.clip(_MIN_CLASS_CORRECTION, _MAX_CLASS_CORRECTION).tolist()
            return
        for tail, is_miss in enumerate(misses_by_tail):
            correction = self.level_corrections[tail]
            tail_step_size = min(step_size * (1 - _STEP_GROWTH * min(correction, 0)), max_step_size)
            correction += tail_step_size * (weights @ (1 - is_miss[has_set] / miss_rate))
            mean = self.mean_corrections[tail]
            correction = min(max(float(correction), mean - _MAX_CORRECTION_DROP, _MIN_CORRECTION), _MAX_CORRECTION)
            decay = 0.5 ** (len(weights) / _CORRECTION_HALF_LIFE_LABELS)
            self.level_corrections[tail] = correction
            self.mean_corrections[tail] = min(decay * mean + (1 - decay) * correction, 0.0)

    def get_class_levels(self, context: ModelContext) -> Array:
        """Return the corrected quantile level of each class."""
        return np.maximum(1 - context.miss_rate * (1 + self._get_class_corrections(context)), 0)

    def _get_class_corrections(self, context: ModelContext) -> Array:
        corrections = np.zeros(len(context.schema.classes))
        corrections[: len(self.class_corrections)] = self.class_corrections[: len(corrections)]
        return corrections

    def calibrate_rule(
        self, context: ModelContext, rows: Rows, weights: Array, rule: Rule, *, use_estimates: bool
    ) -> Rule:
        """Return `rule` with its margins or its minimum class probability, or unchanged if there are too few `rows`.

        With `use_estimates`, these are relative to the estimator's output, and only rows that store one are used.
        """
        if use_estimates and (lacks_estimate := np.isnan(rows.expected_error)).any():
            rows, weights = rows[~lacks_estimate], weights[~lacks_estimate]
        if not has_enough_rows(len(rows), context.miss_rate):
            return rule
        levels = [1 - context.miss_rate * (1 + correction) for correction in self.level_corrections]
        method = get_set_method(context.task)
        return method.calibrate_adaptive(
            context, rows, weights, levels, rule, self.forecast, use_estimates=use_estimates
        )
