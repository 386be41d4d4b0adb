"""The resource manager. It applies the model's allocation, or a utilization-based one if that is rejected."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import simpy

from examples.microservices.cluster import Cluster
from examples.microservices.model import Allocator
from trimtab import Guard, Parallel

DECISION_INTERVAL_SECONDS = 10.0
RESERVED_CORES = 28  # One per service, even if it is idle.
TARGET_UTILIZATION = 0.4
SETTINGS = {"estimator": "weighted", "coverage": 0.9, "max_rejection": 1}  # The fallback can make every decision.


def simulate_manager(
    env: simpy.Environment, guard: Guard, model: Allocator, cluster: Cluster, load: pd.DataFrame
) -> pd.DataFrame:
    """Return one decision per row of `load`, which has `users` and `latency_quantile`. Latencies are in ms."""

    def scale_by_utilization(state: dict[str, float]) -> float:
        return min(RESERVED_CORES + state["used_cores"] / TARGET_UTILIZATION, cluster.max_cores)

    allocate_cores = Parallel(
        guard, model, scale_by_utilization, act=lambda prediction, _: prediction.features["cores"]
    )
    decisions = []

    def manage_resources() -> Iterator[simpy.Event]:
        used_cores = cluster.compute_used_cores(load.users.iloc[0], np.inf)
        for request_id, users, latency_quantile in load.itertuples():
            answer = allocate_cores(request_id, {"users": users, "used_cores": used_cores})
            yield env.timeout(DECISION_INTERVAL_SECONDS)
            cores, verdict = answer.value, answer.verdict
            latency_ms = float(cluster.get_latency_ms(users, cores, latency_quantile))
            used_cores = cluster.compute_used_cores(users, cores)
            predicted_ms = None if answer.error else answer.prediction.value
            if verdict.accepted:  # A rejected allocation is never applied, so it has no label.
                guard.label(request_id, latency_ms)
            decisions.append((not verdict.accepted, verdict.uncertainty, users, cores, predicted_ms, latency_ms))

    env.run(env.process(manage_resources()))
    return pd.DataFrame(decisions, columns=["rejected", "uncertainty", "users", "cores", "prediction", "latency"])
