"""Intervals and thresholds during and after a burst of errors."""

import numpy as np
import pytest
from support.traffic import (
    MonitorHarness,
    build_labels,
    build_predictions,
    compute_coverage,
    compute_rejection_rate,
    make_reference,
    make_regression_log,
)

from trimtab.protocol.blocks import Block

BURSTS = frozendict(
    noise=lambda frame: 9 * (frame.label - frame.prediction),
    one_zone=lambda frame: 40 * (frame.zone == "south"),
)


@pytest.mark.parametrize("burst", BURSTS)
def test_intervals_narrow_within_500_labels_of_the_end_of_a_burst(burst):
    harness, frame = MonitorHarness.from_reference(make_reference(), max_risk=1), make_regression_log(2_800)
    frame.loc[400:1_199, "label"] += BURSTS[burst](frame)
    served = harness.run_traffic(frame, label_delay_seconds=10.0)  # 200 rows.
    widths = (served.upper - served.lower) / (served.upper - served.lower)[:400].mean()
    assert widths[1_000:1_200].mean() > 3
    assert widths[1_900:2_300].mean() < 1.7
    assert widths[2_300:].mean() < 1.5
    assert compute_coverage(served[1_900:]) > 0.88


def test_rejections_move_to_the_periods_with_large_errors_and_hold_the_rate():
    frame = make_regression_log(3_000)
    is_burst = frame.index % 300 < 75
    frame.loc[is_burst, "label"] += 3 * (frame.label - frame.prediction)
    harness = MonitorHarness.from_reference(make_reference(row_count=500), max_risk=1)
    # In one block, so that each label arrives 5 rows after its prediction.
    block = Block(1, "m", build_predictions(frame), build_labels(frame, delay=0.25))
    served = harness.build_verdict_frame(harness.monitor.process_block(block))[1_200:]
    assert compute_rejection_rate(served) == pytest.approx(0.1, abs=0.015)
    assert np.mean(is_burst[1_200:][~served.accepted]) > 0.33  # A quarter of the rows are in a burst.
