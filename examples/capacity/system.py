"""The capacity planner. It uses the predicted throughput of a server, or runs a benchmark if that is rejected."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
import simpy

from examples.capacity.servers import FEATURES
from trimtab import Guard, Prediction, Sequential

SECONDS_PER_DAY = 86_400.0
REQUEST_INTERVAL_SECONDS = 7 * SECONDS_PER_DAY
BENCHMARK_LABEL_DELAY_SECONDS = 1 * SECONDS_PER_DAY
PRODUCTION_LABEL_DELAY_SECONDS = 30 * SECONDS_PER_DAY  # A server that is not benchmarked is measured in production.
# Every server can be benchmarked, so the rejection rate has no limit and the maximum risk determines it.
SETTINGS = {"max_rejection": 1, "label_window": "90d", "max_silence": "30d"}

# Takes one server's features. Returns the mean and the standard deviation of its log throughput.
type Predictor = Callable[[np.ndarray], tuple[float, float]]


def simulate_planner(env: simpy.Environment, guard: Guard, predictor: Predictor, servers: pd.DataFrame) -> pd.DataFrame:
    """Return one row per server, with `rejected`, `uncertainty` and `error` (the answer's relative error)."""

    def predict_throughput(features: dict[str, float], _: float) -> Prediction:
        mean, std = predictor(np.array(list(features.values())))
        return Prediction(mean, uncertainty=std)

    def run_benchmark(_: dict[str, float], label: float) -> float:
        return label

    estimate_throughput, decisions = Sequential(guard, predict_throughput, run_benchmark), []

    def send_label(request_id: int, label: float, delay_seconds: float) -> Iterator[simpy.Event]:
        yield env.timeout(delay_seconds)
        guard.label(request_id, label)

    def serve_requests() -> Iterator[simpy.Event]:
        requests = zip(servers[FEATURES].to_dict("records"), servers.label, strict=True)
        for request_id, (features, label) in enumerate(requests):
            answer = estimate_throughput(request_id, features, label)
            is_accepted = answer.verdict.accepted
            decisions.append((not is_accepted, answer.verdict.uncertainty, abs(np.expm1(answer.value - label))))
            delay_seconds = PRODUCTION_LABEL_DELAY_SECONDS if is_accepted else BENCHMARK_LABEL_DELAY_SECONDS
            env.process(send_label(request_id, label, delay_seconds))
            yield env.timeout(REQUEST_INTERVAL_SECONDS)

    env.run(env.process(serve_requests()))
    return pd.DataFrame(decisions, columns=["rejected", "uncertainty", "error"])
