"""Sequential tests of the user's `objectives`. They are not adjusted for the inputs.

A sample of labels grows until a t-test concludes that its metric is within the objective or beyond it. The standard
error comes from batch means, which serves every metric. An objective is broken after several such samples in a row.
"""

from collections.abc import Iterator
from math import inf, isfinite, sqrt

import msgspec
import numpy as np
from msgspec.structs import replace

from trimtab.calibration.context import ModelContext
from trimtab.columnar.table import Array
from trimtab.columnar.values import to_class_name
from trimtab.detection.findings import Finding
from trimtab.detection.observations import LabelBatch
from trimtab.protocol.verdict import IS_REJECTED
from trimtab.quality.metrics.class_statistics import ClassStatistics
from trimtab.quality.metrics.registry import METRICS_BY_TASK, Statistics
from trimtab.quality.metrics.samples import Samples, encode_samples
from trimtab.quality.metrics.slices import compute_group_values, find_computable_metrics
from trimtab.quality.metrics.window import SEGMENT_BIN_BUDGET, merge_statistics
from trimtab.settings import Objective, parse_duration
from trimtab.streams.rows import Rows
from trimtab.streams.schema import Schema

_GROUP_COUNT, _MIN_DEFINED_GROUP_COUNT = 16, 12  # 12 of 16 groups take about 22 rows of the class that a metric needs.
_MIN_LABELS_PER_CLASS = 10  # A macro average over fewer is biased.
_BROKEN_T_STATISTIC, _MET_T_STATISTIC = 3.0, -1.0
_SAMPLES_TO_FIRE, _SAMPLES_TO_RESOLVE = 3, 5
_MAX_MET_LABEL_COUNT = 20_000  # A larger sample within the objective is closed, since it would dilute a later change.


class ObjectiveTest(msgspec.Struct):
    """One objective's current sample, and the conclusions of the earlier ones. Times are epoch seconds."""

    statistics: Statistics | None = None  # One group for each batch mean.
    sample_start: float = inf
    has_value: bool = False  # Whether the metric has ever been defined.
    is_broken: bool = False
    contrary_sample_count: int = 0  # Consecutive samples that contradict `is_broken`.
    started_at: float = 0.0
    value: float = 0.0  # These two describe the latest sample that was beyond the objective.
    label_count: int = 0

    def add_rows(self, batch: LabelBatch, objective: Objective, rows: Rows, weights: Array) -> None:
        context = batch.context
        samples = encode_samples(context, replace(Samples.from_rows(rows), weight=weights))
        is_usable = ~np.isnan(samples.prediction + samples.label)
        if not is_usable.any():
            return
        statistics = self.statistics or merge_statistics(context, _GROUP_COUNT, SEGMENT_BIN_BUDGET, [])
        groups = np.random.default_rng(rows.key[0]).integers(_GROUP_COUNT, size=is_usable.sum())
        statistics.add_samples(groups, samples[is_usable], len(context.schema.classes))
        self.statistics, self.sample_start = statistics, min(self.sample_start, float(rows.time.min()))
        if (result := _compute_t_statistic(batch, objective, statistics)) is None:
            return
        value, t_statistic = result
        self.has_value, label_count = True, int(statistics.label_counts.sum())
        if t_statistic >= _BROKEN_T_STATISTIC:
            self.value, self.label_count = value, label_count
            self._close_sample(batch, is_beyond=True)
        elif t_statistic <= (_MET_T_STATISTIC if label_count < _MAX_MET_LABEL_COUNT else 0):
            self._close_sample(batch, is_beyond=False)

    def _close_sample(self, batch: LabelBatch, *, is_beyond: bool) -> None:
        if not self.is_broken and not self.contrary_sample_count:
            self.started_at = self.sample_start
        self.statistics, self.sample_start = None, inf
        self.contrary_sample_count = 0 if is_beyond == self.is_broken else self.contrary_sample_count + 1
        has_lasted = batch.rows.time.max() - self.started_at >= parse_duration(batch.context.settings.harm_lasts)
        if has_lasted and self.contrary_sample_count >= (_SAMPLES_TO_FIRE if is_beyond else _SAMPLES_TO_RESOLVE):
            self.is_broken, self.contrary_sample_count = is_beyond, 0


class ObjectiveTests(msgspec.Struct):
    """One version's tests, by `describe_objective`, so that a changed objective starts afresh."""

    tests: dict[str, ObjectiveTest] = {}

    def evaluate_batch(self, batch: LabelBatch) -> Finding | None:
        """Add `batch` to every test, and return a warning that names the broken objectives."""
        objectives = {describe_objective(objective): objective for objective in batch.context.settings.objectives}
        self.tests = {
            name: self.tests.get(name) or ObjectiveTest()
            for name, objective in objectives.items()
            if _is_computable(batch, objective)
        }
        for name, test in self.tests.items():
            is_in_slice = _select_slice(batch.context, batch.rows, objectives[name])
            test.add_rows(batch, objectives[name], batch.rows[is_in_slice], batch.weights[is_in_slice])
        if not (broken_tests := {name: test for name, test in self.tests.items() if test.is_broken}):
            return None
        summary = " ".join(
            f"The objective {_format_objective(batch.context.schema, objectives[name])} is not met: "
            f"it is {test.value:.3g} ({test.label_count:,} labels)."
            for name, test in broken_tests.items()
        )
        return Finding("warning", summary, started_at=min(test.started_at for test in broken_tests.values()))

    def list_unevaluated(self, schema: Schema, objectives: list[Objective]) -> Iterator[str]:
        for objective in objectives:
            if not (test := self.tests.get(describe_objective(objective))) or not test.has_value:
                yield _format_objective(schema, objective)


def describe_objective(objective: Objective) -> str:
    """Return a text such as "precision >= 0.3 for region=eu"."""
    limits = [
        f"{sign} {limit:g}" for sign, limit in ((">=", objective.min), ("<=", objective.max)) if limit is not None
    ]
    return f"{objective.metric} {' and '.join(limits)}" + (f" for {objective.slice}" if objective.slice else "")


def _format_objective(schema: Schema, objective: Objective) -> str:
    """Return the result of `describe_objective`, without a category that is hidden."""
    key, _, value = objective.slice_parts
    if key and schema.has_hidden_values(feature := key.removeprefix("segment.")):
        objective = replace(objective, slice=f"{key}={schema.format_category(feature, value)}")
    return describe_objective(objective)


def _get_class_name(context: ModelContext, objective: Objective) -> str | None:
    """Return the known class that the objective's slice names."""
    key, _, value = objective.slice_parts
    folded_name = (to_class_name(value) or "").casefold()
    return next((name for name in context.schema.classes if key == "class" and name.casefold() == folded_name), None)


def _is_computable(batch: LabelBatch, objective: Objective) -> bool:
    context = batch.context
    metric_names, class_name = list(METRICS_BY_TASK[context.task_name].metrics), _get_class_name(context, objective)
    if objective.metric not in metric_names or (objective.slice_parts[0] == "class" and class_name is None):
        return False
    if not batch.unobserved_class_counts:
        return True
    by_metric, by_class = find_computable_metrics(context, batch.unobserved_class_counts, batch.positive_class)
    is_computable = by_metric if class_name is None else by_class[context.schema.classes.index(class_name)]
    return bool(is_computable[metric_names.index(objective.metric)])


def _select_slice(context: ModelContext, rows: Rows, objective: Objective) -> Array:
    match objective.slice_parts:
        case ("" | "class", _, _):
            return np.ones(len(rows), bool)
        case ("verdict", _, verdict):
            return np.asarray(IS_REJECTED[rows.reason] == (verdict == "rejected"))
    key, _, value = objective.slice_parts
    feature, category = key.removeprefix("segment."), to_class_name(value)
    if (column := context.schema.decode_features(rows, feature).get(feature)) is None:
        return np.zeros(len(rows), bool)
    return np.asarray(column.to_classes().map_categories(lambda name: name == category) == 1)


def _compute_t_statistic(batch: LabelBatch, objective: Objective, statistics: Statistics) -> tuple[float, float] | None:
    """Return the metric, and how many standard errors it is beyond the objective. None if there are too few labels."""
    context, metrics = batch.context, METRICS_BY_TASK[batch.context.task_name].metrics
    # Group 0 is the whole sample.
    groups = np.arange(_GROUP_COUNT)
    merged = merge_statistics(
        context, 1 + _GROUP_COUNT, SEGMENT_BIN_BUDGET, [(0 * groups, statistics), (1 + groups, statistics)]
    )
    metric, class_name = metrics[objective.metric], _get_class_name(context, objective)
    if class_name is not None and isinstance(merged, ClassStatistics):
        merged.extend_classes(len(context.schema.classes))
        values = metric.compute_values(merged)[:, context.schema.classes.index(class_name)]
    elif merged.label_counts[0] < _MIN_LABELS_PER_CLASS * len(context.schema.classes):
        return None
    else:
        values = compute_group_values(context, merged, batch.positive_class)[0][
            :, list(metrics).index(objective.metric)
        ]
    value, group_values = float(values[0]), values[1:][np.isfinite(values[1:])]
    if not isfinite(value) or len(group_values) < _MIN_DEFINED_GROUP_COUNT:
        return None
    excess, limit = max(
        (sign * (value - limit), limit)
        for sign, limit in ((-1, objective.min), (1, objective.max))
        if limit is not None
    )
    # A share that is equal in all groups, such as a recall of 1, is only as certain as that many Bernoulli trials.
    variance = float(group_values.var(ddof=1)) or (limit * (1 - limit) if metric.maximum == 1 and 0 < limit < 1 else 0)
    return value, excess / sqrt(variance / len(group_values)) if variance else (inf if excess > 0 else -inf)
