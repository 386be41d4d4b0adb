"""Retraining on trimtab's triggers, against a calendar and ADWIN's alarms: the error and the number of retrains."""

import logging
from functools import partial
from itertools import pairwise
from statistics import fmean, geometric_mean

from benchmarks.common import LOG_DIRECTORY, print_header, print_row
from benchmarks.retraining_policies import (
    RetrainableLog,
    retrain_by_calendar,
    retrain_on_adwin_alarms,
    retrain_on_triggers,
)

CALENDAR_POLICIES = {
    f"Calendar, {count}": partial(retrain_by_calendar, retrain_count=count) for count in (1, 2, 4, 8, 16, 32)
}
ADAPTIVE_POLICIES = {"trimtab": retrain_on_triggers, "ADWIN": retrain_on_adwin_alarms}
POLICIES = ADAPTIVE_POLICIES | CALENDAR_POLICIES


def measure_policy(directory, run_policy):
    """Return the number of retrains, and the error over the live rows relative to that of never retraining."""
    log = RetrainableLog(directory)
    live_indices = slice(log.first_live_index, None)
    frozen_error = log.compute_errors(live_indices).mean()
    run_policy(log)
    return len(log.retrain_indices), log.compute_errors(live_indices).mean() / frozen_error


def interpolate_retrain_count(curve, error):
    """Return where a `curve` of (retrain count, error) points first falls to `error`, or None if it never does."""
    if error >= curve[0][1]:
        return curve[0][0]
    for (low_count, low_count_error), (high_count, high_count_error) in pairwise(curve):
        if high_count_error <= error:
            fraction = (low_count_error - error) / (low_count_error - high_count_error)
            return low_count + fraction * (high_count - low_count)
    return None


def main():
    if not LOG_DIRECTORY.is_dir():
        print(f"No logs in {LOG_DIRECTORY}; set TRIMTAB_LOGS.")
        return
    logging.getLogger("trimtab.loop").addHandler(logging.NullHandler())  # Keeps the alerts out of the table.
    print("Each cell has the error relative to never retraining, and the number of retrains in parentheses.\n")
    print_header("Log", *POLICIES)
    results = {name: [] for name in POLICIES}
    for directory in sorted(path for path in LOG_DIRECTORY.iterdir() if path.is_dir()):
        for name, run_policy in POLICIES.items():
            results[name].append(measure_policy(directory, run_policy))
        print_row(directory.name, *[f"{rows[-1][1]:.3f} ({rows[-1][0]})" for rows in results.values()])
    means = {
        name: (fmean(count for count, _ in rows), geometric_mean(error for _, error in rows))
        for name, rows in results.items()
    }
    print_row("Mean", *[f"{error:.3f} ({count:.1f})" for count, error in means.values()])
    print()
    calendar_curve = [(0, 1.0), *[means[name] for name in CALENDAR_POLICIES]]
    for name in ADAPTIVE_POLICIES:
        count, error = means[name]
        calendar_count = interpolate_retrain_count(calendar_curve, error)
        description = f"more than {calendar_curve[-1][0]:.1f}" if calendar_count is None else f"{calendar_count:.1f}"
        print(f"For the error of {name}'s {count:.1f} retrains, the calendar needs {description}.")
