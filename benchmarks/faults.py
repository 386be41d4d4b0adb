"""Fault injection: over 100 faults on Apache Kafka, while two or three workers process numbered events."""

import os
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

from support.faults import run_fault_injection

from benchmarks.common import print_header, print_row


def main():
    log_directory = Path(tempfile.mkdtemp(prefix="trimtab-faults-"))
    print(f"The workers' logs are in {log_directory}.\n", flush=True)
    with redirect_stdout(StringIO()):
        result = run_fault_injection(log_directory, round_count=8, seed=int(os.environ.get("SEED", 1)))
    print_header(
        "Faults", "Predictions", "Incidents", "Violations", "Workers that stopped", "Longest recovery from a kill, s"
    )
    print_row(
        result.fault_counts.total(),
        f"{result.sent_row_counts.total():,}",
        result.incident_count,
        len(result.violations),
        len(result.unexpected_exits),
        f"{max(result.recovery_seconds):.0f}",
    )
    print("", *result.violations, *result.unexpected_exits, sep="\n")
