"""Train on six days, calibrate on the seventh, and autoscale for the following week."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import simpy

from examples.autoscaler import baselines
from examples.autoscaler.allocation import QUANTILE_LEVELS, allocate_containers
from examples.autoscaler.cluster import Cluster
from examples.autoscaler.loads import (
    HORIZON_STEPS,
    STEP_SECONDS,
    STEPS_PER_DAY,
    STEPS_PER_WEEK,
    WORLD_CUP_SERVICE,
    generate_client_trace,
    generate_world_cup_trace,
    get_future_loads,
    select_service_loads,
)
from examples.autoscaler.metrics import (
    HOURS_METRIC,
    OVERLOAD_METRIC,
    compute_forecast_metrics,
    compute_scaling_metrics,
    interpolate_hours,
    interpolate_overload,
)
from examples.autoscaler.network import ForecastNetwork
from examples.autoscaler.planners import Planner, plan_exact, plan_greedy, plan_smoothed
from examples.autoscaler.plot import (
    BOUND_LEVEL,
    EXCEEDANCE_TABLE,
    GUARDED_POLICY,
    MADU_POLICY,
    REACTIVE_POLICY,
    plot_results,
)
from examples.autoscaler.profiles import estimate_profiles, generate_profiles
from examples.autoscaler.system import (
    CHECKED_HORIZON_STEPS,
    HORIZON_LABELS,
    PRIOR_Z_SCORES,
    SETTINGS,
    Forecast,
    GuardedForecaster,
    build_reference,
    compute_quantiles,
)
from examples.common.comparison import POLICIES_TABLE
from examples.common.trial import Example, Trial

TRAINING_STEPS = STEPS_PER_WEEK - STEPS_PER_DAY
MADU_Z_SCORE = 1.645  # The Gaussian quantile at BOUND_LEVEL.
# The safety factors that give the cost-overload curves of Madu and of reactive scaling.
_SWEEP_Z_SCORES = (-1, 0, 0.5, 1, 1.5, 2, 2.5, 3, 4, 6, 12, 30)
_SWEEP_HEADROOM_FACTORS = (0.8, 1.1, 1.4, 1.7, 2.1, 3, 5, 10)


def run_trial(trial: Trial, request_rates: pd.DataFrame, worldcup_requests: pd.DataFrame) -> None:
    service_loads, rng = select_service_loads(request_rates, worldcup_requests, trial.seed), trial.create_rng()
    loads = service_loads.to_numpy()
    end_step = STEPS_PER_WEEK + STEPS_PER_DAY if trial.is_quick else len(loads) - HORIZON_STEPS + 1
    origins = np.arange(STEPS_PER_WEEK, end_step)
    true_profiles = generate_profiles(rng, loads.mean(axis=0))
    cluster = Cluster(service_loads[:end_step], STEPS_PER_WEEK, true_profiles, estimate_profiles(rng, true_profiles))
    capacities, actual_loads = cluster.estimated_profiles.compute_capacities(), get_future_loads(loads, origins)

    def train_network(is_madu: bool) -> ForecastNetwork:
        network = ForecastNetwork.create_untrained(loads[:TRAINING_STEPS], is_madu, trial.seed)
        return network.fit_copy(loads[:TRAINING_STEPS], 60 if trial.is_quick else 500)

    def simulate_predictive(demands: np.ndarray, planner: Planner = plan_smoothed) -> pd.DataFrame:
        """Scale for `demands`, one per origin. They can be precomputed, since loads do not depend on allocations."""
        return cluster.simulate_scaling(
            simpy.Environment(), lambda past_loads: demands[len(past_loads) - STEPS_PER_WEEK], planner
        )

    def simulate_reactive(headroom_factor: float) -> pd.DataFrame:
        estimate_demand = partial(baselines.compute_reactive_demand, headroom_factor=headroom_factor)
        return cluster.simulate_scaling(simpy.Environment(), estimate_demand, plan_exact)

    network = train_network(is_madu=True)
    mean, std = network.forecast_loads(loads, origins)
    madu_bounds, prior_quantiles = mean + MADU_Z_SCORE * std, compute_quantiles(mean, std, PRIOR_Z_SCORES)
    guarded_allocations, step_forecasts = simulate_guarded(trial, cluster, network)
    guarded_forecast = Forecast(*map(np.array, zip(*step_forecasts, strict=True)))
    calibrated_bounds = guarded_forecast.calibrated_quantiles[..., QUANTILE_LEVELS.index(BOUND_LEVEL)]
    baseline_forecasts = {
        "seasonal naive": baselines.forecast_seasonal_naive(loads, origins),
        "ARIMA": baselines.forecast_arima(loads, origins, TRAINING_STEPS),
        "plain sequence-to-sequence": train_network(is_madu=False).forecast_loads(loads, origins)[0],
    }

    for name, forecast_loads in {
        "last value": baselines.forecast_last_value(loads, origins),
        **baseline_forecasts,
        MADU_POLICY: mean,
        GUARDED_POLICY: guarded_forecast.mean,
        f"{MADU_POLICY}, its bound": madu_bounds,
    }.items():
        metrics = compute_forecast_metrics(forecast_loads / capacities[:, None], actual_loads / capacities[:, None])
        trial.record("Forecasts", name, metrics)
    for name, bounds in {MADU_POLICY: madu_bounds, GUARDED_POLICY: calibrated_bounds}.items():
        is_exceeded = actual_loads[..., :CHECKED_HORIZON_STEPS] > bounds[..., :CHECKED_HORIZON_STEPS]
        exceedance_percents = 100 * is_exceeded.mean(axis=(0, 1))
        trial.record(EXCEEDANCE_TABLE, name, dict(zip(HORIZON_LABELS, exceedance_percents, strict=True)))

    allocations_by_policy = {
        REACTIVE_POLICY: simulate_reactive(baselines.HEADROOM_FACTOR),
        **{name: simulate_predictive(baselines.HEADROOM_FACTOR * means) for name, means in baseline_forecasts.items()},
        MADU_POLICY: simulate_predictive(madu_bounds),
        f"{MADU_POLICY}, tempered": simulate_predictive(
            mean + baselines.temper_margins(MADU_Z_SCORE * std, capacities)
        ),
        f"{MADU_POLICY}, by the prior's quantiles": simulate_allocation(
            simpy.Environment(), cluster, lambda past_loads: prior_quantiles[len(past_loads) - STEPS_PER_WEEK]
        ),
        GUARDED_POLICY: guarded_allocations,
        f"{GUARDED_POLICY}, equal coverage": simulate_predictive(calibrated_bounds, plan_greedy),
    }
    compare_policies(
        trial,
        allocations_by_policy,
        madu_sweep=[simulate_predictive(mean + z_score * std) for z_score in _SWEEP_Z_SCORES],
        reactive_sweep=list(map(simulate_reactive, _SWEEP_HEADROOM_FACTORS)),
    )
    for name, planner in {"exactly as needed": plan_exact, "greedy": plan_greedy, "smoothed": plan_smoothed}.items():
        trial.record("Madu, by plan", name, compute_scaling_metrics(simulate_predictive(madu_bounds, planner)))


def simulate_allocation(
    env: simpy.Environment, cluster: Cluster, estimate_quantiles: Callable[[np.ndarray], np.ndarray]
) -> pd.DataFrame:
    """Scale with `allocate_containers`. `estimate_quantiles` takes the loads so far. Both are in requests/s."""
    capacities = cluster.estimated_profiles.compute_capacities()[:, None, None]
    return cluster.simulate_policy(
        env, lambda past_loads, counts: allocate_containers(counts, estimate_quantiles(past_loads) / capacities)
    )


def simulate_guarded(trial: Trial, cluster: Cluster, network: ForecastNetwork) -> tuple[pd.DataFrame, list[Forecast]]:
    """Run Madu with trimtab's loop. Return the allocations, and the forecast that was made at each step."""
    capacities, forecasts, versions = cluster.estimated_profiles.compute_capacities(), [], []
    reference = build_reference(network, cluster.loads[:STEPS_PER_WEEK], TRAINING_STEPS, capacities)
    duration_seconds = (len(cluster.loads) - STEPS_PER_WEEK) * STEP_SECONDS
    with trial.deploy(reference, duration_seconds, STEP_SECONDS, **SETTINGS) as deployment:
        forecaster = GuardedForecaster(deployment.create_guard, network, cluster.loads.columns, capacities)

        def estimate_demand(past_loads: np.ndarray) -> np.ndarray:
            forecasts.append(forecaster.make_forecast(past_loads))
            versions.append(forecaster.version)
            return forecasts[-1].compute_demand(past_loads)

        allocations = simulate_allocation(deployment.env, cluster, estimate_demand)
    trial.plot_data["loop"] = pd.DataFrame({"version": versions}, allocations.step.unique())
    rejected_percent = 100 * np.mean([~forecast.is_accepted for forecast in forecasts])
    metrics = {"rejected, %": rejected_percent, "refits": forecaster.version - 1}
    trial.record("The loop", GUARDED_POLICY, metrics)
    return allocations, forecasts


def compare_policies(
    trial: Trial,
    allocations_by_policy: dict[str, pd.DataFrame],
    madu_sweep: list[pd.DataFrame],
    reactive_sweep: list[pd.DataFrame],
) -> None:
    """Record each policy's metrics, against Madu at equal container-hours and reactive scaling at equal overload.

    Each sweep has one table of allocations per safety factor, in ascending order.
    """

    def compute_world_cup_metrics(allocations: pd.DataFrame) -> dict[str, float]:
        return compute_scaling_metrics(allocations[allocations.service == WORLD_CUP_SERVICE])

    madu_curve = pd.DataFrame(map(compute_scaling_metrics, madu_sweep))
    reactive_curve = pd.DataFrame(map(compute_scaling_metrics, reactive_sweep))
    world_cup_curve = pd.DataFrame(map(compute_world_cup_metrics, madu_sweep))
    trial.plot_data |= allocations_by_policy
    trial.plot_data |= {f"{MADU_POLICY} curve": madu_curve, f"{REACTIVE_POLICY} curve": reactive_curve}
    for name, allocations in allocations_by_policy.items():
        metrics = compute_scaling_metrics(allocations)
        hours, overload = metrics[HOURS_METRIC], metrics[OVERLOAD_METRIC]
        metrics["ratio to Madu's"] = overload / interpolate_overload(madu_curve, hours)
        metrics["reactive's hours at the same overload, times"] = interpolate_hours(reactive_curve, overload) / hours
        trial.record(POLICIES_TABLE, name, metrics)
    for name, allocations in allocations_by_policy.items():
        metrics = compute_world_cup_metrics(allocations)
        metrics["Madu's at the same hours, %"] = interpolate_overload(world_cup_curve, metrics[HOURS_METRIC])
        trial.record(f"The {WORLD_CUP_SERVICE} alone", name, metrics)


EXAMPLE = Example(
    {"request_rates": generate_client_trace, "worldcup_requests": generate_world_cup_trace}, run_trial, plot_results
)
