"""The risk at each rejection rate on the calibration set: the curve from which a user chooses a target."""

import numpy as np

from trimtab.calibration.label_rates import MAX_LABEL_RATE_RATIO
from trimtab.calibration.rolling_set import RollingSet
from trimtab.columnar.table import Array
from trimtab.protocol.verdict import IS_FLAGGED
from trimtab.status import CurvePoint

_REJECTION_RATES = (0.0, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_MIN_ROW_COUNT = 100
_FLAGGED_SHARE_TOLERANCE = 0.01


def compute_risk_curve(
    traffic: RollingSet, labeled: RollingSet, is_bad: Array, weights: Array, label_rate_ratio: float
) -> list[CurvePoint]:
    """Return points in descending order of threshold. `is_bad` and `weights` belong to `labeled`.

    Thresholds come from recent traffic and risks from held-out scores, so no label influences its own threshold.
    """
    has_score = ~np.isnan(labeled.score)
    scores, is_bad, weights = labeled.score[has_score], is_bad[has_score], weights[has_score]
    if len(scores) < _MIN_ROW_COUNT:
        return []
    traffic_scores = traffic.score[~np.isnan(traffic.score)]
    if len(traffic_scores) < _MIN_ROW_COUNT:
        traffic_scores = scores
    rates = np.array(_REJECTION_RATES)
    if label_rate_ratio >= MAX_LABEL_RATE_RATIO and len(traffic):
        # Flagged requests get almost no labels, so no weight can give the risk of accepting them.
        rates = rates[rates >= IS_FLAGGED[traffic.rows.reason].mean() - _FLAGGED_SHARE_TOLERANCE]
    thresholds = np.unique(np.quantile(traffic_scores, 1 - rates, method="higher"))
    return [
        CurvePoint(
            threshold=threshold,
            rejection=float((traffic_scores > threshold).mean()),
            accepted=int(is_accepted.sum()),
            bad=int(is_bad[is_accepted].sum()),
            risk=float(np.average(is_bad[is_accepted], weights=weights[is_accepted])),
            effective_count=compute_effective_count(is_bad[is_accepted], weights[is_accepted]),
        )
        for threshold in thresholds[::-1].tolist()
        if (is_accepted := scores <= threshold).any()
    ]


def compute_effective_count(is_bad: Array, weights: Array) -> float:
    """Return the number of equally weighted rows whose bad share would be as precise as this weighted one.

    It is Kish's effective sample size, or less if the bad rows are the heavy ones. That variance includes one more bad
    row of the largest weight, since a few heavy rows may all be good by chance. Equal weights give the row count.
    """
    weights = weights.astype(float) / weights.max()
    kish_count = weights.sum() ** 2 / (weights**2).sum()
    if is_bad.all():
        return float(kish_count)
    outcomes, weights = np.append(is_bad, 1.0), np.append(weights, 1.0)
    share = np.average(outcomes, weights=weights)
    variance = ((weights * (outcomes - share)) ** 2).sum() / weights.sum() ** 2
    return max(round(float(min(kish_count, share * (1 - share) / variance - 1)), 3), 1.0)
