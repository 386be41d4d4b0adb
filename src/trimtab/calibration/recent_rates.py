"""Rejection rate, coverage and risk over the latest rows, from the verdicts that were served."""

import numpy as np

from trimtab.calibration.conformal import find_misses
from trimtab.calibration.context import ModelContext
from trimtab.calibration.quantiles import compute_weighted_share
from trimtab.columnar.table import Array
from trimtab.protocol.verdict import IS_REJECTED, WOULD_REJECT
from trimtab.status import RecentRates
from trimtab.streams.rows import Rows

RECENT_ROW_COUNT = 1_000


def compute_recent_rates(context: ModelContext, traffic_rows: Rows, labeled_rows: Rows, weights: Array) -> RecentRates:
    """`weights` belong to `labeled_rows`. Reference rows were never served, so they are excluded."""
    traffic_rows = traffic_rows[_find_recent_served_indices(traffic_rows)]
    labeled_indices = _find_recent_served_indices(labeled_rows)
    labeled_rows, weights = labeled_rows[labeled_indices], weights[labeled_indices]
    has_set, misses_by_tail = find_misses(context, labeled_rows)
    widths, unit_weights = traffic_rows.upper - traffic_rows.lower, np.ones(len(traffic_rows))
    rates = RecentRates(
        rejection_rate=compute_weighted_share(WOULD_REJECT[traffic_rows.reason], unit_weights),
        uncovered_share=compute_weighted_share(traffic_rows.is_uncovered, unit_weights),
        coverage=compute_weighted_share(misses_by_tail.sum(axis=0) == 0, weights * has_set),
        interval_width=compute_weighted_share(np.nan_to_num(widths), ~np.isnan(widths)),
    )
    if context.baseline:
        is_bad = context.baseline.find_bad_rows(labeled_rows)
        # All accepted requests have the same label rate, flagged or not, so the risk needs no propensity weights.
        rates.risk = compute_weighted_share(is_bad, labeled_rows.weight * ~IS_REJECTED[labeled_rows.reason])
        rates.bad_share = compute_weighted_share(is_bad, weights)
    return rates


def _find_recent_served_indices(rows: Rows) -> Array:
    return np.flatnonzero(rows.sequence_number)[-RECENT_ROW_COUNT:]
