from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
import simpy
from scipy.optimize import lsq_linear
from statsmodels.tsa.arima.model import ARIMA

from examples.__main__ import main
from examples.autoscaler import baselines, metrics
from examples.autoscaler.allocation import CONTAINER_PRICE, QUANTILE_LEVELS, SCALING_CHANGE_PRICE, allocate_containers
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
from examples.autoscaler.network import ForecastNetwork
from examples.autoscaler.planners import (
    MAX_SPARE_FRACTION,
    minimize_squared_changes,
    plan_exact,
    plan_greedy,
    plan_smoothed,
)
from examples.autoscaler.profiles import MAX_UTILIZATION, ResourceProfiles, estimate_profiles, generate_profiles
from examples.autoscaler.system import PRIOR_Z_SCORES, SETTINGS, GuardedForecaster, build_reference
from examples.common.deployment import deploy_in_process
from trimtab import Guard, Reason, Verdict
from trimtab.errors import InputError


def test_example_runs_and_trimtab_corrects_a_miscalibrated_bound(tmp_path, capsys):
    main(["autoscaler", "--quick", "--seeds", "1", "--out", str(tmp_path)])
    assert "SYNTHETIC" in capsys.readouterr().out
    assert (tmp_path / "autoscaler.png").read_bytes().startswith(b"\x89PNG")
    results = pd.read_csv(tmp_path / "results.csv").set_index(["table", "row", "measure"]).value.sort_index()
    assert np.isfinite(results["Policies"]).all()
    assert results["Policies", "Madu", "ratio to Madu's"] == pytest.approx(1, abs=0.2)
    assert results["Policies", "Madu on trimtab", "ratio to Madu's"] < 0.9
    assert results["Forecasts", "Madu", "error, %"] < results["Forecasts", "last value", "error, %"]
    coverage_errors = (results["Loads above the bound, % by horizon"] - 5).abs()
    assert coverage_errors["Madu on trimtab"].max() < 2 < coverage_errors["Madu"].min()


def test_network_learns_noise_per_service_and_uses_no_future_loads():
    rng = np.random.default_rng(0)
    noise_stds = np.tile([3.0, 15.0], 5)  # Ten services, as in the example, to reuse the compiled functions.
    step_count, training_steps = 4 * STEPS_PER_DAY, 3 * STEPS_PER_DAY
    seasonality = 30 * np.sin(2 * np.pi * np.arange(step_count) / STEPS_PER_DAY)[:, None]
    loads = 100 + seasonality + rng.normal(0, noise_stds, (step_count, 10))
    network = ForecastNetwork.create_untrained(loads[:training_steps], is_madu=True, seed=0)
    network = network.fit_copy(loads[:training_steps], 200)
    origins = np.arange(training_steps, step_count - HORIZON_STEPS)
    mean, std = network.forecast_loads(loads, origins)
    assert std.mean(axis=(0, 2)) == pytest.approx(noise_stds, rel=0.35)
    assert ((get_future_loads(loads, origins) - mean) / std).std() == pytest.approx(1, abs=0.15)
    assert np.array_equal(network.forecast_loads(loads[: origins[7]], origins[7:8])[0][0], mean[7])
    # A different seed samples different attention scores.
    assert not np.array_equal(replace(network, seed=1).forecast_loads(loads, origins[:1])[0][0], mean[0])


class ConstantNetwork:
    """A fake network. It forecasts the last load level that it was fitted to, and underestimates its error."""

    def __init__(self, level):
        self.level = level

    def fit_copy(self, loads, **_):
        return ConstantNetwork(loads[-5:].mean())

    def forecast_loads(self, loads, origins):
        mean = np.full((len(origins), loads.shape[1], HORIZON_STEPS), self.level)
        return mean, np.broadcast_to(np.linspace(1, 2, loads.shape[1])[:, None], mean.shape)


def create_offline_forecaster(network):
    """Return a forecaster for one service, whose guard has no policy."""
    return GuardedForecaster(lambda _: Guard("scaler", None), network, ["s"], np.ones(1))


def test_sustained_error_triggers_one_refit_and_the_new_version_is_calibrated():
    levels = np.repeat([100.0, 130.0], [120, 120])[:, None]
    loads = pd.DataFrame(np.random.default_rng(0).normal(levels, 4, (240, 10))).add_prefix("s")
    capacities, forecasts, versions, alert_kinds = np.full(10, 5), [], [], []
    reference = build_reference(ConstantNetwork(100.0), loads[:60], 0, capacities)
    with deploy_in_process("scaler", reference, SETTINGS, STEP_SECONDS) as deployment:
        forecaster = GuardedForecaster(deployment.create_guard, ConstantNetwork(100.0), loads.columns, capacities)
        for origin in range(60, 240):
            forecasts.append(forecaster.make_forecast(loads.to_numpy()[:origin]))
            versions.append(forecaster.version)
            deployment.env.run(deployment.env.now + STEP_SECONDS + 1e-3)
            alert_kinds.append({alert["kind"] for alert in deployment.get_status()["alerts"]})
    assert "retrain" in alert_kinds[versions.index(2) - 1]
    assert "retrain" not in alert_kinds[-1]
    assert (versions[60], versions[90], versions[-1]) == (1, 2, 2)
    *_, quantiles, is_accepted = map(np.array, zip(*forecasts, strict=True))
    upper = quantiles[..., QUANTILE_LEVELS.index(0.95)]
    assert upper[:60].mean() == pytest.approx(100 + 1.645 * 4, abs=1)
    assert upper[-40:].mean() == pytest.approx(130 + 1.645 * 4, abs=1)
    assert is_accepted.all()


@pytest.mark.parametrize("network", [ConstantNetwork(np.nan), ConstantNetwork("raises")])
def test_network_failure_falls_back_to_reactive_scaling(network):
    loads = np.array([[90.0], [30.0], [20.0], [10.0]])
    forecast = create_offline_forecaster(network).make_forecast(loads)
    np.testing.assert_allclose(forecast.compute_demand(loads), 30 * baselines.HEADROOM_FACTOR)


def test_demand_averages_calibrated_and_prior_quantiles_unless_the_forecast_is_rejected(monkeypatch):
    verdicts = [Verdict(True, Reason.TRUSTED, quantiles=frozendict({0.5: 102.0})), Verdict(False, Reason.UNSCORABLE)]
    monkeypatch.setattr(Guard, "check_many", lambda *_, **__: verdicts)
    loads = np.array([[50.0]])
    accepted, rejected = create_offline_forecaster(ConstantNetwork(100.0)).make_forecast(loads).compute_demand(loads)[0]
    # The levels that are not calibrated have the prior's quantile, or the calibrated median if that is higher.
    assert accepted == pytest.approx(100 + (PRIOR_Z_SCORES + PRIOR_Z_SCORES.clip(2)) / 2)
    np.testing.assert_allclose(rejected, 70)


def test_tempering_compresses_margins():
    margins = np.array([[[5, 20, 80.0]]])
    assert baselines.temper_margins(margins, np.array([2.0]))[0, 0] == pytest.approx([10, 20, 40])


def test_allocation_has_the_lowest_cost_in_an_exhaustive_search():
    def compute_cost(count, current_count, quantiles):
        served_probabilities = [
            max((level for level, load in zip(QUANTILE_LEVELS, loads, strict=True) if load <= ready_count), default=0)
            for loads, ready_count in zip(quantiles, (min(count, current_count), count), strict=True)
        ]
        return CONTAINER_PRICE * count + SCALING_CHANGE_PRICE * (count != current_count) - sum(served_probabilities)

    rng = np.random.default_rng(0)
    for _ in range(20):
        current_counts = rng.integers(1, 60, 2)
        quantiles = rng.uniform(1, 30, (2, 2, 1)) + rng.uniform(0.1, 10, (2, 1, 1)) * PRIOR_Z_SCORES
        costs = [
            {count: compute_cost(count, current_count, loads) for count in range(100) if count >= loads[-1, 0]}
            for current_count, loads in zip(current_counts, quantiles, strict=True)
        ]
        first_count, second_count = allocate_containers(current_counts, quantiles)
        expected = min(map(sum, product(costs[0].values(), costs[1].values())))
        assert costs[0][first_count] + costs[1][second_count] == pytest.approx(expected)


def test_a_more_uncertain_load_gets_a_lower_quantile_but_at_least_its_median():
    stds = np.array([1, 30, 1e4])
    quantiles = (1e5 + stds[:, None, None] * PRIOR_Z_SCORES).repeat(2, axis=1)
    z_scores = (allocate_containers(np.ones(3), quantiles) - 1e5) / stds
    assert z_scores[0] > z_scores[1] > z_scores[2] == 0


def test_bottleneck_resource_sets_container_count_and_profiling_recovers_capacity():
    profiles = ResourceProfiles(
        slopes=np.array([[0.01, 0.004], [0.001, 0.02]]), intercepts=MAX_UTILIZATION - np.array([[0.5, 0.4], [0.5, 0.4]])
    )
    assert profiles.compute_container_counts(np.array([[0, 49, 101], [19, 21, 101]])).tolist() == [[1, 1, 3], [1, 2, 6]]
    true_profiles = generate_profiles(np.random.default_rng(0), np.array([0.1, 5, 900]))
    estimated_profiles = estimate_profiles(np.random.default_rng(1), true_profiles)
    assert estimated_profiles.compute_capacities() == pytest.approx(true_profiles.compute_capacities(), rel=0.03)


def test_smoothed_plan_matches_bounded_least_squares_and_integer_plans_satisfy_bounds():
    rng = np.random.default_rng(0)
    for scale in np.geomspace(3, 10_000, 500):
        step_count = rng.integers(1, 7)
        current_count = np.ceil(rng.uniform(0, scale))
        min_counts = np.ceil(rng.uniform(0, scale, (step_count, 2)))[:, 0]  # Deliberately a strided array.
        max_counts = np.floor(min_counts * (1 + MAX_SPARE_FRACTION) + 1e-9)
        differences, target = np.eye(step_count) - np.eye(step_count, k=-1), np.eye(step_count)[0] * current_count
        expected = lsq_linear(differences, target, (min_counts, max_counts + 1e-6), "bvls", tol=1e-15).x
        assert minimize_squared_changes(current_count, min_counts, max_counts) == pytest.approx(expected, abs=1e-4)
        for planner in (plan_smoothed, plan_greedy):
            assert min_counts[0] <= planner(current_count, min_counts) <= max_counts[0]


def test_smoothed_planner_scales_up_earlier_than_greedy_planner():
    required_counts = np.array([100, 100, 112.0])
    assert (plan_greedy(100, required_counts), plan_smoothed(100, required_counts)) == (100, 104)
    assert [plan_greedy(current_count, required_counts) for current_count in (110, 130, 90)] == [110, 115, 100]


def test_container_is_billed_one_step_before_it_is_ready():
    profiles = ResourceProfiles(np.full((1, 2), 0.05), MAX_UTILIZATION[None] - 0.5)  # 10 requests/s per container.
    loads = np.array([15, 15, 45, 45, 15, 15, 15, 15, 15, 15, 15, 15.0])[:, None]
    cluster = Cluster(pd.DataFrame(loads[:6]), 1, profiles, profiles)
    reactive = cluster.simulate_scaling(
        simpy.Environment(), lambda past_loads: past_loads[-1:].repeat(HORIZON_STEPS, axis=1), plan_exact
    )
    assert (reactive.billed.tolist(), reactive.ready.tolist()) == ([2, 2, 5, 5, 2], [2, 2, 2, 5, 2])
    expected_metrics = [16 / 6, 40, 2, (18 / 5) ** 0.5, 100 * 6 / 16]
    assert list(metrics.compute_scaling_metrics(reactive).values()) == pytest.approx(expected_metrics)
    oracle = cluster.simulate_scaling(
        simpy.Environment(), lambda past_loads: get_future_loads(loads, np.array([len(past_loads)]))[0], plan_exact
    )
    assert (oracle.billed.tolist(), oracle.ready.tolist()) == ([5, 5, 5, 2, 2], [2, 5, 5, 2, 2])


# statsmodels itself calls numpy.require in a deprecated way.
@pytest.mark.filterwarnings("ignore:Passing several requirements:DeprecationWarning:statsmodels")
def test_arima_forecast_matches_statsmodels_at_a_later_origin():
    series = 50 + np.random.default_rng(0).normal(size=200).cumsum()
    scale = series[:150].mean()
    model = ARIMA(series[:150] / scale, order=baselines.ARIMA_ORDER).fit()
    expected = scale * model.apply(series[:180] / scale).forecast(HORIZON_STEPS)
    assert baselines.forecast_arima(series[:, None], np.array([180]), 150)[0, 0] == pytest.approx(expected)


def test_forecast_metrics_match_known_values():
    actual_loads = np.array([10.0] * 9 + [110])[:, None, None]
    forecast_metrics = metrics.compute_forecast_metrics(np.full((10, 1, 1), 11), actual_loads)
    assert list(forecast_metrics.values()) == pytest.approx([108 / 2, 90])


def test_curve_is_interpolated_and_never_extrapolated():
    curve = pd.DataFrame({metrics.HOURS_METRIC: [100, 200], metrics.OVERLOAD_METRIC: [16, 1]})
    assert metrics.interpolate_overload(curve, 150) == pytest.approx(4, rel=0.01)
    assert metrics.interpolate_hours(curve, 4) == pytest.approx(150, rel=0.01)
    assert np.isnan([metrics.interpolate_overload(curve, 201), metrics.interpolate_hours(curve, 0.5)]).all()


@pytest.fixture(scope="module")
def traces():
    return generate_client_trace(18), generate_world_cup_trace(21)


def test_seeds_share_no_client_and_only_missing_steps_are_interpolated(traces):
    rates, world_cup = traces
    rates = pd.concat([rates, rates[:1].assign(seconds=2 * STEPS_PER_WEEK * STEP_SECONDS)])
    rates = rates.assign(rate=rates.seconds + 1)
    rates.loc[rates.seconds == 5 * STEP_SECONDS, "rate"] = 0
    rates.loc[(rates.seconds == 9 * STEP_SECONDS) & (rates.client == "synthetic/0"), "rate"] = 0
    rates = rates[rates.seconds != 7 * STEP_SECONDS]
    first_loads, second_loads = (select_service_loads(rates, world_cup, seed) for seed in (0, 1))
    assert set(first_loads) & set(second_loads) == {WORLD_CUP_SERVICE}
    assert len(first_loads) == 2 * STEPS_PER_WEEK
    client_loads = pd.concat([first_loads, second_loads], axis=1)["synthetic/0"]
    assert client_loads[[5, 7, 9]].tolist() == [5 * STEP_SECONDS + 1, 7 * STEP_SECONDS + 1, 0]


@pytest.mark.parametrize(
    ("corrupt_traces", "expected_message"),
    [
        (lambda rates, world_cup: (rates[:500], world_cup), "request_rates has 500 steps"),
        (lambda rates, world_cup: (rates, world_cup[:0]), "worldcup_requests has 0 steps"),
        (lambda rates, world_cup: (rates.assign(rate=0), world_cup), "no client"),
        (lambda rates, world_cup: (rates.assign(rate="many"), world_cup), "rate is 'many' in row 1"),
        (lambda rates, world_cup: (rates, world_cup.assign(requests=-1)), "requests is '-1' in row 1"),
        (lambda rates, world_cup: (rates, world_cup.assign(minute=None)), "must be a timestamp"),
    ],
)
def test_invalid_trace_error_names_the_cause(traces, corrupt_traces, expected_message):
    with pytest.raises(InputError, match=expected_message):
        select_service_loads(*corrupt_traces(*traces), seed=0)
