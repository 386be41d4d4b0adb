"""The time from `guard.label` until that guard has a policy that includes the label, with the worker at half load."""

import time
from threading import Thread

import numpy as np
from support.deployment import wait_until

from benchmarks.cluster import get_cpu_seconds, open_deployment, start_real_broker
from benchmarks.common import generate_workload, get_feature_names, print_header, print_row
from benchmarks.load import LoadGenerator, iter_ticks

DURATION_SECONDS = 60
DRAIN_SECONDS = 10  # Labels from the last seconds are excluded, since their policy may arrive after the run.
TICKS_PER_SECOND = 10
PROBE_ROWS_PER_SECOND = 200
CAPACITY_ROWS_PER_SECOND = 50_000
CAPACITY_ROW_COUNT = 1_000_000


def send_load(load, model, rate, ticks):
    """At each of `ticks`, send one tick's predictions and their labels. `rate` is in rows a second."""
    for tick in ticks:
        indices = range(tick * rate // TICKS_PER_SECOND, (tick + 1) * rate // TICKS_PER_SECOND)
        load.send_blocks(model, rate, indices, indices)


def measure_capacity(deployment, worker, load):
    """Return the labeled predictions that the worker processes per CPU-second."""
    initial_cpu_seconds = get_cpu_seconds(deployment, worker)
    tick_count = TICKS_PER_SECOND * CAPACITY_ROW_COUNT // CAPACITY_ROWS_PER_SECOND
    send_load(load, "trial", CAPACITY_ROWS_PER_SECOND, range(tick_count))
    deployment.wait_for_status("trial", lambda status: status["labels_joined"] == CAPACITY_ROW_COUNT)
    return CAPACITY_ROW_COUNT / (get_cpu_seconds(deployment, worker) - initial_cpu_seconds)


def measure_latencies(guard):
    """Return the seconds from each label until `guard` has a policy that includes it, or infinity if it never does."""
    log = generate_workload(DURATION_SECONDS * PROBE_ROWS_PER_SECOND, seed=2)
    feature_rows = log[get_feature_names(log)].to_dict("records")
    requests = list(zip(log.id, feature_rows, log.prediction, log.label, strict=True))
    label_times, policy_times = [], []
    for tick in iter_ticks(DURATION_SECONDS, PROBE_ROWS_PER_SECOND):
        request_id, features, prediction, label = requests[tick]
        guard.check(request_id, features, prediction)
        guard.label(request_id, label)
        label_times.append(time.time())
        policy_times.append(guard._policy.bundle.policy.time)  # The time of the last event that the policy includes.
    measured_times = np.array(label_times[: -DRAIN_SECONDS * PROBE_ROWS_PER_SECOND])
    arrival_indices = np.maximum.accumulate(policy_times).searchsorted(measured_times)
    return np.append(label_times, np.inf)[arrival_indices] - measured_times


def main():
    with start_real_broker() as broker, open_deployment(broker, "latency") as deployment:
        reference_setting = deployment.write_reference(generate_workload(4_000))
        models = dict.fromkeys(("trial", "load", "probe"), reference_setting)
        # With one partition, the probe's blocks queue behind the load's.
        deployment.write_config(with_source_topics=False, partition_count=1, **models)
        worker, load = deployment.start_worker(), LoadGenerator(deployment)
        guard = deployment.create_guard("probe", cache_dir=deployment.directory)
        wait_until(lambda: guard.stats().policy_version)
        rate = int(measure_capacity(deployment, worker, load) / 2)
        ticks = iter_ticks(DURATION_SECONDS, TICKS_PER_SECOND)
        load_thread = Thread(target=send_load, args=(load, "load", rate, ticks))
        initial_cpu_seconds = get_cpu_seconds(deployment, worker)
        load_thread.start()
        quantiles = np.quantile(measure_latencies(guard), [0.5, 0.99, 1], method="higher")
        load_thread.join()
        cores = (get_cpu_seconds(deployment, worker) - initial_cpu_seconds) / DURATION_SECONDS
    print_header("Events a second", "Cores", "p50, s", "p99, s", "Maximum, s")
    print_row(f"{2 * rate:,}", f"{cores:.2f}", *[f"{seconds:.2f}" for seconds in quantiles])
