"""The gain from rejecting: the error that the model would have made, minus the fallback's error and cost."""

import msgspec
import numpy as np

from trimtab.calibration.context import ModelContext
from trimtab.calibration.rolling_set import RollingSet
from trimtab.columnar.table import Array
from trimtab.protocol.verdict import IS_REJECTED
from trimtab.status import FallbackValue
from trimtab.streams.rows import Rows

_MIN_REPORTS_PER_BIN = 30
_MAX_BIN_COUNT = 5


class FallbackStatistics(msgspec.Struct):
    """Totals over the rejected requests that have both a label and a fallback report."""

    rejection_count: int = 0
    total_gain: float = 0.0  # In the units of the model's error.

    def add_rows(self, context: ModelContext, labeled_rows: Rows) -> None:
        has_report = IS_REJECTED[labeled_rows.reason] & ~np.isnan(labeled_rows.fallback_cost)
        if has_report.any():
            rows = labeled_rows[has_report]
            gains = np.abs(context.compute_residuals(rows)) - _compute_fallback_losses(context, rows)
            self.rejection_count += len(rows)
            self.total_gain += float(gains.sum())

    def compute_value(self, context: ModelContext, labeled: RollingSet, weights: Array) -> FallbackValue | None:
        """Return the totals, and the best target for the calibration set `labeled`. None before the first report."""
        if not self.rejection_count:
            return None
        best_target = _find_best_target(context, labeled, weights)
        return FallbackValue(self.rejection_count, self.total_gain, self.total_gain / self.rejection_count, best_target)


def _compute_fallback_losses(context: ModelContext, rows: Rows) -> Array:
    """Return the fallback's error plus its cost: only the cost if it gave no answer, and NaN without a report."""
    errors = np.abs(context.task.compute_residuals(rows.label, rows.fallback_answer))
    return np.asarray(np.nan_to_num(errors) + rows.fallback_cost)


def _find_best_target(context: ModelContext, labeled: RollingSet, weights: Array) -> float | None:
    """Return the rejection rate with the largest total gain, or None if there are too few fallback reports.

    For a row without a report, the fallback's loss is interpolated from the rows that are nearest in uncertainty.
    """
    descending = np.argsort(-labeled.score)[: (~np.isnan(labeled.score)).sum()]
    rows, weights = labeled.rows[descending], weights[descending]
    losses = _compute_fallback_losses(context, rows)
    reported_indices = np.flatnonzero(~np.isnan(losses))
    if len(reported_indices) < _MIN_REPORTS_PER_BIN:
        return None
    bins = np.array_split(reported_indices, min(_MAX_BIN_COUNT, len(reported_indices) // _MIN_REPORTS_PER_BIN))
    bin_centers, bin_losses = [indices.mean() for indices in bins], [losses[indices].mean() for indices in bins]
    gains = np.abs(context.compute_residuals(rows)) - np.interp(np.arange(len(rows)), bin_centers, bin_losses)
    cumulative_gains = np.cumulative_sum(weights * gains, include_initial=True)
    return float(weights[: cumulative_gains.argmax()].sum() / weights.sum())
