"""Plot the policy comparison in the top row, and the three fault scenarios in the bottom row."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from examples.common.report import collect_results
from examples.common.trial import Trial
from examples.gpu_scheduler.audit import (
    EXPECTED_ALERTS,
    FAULT_TASK_INDEX,
    HEALTHY_SCENARIO,
    OBSERVE_SCENARIO,
    OVERHEAT_SCENARIO,
)
from examples.gpu_scheduler.system import SETTINGS

CHANGES_TABLE = "Change from the rules alone, in the same seed"
WAIT_METRIC, ALLOCATED_METRIC, GOODPUT_METRIC = "mean wait, s", "GPUs held, %", "GPUs doing work, %"


def plot_results(figure: Figure, trials: list[Trial]) -> None:
    top_figure, bottom_figure = figure.subfigures(2, 1, height_ratios=[2, 3])
    results = collect_results(trials)
    changes = results[results.table == CHANGES_TABLE]
    top_figure.suptitle(f"{CHANGES_TABLE}: the mean, and one dot per seed")
    metrics = (WAIT_METRIC, ALLOCATED_METRIC, GOODPUT_METRIC)
    for axes, metric in zip(top_figure.subplots(1, 3, sharey=True), metrics, strict=True):
        for policy_name, rows in changes[changes.measure == metric].groupby("row", sort=False):
            axes.barh(policy_name, rows.value.mean(), color="C0" if "guarded" in policy_name else "0.75")
            axes.plot(rows.value, [policy_name] * len(rows), "k.")
        axes.axvline(0, color="k", linewidth=0.8)
        axes.set(xlabel=f"change in {metric}".replace("%", "points"), ylim=(3.6, -0.6))
        axes.use_sticky_edges = False
    for axes, scenario in zip(bottom_figure.subplots(1, 3), EXPECTED_ALERTS, strict=True):
        _plot_scenario(axes, trials[0], scenario)


def _plot_scenario(axes: Axes, trial: Trial, scenario: str) -> None:
    def plot_rolling_percent(mask: pd.Series, label: str, **style: str) -> None:
        axes.plot(100 * mask.rolling(200, min_periods=50).mean(), label=label, **style)

    placements = trial.plot_data[scenario].dropna(subset="pool")
    if scenario == OVERHEAT_SCENARIO:
        for pool in sorted(placements.pool.unique()):
            plot_rolling_percent(placements.pool == pool, f"in pool {pool}")
    else:
        plot_rolling_percent(placements.type == "ai_optimized", "by the model")
    if scenario == OBSERVE_SCENARIO:
        healthy_types = trial.plot_data[HEALTHY_SCENARIO].type[placements.index]
        plot_rolling_percent(healthy_types == "ai_optimized", "in the healthy run", color="0.6")
        axes.axhline(100 * SETTINGS["max_model_share"], color="k", linestyle=":", label="max_model_share")
    else:
        axes.axvline(FAULT_TASK_INDEX, color="k", linestyle=":", label="fault injected")
    for alert in trial.plot_data[f"{scenario}: alerts"].itertuples():
        is_expected = alert.kind == EXPECTED_ALERTS[scenario].kind
        axes.axvline(
            alert.task_index,
            label=f"{alert.severity} {alert.kind}, at {alert.task_index}",
            color="red" if alert.severity == "critical" else "goldenrod",
            linestyle="-" if is_expected else "--",
            linewidth=2 if is_expected else 0.8,
        )
    axes.set(xlabel=f"task, in seed {trial.seed}", ylabel="share of placements, %", title=f"Fault: {scenario}")
    axes.legend(fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.17))
