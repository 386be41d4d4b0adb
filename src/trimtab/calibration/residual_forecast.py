"""Forecast the next residual's offset and scale by regression on EWMAs of the previous ones.

The regression uses only the labels that had arrived when each request was served. So the forecast follows recent
residuals only as far as they are predictive at the actual label delay.
"""

from typing import NamedTuple, Self

import msgspec
import numpy as np
from scipy.optimize import nnls
from scipy.signal import lfilter

from trimtab.columnar.table import Array
from trimtab.protocol.policy import POLICY_DELAY_SECONDS
from trimtab.streams.rows import Rows

LATEST_ROW_COUNT = 600  # Enough for the EWMAs, so a forecast between fits reads only these.
_HALF_LIVES_LABELS = (2, 12, 72)
_DECAYS = [0.5 ** (1 / half_life) for half_life in _HALF_LIVES_LABELS]
_RIDGE_PRIOR_ROWS = 10.0  # The weight of the prior that recent residuals predict nothing.
_SCALE_FLOOR_SHARE = 0.1  # Of the mean absolute deviation. It keeps the forecast scale away from 0.


def count_known_labels(label_times: Array, request_times: Array) -> Array:
    """Return, for each request, how many of the labels had arrived. `label_times` are in order of arrival."""
    return np.asarray(np.maximum.accumulate(label_times).searchsorted(request_times - POLICY_DELAY_SECONDS))


def count_earlier_labels(rows: Rows) -> Array:
    """Return, for each row, how many of `rows` had a label when it was served. `rows` are in order of labeling."""
    known_counts = count_known_labels(rows.labeled_at, rows.time)
    return np.where(rows.sequence_number > 0, np.minimum(known_counts, np.arange(len(rows))), 0)


class EwmaRegression(msgspec.Struct, frozen=True):
    """A weighted mean of a series' EWMAs and of its mean. Values are clipped, so that outliers are not a trend."""

    mean: float
    min_value: float
    max_value: float
    coefficients: list[float]  # One for each of _HALF_LIVES_LABELS.

    @classmethod
    def fit_series(cls, values: Array, known_counts: Array, max_magnitude: float) -> Self:
        """Regress each value on the EWMAs of the first `known_counts[i]` values, by non-negative ridge regression."""
        sorted_values, tail_count = np.sort(values), len(values) // 100
        min_value, max_value = sorted_values[[tail_count, -1 - tail_count]].clip(-max_magnitude, max_magnitude).tolist()
        values = values.clip(min_value, max_value)
        centered = values - (mean := float(values.mean()))
        coefficients = np.zeros(len(_DECAYS))
        if (deviation := centered.std()) > 1e-9 * abs(mean):
            regressors = _compute_ewmas(centered := centered / deviation).take(known_counts, axis=1)
            penalties = np.diag(_RIDGE_PRIOR_ROWS / 3 / np.array(_HALF_LIVES_LABELS))
            factor = np.linalg.cholesky(regressors @ regressors.T + penalties)
            coefficients, _ = nnls(factor.T, np.linalg.solve(factor, regressors @ centered))
        return cls(mean, min_value, max_value, (coefficients / max(coefficients.sum(), 1)).tolist())

    def forecast_values(self, values: Array) -> Array:
        """Return the forecast after each number of `values`, from none to all."""
        centered, forecasts = (
            values.clip(self.min_value, self.max_value) - self.mean,
            np.full(len(values) + 1, self.mean),
        )
        for coefficient, decay in zip(self.coefficients, _DECAYS, strict=True):
            if coefficient:
                forecasts[1:] += lfilter([coefficient * (1 - decay)], [1, -decay], centered)
        return forecasts


def _compute_ewmas(values: Array) -> Array:
    ewmas = np.zeros((len(_DECAYS), len(values) + 1))
    ewmas[:, 1:] = [lfilter([1 - decay], [1, -decay], values) for decay in _DECAYS]
    return ewmas


class Forecast(NamedTuple):
    """`offsets` and `scales` have one entry for each residual, and a last one for the next request."""

    mean: float
    residuals: Array  # Minus `mean`.
    offsets: Array  # Minus `mean`.
    scales: Array


class LocationScaleModel(msgspec.Struct, frozen=True):
    offset: EwmaRegression
    deviation: EwmaRegression  # Of a residual from its forecast offset.

    @classmethod
    def fit_residuals(cls, residuals: Array, known_counts: Array, max_magnitude: float) -> Self:
        offset = EwmaRegression.fit_series(residuals, known_counts, max_magnitude)
        deviations = np.abs(residuals - offset.forecast_values(residuals)[known_counts])
        return cls(offset, EwmaRegression.fit_series(deviations, known_counts, max_magnitude))

    def forecast_residuals(self, residuals: Array, known_counts: Array) -> Forecast:
        known_counts, mean = np.append(known_counts, len(residuals)), self.offset.mean
        offsets = self.offset.forecast_values(residuals)[known_counts]
        scales = self.deviation.forecast_values(np.abs(residuals - offsets[:-1]))[known_counts]
        scales = np.maximum(scales, 0) + (_SCALE_FLOOR_SHARE * self.deviation.mean + 1e-30)
        return Forecast(mean, residuals - mean, offsets - mean, scales)
