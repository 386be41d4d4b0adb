import pytest
from support.traffic import MonitorHarness, build_labels, make_reference, make_regression_log

from trimtab.protocol.blocks import Block, Command


@pytest.mark.parametrize(
    ("request_count", "label_count", "expected_result"),
    [(150, 150, "too few labels"), (600, 150, "too few labels"), (600, 300, "done")],
)
def test_accepting_errors_uses_only_live_labels_and_a_refusal_changes_nothing(
    request_count, label_count, expected_result
):
    harness, frame = MonitorHarness.from_reference(make_reference(row_count=1_000)), make_regression_log(request_count)
    frame["label"] += 40
    harness.run_traffic(frame, label_delay_seconds=None)
    harness.monitor.process_block(Block(1, "m", labels=build_labels(frame[:label_count], delay=100)))
    state, before = harness.monitor.state, harness.monitor.get_status()
    inputs, labeled = state.reference.inputs, state.reference.labeled
    harness.monitor.process_block(Block(1, "m", command=Command("accept_inputs_and_errors", "1")))
    after = harness.monitor.get_status()
    assert after.commands["1"].startswith(expected_result)
    if expected_result == "done":
        assert after.tolerance == pytest.approx((frame.label - frame.prediction)[:label_count].quantile(0.9), rel=0.01)
    else:
        assert (after.tolerance, after.max_risk) == (before.tolerance, before.max_risk)
        assert state.reference.inputs is inputs
        assert state.reference.labeled is labeled
