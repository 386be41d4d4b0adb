"""The CPU time and peak memory of commands, from process start to exit. Replay's peer is pandas copying its input."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import generate_workload, print_header, print_row

CHUNK_ROW_COUNT = 250_000
# The row count, the feature count and the rows per second.
LOG_SIZES = (
    (1_000, 12, 10),
    (100_000, 12, 1),
    (500_000, 12, 5_000),
    (100_000, 200, 1_000),
    (10_000_000, 12, 10_000),
)
# A child's peak memory starts from its parent's, so a small intermediate process runs the command.
RUSAGE_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""
PANDAS_SCRIPT = """
import pandas, sys
for path in sys.argv[1:]:
    pandas.read_csv(path).to_csv(f"{path}.copy", index=False)
"""
MAXRSS_UNITS_PER_MIB = 2**20 if sys.platform == "darwin" else 2**10


def measure_command(*python_arguments):
    """Run Python with these arguments. Return its CPU-seconds and peak resident MiB."""
    output = subprocess.check_output([sys.executable, "-c", RUSAGE_SCRIPT, sys.executable, *python_arguments])
    cpu_seconds, max_rss = output.split()
    return float(cpu_seconds), int(max_rss) / MAXRSS_UNITS_PER_MIB


def write_log(predictions_path, labels_path, row_count, feature_count, rate):
    """Write two CSV files, and return their total size in MiB."""
    for start in range(0, row_count, CHUNK_ROW_COUNT):
        log = generate_workload(min(CHUNK_ROW_COUNT, row_count - start), feature_count, rate, seed=start)
        log["timestamp"] += start / rate
        options = {"index": False, "mode": "a", "header": start == 0}
        log.drop(columns="label").to_csv(predictions_path, **options)
        log[["id", "label"]].assign(timestamp=log.timestamp + 30).to_csv(labels_path, **options)
    return (predictions_path.stat().st_size + labels_path.stat().st_size) / 2**20


def compare_replay(row_count, feature_count, rate):
    """Print one row of the table. The ratio is of events per CPU-second, so above 1 replay is the faster."""
    with tempfile.TemporaryDirectory() as directory:
        predictions_path, labels_path = Path(directory, "p.csv"), Path(directory, "l.csv")
        input_mib = write_log(predictions_path, labels_path, row_count, feature_count, rate)
        arguments = ["--predictions", predictions_path, "--labels", labels_path, "--out", directory]
        cpu_seconds, peak_mib = measure_command("-m", "trimtab", "replay", *arguments)
        peer_cpu_seconds, _ = measure_command("-c", PANDAS_SCRIPT, predictions_path, labels_path)
    counts = [f"{count:,.0f}" for count in (row_count, feature_count, rate, input_mib, peak_mib)]
    print_row(*counts, f"{cpu_seconds:.1f}", f"{peer_cpu_seconds:.1f}", f"{peer_cpu_seconds / cpu_seconds:.2f}x")


def main():
    print_header("Command", "CPU-seconds", "Peak memory, MiB")
    for title, arguments in (
        ("from trimtab import Guard", ["-c", "from trimtab import Guard"]),
        ("trimtab --help", ["-m", "trimtab", "--help"]),
    ):
        cpu_seconds, peak_mib = measure_command(*arguments)
        print_row(title, f"{cpu_seconds:.2f}", f"{peak_mib:,.0f}")
    print()
    print_header(
        "Rows", "Features", "Rows a second", "Input, MiB", "Peak memory, MiB", "CPU-seconds", "pandas", "Ratio"
    )
    for log_size in LOG_SIZES:
        compare_replay(*log_size)
