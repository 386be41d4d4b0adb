"""The `telemetry` alert: one-off losses, lasting faults, and their path from a worker's reporter to a monitor."""

import pytest
from support.traffic import START_TIMESTAMP, MonitorHarness, make_reference, make_regression_log

from trimtab.agents.problem_reporter import ProblemReporter
from trimtab.columnar.table import decode_msgpack, encode_msgpack
from trimtab.monitor import Monitor
from trimtab.monitor.state import MonitorState
from trimtab.outputs.metrics import WorkerCollector
from trimtab.outputs.snapshots import ModelSnapshot, WorkerSnapshot
from trimtab.outputs.text import format_status
from trimtab.protocol.blocks import decode_block
from trimtab.protocol.problems import Fault, Loss, ProblemCause, Recovery
from trimtab.settings import Settings
from trimtab.status import Totals
from trimtab.streams.clock import format_timestamp
from trimtab.streams.coalescing import coalesce_blocks

FAULT = Fault(cause=ProblemCause.DESTINATION, subject="slack", summary="Slack refuses notifications.")
RECOVERY = Recovery(cause=ProblemCause.DESTINATION, subject="slack")


def build_loss(record_count, **fields):
    summary = "Records of topic events were deleted."
    return Loss(cause=ProblemCause.RECORDS_DELETED, summary=summary, record_count=record_count, **fields)


def restore_monitor(monitor):
    return Monitor("m", Settings(), decode_msgpack(encode_msgpack(monitor.state), MonitorState))


def list_changes(output):
    return [(alert.kind, alert.severity, alert.state) for alert in output.alerts]


@pytest.fixture
def monitor():
    return Monitor("m", Settings())


def test_loss_resolves_after_an_elapsed_hour_and_stays_in_the_totals(monitor):
    output = monitor.report_problem(build_loss(1_200, time=START_TIMESTAMP))
    assert list_changes(output) == [("telemetry", "warning", "firing")]
    assert output.alerts[0].since == output.incidents[0].time == format_timestamp(START_TIMESTAMP)
    assert not monitor.process_tick(3_590).alerts
    monitor = restore_monitor(monitor)
    status = monitor.get_status()
    assert status.condition == "warning"
    assert status.state.startswith("Records of topic events were deleted. Records lost: 1,200.")
    assert list_changes(monitor.process_tick(10)) == [("telemetry", "warning", "resolved")]
    status = monitor.get_status()
    assert (status.problems, status.losses, status.records_lost) == ([], 1, 1_200)


def test_backlog_does_not_resolve_a_loss_before_an_hour_after_its_report():
    harness = MonitorHarness.from_reference(make_reference(row_count=600))
    frame = make_regression_log(1_000, rate=0.05)
    harness.record_output(harness.monitor.report_problem(build_loss(5, time=START_TIMESTAMP + 14_000)))
    harness.run_traffic(frame[:870])
    assert harness.monitor.get_status().condition == "warning"
    harness.run_traffic(frame[870:])
    assert harness.monitor.get_status().condition == "ok"


def test_repeated_loss_counts_once_with_its_highest_record_count(monitor):
    for record_count, loss_id in ((10, "a"), (10, "a"), (14, "a"), (12, "a"), (5, "b")):
        monitor.report_problem(build_loss(record_count, id=loss_id))
    status = monitor.get_status()
    assert (status.losses, status.records_lost, status.problems[0].record_count) == (2, 19, 19)
    monitor.process_tick(3_600)
    assert not monitor.report_problem(build_loss(14, id="a")).alerts


def test_alert_fires_once_and_stays_open_until_its_last_problem_ends(monitor):
    assert list_changes(monitor.report_problem(FAULT)) == [("telemetry", "warning", "firing")]
    assert not monitor.report_problem(build_loss(3)).alerts
    assert [problem.cause for problem in monitor.get_status().problems] == ["destination", "records_deleted"]
    assert not monitor.process_tick(86_400).alerts
    assert list_changes(restore_monitor(monitor).report_problem(RECOVERY)) == [("telemetry", "warning", "resolved")]


def test_status_and_metrics_show_every_problem(monitor):
    monitor.report_problem(FAULT)
    for record_count in (1, 2, 3, 4):
        monitor.report_problem(build_loss(record_count, subject=f"topic-{record_count}"))
    status = monitor.get_status()
    assert "The status lists 2 more." in status.state
    assert all(text in " ".join(format_status(status).split()) for text in (FAULT.summary, "10 records lost"))
    families = WorkerCollector(lambda: WorkerSnapshot([ModelSnapshot(status, Totals())])).collect()
    values = {(sample.name, sample.labels.get("cause")): sample.value for item in families for sample in item.samples}
    expected_values = {
        ("trimtab_open_problems", "destination"): 1,
        ("trimtab_open_problems", "records_deleted"): 4,
        ("trimtab_open_problem_records", "records_deleted"): 10,
        ("trimtab_losses_total", None): 4,
        ("trimtab_records_lost_total", None): 10,
    }
    assert expected_values.items() <= values.items()


def test_state_is_bounded_and_losses_do_not_evict_a_fault(monitor):
    monitor.report_problem(FAULT)
    for index in range(3_000):
        loss = Loss(cause="c" * 5_000, subject=f"{index}/" * 500, summary="s" * 5_000, id=f"{index}/" * 500)
        monitor.state.report_problem(loss)
    assert len(encode_msgpack(monitor.state.problems)) < 400_000
    assert monitor.get_status().problems[0].subject == "slack"


def test_reporter_renews_a_fault_until_it_recovers_or_the_worker_stops(monitor):
    reporter = ProblemReporter()

    def deliver_reports(now):
        blocks = [decode_block(message.value) for message in reporter.take_messages("blocks", now)]
        outputs = map(monitor.process_block, coalesce_blocks(blocks * 2))
        return [change for output in outputs for change in list_changes(output)]

    reporter.report_recovery(RECOVERY)
    assert not reporter.take_messages("blocks", 0)
    reporter.report_fault(["m"], FAULT)
    assert deliver_reports(1) == [("telemetry", "warning", "firing")]
    reporter.report_fault(["m"], FAULT)
    assert not reporter.take_messages("blocks", 2)
    for now in range(10, 600, 10):
        assert not (deliver_reports(now) or monitor.process_tick(10).alerts)
    assert list_changes(monitor.process_tick(90)) == [("telemetry", "warning", "resolved")]
    assert deliver_reports(700) == [("telemetry", "warning", "firing")]
    reporter.report_recovery(RECOVERY)
    assert deliver_reports(701) == [("telemetry", "warning", "resolved")]
