import numpy as np
import pytest
from support.traffic import MonitorHarness, make_reference, make_regression_log


def test_bad_share_is_estimated_before_labels_arrive():
    harness, frame = MonitorHarness.from_reference(make_reference()), make_regression_log(1_000)
    frame["load"] = 0.9 + frame.load / 10
    frame["label"] = frame.prediction + np.random.default_rng(5).normal(0, 1 + 5 * frame.load**2)
    served = harness.run_traffic(frame, label_delay_seconds=None)
    assert harness.get_version_status().estimated_bad_share == pytest.approx(harness.is_bad(served).mean(), abs=0.08)
    (alert,) = harness.get_alerts("performance")
    assert alert.severity == "info"
    assert alert.summary.startswith("An estimate")
