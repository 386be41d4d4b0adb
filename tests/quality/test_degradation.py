import numpy as np
import pytest
from support.scenarios import list_cause_features, make_degraded_log, run_change
from support.traffic import MonitorHarness, build_labels, build_predictions, make_reference, make_regression_log

from trimtab.protocol.blocks import Block, Command


@pytest.mark.parametrize(("burst_row_count", "retrain_count"), [(150, 0), (1_000, 1)])
def test_burst_of_errors_pages_only_if_it_is_sustained(burst_row_count, retrain_count):
    harness, frame = MonitorHarness.from_reference(make_reference()), make_regression_log(3_000)
    frame.loc[1_000 : 1_000 + burst_row_count, "label"] += 30
    harness.run_traffic(frame)
    assert (len(harness.retrains), bool(harness.get_paging_alerts())) == (retrain_count, bool(retrain_count))


def test_intermittent_degradation_does_not_flap():
    harness, frame = MonitorHarness.from_reference(make_reference()), make_regression_log(12_000)
    harness.run_traffic(frame.assign(label=frame.label + 30 * (frame.index // 1_000 % 2) * (frame.zone == "south")))
    assert (len(harness.retrains), len(harness.incidents)) == (1, 1)


def test_degraded_small_segment_pages_while_the_overall_share_is_normal():
    def degrade_segment(frame):
        """The errors grow by less than would make them extreme."""
        factors = np.where(frame.zone == "east", 2.2, 1)
        return frame.assign(label=frame.prediction + factors * (frame.label - frame.prediction))

    harness = run_change(degrade_segment, row_count=10_000, segments="zone", max_rejection=1)
    (alert,) = harness.get_paging_alerts()
    assert (alert.kind, list_cause_features(alert)) == ("performance", ["zone"])
    assert "zone = east: " in alert.summary


def test_degradation_from_a_missing_feature_does_not_trigger_retraining():
    harness = MonitorHarness.from_reference(make_reference())
    harness.run_traffic(make_regression_log(1_000))
    harness.run_traffic(make_regression_log(3_000, first_index=1_000).assign(size=np.nan, prediction=100.0))
    assert not harness.retrains
    (alert,) = [alert for alert in harness.get_paging_alerts() if alert.kind == "performance"]
    assert "size is missing" in alert.summary
    assert "retraining will not help" in alert.summary
    notifications = [(incident.kind, incident.severity) for incident in harness.incidents]
    assert notifications == [("data_quality", "warning"), ("performance", "critical")]
    assert len({incident.id for incident in harness.incidents}) == 1


def test_accepting_an_out_of_range_feature_allows_the_retrain_trigger():
    def make_shifted_log(first_index):
        frame = make_regression_log(2_000, first_index=first_index)
        return frame.assign(size=frame["size"] + 10_000, label=frame.label + 30)

    harness = MonitorHarness.from_reference(make_reference())
    harness.run_traffic(make_shifted_log(0))
    assert not harness.retrains
    assert "`trimtab reference accept`, which allows" in harness.get_alerts("performance", "firing")[-1].summary
    harness.record_output(harness.monitor.process_block(Block(1, "m", command=Command("accept_inputs", "1"))))
    harness.run_traffic(make_shifted_log(2_000))
    assert len(harness.retrains) == 1


def test_old_data_fault_does_not_explain_a_new_degradation():
    harness = MonitorHarness.from_reference(make_reference())
    harness.run_traffic(make_regression_log(3_000).assign(idle=np.nan))
    harness.run_traffic(make_degraded_log(2_000, first_index=3_000).assign(idle=np.nan))
    assert [event.data.causes[0].feature for event in harness.retrains] == ["zone"]


def test_degradation_in_a_new_category_triggers_retraining():
    harness = MonitorHarness.from_reference(make_reference())
    harness.run_traffic(make_degraded_log(2_000, zone="west"))
    assert [event.data.causes[0].feature for event in harness.retrains] == ["zone"]


def test_drifted_feature_without_errors_is_not_a_cause():
    harness = MonitorHarness.from_reference(make_reference())
    harness.run_traffic(make_degraded_log(2_000).assign(idle=lambda rows: rows.idle + 10))
    assert list_cause_features(harness.get_alerts("retrain")[0]) == ["zone"]


@pytest.mark.parametrize("live_rows_per_late_row", [0, 1])
def test_late_rows_of_a_resolved_degradation_are_ignored_but_a_new_one_fires(live_rows_per_late_row):
    """A third of the rows arrive last, as from a lagging worker, either alone or mixed with live rows."""
    harness, frame = MonitorHarness.from_reference(make_reference()), make_regression_log(13_000)
    frame.loc[1_000:5_000, "label"] += 30
    is_late = frame.index % 3 == 0
    harness.run_traffic(frame[~is_late])
    assert len(harness.retrains) == len(harness.get_alerts("retrain", "resolved")) == 1
    late_rows, live_rows = frame[is_late], make_regression_log(5_000, first_index=13_000)
    for start in range(0, len(late_rows), 100):
        chunks = late_rows[start : start + 100], live_rows[start : start + 100 * live_rows_per_late_row]
        for rows in filter(len, chunks):
            block = Block(1, "m", build_predictions(rows), build_labels(rows))
            harness.record_output(harness.monitor.process_block(block))
    assert len(harness.retrains) == 1
    harness.run_traffic(make_degraded_log(3_000, first_index=18_000))
    assert len({event.id for event in harness.retrains}) == 2


def test_retrain_event_keeps_its_metric_if_a_newer_version_resolves_it_in_the_same_update():
    harness, frame = MonitorHarness.from_reference(make_reference()), make_regression_log(6_000)
    frame["model_version"] = np.where(frame.index % 2, "2", "1")
    frame.loc[(frame.index >= 3_200) & (frame.model_version == "1"), "label"] += 30
    # Version 2 replaces version 1 before any label arrives. Their labels are then interleaved.
    labels = build_labels(frame, delay=300)
    frame.loc[frame.model_version == "1", "timestamp"] -= 300
    harness.record_output(harness.monitor.process_block(Block(1, "m", build_predictions(frame), labels)))
    fired, resolved = (harness.get_alerts("retrain", state)[0] for state in ("firing", "resolved"))
    assert fired.time == resolved.time
    assert harness.retrains[0].data.metric.value > 20
