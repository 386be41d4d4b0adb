"""The latency and the cost of an admission policy."""

import pandas as pd

HEDGED_METRIC, MEAN_CHANGE_METRIC, TAIL_CHANGE_METRIC = "hedged, %", "change in mean, %", "change in p99.9, %"


def compute_metrics(decisions: pd.DataFrame, baseline_decisions: pd.DataFrame) -> dict[str, float]:
    """Return latency metrics, with changes relative to `baseline_decisions` (the model alone).

    The mean latency includes the delay that is added to the replica's background reads.
    """
    mean, baseline_mean = ((rows.latency + rows.background_delay).mean() for rows in (decisions, baseline_decisions))
    tail, baseline_tail = (rows.latency.quantile(0.999) for rows in (decisions, baseline_decisions))
    return {
        "mean, µs": 1e6 * mean,
        "p99.9, µs": 1e6 * tail,
        MEAN_CHANGE_METRIC: 100 * (mean / baseline_mean - 1),
        TAIL_CHANGE_METRIC: 100 * (tail / baseline_tail - 1),
        HEDGED_METRIC: 100 * decisions.hedged.mean(),
        "sent to the replica, %": 100 * decisions.sent_to_replica.mean(),
    }
