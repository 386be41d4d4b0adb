"""Write policies.csv: the policies that gave the verdicts of a range."""

import csv
from collections import deque
from collections.abc import Iterable
from typing import TextIO

from trimtab.columnar.table import Array
from trimtab.files.csv_export import escape_formula
from trimtab.history.redaction import get_shown_reason
from trimtab.monitor.state import MonitorState
from trimtab.protocol.policy import Policy
from trimtab.report.history_details import PolicyPeriod
from trimtab.streams.clock import format_timestamp

_MAX_PERIOD_COUNT = 20
_COLUMN_NAMES = ("policy", "model_version", "time", "request_count", "threshold", "estimator_id", "reason")


def write_policies(
    file: TextIO, state: MonitorState, policies: Iterable[Policy], policy_versions: Array, request_counts: Array
) -> tuple[list[PolicyPeriod], int]:
    """Write those of `policies` that are in the sorted `policy_versions`.

    Returns the latest periods, and the number of requests whose policy is not among `policies`.
    """
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(_COLUMN_NAMES)
    periods = deque[PolicyPeriod](maxlen=_MAX_PERIOD_COUNT)
    current_periods: dict[str, tuple[str, PolicyPeriod]] = {}  # The kind of reason and the period, by model version.
    unlisted_count = int(request_counts.sum())
    for policy in policies:
        if (index := policy_versions.searchsorted(policy.version)) == len(policy_versions):
            break
        if policy_versions[index] != policy.version:
            continue
        request_count, reason = int(request_counts[index]), get_shown_reason(state, policy)
        name, threshold = policy.model_version, policy.restore_rules().rule.resolve_thresholds().threshold
        cells = [format_timestamp(policy.time) if policy.time else "", request_count, threshold, policy.estimator_id]
        writer.writerow([policy.version, escape_formula(name), *cells, escape_formula(reason)])
        if name not in current_periods or current_periods[name][0] != policy.reason_kind:
            periods.append(PolicyPeriod(model_version=name, time=policy.time, reason=reason))
            current_periods[name] = policy.reason_kind, periods[-1]
        period = current_periods[name][1]
        period.policy_count += 1
        period.request_count += request_count
        unlisted_count -= request_count
    return list(periods), unlisted_count
