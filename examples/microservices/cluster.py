"""A simulator of a microservice application's tail latency, fitted to recorded runs."""

import numpy as np
import pandas as pd
from scipy.optimize import least_squares
from scipy.special import expit

# The load generator's p99 depends on the lowest CPU limit in a window that ended `_LAG_SECONDS` earlier.
_WINDOW_SECONDS, _LAG_SECONDS = 6, 4
_NEIGHBOR_COUNT = 100


def prepare_samples(trace: pd.DataFrame) -> pd.DataFrame:
    """Return one row per second: `users`, `cores` and `used_cores` over all services, and p99 `latency` in ms."""
    limits = trace.filter(like="cpu_limit.")
    services = [column.removeprefix("cpu_limit.") for column in limits]
    used_cores = sum(trace[f"cpu_usage_mean.{service}"] * trace[f"replica.{service}"] for service in services)
    limits_by_run = limits.sum(axis=1).groupby(trace.users)
    cores = limits_by_run.transform(lambda run: run.shift(_LAG_SECONDS).rolling(_WINDOW_SECONDS).min())
    columns = {"users": trace.users, "cores": cores, "used_cores": used_cores, "latency": trace.lat_p99_ms}
    return pd.DataFrame(columns).dropna()


class Cluster:
    """Simulates latency from `samples`, the result of `prepare_samples`.

    Log latency is fitted as a sigmoid of the log load ratio, where the load ratio is `users ** exponent / cores`.
    The noise is not modeled: each latency is resampled from the recorded ones with the nearest load ratios.
    """

    def __init__(self, samples: pd.DataFrame) -> None:
        def compute_residuals(parameters: np.ndarray) -> pd.Series:
            scale, exponent, steepness, low, high = parameters
            load_ratio = scale * samples.users**exponent / samples.cores
            return low + (high - low) * expit(steepness * np.log(load_ratio)) - np.log(samples.latency)

        self._exponent = least_squares(compute_residuals, [20, 0.5, 4, 4, 7], bounds=(1e-3, np.inf)).x[1]
        load_ratios = self._compute_load_ratio(samples.users, samples.cores)
        sorted_samples = samples.assign(load_ratio=load_ratios).sort_values("load_ratio")
        self._load_ratios, self._latencies_ms = sorted_samples.load_ratio.to_numpy(), sorted_samples.latency.to_numpy()
        self._cores_per_user = (samples.used_cores / samples.users).mean()
        self.max_cores = samples.cores.max()

    def get_latency_ms(self, users: np.ndarray, cores: np.ndarray, quantile: np.ndarray) -> np.ndarray:
        """Return the `quantile`, in [0, 1), of the p99 latencies that were recorded at the nearest load ratios."""
        start = self._load_ratios.searchsorted(self._compute_load_ratio(users, cores)) - _NEIGHBOR_COUNT // 2
        start = np.clip(start, 0, len(self._load_ratios) - _NEIGHBOR_COUNT)
        neighbor_indices = start[..., None] + np.arange(_NEIGHBOR_COUNT)
        ranks = (np.asarray(quantile) * _NEIGHBOR_COUNT).astype(int)[..., None]
        return np.take_along_axis(np.sort(self._latencies_ms[neighbor_indices]), ranks, axis=-1)[..., 0]

    def compute_used_cores(self, users: float, allocated_cores: float) -> float:
        return min(users * self._cores_per_user, allocated_cores)

    def _compute_load_ratio(self, users: np.ndarray, cores: np.ndarray) -> np.ndarray:
        return users**self._exponent / cores


def generate_latency_trace(run_seconds: int = 600) -> pd.DataFrame:
    """Generate one run per user count. Every 30 seconds, the CPU limit falls until latency rises, then is reset."""
    rng, runs = np.random.default_rng(0), []
    for users in range(4, 50, 2):
        min_cores = np.repeat((8 + 0.5 * users) * rng.lognormal(0, 0.2, run_seconds // 30), 30)
        cores = pd.Series(110 * (min_cores / 110) ** np.clip(np.arange(run_seconds) % 30 / 18 - 0.6, 0, 1))
        effective_cores = cores.shift(_LAG_SECONDS).rolling(_WINDOW_SECONDS).min().fillna(110)
        utilization = ((9 + 0.7 * users) / effective_cores).clip(upper=1)
        latency_ms = 90 / (1 - 0.88 * utilization) * rng.lognormal(0, 0.05 + 0.25 * utilization)
        run = {"users": users, "lat_p99_ms": latency_ms.round(), "cpu_limit.nginx-thrift": cores}
        runs.append(pd.DataFrame(run | {"cpu_usage_mean.nginx-thrift": 0.55 * users, "replica.nginx-thrift": 1}))
    return pd.concat(runs, ignore_index=True)
