"""Plot overload against cost, the coverage of the upper bounds, and two time series of the first seed."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from examples.autoscaler.loads import STEPS_PER_DAY, WORLD_CUP_SERVICE
from examples.autoscaler.metrics import HOURS_METRIC, OVERLOAD_METRIC
from examples.common.comparison import POLICIES_TABLE
from examples.common.report import collect_results
from examples.common.trial import Trial

BOUND_LEVEL = 0.95  # Of the quantile that is compared with the bound of Madu.
EXCEEDANCE_TABLE = "Loads above the bound, % by horizon"
REACTIVE_POLICY, MADU_POLICY, GUARDED_POLICY = "reactive", "Madu", "Madu on trimtab"
_POLICY_COLORS = {REACTIVE_POLICY: "C0", MADU_POLICY: "C4", GUARDED_POLICY: "C3"}


def plot_results(figure: Figure, trials: list[Trial]) -> None:
    (trade_off_axes, exceedance_axes), (peak_axes, week_axes) = figure.subplots(2, 2)
    _plot_trade_off(trade_off_axes, trials[0])
    _plot_exceedance(exceedance_axes, trials)
    _plot_peak_day(peak_axes, trials[0])
    _plot_week(week_axes, trials[0])


def _plot_trade_off(axes: Axes, trial: Trial) -> None:
    """Plot overload against cost. Seeds have different services, so only one is shown."""
    results, unused_colors = collect_results([trial]), iter(["C1", "C2", "C5"])
    variant_markers = iter("^sv")
    points = results[results.table == POLICIES_TABLE].pivot_table("value", "row", "measure", sort=False)
    for name, point in points.iterrows():
        color = _POLICY_COLORS.get(name.partition(", ")[0]) or next(unused_colors)
        marker = next(variant_markers) if ", " in name else "o"
        axes.plot(point[HOURS_METRIC], point[OVERLOAD_METRIC], marker, color=color, label=name, zorder=3)
    for name in (REACTIVE_POLICY, MADU_POLICY):
        curve, label = trial.plot_data[f"{name} curve"], f"{name}, safety factor sweep"
        axes.plot(curve[HOURS_METRIC], curve[OVERLOAD_METRIC], color=_POLICY_COLORS[name], alpha=0.5, label=label)
    axes.set(
        xlabel=HOURS_METRIC,
        ylabel=OVERLOAD_METRIC,
        title=f"Overload against cost, in seed {trial.seed}",
        xlim=(0.85 * points[HOURS_METRIC].min(), 1.2 * points[HOURS_METRIC].max()),
        ylim=(0, 1.3 * points[OVERLOAD_METRIC].max()),
    )
    axes.legend(fontsize="small")


def _plot_exceedance(axes: Axes, trials: list[Trial]) -> None:
    results = collect_results(trials)
    for (name, seed), rows in results[results.table == EXCEEDANCE_TABLE].groupby(["row", "seed"]):
        label = name if seed == trials[0].seed else None
        axes.plot(rows.measure, rows.value, "o-", color=_POLICY_COLORS[name], alpha=0.7, label=label)
    axes.axhline(100 * (1 - BOUND_LEVEL), color="black", linestyle=":", label="target")
    axes.set(xlabel="horizon", ylabel="loads above the bound, %", title="Exceedance rate, by seed", ylim=(0, None))
    axes.legend(fontsize="small")


def _plot_peak_day(axes: Axes, trial: Trial) -> None:
    for name, color in _POLICY_COLORS.items():
        allocations = trial.plot_data[name]
        allocations = allocations[allocations.service == WORLD_CUP_SERVICE].set_index("step")
        peak_step = allocations.required.idxmax()
        allocations = allocations.loc[peak_step - STEPS_PER_DAY // 2 : peak_step + STEPS_PER_DAY // 2]
        days = allocations.index / STEPS_PER_DAY
        axes.step(days, allocations.ready, color=color, where="post", label=f"ready: {name}")
    axes.fill_between(days, allocations.required, color="0.85", step="post", label="required")
    axes.set(xlabel="day", ylabel="containers", title=f"The {WORLD_CUP_SERVICE} around its peak, in seed {trial.seed}")
    axes.legend(fontsize="small")


def _plot_week(axes: Axes, trial: Trial) -> None:
    loop_history = trial.plot_data["loop"]
    for name in (MADU_POLICY, GUARDED_POLICY):
        allocations = trial.plot_data[name]
        overload_percents = 100 * (allocations.ready < allocations.required).groupby(allocations.step).mean()
        rolling_mean = overload_percents.rolling(STEPS_PER_DAY // 4, 1, center=True).mean()
        axes.plot(rolling_mean.index / STEPS_PER_DAY, rolling_mean, color=_POLICY_COLORS[name], label=name)
    if len(refit_steps := loop_history.index[loop_history.version.diff() > 0]):
        axes.vlines(refit_steps / STEPS_PER_DAY, 0, axes.get_ylim()[1], "black", ":", label="refit")
    axes.set(xlabel="day", ylabel="overloaded, six-hour rolling mean, %", title=f"All services, in seed {trial.seed}")
    axes.legend(fontsize="small")
