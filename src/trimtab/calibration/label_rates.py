"""Inverse propensity weights, which correct the selection bias when flagged requests get fewer labels."""

import numpy as np

from trimtab.columnar.table import Array
from trimtab.protocol.verdict import IS_FLAGGED
from trimtab.streams.rows import Rows

_MIN_ROW_COUNT = 200
MAX_LABEL_RATE_RATIO = 30.0
_MAX_NOISE_STANDARD_ERRORS = 3.0  # A smaller difference between the two label rates is treated as noise.


def estimate_label_rate_ratio(labeled_rows: Rows) -> float:
    """Return the label rate of unflagged requests divided by that of flagged ones, or 1 without evidence.

    Each row stores how many requests, and how many flagged ones, preceded it. That gives the flagged share of the
    traffic that these labels came from, at any label delay.
    """
    indices = np.flatnonzero(labeled_rows.sequence_number > 0)
    if len(indices) < _MIN_ROW_COUNT:
        return 1.0
    indices = indices[labeled_rows.sequence_number[indices].argsort()]
    indices = indices[len(indices) // 10 : -len(indices) // 10]  # At both ends, the set lacks some of the labels.
    first, last = indices[0], indices[-1]
    request_count = labeled_rows.sequence_number[last] - labeled_rows.sequence_number[first]
    traffic_share = (labeled_rows.flagged_count[last] - labeled_rows.flagged_count[first]) / request_count
    labeled_share = float(np.average(IS_FLAGGED[labeled_rows.reason[indices]], weights=labeled_rows.weight[indices]))
    standard_error = np.sqrt(traffic_share * (1 - traffic_share) / len(indices))
    if abs(labeled_share - traffic_share) <= _MAX_NOISE_STANDARD_ERRORS * standard_error:
        return 1.0
    ratio = traffic_share * (1 - labeled_share) / max(labeled_share * (1 - traffic_share), 1e-9)
    return float(np.clip(ratio, 1 / MAX_LABEL_RATE_RATIO, MAX_LABEL_RATE_RATIO))


def compute_label_weights(labeled_rows: Rows, label_rate_ratio: float) -> Array:
    """Return the number of requests that each labeled row represents."""
    return np.asarray(labeled_rows.weight * np.where(IS_FLAGGED[labeled_rows.reason], label_rate_ratio, 1.0))
