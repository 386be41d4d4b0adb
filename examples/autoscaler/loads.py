"""Service loads in requests per second, with one row per ten-minute step and one column per service."""

import numpy as np
import pandas as pd

from trimtab.errors import InputError

STEP_SECONDS = 600.0
STEPS_PER_DAY = 144
STEPS_PER_WEEK = 7 * STEPS_PER_DAY
HORIZON_STEPS = 5  # The length of a forecast.
WORLD_CUP_SERVICE = "World Cup site"
CLIENTS_PER_SEED = 9
_MIN_ACTIVE_FRACTION = 0.8  # A client is used if it has requests in more than this fraction of its first six days.


def select_service_loads(request_rates: pd.DataFrame, worldcup_requests: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Return two weeks of loads for `CLIENTS_PER_SEED` clients and the World Cup site.

    Each seed selects different clients and a different two-week period, until the traces are exhausted.
    """
    client_loads, world_cup_loads = _compute_client_loads(request_rates), _compute_world_cup_loads(worldcup_requests)
    group_count = max(client_loads.shape[1] // CLIENTS_PER_SEED, 1)
    shuffled_clients = np.random.default_rng(0).permutation(client_loads.columns)
    clients = shuffled_clients[seed % group_count * CLIENTS_PER_SEED :][:CLIENTS_PER_SEED]
    start_week_count = len(world_cup_loads) // STEPS_PER_WEEK - 1
    start = 2 * seed % start_week_count * STEPS_PER_WEEK  # With a stride of two weeks, five seeds span the real trace.
    return client_loads[clients].assign(**{WORLD_CUP_SERVICE: world_cup_loads[start : start + 2 * STEPS_PER_WEEK]})


def _compute_client_loads(trace: pd.DataFrame) -> pd.DataFrame:
    """Return the first two weeks of loads, with one column per active client."""
    steps, rates = _parse_non_negative(trace.seconds) // STEP_SECONDS, _parse_non_negative(trace.rate)
    _require_two_weeks(steps.nunique(), "request_rates")
    rates = rates.groupby([steps - steps.min(), trace.client.astype(str)]).mean().unstack()
    rates = rates.reindex(range(2 * STEPS_PER_WEEK))
    # A step in which no client of a language model has requests is missing data, and is interpolated.
    is_missing = rates.T.groupby(rates.columns.str.split("/").str[0]).transform("sum").T == 0
    rates = rates.fillna(0).mask(is_missing).interpolate().fillna(0)
    active_rates = rates.loc[:, (rates[: STEPS_PER_WEEK - STEPS_PER_DAY] > 0).mean() > _MIN_ACTIVE_FRACTION]
    if active_rates.empty:
        raise InputError(
            f"no client in request_rates has requests in over {_MIN_ACTIVE_FRACTION:.0%} of its first six days"
        )
    return active_rates


def _compute_world_cup_loads(trace: pd.DataFrame) -> np.ndarray:
    timestamps = pd.to_datetime(trace.minute, errors="coerce")
    _require_valid_values(trace.minute, timestamps.notna(), "a timestamp")
    requests = _parse_non_negative(trace.requests).set_axis(timestamps)
    requests_per_minute = requests.resample(pd.Timedelta(seconds=STEP_SECONDS)).mean()
    _require_two_weeks(requests_per_minute.count(), "worldcup_requests")
    return requests_per_minute.interpolate().clip(1).to_numpy() / 60  # The network divides by the load, so avoid 0.


def _parse_non_negative(column: pd.Series) -> pd.Series:
    numbers = pd.to_numeric(column, errors="coerce")
    _require_valid_values(column, numbers.between(0, np.inf, "left"), "a finite, non-negative number")
    return numbers


def _require_valid_values(column: pd.Series, is_valid: pd.Series, expected: str) -> None:
    if not is_valid.all():
        value, row_number = column[~is_valid].iloc[0], is_valid.argmin() + 1
        raise InputError(f"{column.name} is '{value}' in row {row_number}, but must be {expected}")


def _require_two_weeks(step_count: int, trace_name: str) -> None:
    if step_count < 2 * STEPS_PER_WEEK:
        raise InputError(
            f"{trace_name} has {step_count} steps of ten minutes, but needs {2 * STEPS_PER_WEEK} (two weeks)"
        )


def get_future_loads(loads: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """Return the loads that forecasts predict, of shape (origins, services, horizons).

    An origin is the index of the first step that a forecast has not observed.
    """
    return loads[origins[:, None] + np.arange(HORIZON_STEPS)].swapaxes(1, 2)


def generate_client_trace(client_count: int = 5 * CLIENTS_PER_SEED) -> pd.DataFrame:
    """Generate a noisy daily sinusoid per client. In the second week, the noise of about 60% of clients triples."""
    rng, steps = np.random.default_rng(0), np.arange(2 * STEPS_PER_WEEK)[:, None]
    amplitudes, phases = rng.uniform(0.2, 0.8, client_count), rng.random(client_count)
    seasonality = 1 + amplitudes * np.sin(2 * np.pi * (steps / STEPS_PER_DAY + phases))
    has_high_noise = (steps > STEPS_PER_WEEK + STEPS_PER_DAY // 3) & (rng.random(client_count) < 0.6)
    noise_scales = rng.uniform(0.02, 0.08, client_count) * np.where(has_high_noise, 3, 1)
    noise = noise_scales * rng.standard_t(5, seasonality.shape)
    rates = rng.lognormal(2, 1, client_count) * (seasonality * (1 + noise)).clip(0)
    table = pd.DataFrame(rates, steps[:, 0] * STEP_SECONDS).add_prefix("synthetic/").rename_axis("seconds")
    return table.reset_index().melt("seconds", var_name="client", value_name="rate")


def generate_world_cup_trace(day_count: int = 42) -> pd.DataFrame:
    """Generate requests per minute: a daily sinusoid, plus an average of one traffic spike per day."""
    rng, minutes = np.random.default_rng(0), np.arange(day_count * 1_440)
    spikes = sum(
        rng.uniform(1, 5) * np.exp(-(((minutes - peak_minute) / 60) ** 2))
        for peak_minute in rng.choice(minutes, day_count)
    )
    requests = rng.poisson(3_000 * (1 + 0.4 * np.sin(2 * np.pi * minutes / 1_440) + spikes))
    return pd.DataFrame({"minute": pd.to_datetime(minutes, unit="m"), "requests": requests})
