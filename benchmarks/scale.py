"""1, 2 and 4 workers on the same backlog of keyless JSON, for 12 equal models on 12 partitions."""

import signal
from itertools import count

from support.deployment import wait_until

from benchmarks.cluster import (
    TOPIC_ROLES,
    create_topics,
    get_cpu_seconds,
    get_resident_mib,
    open_deployment,
    start_real_broker,
)
from benchmarks.common import generate_workload, print_header, print_row
from benchmarks.load import LoadGenerator
from trimtab.connection.client import get_model_partition

BLOCK_PARTITION_COUNT = 12
SOURCE_PARTITION_COUNT = 4  # Per topic.
ROW_COUNT = 100_000  # Per model.
ROWS_PER_SECOND = 10_000  # Per model.


def find_model_name(partition):
    """Return a model name that hashes to `partition`."""
    names = (f"m{index}" for index in count())
    return next(name for name in names if get_model_partition(name, BLOCK_PARTITION_COUNT) == partition)


MODELS = tuple(map(find_model_name, range(BLOCK_PARTITION_COUNT)))


def count_assigned_partitions(deployment, worker):
    return sum(name == "trimtab_consumer_lag_records" for name, *_ in deployment.scrape_metrics(worker))


def start_workers(deployment, worker_count):
    """Return the workers, and the partition count of each, once all are ready and every partition is assigned."""
    topics = [deployment.get_topic_name(model, role) for model in MODELS for role in TOPIC_ROLES]
    create_topics(deployment.broker, topics, SOURCE_PARTITION_COUNT)
    settings = dict.fromkeys(MODELS, deployment.write_reference(generate_workload(4_000)))
    for model in MODELS:
        for role in TOPIC_ROLES:
            settings[model] += f'{role}.topic = "{deployment.get_topic_name(model, role)}"\n'
    deployment.write_config(
        with_source_topics=False, partition_count=BLOCK_PARTITION_COUNT, session_timeout=120, **settings
    )
    workers = [deployment.start_worker() for _ in range(worker_count)]
    expected_total = BLOCK_PARTITION_COUNT + SOURCE_PARTITION_COUNT * len(topics)

    def get_final_partition_counts():
        partition_counts = [count_assigned_partitions(deployment, worker) for worker in workers]
        are_ready = all(deployment.scrape_metrics(worker)["trimtab_worker_ready",] for worker in workers)
        is_assigned = min(partition_counts) > 0 and sum(partition_counts) == expected_total
        return partition_counts if are_ready and is_assigned else None

    return workers, wait_until(get_final_partition_counts, 300)


def measure_backlog(deployment, workers):
    """Return the CPU-seconds that each worker uses to process the backlog."""
    load = LoadGenerator(deployment)
    initial_cpu_seconds = {worker: get_cpu_seconds(deployment, worker) for worker in workers}
    for worker in workers:  # The backlog must be complete before any worker reads it.
        worker.send_signal(signal.SIGSTOP)
    indices = range(ROW_COUNT)
    for model in MODELS:
        load.send_json(deployment.get_topic_name, model, ROWS_PER_SECOND, indices, indices, label_delay_seconds=1)
    deployment.producer.flush()
    for worker in workers:
        worker.send_signal(signal.SIGCONT)
    for model in MODELS:
        deployment.wait_for_status(model, lambda status: status["labels_joined"] == ROW_COUNT, 900)
    return [get_cpu_seconds(deployment, worker) - initial_cpu_seconds[worker] for worker in workers]


def main():
    print_header("Workers", "Partitions per worker", "CPU-seconds per worker", "CPU µs per event", "Peak memory, MiB")
    event_count = 2 * ROW_COUNT * len(MODELS)
    with start_real_broker() as broker:
        for worker_count in (1, 2, 4):
            with open_deployment(broker, f"scale{worker_count}") as deployment:
                workers, partition_counts = start_workers(deployment, worker_count)
                cpu_seconds = measure_backlog(deployment, workers)
                max_memory_mib = max(get_resident_mib(deployment, worker) for worker in workers)
            print_row(
                worker_count,
                ", ".join(map(str, partition_counts)),
                ", ".join(f"{seconds:.1f}" for seconds in cpu_seconds),
                f"{sum(cpu_seconds) / event_count * 1e6:.1f}",
                f"{max_memory_mib:,.0f}",
            )
