"""Plot panels that several examples use."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from examples.common.comparison import POLICIES_TABLE
from examples.common.report import collect_results
from examples.common.trial import Trial


def plot_trade_off(axes: Axes, trials: list[Trial], cost_metric: str, loss_metric: str) -> None:
    """Plot each policy's mean and standard deviation, and each seed's curve of frozen thresholds."""
    results = collect_results(trials)
    for policy_name, policy_results in results[results.table == POLICIES_TABLE].groupby("row", sort=False):
        costs, losses = (policy_results.value[policy_results.measure == name] for name in (cost_metric, loss_metric))
        marker = "o" if "loop" in policy_name else "s"
        axes.errorbar(
            costs.mean(), losses.mean(), losses.std(), costs.std(), marker, label=policy_name, capsize=2, zorder=3
        )
    for trial in trials:
        sweep = trial.plot_data["sweep"]
        label = "frozen threshold sweep, by seed" if trial is trials[0] else None
        axes.plot(sweep[cost_metric], sweep[loss_metric], color="0.8", label=label)
    axes.set(xlabel=cost_metric, ylabel=loss_metric, title="Loss against fallback cost")
    axes.legend(fontsize="small")


def plot_rolling_mean(
    axes: Axes, trial: Trial, policy_names: Sequence[str], column: str, y_label: str, scale: float = 100
) -> None:
    """Plot the rolling mean of `column` in each policy's decisions, multiplied by `scale`."""
    for policy_name in policy_names:
        values = trial.plot_data[policy_name][column] * scale
        axes.plot(values.rolling(max(len(values) // 15, 1), center=True).mean().to_numpy(), label=policy_name)
    axes.set(xlabel=f"decision, in seed {trial.seed}", ylabel=y_label)
    axes.legend(fontsize="small")
