"""Linear models of a container's CPU and memory utilization as a function of its request rate."""

from dataclasses import dataclass
from typing import Self

import numpy as np

MAX_UTILIZATION = np.array([0.6, 0.8])  # CPU and memory. A container that exceeds either is overloaded.


@dataclass(frozen=True)
class ResourceProfiles:
    """Utilization is `slopes * requests per second + intercepts`. Both fields have shape (services, resources)."""

    slopes: np.ndarray
    intercepts: np.ndarray

    @classmethod
    def fit_least_squares(cls, request_rates: np.ndarray, utilizations: np.ndarray) -> Self:
        """Fit to per-container `request_rates` (services, samples) and `utilizations` (services, samples, 2)."""
        coefficients = np.array([np.polyfit(x, y, 1) for x, y in zip(request_rates, utilizations, strict=True)])
        return cls(coefficients[:, 0], coefficients[:, 1])

    def predict_utilization(self, request_rates: np.ndarray) -> np.ndarray:
        return self.slopes[:, None] * request_rates[..., None] + self.intercepts[:, None]

    def compute_capacities(self) -> np.ndarray:
        """Return, per service, the requests per second at which a container's bottleneck resource is at its limit."""
        return ((MAX_UTILIZATION - self.intercepts) / self.slopes).min(axis=1)

    def compute_container_counts(self, loads: np.ndarray) -> np.ndarray:
        """Return the containers required for `loads` of shape (services, steps). The minimum is 1."""
        return np.ceil(loads / self.compute_capacities()[:, None]).clip(1)


def generate_profiles(rng: np.random.Generator, mean_loads: np.ndarray) -> ResourceProfiles:
    """Generate profiles in which each service's mean load needs 10 to 30 containers. The traces have no such data."""
    intercepts = rng.uniform([0.02, 0.2], [0.1, 0.5], (len(mean_loads), 2))
    slopes = rng.uniform(10, 30, intercepts.shape) * (MAX_UTILIZATION - intercepts) / mean_loads[:, None]
    return ResourceProfiles(slopes, intercepts)


def estimate_profiles(
    rng: np.random.Generator, true_profiles: ResourceProfiles, sample_count: int = 200
) -> ResourceProfiles:
    """Fit profiles to a simulated load test with 5% measurement noise."""
    request_rates = true_profiles.compute_capacities()[:, None] * np.linspace(0.1, 1.2, sample_count)
    noise = rng.normal(1, 0.05, (*request_rates.shape, 2))
    return ResourceProfiles.fit_least_squares(request_rates, true_profiles.predict_utilization(request_rates) * noise)
