"""Madu on trimtab. It allocates by each load's calibrated quantiles, or scales reactively if the network fails."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from examples.autoscaler.allocation import QUANTILE_LEVELS
from examples.autoscaler.baselines import compute_reactive_demand
from examples.autoscaler.cluster import STARTUP_STEPS
from examples.autoscaler.loads import HORIZON_STEPS, STEP_SECONDS, STEPS_PER_WEEK, get_future_loads
from examples.autoscaler.network import ForecastNetwork
from trimtab import Guard

# No forecast is rejected for its uncertainty, since even an uncertain forecast beats reactive scaling.
SETTINGS = {
    "estimator": "reported",
    "segments": "service",
    "quantiles": QUANTILE_LEVELS,
    "target_rejection": 0,
    "max_risk": 1,
}
CHECKED_HORIZON_STEPS = STARTUP_STEPS + 1  # The later steps of a forecast do not affect the allocation.
HORIZON_LABELS = [f"{(step + 1) * STEP_SECONDS / 60:.0f} min" for step in range(CHECKED_HORIZON_STEPS)]
PRIOR_Z_SCORES = stats.t.ppf(QUANTILE_LEVELS, df=3, scale=0.75)  # Loads have heavier tails than a Gaussian.
_REFIT_OPTIONS = {"batch_count": 200, "learning_rate": 0.005}


class Forecast(NamedTuple):
    """One step's forecast. Loads are in requests per second."""

    mean: np.ndarray  # Of shape (services, HORIZON_STEPS).
    # The next two have shape (services, CHECKED_HORIZON_STEPS, levels).
    prior_quantiles: np.ndarray
    calibrated_quantiles: np.ndarray  # A level that labels have not yet calibrated has the prior's quantile.
    is_accepted: np.ndarray  # Of shape (services, CHECKED_HORIZON_STEPS).

    def compute_demand(self, past_loads: np.ndarray) -> np.ndarray:
        """Return the quantiles to allocate by. For a rejected forecast, each is the reactive demand.

        A service's extreme quantiles rest on a few labels. Averaging them with the prior halves their noise.
        """
        reactive_demand = compute_reactive_demand(past_loads)[:, :CHECKED_HORIZON_STEPS, None]
        quantiles = (self.prior_quantiles + self.calibrated_quantiles) / 2
        return np.where(self.is_accepted[..., None], quantiles, reactive_demand)


def compute_quantiles(mean: np.ndarray, std: np.ndarray, z_scores: np.ndarray) -> np.ndarray:
    """Return the loads at `z_scores` for the checked horizons, with a last axis for the levels."""
    return mean[..., :CHECKED_HORIZON_STEPS, None] + std[..., :CHECKED_HORIZON_STEPS, None] * z_scores


class GuardedForecaster:
    """Checks each forecast with a guard, sends the labels, and refits the network on a `retrain` alert.

    Each service and checked horizon is one prediction. trimtab receives it and its label in units of the forecast's
    standard deviation, so that a service's bursts and idle hours share one scale. The `uncertainty` is in containers.
    `create_guard` takes a model version. `capacities` are requests per second per container, by service.
    """

    def __init__(
        self,
        create_guard: Callable[[str], Guard],
        network: ForecastNetwork,
        services: Sequence[str],
        capacities: np.ndarray,
    ) -> None:
        self.network, self.version = network, 1
        self._create_guard, self._guard = create_guard, create_guard("1")
        self._capacities = capacities[:, None]
        self._features = build_features(services).to_dict("records")
        # By step: the request id, the service index and the standard deviation of each forecast for that step.
        self._pending_labels: dict[int, list[tuple[str, int, float]]] = defaultdict(list)

    def make_forecast(self, past_loads: np.ndarray) -> Forecast:
        """Forecast from all the loads so far, of shape (steps, services). Call this once after each step."""
        origin = len(past_loads)
        for request_id, service_index, std in self._pending_labels.pop(origin - 1, ()):
            self._guard.label(request_id, past_loads[-1, service_index] / std)
        if any(alert.kind == "retrain" and alert.model_version == str(self.version) for alert in self._guard.alerts()):
            self._refit_network(past_loads)

        request_ids = [f"{origin}/{row['service']}/{row['horizon']}" for row in self._features]
        try:
            mean, std = (moment[0] for moment in self.network.forecast_loads(past_loads, np.array([origin])))
            predictions, uncertainties = (_flatten_checked(array) for array in (mean / std, std / self._capacities))
        except Exception as error:
            mean = std = np.full((past_loads.shape[1], HORIZON_STEPS), np.nan)
            requests = zip(request_ids, self._features, strict=True)
            verdicts = [self._guard.failure(request_id, features, error) for request_id, features in requests]
        else:
            verdicts = self._guard.check_many(request_ids, self._features, predictions, uncertainty=uncertainties)

        prior_quantiles = compute_quantiles(mean, std, PRIOR_Z_SCORES)
        quantiles, is_accepted = prior_quantiles.copy(), np.isfinite(prior_quantiles).all(axis=2)
        for index, request_id, verdict in zip(np.ndindex(is_accepted.shape), request_ids, verdicts, strict=True):
            service_index, horizon_index = index
            if is_accepted[index]:
                self._pending_labels[origin + horizon_index].append((request_id, service_index, std[index]))
            for level, quantile in verdict.quantiles.items():
                quantiles[*index, QUANTILE_LEVELS.index(level)] = quantile * std[index]
            is_accepted[index] &= verdict.accepted
        # A prior quantile must not be below a calibrated quantile of a lower level.
        return Forecast(mean, prior_quantiles, np.maximum.accumulate(quantiles, axis=2), is_accepted)

    def _refit_network(self, past_loads: np.ndarray) -> None:
        """Train on the last two weeks, and serve the result as a new version so that it is calibrated separately."""
        self.network = self.network.fit_copy(past_loads[-2 * STEPS_PER_WEEK :], **_REFIT_OPTIONS)
        self.version += 1
        self._guard.close()
        self._guard = self._create_guard(str(self.version))


def build_features(services: Sequence[str]) -> pd.DataFrame:
    """Return one row per `service` and checked `horizon`, in the order of a flattened forecast."""
    return pd.MultiIndex.from_product([services, HORIZON_LABELS], names=["service", "horizon"]).to_frame(index=False)


def build_reference(
    network: ForecastNetwork, loads: pd.DataFrame, start_step: int, capacities: np.ndarray
) -> pd.DataFrame:
    """Return labeled forecasts from `start_step` on. `network` must not be trained on those steps."""
    origins = np.arange(start_step, len(loads) - HORIZON_STEPS + 1)
    mean, std = network.forecast_loads(loads.to_numpy(), origins)
    return pd.concat([build_features(loads.columns)] * len(origins)).assign(
        prediction=_flatten_checked(mean / std),
        uncertainty=_flatten_checked(std / capacities[:, None]),
        label=_flatten_checked(get_future_loads(loads.to_numpy(), origins) / std),
    )


def _flatten_checked(values: np.ndarray) -> np.ndarray:
    return values[..., :CHECKED_HORIZON_STEPS].ravel()
