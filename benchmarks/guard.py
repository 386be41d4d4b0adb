"""The cost of `Guard.check` for one row, with telemetry on. CPU time includes the guard's background threads."""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from crepes import ConformalRegressor
from crepes.extras import DifficultyEstimator
from mapie.regression import SplitConformalRegressor
from sklearn.covariance import LedoitWolf
from sklearn.linear_model import LinearRegression
from support.brokers import Broker, find_free_port, start_jvm_broker, wait_for_broker
from support.deployment import wait_until

from benchmarks.cluster import open_deployment
from benchmarks.common import generate_workload, get_feature_names, print_header, print_row

REFERENCE_ROW_COUNT = 3_850
PEER_ROW_COUNT = 1_000
BATCH_ROW_COUNT = 1_000
WIDE_FEATURE_COUNT = 200
REPEAT_COUNT = 5


def measure_cpu_microseconds(function, rows):
    """Return the mean CPU time of `function(row)`."""
    start_seconds = time.process_time()
    for row in rows:
        function(row)
    return (time.process_time() - start_seconds) / len(rows) * 1e6


def build_peer_inputs(reference, live):
    """Return the reference's feature matrix and labels, and live requests as one-row matrices."""
    names = get_feature_names(reference)
    return reference[names].to_numpy(), reference.label.to_numpy(), list(live[names].to_numpy()[:PEER_ROW_COUNT, None])


def build_mapie_timer(features, labels, rows):
    """The time of the wrapped model's own prediction is subtracted."""
    model = LinearRegression().fit(features, labels)
    regressor = SplitConformalRegressor(model).conformalize(features, labels)
    return lambda: (
        measure_cpu_microseconds(regressor.predict_interval, rows) - measure_cpu_microseconds(model.predict, rows)
    )


def build_scikit_learn_timer(features, _, rows):
    return partial(measure_cpu_microseconds, LedoitWolf().fit(features).mahalanobis, rows)


def build_crepes_timer(features, labels, rows):
    residuals = labels - LinearRegression().fit(features, labels).predict(features)
    difficulty = DifficultyEstimator().fit(features, residuals=residuals, scaler=True)
    regressor = ConformalRegressor().fit(residuals, sigmas=difficulty.apply(features))

    def predict_interval(row):
        return regressor.predict_int(np.ones(1), difficulty.apply(row), confidence=0.9)

    return partial(measure_cpu_microseconds, predict_interval, rows)


# By estimator, the library that it is compared with. A timer takes no arguments and returns CPU microseconds per row.
PEERS = frozendict(
    auto=("MAPIE, less its model", build_mapie_timer),
    mahalanobis=("scikit-learn", build_scikit_learn_timer),
    weighted=("crepes", build_crepes_timer),
)


def build_requests(live):
    """Return the arguments of `Guard.check` for each row."""
    return list(zip(live.id, live[get_feature_names(live)].to_dict("records"), live.prediction.tolist(), strict=True))


def measure_check(guard, requests):
    """Return CPU microseconds per request, until all telemetry has been sent."""
    check, start_seconds = guard.check, time.process_time()
    for request_id, features, prediction in requests:
        check(request_id, features, prediction)
    wait_until(lambda: not guard.stats().queued)
    return (time.process_time() - start_seconds) / len(requests) * 1e6


def measure_check_many(guard, live):
    """Return CPU microseconds per row, until all telemetry has been sent."""
    ids, matrix, predictions = live.id.tolist(), live[get_feature_names(live)].to_numpy(), live.prediction.to_numpy()
    start_seconds = time.process_time()
    for start in range(0, len(live), BATCH_ROW_COUNT):
        batch = slice(start, start + BATCH_ROW_COUNT)
        guard.check_many(ids[batch], matrix[batch], predictions[batch])
    wait_until(lambda: not guard.stats().queued)
    return (time.process_time() - start_seconds) / len(live) * 1e6


def measure_latency_percentiles(guard, requests):
    """Return the p50, p99 and p99.9 wall time of `Guard.check` in microseconds, as a table cell."""
    latencies = []
    for request in requests:
        start_seconds = time.perf_counter()
        guard.check(*request)
        latencies.append((time.perf_counter() - start_seconds) * 1e6)
    return ", ".join(f"{latency:,.0f}" for latency in np.quantile(latencies, [0.5, 0.99, 0.999]))


def publish_policies(deployment, reference, wide_reference):
    """Run a worker until there is a policy for each estimator in PEERS, and for the model "wide"."""
    wide_reference.to_csv(deployment.directory / "wide.csv", index=False)
    model_configs = {name: f'{deployment.write_reference(reference)}estimator = "{name}"' for name in PEERS}
    deployment.write_config(with_source_topics=False, wide='reference = "wide.csv"', **model_configs)
    deployment.start_worker()
    for model in (*model_configs, "wide"):
        deployment.wait_for_status(model, lambda status: status["policy_version"])
    deployment.stop_worker(deployment.workers.pop())


def print_estimator_row(guard, estimator_name, reference, live):
    wait_until(lambda: guard.stats().policy_version)
    peer_name, build_timer = PEERS[estimator_name]
    requests, measure_peer = build_requests(live), build_timer(*build_peer_inputs(reference, live))
    # The runs are interleaved, because the machine's speed varies over time.
    timings = [(measure_check(guard, requests), measure_peer()) for _ in range(REPEAT_COUNT)]
    guard_microseconds, peer_microseconds = np.median(timings, axis=0)
    batch_microseconds = np.median([measure_check_many(guard, live) for _ in range(REPEAT_COUNT)])
    assert not guard.stats().dropped
    print_row(
        estimator_name,
        len(get_feature_names(live)),
        f"{guard_microseconds:.1f}",
        peer_name,
        f"{peer_microseconds:.0f}",
        f"{peer_microseconds / guard_microseconds:.1f}x",
        measure_latency_percentiles(guard, requests),
        f"{batch_microseconds:.1f}",
    )


def print_outage_row(guard, broker_state, live):
    """The log is checked three times, so that the queue fills and the remaining events are dropped."""
    requests, start_seconds = build_requests(live) * 3, time.process_time()
    percentiles = measure_latency_percentiles(guard, requests)
    cpu_microseconds = (time.process_time() - start_seconds) / len(requests) * 1e6
    print_row(broker_state, f"{cpu_microseconds:.1f}", percentiles, f"{guard.stats().dropped:,}")


def main():
    live, reference = generate_workload(50_000, seed=1), generate_workload(REFERENCE_ROW_COUNT)
    wide_live = generate_workload(10_000, WIDE_FEATURE_COUNT, seed=1)
    wide_reference = generate_workload(REFERENCE_ROW_COUNT, WIDE_FEATURE_COUNT)
    print_header(
        "Estimator", "Features", "CPU µs", "Peer", "Peer µs", "Ratio", "µs: p50, p99, p99.9", "`check_many`, µs a row"
    )
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        start_jvm_broker(find_free_port(), Path(temporary_directory)) as broker,
        open_deployment(Broker(broker.address, "jvm"), "bench") as deployment,
    ):
        wait_for_broker(broker.address)
        publish_policies(deployment, reference, wide_reference)
        create_guard = partial(deployment.create_guard, cache_dir=temporary_directory)
        for estimator_name in PEERS:
            with create_guard(estimator_name) as guard:
                print_estimator_row(guard, estimator_name, reference, live)
        with create_guard("wide") as guard:
            print_estimator_row(guard, "auto", wide_reference, wide_live)
        print()
        print_header("Broker", "CPU µs", "µs: p50, p99, p99.9", "Dropped, of 150,000")
        for broker_state, outage in (("Frozen", broker.suspend_process()), ("Down", broker.simulate_outage())):
            guard = create_guard("auto")
            wait_until(lambda guard=guard: guard.stats().connected)
            with outage:
                print_outage_row(guard, broker_state, live)
            guard.close()
