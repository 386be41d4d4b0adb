"""A worker's throughput, compared with that of a minimal consumer and of Quix Streams on the same events."""

import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

from confluent_kafka import Producer
from support.deployment import build_events, wait_until

from benchmarks.cluster import TOPIC_ROLES, get_cpu_seconds, open_deployment, start_real_broker
from benchmarks.common import generate_workload, get_feature_names, print_header, print_row

MINIMAL_COMMAND = (sys.executable, Path(__file__).with_name("minimal_peer.py"))
QUIX_COMMAND = (Path(sys.prefix).parent / "quix" / "bin" / "python", Path(__file__).with_name("quix_peer.py"))
TIMEOUT_SECONDS = 900
SESSION_TIMEOUT_SECONDS = 280  # A suspended worker stays in its group for this long.


class Case(NamedTuple):
    row_count: int
    feature_count: int
    rows_per_second: int = 5_000  # In event time.
    max_records_per_batch: int = 10_000  # In the producer.
    has_guard_run: bool = False
    has_quix_run: bool = False


CASES = frozendict(
    {
        "12 features": Case(400_000, 12, has_guard_run=True, has_quix_run=True),
        "200 features": Case(150_000, 200, has_guard_run=True),
        "12 features, each in a Kafka batch of its own": Case(100_000, 12, max_records_per_batch=1),
        "12 features, at 1 a second": Case(100_000, 12, rows_per_second=1),
    }
)


def measure_peer(deployment, command, row_count):
    """Return the events per CPU-second of `command`, which takes the JSON topics and prints its CPU-seconds."""
    topics = [deployment.get_topic_name("json", role) for role in TOPIC_ROLES]
    result = subprocess.run([*map(str, command), *topics], capture_output=True, check=True, timeout=TIMEOUT_SECONDS)
    return 2 * row_count / float(result.stdout)


def measure_minimal_consumer(deployment, row_count):
    return measure_peer(deployment, (*MINIMAL_COMMAND, deployment.broker.address, row_count), row_count)


def measure_quix(deployment, row_count):
    command = (*QUIX_COMMAND, deployment.broker.address, deployment.directory, row_count)
    return measure_peer(deployment, command, row_count)


def measure_worker(deployment, model, row_count, send_backlog):
    """Return a worker's events per CPU-second. It finishes its start-up, and is suspended while `send_backlog` runs."""
    worker = deployment.start_worker()
    deployment.wait_for_status(model, lambda status: status["policy_version"])
    initial_cpu_seconds = get_cpu_seconds(deployment, worker)
    worker.send_signal(signal.SIGSTOP)
    send_backlog()
    worker.send_signal(signal.SIGCONT)
    deployment.wait_for_status(model, lambda status: status["labels_joined"] == row_count, TIMEOUT_SECONDS)
    cpu_seconds = get_cpu_seconds(deployment, worker) - initial_cpu_seconds
    deployment.stop_worker(deployment.workers.pop())
    return 2 * row_count / cpu_seconds


def send_through_guard(deployment, log, rows_per_second):
    """Check and label each row of `log`, with the guard's clock set to the log's timestamps."""
    event_time, batch_row_count, features = 0.0, rows_per_second // 10, log[get_feature_names(log)]

    def get_event_time():
        return event_time

    with deployment.create_guard("guarded", cache_dir=deployment.directory, clock=get_event_time) as guard:
        wait_until(lambda: guard.stats().policy_version)
        for start in range(0, len(log), batch_row_count):
            end = start + batch_row_count
            batch, event_time = log[start:end], log.timestamp[start]
            guard.check_many(batch.id, features[start:end], batch.prediction)
            for request_id, label in zip(batch.id, batch.label, strict=True):
                guard.label(request_id, label)
            wait_until(lambda: guard.stats().queued < 10_000)


def configure_model(deployment, model, feature_count):
    reference_setting = deployment.write_reference(generate_workload(4_000, feature_count))
    deployment.write_config(session_timeout=SESSION_TIMEOUT_SECONDS, **{model: reference_setting})


def measure_json(deployment, case, log):
    """Return a worker's events per CPU-second when `log` is sent as keyless JSON."""
    producer_options = {"sticky.partitioning.linger.ms": 10, "batch.num.messages": case.max_records_per_batch}
    deployment.producer = Producer({"bootstrap.servers": deployment.broker.address, "log_level": 0} | producer_options)
    configure_model(deployment, "json", case.feature_count)
    return measure_worker(deployment, "json", len(log), partial(deployment.send_events, "json", build_events(log)))


def measure_guard(deployment, case, log):
    """Return a worker's events per CPU-second when a guard sends `log`."""
    configure_model(deployment, "guarded", case.feature_count)
    send_backlog = partial(send_through_guard, deployment, log, case.rows_per_second)
    return measure_worker(deployment, "guarded", len(log), send_backlog)


def measure_case(broker, prefix, case):
    """Yield the source of the events, the worker's rate, a peer and that peer's rate. Peers always read the JSON."""
    log = generate_workload(case.row_count, case.feature_count, rate=case.rows_per_second, seed=1)
    with open_deployment(broker, f"{prefix}-json") as deployment:
        rate, minimal_rate = measure_json(deployment, case, log), measure_minimal_consumer(deployment, len(log))
        yield "Keyless JSON", rate, "Minimal", minimal_rate
        if case.has_quix_run:
            yield "Keyless JSON", rate, "Quix Streams", measure_quix(deployment, len(log))
    if case.has_guard_run:
        with open_deployment(broker, f"{prefix}-guard") as deployment:
            yield "A guard", measure_guard(deployment, case, log), "Minimal", minimal_rate


def main():
    print_header("Events", "From", "Events per CPU-second", "Peer", "Its events per CPU-second", "Ratio")
    with start_real_broker() as broker:
        for index, (name, case) in enumerate(CASES.items()):
            for source, rate, peer, peer_rate in measure_case(broker, f"bench{index}", case):
                print_row(name, source, f"{rate:,.0f}", peer, f"{peer_rate:,.0f}", f"{rate / peer_rate:.2f}x")
