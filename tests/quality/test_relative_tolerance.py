import numpy as np
import pytest
from support import traffic

from trimtab.outputs.text import format_status


def make_demand_log(row_count, **options):
    """Small items have small absolute errors, and the largest relative ones."""
    log, rng = traffic.make_regression_log(row_count, **options), np.random.default_rng(row_count)
    log["prediction"] = 10 ** (1 + 2 * log.load)
    return log.assign(label=log.prediction + rng.normal(0, 0.6 * np.sqrt(log.prediction)))


def test_rejections_find_the_relative_errors():
    harness = traffic.MonitorHarness.from_reference(traffic.make_reference(make_demand_log), relative_tolerance=0.2)
    served = harness.run_traffic(make_demand_log(2_000))
    is_bad = (served.label - served.prediction).abs() > 0.2 * served.label.abs()
    assert traffic.compute_rejection_rate(served) == pytest.approx(0.1, abs=0.02)
    assert is_bad[~served.accepted].mean() > 3 * is_bad[served.accepted].mean()
    assert "(error above 20% of the label)" in format_status(harness.monitor.get_status())


@pytest.mark.parametrize("tolerance", [None, 5.0])
def test_bad_prediction_exceeds_both_tolerances(tolerance):
    reference = traffic.make_reference(make_demand_log, row_count=500)
    harness = traffic.MonitorHarness.from_reference(reference, relative_tolerance=0.1, tolerance=tolerance)
    errors = (reference.label - reference.prediction).abs()
    expected = ((errors > 0.1 * reference.label.abs()) & (errors > (tolerance or 0))).mean()
    assert harness.monitor.state.baseline.bad_share == pytest.approx(expected)
