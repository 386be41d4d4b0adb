"""Train and calibrate on one workload. Then serve more of that workload, followed by two others."""

from functools import partial
from math import inf

import numpy as np
import pandas as pd
import simpy
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from examples.common.comparison import POLICIES_TABLE, Comparison
from examples.common.frozen_threshold import FrozenThresholdGuard, compute_reference_threshold, create_frozen_scorer
from examples.common.plots import plot_rolling_mean, plot_trade_off
from examples.common.report import collect_results
from examples.common.trial import Example, Trial
from examples.ssd_admission.delay_comparison import DELAY_TABLE, compare_delays
from examples.ssd_admission.devices import FEATURES, concatenate_workloads, extract_reads, generate_io_trace
from examples.ssd_admission.metrics import HEDGED_METRIC, MEAN_CHANGE_METRIC, TAIL_CHANGE_METRIC, compute_metrics
from examples.ssd_admission.system import SETTINGS, simulate_controller
from trimtab.errors import InputError

SLOW_LATENCY_QUANTILE = 0.8  # A read is labeled slow if its latency exceeds this quantile of the training latencies.


def run_trial(trial: Trial, ssd_io: pd.DataFrame) -> None:
    workloads = [extract_reads(workload) for _, workload in ssd_io.groupby("trace")]
    if len(workloads) < 4:
        raise InputError(
            "ssd_io needs at least 4 workloads in its `trace` column (3 for the primary, 1 for the replica), "
            f"got {len(workloads)}"
        )
    first_workload, second_workload, third_workload, replica_workload = (
        workloads[(trial.seed + offset) % len(workloads)] for offset in range(4)
    )
    read_count = min(500 if trial.is_quick else 7_000, *[len(workload) // 3 for workload in workloads])
    training_reads, reference_reads, test_reads = (
        first_workload[index * read_count : (index + 1) * read_count] for index in range(3)
    )
    slow_seconds = training_reads.latency.quantile(SLOW_LATENCY_QUANTILE)
    options = {"learning_rate_init": 0.01, "early_stopping": True, "random_state": trial.seed}
    classifier, regressor = (
        make_pipeline(StandardScaler(), network_type(hidden_layer_sizes=(16,), **options))
        for network_type in (MLPClassifier, MLPRegressor)
    )
    classifier.fit(training_reads[FEATURES], training_reads.latency > slow_seconds)
    regressor.fit(training_reads[FEATURES], 1e3 * training_reads.latency)  # In milliseconds, so targets are near 1.

    def add_predictions(reads: pd.DataFrame) -> pd.DataFrame:
        p_slow = classifier.predict_proba(reads[FEATURES])[:, 1]
        prediction = np.where(p_slow > 0.5, "slow", "fast")
        label = np.where(reads.latency > slow_seconds, "slow", "fast")
        reads = reads.assign(predicted_latency=regressor.predict(reads[FEATURES]) / 1e3)
        return reads.assign(p_slow=p_slow, p_fast=1 - p_slow, prediction=prediction, label=label)

    reference_reads = add_predictions(reference_reads)
    reference = reference_reads[[*FEATURES, "p_slow", "p_fast", "prediction", "label"]]
    reads = add_predictions(
        concatenate_workloads([test_reads, second_workload[:read_count], third_workload[:read_count]])
    )
    simulate_reads = partial(simulate_controller, reads=reads, background_reads=replica_workload)
    baseline_decisions = simulate_reads(simpy.Environment(), FrozenThresholdGuard(inf))
    primary_only_decisions = reads.assign(hedged=False, sent_to_replica=False, background_delay=0.0)
    trial.record(POLICIES_TABLE, "no classifier", compute_metrics(primary_only_decisions, baseline_decisions))
    comparison = Comparison(
        trial=trial,
        simulate=simulate_reads,
        compute_metrics=partial(compute_metrics, baseline_decisions=baseline_decisions),
        cost_metrics=[HEDGED_METRIC],
        loss_metrics=[MEAN_CHANGE_METRIC, TAIL_CHANGE_METRIC],
    )
    comparison.run_baselines()
    timing = {"duration_seconds": reads.time.iloc[-1], "step_seconds": 0.1}
    for estimator in ("euclidean", "mahalanobis"):
        scorer = create_frozen_scorer(reference, estimator=estimator, **SETTINGS)
        threshold = compute_reference_threshold(scorer, reference[FEATURES], reference.prediction)
        comparison.run_frozen_threshold(f"frozen, {estimator}", threshold, scorer)
        comparison.run_loop(f"loop, {estimator}", scorer, reference, **timing, estimator=estimator, **SETTINGS)
    comparison.run_loop("loop, auto", scorer, reference, **timing)
    compare_delays(trial, reference_reads, reads, replica_workload, comparison.compute_metrics)


def plot_results(figure: Figure, trials: list[Trial]) -> None:
    rejection_figure, delay_figure = figure.subfigures(2, height_ratios=[3, 1])
    _plot_delays(delay_figure.subplots(), trials)
    (mean_axes, tail_axes), (hedged_axes, latency_axes) = rejection_figure.subplots(2, 2)
    plot_trade_off(mean_axes, trials, HEDGED_METRIC, MEAN_CHANGE_METRIC)
    plot_trade_off(tail_axes, trials, HEDGED_METRIC, TAIL_CHANGE_METRIC)
    for axes in (mean_axes, tail_axes):
        axes.set_xscale("symlog", linthresh=20, linscale=2)
        axes.set_xticks(ticks := [0, 5, 10, 15, 20, 50, 100], map(str, ticks))
    policy_names = ["frozen, mahalanobis", "loop, mahalanobis", "loop, auto"]
    plot_rolling_mean(hedged_axes, trials[0], policy_names, "rejected", HEDGED_METRIC)
    plot_rolling_mean(latency_axes, trials[0], [*policy_names, "model alone"], "latency", "mean, µs", scale=1e6)


def _plot_delays(axes: Axes, trials: list[Trial]) -> None:
    results = collect_results(trials)
    results = results[(results.table == DELAY_TABLE) & (results.measure == TAIL_CHANGE_METRIC)]
    means = results.groupby("row", sort=False).value.mean()
    axes.barh(means.index, means, color="0.8", label="mean")
    axes.plot(results.value, results.row, "o", label="one seed")
    axes.set(xlabel=TAIL_CHANGE_METRIC, title=DELAY_TABLE)
    axes.invert_yaxis()
    axes.legend(fontsize="small")


EXAMPLE = Example({"ssd_io": generate_io_trace}, run_trial, plot_results)
