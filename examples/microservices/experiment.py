"""Train and calibrate on light load. Then serve a periodic load whose peak rises to four times that level."""

from functools import partial
from math import inf

import numpy as np
import pandas as pd
import simpy
from matplotlib.figure import Figure

from examples.common.comparison import Comparison
from examples.common.frozen_threshold import FrozenThresholdGuard, compute_reference_threshold, create_frozen_scorer
from examples.common.plots import plot_rolling_mean, plot_trade_off
from examples.common.trial import Example, Trial
from examples.microservices.cluster import Cluster, generate_latency_trace, prepare_samples
from examples.microservices.model import TARGET_LATENCY_MS, Allocator
from examples.microservices.system import DECISION_INTERVAL_SECONDS, SETTINGS, simulate_manager

PAPER_RELATIVE_WIDTH = 0.15  # The threshold on interval width in "When Machine Learning Isn't Sure".
VIOLATIONS_METRIC, CORES_METRIC, FALLBACKS_METRIC = "violations, %", "cores", "fallbacks, %"


def run_trial(trial: Trial, microservice_latency: pd.DataFrame) -> None:
    samples = prepare_samples(microservice_latency)
    user_counts = np.sort(samples.users.unique())
    is_holdout = samples.users.isin(user_counts[1::3])
    cluster = Cluster(samples[~is_holdout])
    validate_simulator(trial, cluster, samples[is_holdout])

    min_users, light_load_users, max_users = user_counts[0], user_counts[-1] / 4, user_counts[-1]
    model = Allocator(samples[samples.users <= light_load_users], trial.seed)
    interval_count = 600 if trial.is_quick else 6_000
    light_load = generate_load(trial.create_rng(1), min_users, np.full(interval_count // 3, light_load_users))
    light_decisions = simulate_manager(simpy.Environment(), FrozenThresholdGuard(inf), model, cluster, light_load)
    reference = light_decisions[["users", "cores", "prediction"]].assign(label=light_decisions.latency)
    ramp_bounds = [interval_count / 6, interval_count * 2 / 3]
    peak_users = np.interp(np.arange(interval_count), ramp_bounds, [light_load_users, max_users])
    rising_load = generate_load(trial.create_rng(2), min_users, peak_users)

    scorer = create_frozen_scorer(reference, **SETTINGS, max_relative_width=PAPER_RELATIVE_WIDTH)
    max_width = compute_reference_threshold(scorer, reference[["users", "cores"]], reference.prediction)
    light_metrics = compute_metrics(light_decisions) | {"90th percentile of the width, %": 100 * max_width}
    trial.record("On light load", "model alone", light_metrics)

    comparison = Comparison(
        trial=trial,
        simulate=partial(simulate_manager, model=model, cluster=cluster, load=rising_load),
        compute_metrics=compute_metrics,
        cost_metrics=[FALLBACKS_METRIC, CORES_METRIC],
        loss_metrics=[VIOLATIONS_METRIC],
    )
    comparison.run_baselines()
    comparison.run_frozen_threshold("frozen at the paper's 15%", PAPER_RELATIVE_WIDTH, scorer)
    comparison.run_frozen_threshold("frozen threshold", max_width, scorer)
    options = {
        "duration_seconds": interval_count * DECISION_INTERVAL_SECONDS,
        "step_seconds": 6 * DECISION_INTERVAL_SECONDS,
        "max_relative_width": max_width,
        **SETTINGS,
    }
    comparison.run_loop("loop", scorer, reference, **options)
    comparison.run_loop("loop, 5% audit", scorer, reference, **options, audit=0.05)


def generate_load(rng: np.random.Generator, min_users: float, peak_users: np.ndarray) -> pd.DataFrame:
    """Return one row per entry of `peak_users`, which is one per decision interval.

    `users` is a noisy sinusoid with a period of one hour. `latency_quantile` is uniform noise for the simulator.
    """
    interval_count = len(peak_users)
    hours = np.arange(interval_count) * DECISION_INTERVAL_SECONDS / 3_600
    sinusoid = (1 - np.cos(2 * np.pi * (hours + rng.random()))) / 2
    users = (min_users + (peak_users - min_users) * sinusoid) * rng.lognormal(0, 0.08, interval_count)
    users = users.clip(min_users, peak_users).round()
    return pd.DataFrame({"users": users, "latency_quantile": rng.random(interval_count)})


def validate_simulator(trial: Trial, cluster: Cluster, holdout_samples: pd.DataFrame) -> None:
    """Record how the simulated latencies compare with the recorded ones, on runs that were not used for fitting."""
    users, cores = holdout_samples.users.to_numpy(), holdout_samples.cores.to_numpy()
    simulated_latencies = cluster.get_latency_ms(users, cores, trial.create_rng().random(len(users)))
    simulated_samples = holdout_samples.assign(latency=simulated_latencies)
    lower, median, upper = (
        cluster.get_latency_ms(users, cores, np.full(len(users), quantile)) for quantile in (0.05, 0.5, 0.95)
    )
    for name, samples in {"recorded": holdout_samples, "simulated": simulated_samples}.items():
        trial.plot_data[name] = samples
        metrics = {
            VIOLATIONS_METRIC: 100 * (samples.latency > TARGET_LATENCY_MS).mean(),
            "median p99, ms": samples.latency.median(),
            "inside the simulator's 90% range, %": 100 * samples.latency.between(lower, upper).mean(),
            "median gap to its median, %": 100 * (median / samples.latency - 1).abs().median(),
        }
        trial.record("The simulator, on held-back runs", name, metrics)


def compute_metrics(decisions: pd.DataFrame) -> dict[str, float]:
    return {
        VIOLATIONS_METRIC: 100 * (decisions.latency > TARGET_LATENCY_MS).mean(),
        CORES_METRIC: decisions.cores.mean(),
        FALLBACKS_METRIC: 100 * decisions.rejected.mean(),
    }


def plot_results(figure: Figure, trials: list[Trial]) -> None:
    (simulator_axes, trade_off_axes), (rejection_axes, latency_axes) = figure.subplots(2, 2)
    for name, style in {"recorded": "o-", "simulated": "x--"}.items():
        samples = trials[0].plot_data[name]
        for index, users in enumerate(samples.users.unique()[::3]):
            run_samples = samples[samples.users == users]
            bins = run_samples.groupby(pd.qcut(run_samples.cores, 10, duplicates="drop")).median()
            simulator_axes.plot(bins.cores, bins.latency, style, color=f"C{index}", label=f"{users} users, {name}")
    simulator_axes.set(xlabel=CORES_METRIC, ylabel="median p99, ms", title="The simulator, on holdout runs")
    simulator_axes.legend(fontsize="small")
    plot_trade_off(trade_off_axes, trials, FALLBACKS_METRIC, VIOLATIONS_METRIC)
    policy_names = ["frozen threshold", "loop", "loop, 5% audit"]
    plot_rolling_mean(rejection_axes, trials[0], policy_names, "rejected", FALLBACKS_METRIC)
    plot_rolling_mean(latency_axes, trials[0], [*policy_names, "model alone"], "latency", "mean p99, ms", scale=1)


EXAMPLE = Example({"microservice_latency": generate_latency_trace}, run_trial, plot_results)
