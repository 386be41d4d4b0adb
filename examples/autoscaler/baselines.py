"""Reactive scaling, tempered margins, and the baseline forecasters.

Each forecaster takes `loads` of shape (steps, services), and `origins`: the first step of each forecast.
It returns loads of shape (origins, services, horizons).
"""

import warnings

import numpy as np
from statsmodels.tsa.arima.model import ARIMA

from examples.autoscaler.loads import HORIZON_STEPS, STEPS_PER_DAY, get_future_loads

ARIMA_ORDER = (2, 1, 1)
HEADROOM_FACTOR = 1.4  # The safety factor of policies that have no variance estimate.
_STABILIZATION_WINDOW_STEPS = 3
_TEMPERING_FIXED_POINT_CONTAINERS = 10  # The margin that tempering does not change.


def compute_reactive_demand(loads: np.ndarray, headroom_factor: float = HEADROOM_FACTOR) -> np.ndarray:
    """Return the load to provision for, of shape (services, horizons).

    As in Kubernetes, this uses the maximum over a stabilization window: it scales up at once, and down with a delay.
    """
    return headroom_factor * loads[-_STABILIZATION_WINDOW_STEPS:].max(axis=0)[:, None].repeat(HORIZON_STEPS, axis=1)


def temper_margins(margins: np.ndarray, capacities: np.ndarray) -> np.ndarray:
    """Replace each margin of `m` containers with `sqrt(10 * m)`, which moves containers to loads with low variance.

    `margins` has shape (origins, services, horizons). It and `capacities`, per container, are in requests per second.
    """
    return np.sqrt(margins * _TEMPERING_FIXED_POINT_CONTAINERS * capacities[:, None])


def forecast_last_value(loads: np.ndarray, origins: np.ndarray) -> np.ndarray:
    return loads[origins - 1, :, None].repeat(HORIZON_STEPS, axis=2)


def forecast_seasonal_naive(loads: np.ndarray, origins: np.ndarray) -> np.ndarray:
    return get_future_loads(loads, origins - STEPS_PER_DAY)


def forecast_arima(loads: np.ndarray, origins: np.ndarray, training_steps: int) -> np.ndarray:
    """Fit one model per service to the first `training_steps`, then run its Kalman filter over all of `loads`."""
    forecasts = []
    for series in loads.T:
        scale = series[:training_steps].mean()
        with warnings.catch_warnings(action="ignore"):  # statsmodels warns of starting values that it then replaces.
            model = ARIMA(series[:training_steps] / scale, order=ARIMA_ORDER).fit(cov_type="none")
        with warnings.catch_warnings():  # statsmodels itself calls numpy.require in a deprecated way.
            warnings.filterwarnings("ignore", "Passing several requirements", DeprecationWarning, "statsmodels")
            filtered = model.apply(series / scale).filter_results
        design, transition = filtered.design[0, :, 0], filtered.transition[:, :, 0]
        state_to_forecast = np.array(
            [design @ np.linalg.matrix_power(transition, steps) for steps in range(HORIZON_STEPS)]
        )
        forecasts.append(scale * (state_to_forecast @ filtered.predicted_state[:, origins]).T)
    return np.stack(forecasts, axis=1).clip(0)
