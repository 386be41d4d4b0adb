"""The risk curve's bounds and certificate when rejected requests get fewer labels."""

import numpy as np
import pytest
from support.traffic import MonitorHarness, make_reference, make_regression_log

from trimtab.calibration.certify import certify_curve
from trimtab.calibration.risk_curve import compute_effective_count
from trimtab.status import CurvePoint


@pytest.mark.parametrize("bad_count", [0, 1, 40, 100])
def test_equal_weights_give_the_row_count(bad_count):
    assert compute_effective_count(np.arange(100) < bad_count, np.full(100, 3.0)) == 100


@pytest.mark.parametrize("request_count", [500, 4_000])
def test_bounds_cover_the_true_risk_when_the_bad_rows_are_rarely_labeled(request_count):
    rng, true_risk, curves = np.random.default_rng(0), 0.9 * 0.03 + 0.1 * 0.5, []
    for _ in range(300):
        is_rejected = rng.random(request_count) < 0.1
        is_rejected = is_rejected[~is_rejected | (rng.random(request_count) < 0.1)]
        is_bad, weights = rng.random(len(is_rejected)) < np.where(is_rejected, 0.5, 0.03), 1 + 9.0 * is_rejected
        point = CurvePoint(
            threshold=1.0,
            rejection=0.0,
            accepted=len(is_bad),
            bad=int(is_bad.sum()),
            risk=np.average(is_bad, weights=weights),
            effective_count=compute_effective_count(is_bad, weights),
        )
        curves.append(certify_curve([point], true_risk, 0.95))
    assert np.mean([curve.points[0].risk_low <= true_risk <= curve.points[0].risk_high for curve in curves]) >= 0.94
    assert np.mean([curve.certified is not None for curve in curves]) <= 0.05


@pytest.mark.parametrize("rejected_label_share", [0.1, 0.0])
def test_the_certified_threshold_meets_max_risk_on_all_requests(rejected_label_share):
    harness, rng = MonitorHarness.from_reference(make_reference(), max_risk=1), np.random.default_rng(0)
    served = harness.run_traffic(
        make_regression_log(7_000),
        is_labeled=lambda rows: rows.accepted | (rng.random(len(rows)) < rejected_label_share),
    )
    is_bad, ranks = harness.is_bad(served), served.score.rank(pct=True)
    max_risk = 0.95 * is_bad.mean()  # The unweighted labels are well below it.
    curve = certify_curve(harness.get_version_status().risk_curve, max_risk, 0.95)
    assert is_bad[ranks <= 1 - curve.certified.rejection].mean() <= max_risk
    assert curve.certified.rejection > 0.04
    for point in curve.points:
        assert point.risk_low <= point.risk <= point.risk_high
