"""`trimtab compare` under polling: how often its verdict is wrong, and how many labels a verdict takes."""

import numpy as np
from support.comparisons import MARGIN_ERROR_RATIO, SCENARIOS, list_poll_counts

from benchmarks.common import print_header, print_row

NULL_RUN_COUNT, DECISION_RUN_COUNT = 40, 3
MAX_NULL_REQUEST_COUNT, MAX_REQUEST_COUNT = 20_000, 100_000
ERROR_RATIOS = (1.0, 1.3)


def measure_label_count(scenario, error_ratio):
    """Return the median number of labeled requests until a verdict."""
    poll_counts = list_poll_counts(MAX_REQUEST_COUNT, growth=1.3)
    results = [scenario.poll_verdict(poll_counts, error_ratio, seed) for seed in range(DECISION_RUN_COUNT)]
    median = np.median([np.inf if verdict == "unknown" else count for verdict, count in results])
    return f"over {MAX_REQUEST_COUNT:,}" if np.isinf(median) else f"{float(f'{median:.2g}'):,.0f}"


def main():
    print_header("Traffic", "Wrong verdicts", *[f"Labels, error x {ratio}" for ratio in ERROR_RATIOS])
    poll_counts = list_poll_counts(MAX_NULL_REQUEST_COUNT, growth=1.3)
    for name, scenario in SCENARIOS.items():
        verdicts = [scenario.poll_verdict(poll_counts, MARGIN_ERROR_RATIO, seed)[0] for seed in range(NULL_RUN_COUNT)]
        wrong_count = NULL_RUN_COUNT - verdicts.count("unknown")
        label_counts = [measure_label_count(scenario, ratio) for ratio in ERROR_RATIOS]
        print_row(name, f"{wrong_count} of {NULL_RUN_COUNT}", *label_counts)
