"""The conformal quantiles of the next residual, as functions of its forecast offset and scale."""

from itertools import product
from math import isclose

import msgspec
import numpy as np

from trimtab.calibration.context import ModelContext
from trimtab.calibration.quantiles import compute_conformal_quantile, has_enough_rows
from trimtab.calibration.residual_forecast import EwmaRegression, Forecast, LocationScaleModel
from trimtab.calibration.score_window import limit_level, select_window
from trimtab.columnar.table import Array

# Each tail selects how strongly it follows the forecast: an outage lowers the lower bound, and not the upper one.
_OFFSET_GAINS, _SCALE_EXPONENTS = (1.0, 0.0, 0.5, 1.5, 2.0), (1.0, 0.5, 1.5)
_MIN_LOSS_REDUCTION = 0.005  # The share by which another pair must beat the first.
_MIN_SELECTION_MISS_COUNT = 50  # Expected in one tail.
_EXPECTED_TAIL_COUNT = 5  # The scores beyond an extreme quantile in its window. A longer window lags after a shift.
_CURRENT_ROW_COUNT = 25
_MAX_RANGE_FACTOR = 1.5  # A bound is at most this many times as far from the mean as any recent residual.


class ConformalQuantile(msgspec.Struct, frozen=True):
    """A quantile of the residual, minus the mean offset."""

    offset_gain: float = 1.0
    scale_exponent: float = 1.0
    score: float = 0.0

    def compute_values(self, offsets: Array, scales: Array) -> Array:
        return np.asarray(self.offset_gain * offsets + self.score * scales**self.scale_exponent)


class IntervalForecast(msgspec.Struct):
    """One segment's fitted forecasts. An update between two fits only applies them to the latest labels."""

    model: LocationScaleModel | None = None
    last_sequence_number: int = 0  # Of the last row that `model` was fitted to.
    bounds: tuple[ConformalQuantile, ConformalQuantile] = (ConformalQuantile(), ConformalQuantile())
    quantiles: list[tuple[float, ConformalQuantile]] = []  # For the setting `quantiles`, by ascending level.
    error_level: EwmaRegression | None = None  # See `fit_error_level`.

    def fit_quantiles(
        self, context: ModelContext, forecast: Forecast, weights: Array, widths: Array, levels: list[float]
    ) -> None:
        """`levels` are the corrected ones of the two tails. `widths` convert each residual to the label's unit."""
        residuals, offsets, scales = forecast.residuals, forecast.offsets[:-1], forecast.scales[:-1]
        miss_rate, scores = context.miss_rate, _compute_scores(forecast, 1, 1)
        current_score = (np.median(residuals[-_CURRENT_ROW_COUNT:]) - forecast.offsets[-1]) / forecast.scales[-1]
        window_rows = select_window(scores, weights, context.conformal_row_count, miss_rate, current_score)

        bounds, quantiles = [], {}
        for sign, corrected_level in zip((-1, 1), levels, strict=True):
            gains = _select_gains(sign * residuals, sign * offsets, scales, weights * widths, miss_rate)
            scores, score_weights = sign * _compute_scores(forecast, *gains)[-window_rows:], weights[-window_rows:]
            bound_level = limit_level(scores, score_weights, corrected_level, miss_rate)
            bounds.append(
                ConformalQuantile(*gains, sign * compute_conformal_quantile(scores, score_weights, bound_level))
            )
            for level, tail in list_tails(context, sign, len(residuals)):
                # A level gets a share of the bound's gains and correction, which falls to none at the median.
                gain, exponent = (float(np.interp(tail, [miss_rate, 0.5], [value, 1])) for value in gains)
                side_level = float(np.interp(tail, [0, miss_rate, 0.5], [1, bound_level, 0.5]))
                # A level near the median needs fewer scores than a bound, and an extreme one may need more.
                row_count = min(max(window_rows * miss_rate / tail, context.conformal_row_count), window_rows)
                latest = slice(-round(max(row_count, _EXPECTED_TAIL_COUNT / tail)), None)
                scores = sign * _compute_scores(forecast, gain, exponent)[latest]
                score = sign * compute_conformal_quantile(scores, weights[latest], side_level)
                quantiles[level] = ConformalQuantile(gain, exponent, score)
        self.bounds, self.quantiles = (bounds[0], bounds[1]), [(level, quantiles[level]) for level in sorted(quantiles)]

    def count_misses(self, forecast: Forecast, row_count: int) -> int:
        """Return how many of the last `row_count` residuals of `forecast` lie outside the bounds."""
        latest = slice(len(forecast.residuals) - row_count, len(forecast.residuals))
        lower, upper = (
            bound.compute_values(forecast.offsets[latest], forecast.scales[latest]) for bound in self.bounds
        )
        return int(np.count_nonzero((forecast.residuals[latest] < lower) | (forecast.residuals[latest] > upper)))

    def compute_next_values(self, forecast: Forecast, miss_rate: float) -> tuple[float, float, list[float]]:
        """Return the next residual's two bounds, and its `quantiles`, which cross neither each other nor a bound."""

        def compute_value(quantile: ConformalQuantile) -> float:
            return forecast.mean + float(quantile.compute_values(forecast.offsets[-1], forecast.scales[-1]))

        # At the start of a burst, both the scale and the scores rise, and their product would count it twice.
        min_value, max_value = (
            forecast.mean + _MAX_RANGE_FACTOR * float(extreme)
            for extreme in (forecast.residuals.min(initial=0), forecast.residuals.max(initial=0))
        )
        lower, upper = sorted(min(max(compute_value(bound), min_value), max_value) for bound in self.bounds)
        values = []
        for level, quantile in self.quantiles:
            tail, bound = (level, lower) if level < 0.5 else (1 - level, upper)
            if isclose(tail, miss_rate):
                values.append(bound)
            elif tail > miss_rate:
                values.append(min(max(compute_value(quantile), lower), upper))
            else:
                values.append((min if level < 0.5 else max)(compute_value(quantile), bound))
        return lower, upper, sorted(values)


def list_tails(context: ModelContext, sign: int, row_count: int) -> list[tuple[float, float]]:
    """Return the levels of `quantiles` on one side of the median for which `row_count` is enough, with their tails."""
    tails = [
        (level, min(level, 1 - level)) for level in context.settings.quantile_levels if (level < 0.5) == (sign < 0)
    ]
    return [(level, tail) for level, tail in tails if has_enough_rows(row_count, tail)]


def _compute_scores(forecast: Forecast, offset_gain: float, scale_exponent: float) -> Array:
    return (forecast.residuals - offset_gain * forecast.offsets[:-1]) / forecast.scales[:-1] ** scale_exponent


def _select_gains(
    residuals: Array, offsets: Array, scales: Array, weights: Array, miss_rate: float
) -> tuple[float, float]:
    """Return the offset gain and the scale exponent with which an upper bound has the lowest pinball loss."""
    # A forecast that is constant gives the same loss for every value.
    gains, exponents = _OFFSET_GAINS[: None if offsets.any() else 1], _SCALE_EXPONENTS[: None if np.ptp(scales) else 1]
    if len(residuals) * miss_rate < _MIN_SELECTION_MISS_COUNT:
        return 1.0, 1.0
    deviations, rank = residuals - np.array(gains)[:, None] * offsets, int((1 - miss_rate) * len(residuals))
    losses = []
    for exponent in exponents:
        powers = scales**exponent
        scores = deviations / powers
        scores -= np.partition(scores, rank)[:, rank, None]
        losses += ((np.maximum(scores, 0) - miss_rate * scores) @ (weights * powers)).tolist()
    losses[0] *= 1 - _MIN_LOSS_REDUCTION
    exponent, gain = list(product(exponents, gains))[int(np.argmin(losses))]
    return gain, exponent
