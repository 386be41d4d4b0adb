"""Express a degradation in the user's own metrics."""

import msgspec
import numpy as np
from msgspec.structs import replace

from trimtab.calibration.context import ModelContext
from trimtab.columnar.table import Array
from trimtab.quality.metrics.registry import METRICS_BY_TASK
from trimtab.quality.metrics.samples import Samples, encode_samples
from trimtab.streams.rows import Rows

_DISPLAY_NAMES = frozendict(
    mae="MAE", rmse="RMSE", bias="Bias", accuracy="Accuracy", recall="Recall", precision="Precision"
)
_ERROR_METRICS = "mae", "rmse"  # Lower is better.


class MetricChange(msgspec.Struct, frozen=True, kw_only=True):
    """A value is None where the metric is undefined."""

    metric: str
    class_name: str | None
    value: float | None
    reference_value: float | None
    label_count: int  # The rows behind `value`.

    def describe_change(self) -> str:
        """On easier inputs, a degraded model's metric can be better than the reference's. That is no improvement."""
        name = _DISPLAY_NAMES[self.metric] + ("" if self.class_name is None else f" of {self.class_name}")
        labels = f"({self.label_count:,} labels)"
        if self.value is None:
            return f"{name} is undefined, with no such rows"
        if self.reference_value is None:
            return f"{name} is {self.value:.3g} {labels}, and the reference has no such rows"
        if self.metric != "bias" and (self.value < self.reference_value) == (self.metric in _ERROR_METRICS):
            return f"{name} is {self.value:.3g} {labels}, and was {self.reference_value:.3g} on the reference's inputs"
        direction = "rose" if self.value > self.reference_value else "fell"
        return f"{name} {direction} from {self.reference_value:.3g} to {self.value:.3g} {labels}"


def measure_change(
    context: ModelContext, metric: str, class_name: str | None, rows: Rows, weights: Array, reference_rows: Rows
) -> MetricChange:
    value, label_count = _compute_metric(context, metric, class_name, rows, weights)
    reference_value, _ = _compute_metric(context, metric, class_name, reference_rows, np.ones(len(reference_rows)))
    return MetricChange(
        metric=metric, class_name=class_name, value=value, reference_value=reference_value, label_count=label_count
    )


def _compute_metric(
    context: ModelContext, metric_name: str, class_name: str | None, rows: Rows, weights: Array
) -> tuple[float | None, int]:
    """Return the metric of one class or of all traffic, and the number of rows that it averages over."""
    # No metric of a degradation needs probabilities, and they are most of the cost.
    samples = replace(Samples.from_rows(rows), weight=weights, model_uncertainty=np.full(len(rows), np.nan))
    samples, classes = encode_samples(context, samples), context.schema.classes
    samples = samples[~np.isnan(samples.prediction + samples.label)]
    if not len(samples):
        return None, 0
    statistics_type, metrics = METRICS_BY_TASK[context.task_name]
    statistics, metric, label_count = statistics_type.create_empty(1, 0), metrics[metric_name], len(samples)
    statistics.add_samples(np.zeros(len(samples), np.intp), samples, len(classes))
    values = metric.compute_values(statistics)
    if class_name is not None:
        class_index = classes.index(class_name)
        values = values[:, class_index]
        label_count = int(((samples.label if metric_name == "recall" else samples.prediction) == class_index).sum())
    elif context.task.has_classes:
        values = metric.combine_classes(statistics, values)
    return None if np.isnan(values[0]) else float(values[0]), label_count
