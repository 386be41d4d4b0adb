"""The metrics of each task. A new metric is one entry here, and its expected value in the contract test."""

from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

import numpy as np

from trimtab.columnar.table import Array
from trimtab.estimators.tasks import TaskName
from trimtab.quality.metrics.class_statistics import ClassStatistics
from trimtab.quality.metrics.regression_statistics import RegressionStatistics
from trimtab.quality.metrics.statistics import divide_or_nan
from trimtab.settings import Settings

type Statistics = RegressionStatistics | ClassStatistics  # msgspec selects one by its tag.

_CONSTANT_LABEL_TOLERANCE = 1e-12  # A standard deviation below this share of the mean is rounding error.


def _compute_macro_average(_: object, class_values: Array) -> Array:
    """Return the mean over the classes whose value is defined."""
    return divide_or_nan(np.nansum(class_values, axis=1), (~np.isnan(class_values)).sum(axis=1))


class Metric[S](NamedTuple):
    """`compute_values` returns one value for each group, or groups by classes. An undefined value is NaN."""

    compute_values: Callable[[S], Array]
    minimum: float = 0.0
    maximum: float = 1.0
    combine_classes: Callable[[S, Array], Array] = _compute_macro_average  # Used with more than two classes.
    higher_is_better: bool | None = True  # None if the best value is between the limits.


class TaskMetrics(NamedTuple):
    statistics_type: type[Statistics]
    metrics: frozendict[str, Metric[Any]]


def _compute_r2(sums: RegressionStatistics) -> Array:
    is_constant = sums.label_squared_deviation <= sums.weight * (_CONSTANT_LABEL_TOLERANCE * sums.label_mean) ** 2
    return 1 - divide_or_nan(sums.squared_error, np.where(is_constant, 0, sums.label_squared_deviation))


def _compute_class_accuracy(sums: ClassStatistics) -> Array:
    return 1 - divide_or_nan(sums.actual + sums.predicted - 2 * sums.true_positives, sums.weight)


def _compute_accuracy(sums: ClassStatistics, _: Array) -> Array:
    return divide_or_nan(sums.true_positives.sum(axis=1), sums.weight[:, 0])


def _compute_roc_auc(sums: ClassStatistics) -> Array:
    """Scores in the same bin count as tied."""
    negatives, positives = sums.histogram[:, :, 0], sums.histogram[:, :, 1]
    ordered_pairs = (positives * (negatives.cumsum(axis=2) - negatives / 2)).sum(axis=2)
    return divide_or_nan(ordered_pairs, positives.sum(axis=2) * negatives.sum(axis=2))


def _compute_average_precision(sums: ClassStatistics) -> Array:
    """Each bin is one threshold."""
    negatives, positives = sums.histogram[:, :, 0, ::-1], sums.histogram[:, :, 1, ::-1]
    precisions = positives.cumsum(axis=2) / np.maximum((positives + negatives).cumsum(axis=2), 1e-300)
    return divide_or_nan((positives * precisions).sum(axis=2), positives.sum(axis=2))


_REGRESSION_METRICS: frozendict[str, Metric[RegressionStatistics]] = frozendict(
    mae=Metric(lambda sums: divide_or_nan(sums.absolute_error, sums.weight), maximum=inf, higher_is_better=False),
    rmse=Metric(
        lambda sums: np.sqrt(divide_or_nan(sums.squared_error, sums.weight)), maximum=inf, higher_is_better=False
    ),
    bias=Metric(lambda sums: divide_or_nan(sums.error, sums.weight), minimum=-inf, maximum=inf, higher_is_better=None),
    wape=Metric(
        lambda sums: divide_or_nan(sums.absolute_error, sums.absolute_label), maximum=inf, higher_is_better=False
    ),
    r2=Metric(_compute_r2, minimum=-inf),
)
_CLASSIFICATION_METRICS: frozendict[str, Metric[ClassStatistics]] = frozendict(
    accuracy=Metric(_compute_class_accuracy, combine_classes=_compute_accuracy),
    precision=Metric(lambda sums: divide_or_nan(sums.true_positives, sums.predicted)),
    recall=Metric(lambda sums: divide_or_nan(sums.true_positives, sums.actual)),
    f1=Metric(lambda sums: divide_or_nan(2 * sums.true_positives, sums.actual + sums.predicted)),
    roc_auc=Metric(_compute_roc_auc),
    average_precision=Metric(_compute_average_precision),
    brier=Metric(
        lambda sums: divide_or_nan(sums.squared_error, sums.scored_weight[:, None]),
        maximum=2.0,
        combine_classes=lambda _, class_values: class_values.sum(axis=1),  # As in scikit-learn.
        higher_is_better=False,
    ),
)

METRICS_BY_TASK: frozendict[TaskName, TaskMetrics] = frozendict(
    {
        "regression": TaskMetrics(RegressionStatistics, _REGRESSION_METRICS),
        "classification": TaskMetrics(ClassStatistics, _CLASSIFICATION_METRICS),
    }
)


def validate_objectives(settings: Settings) -> None:
    """Raise ValueError if an objective names no metric of the task, or has a limit that its metric cannot reach."""
    task_names = [settings.task] if settings.task else list(METRICS_BY_TASK)
    metrics = {name: metric for task in task_names for name, metric in METRICS_BY_TASK[task].metrics.items()}
    for objective in settings.objectives:
        if (metric := metrics.get(objective.metric)) is None:
            raise ValueError(f"objectives: metric cannot be {objective.metric!r}. Choose from: {', '.join(metrics)}")
        for limit in (objective.min, objective.max):
            if limit is not None and not metric.minimum <= limit <= metric.maximum:
                raise ValueError(
                    f"objectives: {objective.metric} is from {metric.minimum:g} to {metric.maximum:g}, got {limit:g}"
                )
