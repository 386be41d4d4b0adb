"""The simulated cluster. A container is billed from when it is requested, and serves only after it has started."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import simpy
from numpy.lib.stride_tricks import sliding_window_view

from examples.autoscaler.loads import STEP_SECONDS
from examples.autoscaler.planners import Planner
from examples.autoscaler.profiles import ResourceProfiles

STARTUP_STEPS = 1

# Takes the loads so far, of shape (steps, services). Returns the load to provision for, of shape (services, horizons).
type DemandEstimator = Callable[[np.ndarray], np.ndarray]
# Takes the loads so far and each service's current container count. Returns the counts to request.
type ScalingPolicy = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Cluster:
    """Replays `loads`, in requests per second, with one row per step and one column per service."""

    loads: pd.DataFrame
    start_step: int  # The first step that the autoscaler controls.
    true_profiles: ResourceProfiles
    estimated_profiles: ResourceProfiles  # The autoscaler uses only these.

    def simulate_scaling(
        self, env: simpy.Environment, estimate_demand: DemandEstimator, planner: Planner
    ) -> pd.DataFrame:
        """Like `simulate_policy`, for the policy in which `planner` scales each service for its estimated demand."""

        def plan_services(past_loads: np.ndarray, current_counts: np.ndarray) -> np.ndarray:
            forecast_counts = self.estimated_profiles.compute_container_counts(estimate_demand(past_loads))
            # A request must cover every step until the containers of a later request could have started.
            target_counts = sliding_window_view(forecast_counts, STARTUP_STEPS + 1, 1).max(axis=2)
            return np.array(list(map(planner, current_counts, target_counts)))

        return self.simulate_policy(env, plan_services)

    def simulate_policy(self, env: simpy.Environment, policy: ScalingPolicy) -> pd.DataFrame:
        """Return one row per `step` and `service`, with container counts: `required`, `billed`, `ready`, `change`."""
        loads = self.loads.to_numpy()
        required_counts = self.true_profiles.compute_container_counts(loads.T).T
        requested_counts = [required_counts[self.start_step - 1]] * STARTUP_STEPS

        def scale_services() -> Iterator[simpy.Event]:
            for step in range(self.start_step, len(loads)):
                requested_counts.append(policy(loads[:step], requested_counts[-1]))
                yield env.timeout(STEP_SECONDS)

        env.run(env.process(scale_services()))
        columns = {
            "required": required_counts[self.start_step :],
            "billed": np.array(requested_counts[STARTUP_STEPS:]),
            "ready": sliding_window_view(requested_counts, STARTUP_STEPS + 1, 0).min(axis=2),
            "change": np.diff(requested_counts, axis=0)[STARTUP_STEPS - 1 :],
        }
        index = pd.MultiIndex.from_product([range(self.start_step, len(loads)), self.loads], names=["step", "service"])
        return pd.DataFrame({name: values.ravel() for name, values in columns.items()}, index).reset_index()
