"""The risk curve with Clopper-Pearson bounds, and the threshold that MAPIE's risk control certifies.

Both use each point's weighted risk and effective row count, as Korn and Graubard do for survey weights.
"""

import numpy as np
from mapie.risk_control import control_fwer
from mapie.risk_control.methods import compute_hoeffding_bentkus_p_value
from msgspec.structs import asdict
from scipy.stats import beta

from trimtab.status import BoundedCurvePoint, CertifiedCurve, CurvePoint

_ROUNDING_TOLERANCE = 1e-12  # MAPIE rounds the risk times the row count up, so an integer must not be exceeded.


def certify_curve(points: list[CurvePoint], max_risk: float, confidence: float) -> CertifiedCurve:
    """Add bounds at the `confidence` level to `points`, which are in descending order of threshold."""
    risks = np.array([point.risk for point in points])
    row_counts = np.array([point.effective_count or point.accepted for point in points], float)
    bad_counts, good_counts, tail = risks * row_counts, (1 - risks) * row_counts, (1 - confidence) / 2
    lower_bounds = np.where(risks > 0, beta.ppf(tail, bad_counts, good_counts + 1), 0.0)
    upper_bounds = np.where(risks < 1, beta.ppf(1 - tail, bad_counts + 1, good_counts), 1.0)
    bounded_points = [
        BoundedCurvePoint(**asdict(point), risk_low=low, risk_high=high)
        for point, low, high in zip(points, lower_bounds.tolist(), upper_bounds.tolist(), strict=True)
    ]
    indices = [0]
    if max_risk < 1:
        p_values = compute_hoeffding_bentkus_p_value(
            risks * (1 - _ROUNDING_TOLERANCE), np.floor(row_counts), max_risk, binary=True
        )
        indices = control_fwer(p_values[:, 0], 1 - confidence).tolist()
    return CertifiedCurve(bounded_points, max_risk, confidence, bounded_points[min(indices)] if indices else None)
