"""Fit a `WeeklyProfile` to the errors that the estimator's components missed in each hour.

An observation is a whole hour and not a row, because the errors within an hour are correlated. Each is the ratio of
two sums, minus that ratio over its week. The profile holds a shrunken EWMA for each hour of the day, plus one of the
remainder for each hour of the week.
"""

import msgspec
import numpy as np
from scipy.signal import lfilter

from trimtab.columnar.table import Array
from trimtab.estimators.estimator import Estimates
from trimtab.estimators.weekly_profile import HOURS_PER_WEEK, SECONDS_PER_HOUR, Adjustment, WeeklyProfile

MAX_WEEK_COUNT = 104
_HOURS_PER_DAY = 24
_SUM_COUNT = 5
_HALF_WEIGHT_ROW_COUNT = 4  # An hour with this many rows has half of the weight of one with very many.
_MAX_RESIDUAL_WIDTHS = 1.5
# The prequential loss selects a half-life, in days or weeks, and the weight of the prior that the hour has no effect.
_HALF_LIVES_PERIODS = (8, 40, 400)
_PRIOR_HOUR_COUNTS = (1, 4, 16, 64)
_MIN_DAY_COUNT = 3  # Of the days that were predicted from earlier ones.
_MIN_GAIN_STANDARD_ERRORS = 1.5
_MIN_FACTOR, _MAX_FACTOR = 0.1, 10.0
_DECIMAL_COUNT = 3


class HourlyErrors(msgspec.Struct):
    """Sums over held-out rows, for each hour of the latest weeks that have any."""

    weeks: Array = msgspec.field(default_factory=lambda: np.empty(0))  # Unix times in whole weeks, ascending.
    # (sum, week, hour). The sums are of 1, the error, the expected error, and the residual's offset from the center of
    # its bounds and its absolute deviation from the profile's shift, both in widths.
    sums: Array = msgspec.field(default_factory=lambda: np.empty((_SUM_COUNT, 0, HOURS_PER_WEEK), np.float32))
    lag_hours: float = 0.0  # The mean age of the last rows that were added. The profile lags by about as much.

    def add_rows(self, times: Array, residuals: Array, estimates: Estimates, profile: WeeklyProfile | None) -> None:
        """`estimates` are from before the fit to these rows, and without `profile`, which is the current one."""
        if not (has_time := np.isfinite(times)).any():
            return
        times, residuals, estimates = times[has_time], residuals[has_time], estimates[has_time]
        widths = estimates.residual_high - estimates.residual_low
        offsets = _divide_or_zero(residuals - estimates.residual_low - widths / 2, widths)
        offsets = offsets.clip(-_MAX_RESIDUAL_WIDTHS, _MAX_RESIDUAL_WIDTHS)
        deviations = offsets - (profile.get_adjustments(times)[1] if profile else 0)
        deviations = np.abs(deviations - np.median(deviations))
        row_weeks, hours = np.divmod(times // SECONDS_PER_HOUR, HOURS_PER_WEEK)
        weeks = np.union1d(self.weeks, row_weeks)
        cells = weeks.searchsorted(row_weeks) * HOURS_PER_WEEK + hours.astype(int)
        columns = (np.ones(len(times)), np.abs(residuals), estimates.expected_error, offsets, deviations)
        sums = np.array([np.bincount(cells, column, len(weeks) * HOURS_PER_WEEK) for column in columns])
        sums = sums.reshape(_SUM_COUNT, len(weeks), HOURS_PER_WEEK)
        sums[:, weeks.searchsorted(self.weeks)] += self.sums
        self.weeks, self.sums = weeks[-MAX_WEEK_COUNT:], sums[:, -MAX_WEEK_COUNT:].clip(-1e38, 1e38).astype(np.float32)
        self.lag_hours = float(np.subtract(*np.quantile(times, [0.75, 0.25]))) / SECONDS_PER_HOUR

    def fit_profile(self) -> WeeklyProfile | None:
        """Return None unless the hour of the day or of the week has predicted later errors."""
        if np.count_nonzero(self.sums[0].reshape(-1, _HOURS_PER_DAY).any(axis=1)) <= _MIN_DAY_COUNT:
            return None
        row_counts, errors, expected_errors, offsets, deviations = self.sums.astype(float)
        weights = 1 / (row_counts + _HALF_WEIGHT_ROW_COUNT)
        effects = np.array(
            [
                self._fit_effects(errors, expected_errors, weights, is_relative=True),
                self._fit_effects(offsets, row_counts, weights, is_relative=False),
                self._fit_effects(deviations, row_counts, weights, is_relative=True),
            ]
        )
        if not effects.any():
            return None
        effects[::2] = (1 + effects[::2]).clip(_MIN_FACTOR, _MAX_FACTOR)
        return WeeklyProfile([Adjustment(*values) for values in effects.round(_DECIMAL_COUNT).T.tolist()])

    def _fit_effects(self, sums: Array, denominators: Array, weights: Array, *, is_relative: bool) -> Array:
        """Return, for each hour of the week, how far `sums / denominators` is from its mean over the same week."""
        values, weights = _divide_or_zero(sums, denominators), weights * denominators
        means = _divide_or_zero((weights * values).sum(axis=1), weights.sum(axis=1))[:, None]
        values = _divide_or_zero(values - means, means) if is_relative else values - means
        weights = _divide_or_zero(weights * np.count_nonzero(weights), weights.sum())
        effects = np.zeros(HOURS_PER_WEEK)
        for period in (_HOURS_PER_DAY, HOURS_PER_WEEK):
            lag_periods = 1 + int(self.lag_hours // period)
            period_effects, values = _fit_period(values.reshape(-1, period), weights.reshape(-1, period), lag_periods)
            effects += np.resize(period_effects, HOURS_PER_WEEK)
        return effects


def _fit_period(values: Array, weights: Array, lag_periods: int) -> tuple[Array, Array]:
    """Return the forecast for the next row of the (period, hour) matrix `values`, and the past forecasts' residuals.

    Each row is forecast from those that are at least `lag_periods` earlier. The forecasts are 0 unless they lower the
    loss significantly, with the days as independent observations.
    """
    best_loss, next_forecast, residuals = np.inf, np.zeros(values.shape[1]), values
    for half_life in _HALF_LIVES_PERIODS:
        sums, total_weights = lfilter([1], [1, -(0.5 ** (1 / half_life))], [weights * values, weights], axis=1)
        for prior_weight in _PRIOR_HOUR_COUNTS:
            forecasts, differences = sums / (total_weights + prior_weight), values.copy()
            differences[lag_periods:] -= forecasts[:-lag_periods]
            if (loss := np.vdot(weights, differences**2)) < best_loss:
                best_loss, next_forecast, residuals = loss, forecasts[-1], differences
    gains = (weights * (values**2 - residuals**2)).reshape(-1, _HOURS_PER_DAY).sum(axis=1)
    gains = gains[gains != 0]
    if len(gains) < _MIN_DAY_COUNT or gains.mean() <= _MIN_GAIN_STANDARD_ERRORS * gains.std(ddof=1) / len(gains) ** 0.5:
        return np.zeros(values.shape[1]), values
    return next_forecast, residuals


def _divide_or_zero(numerators: Array, denominators: Array) -> Array:
    return np.asarray(np.divide(numerators, denominators, np.zeros(numerators.shape), where=denominators > 0))
