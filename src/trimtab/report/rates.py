"""Rejection rate, risk and coverage, overall and over time."""

from enum import StrEnum
from math import ceil

import msgspec
import numpy as np

from trimtab.calibration.conformal import find_misses
from trimtab.calibration.context import ModelContext
from trimtab.columnar.table import Array
from trimtab.protocol.verdict import REASON_CODES, WOULD_REJECT, Reason
from trimtab.streams.rows import Rows

_MAX_WINDOW_COUNT = 120
_WINDOW_ROW_COUNT = 400
# A short log uses smaller windows, so that its chart still has several points.
_SHORT_LOG_WINDOW_COUNT, _SHORT_LOG_WINDOW_ROW_COUNT = 20, 100
_MIN_RATE_ROW_COUNT = 20  # A rate with a smaller denominator is undefined.
_MOVING_RATE_ROW_COUNT = 1_000  # The minimum and maximum of a shorter moving rate would be mostly noise.


class Strategy(StrEnum):
    """A way to choose the requests that go to the fallback. The value is its label in the report."""

    TRIMTAB = "trimtab"
    FROZEN_THRESHOLD = "frozen threshold"
    NO_GUARD = "no guard"


class RateSeries(msgspec.Struct, frozen=True, kw_only=True):
    overall: float
    minimum: float  # This and `maximum` are of the moving rate over _MOVING_RATE_ROW_COUNT rows.
    maximum: float
    timestamps: Array  # Of each window's middle row, in epoch seconds.
    window_rates: Array  # NaN where the denominator is too small.


class ReportRates(msgspec.Struct, frozen=True, kw_only=True):
    """Each is None if too few rows define it."""

    rejection: RateSeries | None = None
    risk: RateSeries | None = None
    coverage: RateSeries | None = None
    unguarded_risk: RateSeries | None = None  # The share of all labeled predictions that were bad.


def compute_window_bounds(row_count: int, max_window_count: int = _MAX_WINDOW_COUNT) -> Array:
    """Return the row indices that bound equally large windows, so that all points have a similar sampling error."""
    short_log_window_count = min(row_count // _SHORT_LOG_WINDOW_ROW_COUNT, _SHORT_LOG_WINDOW_COUNT)
    window_count = max(row_count // _WINDOW_ROW_COUNT, short_log_window_count, 1)
    return np.linspace(0, row_count, min(window_count, max_window_count) + 1).astype(int)


def compute_rates(context: ModelContext, rows: Rows) -> ReportRates:
    """`rows` are in time order. Those from before the first policy are ignored."""
    rows = rows[rows.reason != REASON_CODES[Reason.NO_POLICY]]
    rejection = _compute_rate_series(rows.time, WOULD_REJECT[rows.reason], np.ones(len(rows), bool))
    rows = rows[~np.isnan(context.compute_residuals(rows))]
    has_prediction_set, misses_by_tail = find_misses(context, rows)
    coverage = _compute_rate_series(rows.time, misses_by_tail.sum(axis=0) == 0, has_prediction_set)
    if not context.baseline:
        return ReportRates(rejection=rejection, coverage=coverage)
    is_bad = context.baseline.find_bad_rows(rows)
    return ReportRates(
        rejection=rejection,
        risk=_compute_rate_series(rows.time, is_bad, ~WOULD_REJECT[rows.reason]),
        coverage=coverage,
        unguarded_risk=_compute_rate_series(rows.time, is_bad, np.ones(len(rows), bool)),
    )


def _compute_rate_series(timestamps: Array, is_positive: Array, is_counted: Array) -> RateSeries | None:
    """Return the share of the rows in `is_counted` that are also in `is_positive`."""
    if is_counted.sum() < _MIN_RATE_ROW_COUNT:
        return None
    bounds = compute_window_bounds(len(timestamps))
    numerators = np.add.reduceat((is_positive & is_counted).astype(int), bounds[:-1])
    denominators = np.add.reduceat(is_counted.astype(int), bounds[:-1])
    overall = float(numerators.sum() / denominators.sum())
    kernel = np.ones(min(ceil(_MOVING_RATE_ROW_COUNT / int(bounds[1])), len(numerators)))
    moving_rates = _divide_counts(
        np.convolve(numerators, kernel, "valid"),
        np.convolve(denominators, kernel, "valid"),
        min_denominator=len(kernel) * _MIN_RATE_ROW_COUNT,
    )
    moving_rates = np.concatenate([moving_rates[~np.isnan(moving_rates)], [overall]])
    return RateSeries(
        overall=overall,
        minimum=float(moving_rates.min()),
        maximum=float(moving_rates.max()),
        timestamps=timestamps[(bounds[:-1] + bounds[1:]) // 2],
        window_rates=_divide_counts(numerators, denominators, min_denominator=_MIN_RATE_ROW_COUNT),
    )


def _divide_counts(numerators: Array, denominators: Array, min_denominator: int) -> Array:
    return np.where(denominators >= min_denominator, numerators / np.maximum(denominators, 1), np.nan)
