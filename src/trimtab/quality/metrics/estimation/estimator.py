"""Estimate each window's metrics when it closes, and learn from the errors once its labels have arrived."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from trimtab.calibration.context import ModelContext
from trimtab.estimators.tasks import TaskName
from trimtab.quality.metrics.estimation.bounds import ErrorHistory
from trimtab.quality.metrics.estimation.class_model import ClassLabelModel
from trimtab.quality.metrics.estimation.regression_model import RegressionLabelModel
from trimtab.quality.metrics.estimation.simulation import (
    LabelDraws,
    SimulatedMetrics,
    draw_stratified_uniforms,
    simulate_metrics,
)
from trimtab.quality.metrics.estimation.training_data import LabelModelRows, build_training_data
from trimtab.quality.metrics.registry import METRICS_BY_TASK
from trimtab.quality.metrics.slices import compute_slice_table, group_versions
from trimtab.quality.metrics.window import MetricWindow, WindowEstimates
from trimtab.streams.rows import Rows

type LabelModel = RegressionLabelModel | ClassLabelModel  # msgspec selects one by its tag.

LABEL_MODELS: frozendict[TaskName, type[LabelModel]] = frozendict(
    {"regression": RegressionLabelModel, "classification": ClassLabelModel}
)
MIN_TRAINING_ROW_COUNT = 100
MAX_TOKEN_COUNT, SECONDS_PER_TOKEN = 32.0, 5.0  # A token bucket in event time limits the cost of short windows.
_REFIT_LABEL_COUNT = 1_000  # Or half of the rows of the last fit, if that is fewer.
_MIN_EVALUATED_LABEL_COUNT = 30
_COMPLETE_LABEL_SHARE = 0.9


class LabelHistory(NamedTuple):
    """The labeled rows of one version, oldest first. A row's `weight` is its weight in the fit."""

    version_number: int
    reference_rows: Rows
    live_rows: Rows


class FittedLabelModel(msgspec.Struct, frozen=True):
    model: LabelModel
    feature_indices: list[int]
    row_count: int
    last_label_time: float | None  # In epoch seconds. None if it was fitted to the reference alone.


class MetricEstimator(msgspec.Struct):
    """No alert and no policy depends on it."""

    models: dict[int, FittedLabelModel] = {}  # By `ModelVersion.number`.
    error_histories: dict[str, ErrorHistory] = {}  # By metric.
    token_count: float = MAX_TOKEN_COUNT
    refilled_at: float | None = None

    def consume_token(self, time: float) -> bool:
        """Return whether a window that ends at `time` may be estimated."""
        elapsed_seconds = 0.0 if self.refilled_at is None else max(time - self.refilled_at, 0)
        self.token_count = min(self.token_count + elapsed_seconds / SECONDS_PER_TOKEN, MAX_TOKEN_COUNT)
        self.refilled_at = time
        if self.token_count < 1:
            return False
        self.token_count -= 1
        return True

    def estimate_window(
        self, context: ModelContext, window: MetricWindow, unlabeled_rows: Rows, histories: Mapping[str, LabelHistory]
    ) -> None:
        """Set `window.estimates`. `unlabeled_rows` are a weighted sample of its predictions that have no label yet.

        `histories` has every active version, by name. A version with too few labels gets no estimate.
        """
        active_numbers = {history.version_number for history in histories.values()}
        self.models = {number: model for number, model in self.models.items() if number in active_numbers}
        rng, draws_by_version = np.random.default_rng(window.index), {}
        indices_by_version = dict(window.split_versions(unlabeled_rows.version))
        for name in sorted(window.versions.keys() & histories.keys()):
            if fitted := self._update_model(context, histories[name], rng):
                rows = unlabeled_rows[indices_by_version.get(name, slice(0))]
                data = LabelModelRows.from_rows(context, rows, fitted.feature_indices)
                data = data[~np.isnan(data.samples.prediction)]
                labels = fitted.model.draw_labels(context, data, draw_stratified_uniforms(len(data), rng), rng)
                draws_by_version[name] = LabelDraws(data.samples, labels)
        if draws_by_version:
            simulations = simulate_metrics(context, window, draws_by_version)
            window.estimates = {name: self._add_bounds(context, metrics) for name, metrics in simulations.items()}

    def _update_model(
        self, context: ModelContext, history: LabelHistory, rng: np.random.Generator
    ) -> FittedLabelModel | None:
        """Return the version's label model, after a refit if it has enough new labels."""
        fitted, label_times = self.models.get(history.version_number), history.live_rows.labeled_at
        if fitted:
            last_label_time = -np.inf if fitted.last_label_time is None else fitted.last_label_time
            if (label_times > last_label_time).sum() < min(_REFIT_LABEL_COUNT, fitted.row_count / 2):
                return fitted
        data, feature_indices = build_training_data(context, [history.reference_rows, history.live_rows])
        if len(data) >= MIN_TRAINING_ROW_COUNT:
            fitted = self.models[history.version_number] = FittedLabelModel(
                model=LABEL_MODELS[context.task_name].fit_model(context, data, rng),
                feature_indices=feature_indices,
                row_count=len(data),
                last_label_time=float(label_times[-1]) if len(label_times) else None,
            )
        return fitted

    def _add_bounds(self, context: ModelContext, simulated: SimulatedMetrics) -> WindowEstimates:
        metrics = METRICS_BY_TASK[context.task_name].metrics
        factors = [self._get_error_history(context, name).get_width_factor() for name in metrics]
        half_widths = simulated.standard_deviations * factors
        lower = np.maximum(simulated.means - half_widths, [metric.minimum for metric in metrics.values()])
        upper = np.minimum(simulated.means + half_widths, [metric.maximum for metric in metrics.values()])
        return WindowEstimates(
            slice_names=simulated.slice_names,
            metric_names=list(metrics),
            values=np.stack([simulated.means, lower, upper], axis=2),
            noise=simulated.standard_deviations[0].copy(),
        )

    def evaluate_estimates(self, context: ModelContext, windows: Sequence[MetricWindow], labeled_before: float) -> None:
        """Record the errors of each window that has most of its labels, or that ended before `labeled_before`."""
        for window in windows:
            is_complete = window.joined_count >= _COMPLETE_LABEL_SHARE * window.row_count or window.end < labeled_before
            has_labels = window.joined_count >= min(_MIN_EVALUATED_LABEL_COUNT, window.row_count)
            if window.estimates and not window.is_evaluated and is_complete and has_labels:
                window.is_evaluated = True
                self._record_errors(context, window)

    def _record_errors(self, context: ModelContext, window: MetricWindow) -> None:
        """Only the estimate for the most rows counts, since those of one window are not independent."""
        parts_by_version = group_versions(window)
        name = max(
            window.estimates, key=lambda name: sum(part.verdict_row_counts.sum() for _, part in parts_by_version[name])
        )
        estimates = window.estimates[name]
        table = compute_slice_table(context, parts_by_version[name], window.positive_class)
        realized = dict(zip(METRICS_BY_TASK[context.task_name].metrics, table.values[0].tolist(), strict=True))
        labeled_share = float(table.label_counts[0] / table.row_counts[0])
        for index, metric in enumerate(estimates.metric_names):
            error = realized.get(metric, np.nan) - float(estimates.values[0, index, 0])
            self._get_error_history(context, metric).add_error(error, float(estimates.noise[index]), labeled_share)

    def _get_error_history(self, context: ModelContext, metric: str) -> ErrorHistory:
        prior_ratio = LABEL_MODELS[context.task_name].prior_error_ratio
        return self.error_histories.setdefault(metric, ErrorHistory(squared_ratio_sum=prior_ratio**2))
