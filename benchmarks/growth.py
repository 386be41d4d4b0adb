"""A worker's memory over 20 million events, and a monitor's CPU time and memory as its input grows tenfold."""

import time
import tracemalloc

import numpy as np
import pandas as pd
from support import traffic

from benchmarks.cluster import get_cpu_seconds, get_resident_mib, open_deployment, start_real_broker
from benchmarks.common import generate_workload, print_header, print_row
from benchmarks.load import LoadGenerator
from trimtab.protocol.blocks import Block

EVENT_COUNT = 20_000_000  # Predictions and labels.
MEMORY_SAMPLE_COUNT = 5
ROWS_PER_SECOND = 50_000
BLOCK_ROW_COUNT = 5_000
# The numbers of rows, features and classes.
INPUT_SIZES = frozendict(
    {
        "Regression": (100_000, 20, 0),
        "Ten times the rows": (1_000_000, 20, 0),
        "Ten times the features": (100_000, 200, 0),
        "Classification": (100_000, 20, 10),
        "Ten times the classes": (100_000, 20, 100),
    }
)


def measure_worker(deployment, with_labels):
    """Return a worker's resident MiB at MEMORY_SAMPLE_COUNT equal intervals, and its events per CPU-second."""
    deployment.write_config(with_source_topics=False, m=deployment.write_reference(generate_workload(4_000)))
    worker, load, memory_samples_mib = deployment.start_worker(), LoadGenerator(deployment), []
    deployment.wait_for_status("m", lambda status: status["policy_version"])
    row_count = EVENT_COUNT // 2 if with_labels else EVENT_COUNT
    initial_cpu_seconds = get_cpu_seconds(deployment, worker)
    for end in range(BLOCK_ROW_COUNT, row_count + 1, BLOCK_ROW_COUNT):
        indices = range(end - BLOCK_ROW_COUNT, end)
        load.send_blocks("m", ROWS_PER_SECOND, indices, indices if with_labels else range(0))
        if end % (row_count // MEMORY_SAMPLE_COUNT) == 0:
            deployment.wait_for_status("m", lambda status, end=end: status["predictions"] == end, 600)
            memory_samples_mib.append(get_resident_mib(deployment, worker))
    return memory_samples_mib, EVENT_COUNT / (get_cpu_seconds(deployment, worker) - initial_cpu_seconds)


def generate_log(row_count, feature_count, class_count, seed):
    """Return a classification log with calibrated probabilities, or a regression log if `class_count` is 0."""
    frame = generate_workload(row_count, feature_count, rate=10_000, seed=seed)
    if not class_count:
        return frame
    probabilities = np.random.default_rng(seed).dirichlet(np.full(class_count, 0.5 / class_count), row_count)
    uniform_samples = np.random.default_rng(seed + 1).random((row_count, 1))
    label_indices = (probabilities.cumsum(axis=1) < uniform_samples).sum(axis=1).clip(0, class_count - 1)
    classes = np.array([f"c{index}" for index in range(class_count)])
    frame = frame.assign(prediction=classes[probabilities.argmax(axis=1)], label=classes[label_indices])
    return frame.join(pd.DataFrame(probabilities, columns=np.strings.add("p_", classes)))


def measure_monitor(row_count, feature_count, class_count):
    """Return a monitor's CPU-seconds and its peak allocation in MiB. Tracing is slow, so each has a separate run."""
    log = generate_log(row_count, feature_count, class_count, seed=2)
    predictions, labels = traffic.build_predictions(log), traffic.build_labels(log)

    def create_monitor():
        return traffic.MonitorHarness.from_reference(generate_log(4_000, feature_count, class_count, seed=0)).monitor

    def process_log(monitor):
        for start in range(0, row_count, BLOCK_ROW_COUNT):
            end = start + BLOCK_ROW_COUNT
            monitor.process_block(Block(1, "m", predictions[start:end], labels[start:end]))

    monitor = create_monitor()
    initial_cpu_seconds = time.process_time()
    process_log(monitor)
    cpu_seconds = time.process_time() - initial_cpu_seconds

    monitor = create_monitor()
    tracemalloc.start()
    process_log(monitor)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return cpu_seconds, peak_bytes / 2**20


def main():
    interval = EVENT_COUNT // MEMORY_SAMPLE_COUNT
    memory_titles = [f"MiB at {count // 10**6} million" for count in range(interval, EVENT_COUNT + 1, interval)]
    print_header("Labels", *memory_titles, "Events per CPU-second")
    with start_real_broker() as broker:
        for with_labels in (True, False):
            with open_deployment(broker, f"growth{with_labels:d}") as deployment:
                memory_samples_mib, rate = measure_worker(deployment, with_labels)
                print_row("All" if with_labels else "None", *[f"{value:,.0f}" for value in (*memory_samples_mib, rate)])
    print()
    print_header("Case", "Rows", "Features", "Classes", "CPU-seconds", "Peak MiB")
    for name, (row_count, feature_count, class_count) in INPUT_SIZES.items():
        cpu_seconds, peak_mib = measure_monitor(row_count, feature_count, class_count)
        print_row(name, f"{row_count:,}", feature_count, class_count or "", f"{cpu_seconds:.1f}", f"{peak_mib:.1f}")
