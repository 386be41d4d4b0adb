"""Conformal intervals: the estimator's residual bounds, with a calibrated margin on each side and for each quantile."""

from typing import override

import numpy as np
from msgspec.structs import replace

from trimtab.calibration.context import ModelContext
from trimtab.calibration.error_level import fit_error_level
from trimtab.calibration.interval_forecast import IntervalForecast, list_tails
from trimtab.calibration.prediction_sets.base import PredictionSetMethod, SortedResiduals
from trimtab.calibration.quantiles import compute_conformal_quantile, compute_group_quantiles
from trimtab.calibration.residual_forecast import LATEST_ROW_COUNT, Forecast, LocationScaleModel, count_earlier_labels
from trimtab.columnar.table import Array
from trimtab.estimators.estimator import Estimates
from trimtab.protocol.policy import Rule
from trimtab.streams.rows import Rows

# The forecast and its conformal scores are refitted after this many labels and seconds,
_REFIT_LABEL_COUNT, _REFIT_SECONDS = 125, 2.0
_REFIT_MISS_COUNT = 20  # or as soon as this many of those labels miss their bounds.
# The next refit corrects for a larger residual. If the forecast followed it too, it would be corrected twice.
_MAX_FORECAST_WIDTHS = 1.5
_ROUNDING_MARGIN_WIDTHS = 1e-5  # If many residuals are equal, rounding must not put them all outside the interval.
_COMPARED_ROW_COUNT = 250  # The latest rows, on which a refitted estimator's bounds are compared with the stored ones.


class IntervalMethod(PredictionSetMethod):
    """The adaptive conformal score is the residual, minus a forecast offset and divided by a forecast scale."""

    has_width = True

    @override
    def find_misses(self, context: ModelContext, rows: Rows) -> tuple[Array, Array]:
        return ~np.isnan(rows.lower), np.array([rows.label < rows.lower, rows.label > rows.upper])

    @override
    def calibrate_split(self, context: ModelContext, rows: Rows, rule: Rule) -> Rule:
        residuals = context.compute_residuals(rows)
        margin = compute_conformal_quantile(np.abs(residuals), rows.weight, context.settings.coverage)
        quantiles = sorted(
            (level, sign * compute_conformal_quantile(sign * residuals, rows.weight, 1 - tail))
            for sign in (-1, 1)
            for level, tail in list_tails(context, sign, len(rows))
        )
        return replace(rule, lower_margin=margin, upper_margin=margin, quantile_margins=quantiles)

    @override
    def calibrate_adaptive(
        self,
        context: ModelContext,
        rows: Rows,
        weights: Array,
        levels: list[float],
        rule: Rule,
        forecast: IntervalForecast,
        *,
        use_estimates: bool,
    ) -> Rule:
        current = _apply_forecast(context, rows, forecast, use_estimates=use_estimates) or _fit_forecast(
            context, rows, weights, levels, forecast, use_estimates=use_estimates
        )
        lower, upper, values = forecast.compute_next_values(current, context.miss_rate)
        half_width = 0.5 - _ROUNDING_MARGIN_WIDTHS if use_estimates else 0.0
        # Like a bound, a quantile is rounded away from the median.
        lower_side_shift = 1 - half_width if use_estimates else 0.0
        return replace(
            rule,
            lower_margin=-lower - half_width,
            upper_margin=upper - half_width,
            quantile_margins=[
                (level, value - (lower_side_shift if level < 0.5 else half_width))
                for (level, _), value in zip(forecast.quantiles, values, strict=True)
            ],
        )

    @override
    def update_stored_estimates(self, context: ModelContext, rows: Rows, refitted: Estimates) -> Rows:
        """Move the stored bounds as the refit has moved the typical one, so the forecast does not correct that again.

        Each large miss that the refitted bounds contain gets those, so the conformal margins need not grow for it.
        """
        residuals = context.compute_residuals(rows)
        before, after = (np.abs(_normalize_residuals(residuals, bounds)) for bounds in (rows, refitted))
        is_explained = (before > _MAX_FORECAST_WIDTHS) & (after < before / 2)
        low, high, widths = rows.residual_low, rows.residual_high, _compute_widths(rows)
        if len(indices := np.flatnonzero(~is_explained & ~np.isnan(before))[-_COMPARED_ROW_COUNT:]):
            centers = (refitted.residual_low + refitted.residual_high) / 2
            shift = np.median(_normalize_residuals(centers, rows)[indices])
            factor = np.median((_compute_widths(refitted) / widths)[indices])
            low = low + widths * (0.5 + shift - factor / 2)
            high = low + widths * factor
        return replace(
            rows,
            residual_low=np.where(is_explained, refitted.residual_low, low).astype(np.float32),
            residual_high=np.where(is_explained, refitted.residual_high, high).astype(np.float32),
        )

    @override
    def compute_bound_deviations(self, rows: Rows, residuals: Array) -> list[Array]:
        """One statistic: the residual's offset from the center of its bounds, in widths."""
        return [((residuals - rows.residual_low) / _compute_widths(rows) - 0.5).clip(-1, 1)]

    @override
    def compute_residual_bounds(
        self,
        residuals: SortedResiduals,
        groups: Array,
        group_count: int,
        tail_probability: float,
        margin: float | Array,
    ) -> tuple[Array, Array]:
        levels = (tail_probability, 1 - tail_probability)
        sorted_groups = groups[residuals.row_indices]
        low, high = compute_group_quantiles(sorted_groups, residuals.values, residuals.weights, levels, group_count)
        return low - margin, high + margin


def _apply_forecast(
    context: ModelContext, rows: Rows, forecast: IntervalForecast, *, use_estimates: bool
) -> Forecast | None:
    """Return the result of the fitted `forecast` for the latest `rows`, or None if it must be refitted."""
    is_last_fitted = rows.sequence_number[::-1] == forecast.last_sequence_number
    if not forecast.model or not is_last_fitted.any() or len(rows) < context.conformal_row_count:
        return None
    new_count = int(is_last_fitted.argmax())
    if new_count >= _REFIT_LABEL_COUNT and rows.labeled_at[-1] >= rows.labeled_at[-1 - new_count] + _REFIT_SECONDS:
        return None
    rows = rows[-LATEST_ROW_COUNT:]
    residuals = context.compute_residuals(rows)
    residuals = _normalize_residuals(residuals, rows) if use_estimates else residuals
    result = forecast.model.forecast_residuals(residuals, count_earlier_labels(rows))
    checked_count = min(new_count, _REFIT_LABEL_COUNT)
    if checked_count >= _REFIT_MISS_COUNT and forecast.count_misses(result, checked_count) >= _REFIT_MISS_COUNT:
        return None
    return result


def _fit_forecast(
    context: ModelContext,
    rows: Rows,
    weights: Array,
    levels: list[float],
    forecast: IntervalForecast,
    *,
    use_estimates: bool,
) -> Forecast:
    """Refit `forecast`, with bounds at the two tails' `levels`, and return its result for `rows`."""
    residuals, known_counts = context.compute_residuals(rows), count_earlier_labels(rows)
    widths, max_magnitude = np.ones(len(rows)), np.inf
    if use_estimates:
        forecast.error_level = fit_error_level(rows, residuals, known_counts)
        residuals, widths = _normalize_residuals(residuals, rows), _compute_widths(rows)
        max_magnitude = _MAX_FORECAST_WIDTHS
    forecast.model = LocationScaleModel.fit_residuals(residuals, known_counts, max_magnitude)
    forecast.last_sequence_number = int(rows.sequence_number[-1])
    result = forecast.model.forecast_residuals(residuals, known_counts)
    forecast.fit_quantiles(context, result, weights, widths, levels)
    return result


def _compute_widths(bounds: Rows | Estimates) -> Array:
    return np.maximum(bounds.residual_high - bounds.residual_low, 1e-30)


def _normalize_residuals(residuals: Array, bounds: Rows | Estimates) -> Array:
    """Return each residual's signed distance from the center of its bounds, in widths."""
    return (residuals - (bounds.residual_low + bounds.residual_high) / 2) / _compute_widths(bounds)
