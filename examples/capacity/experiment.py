"""Train on the older servers, then predict the newer ones in order of release."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from examples.capacity.network import BayesianNetwork
from examples.capacity.servers import FEATURES, generate_benchmark_trace, prepare_servers
from examples.capacity.system import REQUEST_INTERVAL_SECONDS, SECONDS_PER_DAY, SETTINGS, Predictor, simulate_planner
from examples.common.comparison import Comparison
from examples.common.plots import plot_rolling_mean, plot_trade_off
from examples.common.trial import Example, Trial

OLD_SERVER_FRACTION = 0.55
HOLDOUT_FRACTION = 0.15  # Of the old servers. These are the test set for known hardware.
FOLD_COUNT = 4
RUN_COUNT_METRIC = "benchmark runs"
ERROR_METRIC = "error of answers, %"
LARGE_ERROR_METRIC = "answers over 20% off, %"


def run_trial(trial: Trial, server_benchmarks: pd.DataFrame) -> None:
    servers, rng = prepare_servers(server_benchmarks), trial.create_rng()
    old_servers = servers[: int(OLD_SERVER_FRACTION * len(servers))].sample(frac=1, random_state=rng)
    training_servers = old_servers[: int((1 - HOLDOUT_FRACTION) * len(old_servers)) // FOLD_COUNT * FOLD_COUNT]
    known_servers, unseen_servers = old_servers[len(training_servers) :], servers[len(old_servers) :]
    sort_keys = np.append(rng.random(len(known_servers)), np.linspace(0, 1, len(unseen_servers)))
    test_servers = pd.concat([known_servers, unseen_servers]).iloc[sort_keys.argsort()]

    def train_network(rows: pd.DataFrame) -> BayesianNetwork:
        step_count = 300 if trial.is_quick else 4_000
        return BayesianNetwork(rows[FEATURES].to_numpy(), rows.label.to_numpy(), trial.seed, step_count)

    network = train_network(training_servers)
    # The reference needs out-of-sample predictions. The data set is small, so they come from cross-validation.
    folds = [training_servers[fold_index::FOLD_COUNT] for fold_index in range(FOLD_COUNT)]
    reference = pd.concat(
        add_predictions(train_network(training_servers.drop(fold.index)).predict_by_propagation, fold) for fold in folds
    )
    predictors = {"propagation": network.predict_by_propagation, "sampling": network.predict_by_sampling}
    for hardware, rows in {"known": known_servers, "unseen": unseen_servers}.items():
        for method, predictor in predictors.items():
            rows = trial.plot_data[f"{hardware}, {method}"] = add_predictions(predictor, rows)
            metrics = {"error, %": compute_percent_errors(rows).mean(), "deviation, %": 100 * rows.uncertainty.mean()}
            trial.record("The network, by hardware", f"{hardware}, by {method}", metrics)

    comparison = Comparison(
        trial=trial,
        simulate=partial(simulate_planner, predictor=network.predict_by_propagation, servers=test_servers),
        compute_metrics=compute_metrics,
        cost_metrics=[RUN_COUNT_METRIC],
        loss_metrics=[ERROR_METRIC, LARGE_ERROR_METRIC],
    )
    comparison.run_baselines()
    comparison.run_frozen_threshold("frozen threshold", reference.uncertainty.quantile(0.9))
    timing = {"duration_seconds": len(test_servers) * REQUEST_INTERVAL_SECONDS, "step_seconds": 2 * SECONDS_PER_DAY}
    for estimator in ("reported", "auto"):
        comparison.run_loop(f"loop, {estimator}", None, reference, **timing, **SETTINGS, estimator=estimator)


def add_predictions(predictor: Predictor, servers: pd.DataFrame) -> pd.DataFrame:
    """Return `servers` with the columns `prediction` (the mean) and `uncertainty` (the standard deviation)."""
    means, stds = zip(*map(predictor, servers[FEATURES].to_numpy()), strict=True)
    return servers.assign(prediction=means, uncertainty=stds)


def compute_percent_errors(servers: pd.DataFrame) -> pd.Series:
    """Return the absolute percentage error in throughput. `prediction` and `label` are logarithms."""
    return 100 * np.expm1(servers.prediction - servers.label).abs()


def compute_metrics(decisions: pd.DataFrame) -> dict[str, float]:
    return {
        RUN_COUNT_METRIC: decisions.rejected.sum(),
        "runs saved, %": 100 * (1 - decisions.rejected.mean()),
        ERROR_METRIC: 100 * decisions.error.mean(),
        LARGE_ERROR_METRIC: 100 * (decisions.error > 0.2).mean(),
    }


def plot_results(figure: Figure, trials: list[Trial]) -> None:
    (network_axes, trade_off_axes), (rejection_axes, error_axes) = figure.subplots(2, 2)
    for hardware in ("unseen", "known"):
        rows = trials[0].plot_data[f"{hardware}, propagation"]
        network_axes.scatter(100 * rows.uncertainty, compute_percent_errors(rows), 10, label=f"{hardware} hardware")
    network_axes.set(xlabel="standard deviation, %", ylabel="error, %", title=f"The network, in seed {trials[0].seed}")
    network_axes.set_yscale("symlog", linthresh=10)
    network_axes.set_ylim(bottom=0)
    network_axes.legend()
    plot_trade_off(trade_off_axes, trials, RUN_COUNT_METRIC, ERROR_METRIC)
    policy_names = ["frozen threshold", "loop, reported", "loop, auto"]
    plot_rolling_mean(rejection_axes, trials[0], policy_names, "rejected", "benchmarked, %")
    plot_rolling_mean(error_axes, trials[0], [*policy_names, "model alone"], "error", ERROR_METRIC)


EXAMPLE = Example({"server_benchmarks": generate_benchmark_trace}, run_trial, plot_results)
