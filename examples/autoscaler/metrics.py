"""Metrics of forecasts and allocations, and interpolation to compare policies at equal cost."""

import numpy as np
import pandas as pd

from examples.autoscaler.loads import STEP_SECONDS

HOURS_METRIC, OVERLOAD_METRIC = "container-hours", "overloaded time, %"
_PEAK_QUANTILE = 0.95  # A load at or above this quantile of its service is a peak.


def compute_forecast_metrics(forecasts: np.ndarray, actual_loads: np.ndarray) -> dict[str, float]:
    """Return errors as percentages of the actual load.

    Both arrays have shape (origins, services, horizons). They are in containers, so that services can be summed.
    """
    is_peak = actual_loads >= np.quantile(actual_loads, _PEAK_QUANTILE, axis=(0, 2), keepdims=True)
    peak_shortfall = (actual_loads - forecasts)[is_peak].clip(0).sum()
    return {
        "error, %": 100 * np.abs(forecasts - actual_loads).sum() / actual_loads.sum(),
        "under-estimation at peaks, %": 100 * peak_shortfall / actual_loads[is_peak].sum(),
    }


def compute_scaling_metrics(allocations: pd.DataFrame) -> dict[str, float]:
    """Summarize the result of `Cluster.simulate_policy`."""
    missing_counts = (allocations.required - allocations.ready).clip(0)
    return {
        HOURS_METRIC: allocations.billed.sum() * STEP_SECONDS / 3_600,
        OVERLOAD_METRIC: 100 * (allocations.ready < allocations.required).mean(),
        "scaling changes": (allocations.change != 0).sum(),
        "root mean square change": np.sqrt((allocations.change**2).mean()),
        "missing containers, %": 100 * missing_counts.sum() / allocations.required.sum(),
    }


def interpolate_overload(curve: pd.DataFrame, container_hours: float) -> float:
    """Return the overloaded time in percent at `container_hours`, or NaN outside `curve`.

    Overload decays about exponentially with cost, so it is interpolated on a log scale to avoid overestimating it.
    """
    log_overloads = _to_log_scale(curve[OVERLOAD_METRIC])
    return _from_log_scale(np.interp(container_hours, curve[HOURS_METRIC], log_overloads, np.nan, np.nan))


def interpolate_hours(curve: pd.DataFrame, overload_percent: float) -> float:
    """Return the container-hours at `overload_percent`, or NaN outside `curve`."""
    log_overloads = _to_log_scale(curve[OVERLOAD_METRIC])
    return float(np.interp(-_to_log_scale(overload_percent), -log_overloads, curve[HOURS_METRIC], np.nan, np.nan))


def _to_log_scale(percent: pd.Series | float) -> pd.Series | float:
    return np.log1p(100 * percent)


def _from_log_scale(value: float) -> float:
    return float(np.expm1(value) / 100)
