import msgspec
import pytest
from support.scenarios import run_change
from support.traffic import MonitorHarness, build_labels, build_predictions, make_reference, make_regression_log

from trimtab.protocol.blocks import Block
from trimtab.quality.missing_labels import describe_id_shape


def test_labels_missing_fires_when_labels_stop_and_resolves_when_they_resume():
    harness = run_change(lambda frame: frame)
    harness.run_traffic(make_regression_log(7_000, first_index=2_600), label_delay_seconds=None)
    assert "No label has arrived for 5 min" in harness.get_alerts("labels_missing")[0].summary
    harness.run_traffic(make_regression_log(600, first_index=9_600))
    assert harness.get_alerts("labels_missing", "resolved")


def test_unmatched_ids_are_reported_with_their_shapes_and_without_their_values():
    harness, frame = MonitorHarness.from_reference(make_reference()), make_regression_log(7_000)
    block = Block(1, "m", build_predictions(frame), build_labels(frame.assign(id=frame.id + "@Example.com"), 5))
    harness.record_output(harness.monitor.process_block(block))
    (alert,) = harness.get_paging_alerts()
    assert alert.kind == "labels_missing"
    assert "like 'a9999' and a label's like 'a9999@Aaaaaaa.aaa'" in alert.summary
    published = harness.alerts, harness.incidents, harness.monitor.get_status(), harness.monitor.get_open_alerts()
    assert b"xample" not in msgspec.json.encode(published)


def test_id_shape_hides_the_letters_and_digits_of_every_script():
    assert describe_id_shape("Zoë_李٣½😀 ".encode() + b"\xff") == "Aaa_a99? ?"


@pytest.mark.parametrize("has_label_topic", [True, False])
def test_label_topic_that_stays_empty_is_noted_and_fires_after_label_window(has_label_topic):
    harness, frame = MonitorHarness.from_reference(label_window="1h"), make_regression_log(900, rate=0.2)
    harness.monitor.state.has_label_topic = has_label_topic
    harness.run_traffic(frame[:700], label_delay_seconds=None)
    status = harness.monitor.get_status()
    assert status.condition == "ok"
    assert any("No label has arrived yet" in note for note in status.notes) == has_label_topic
    harness.run_traffic(frame[700:750], label_delay_seconds=None)
    assert len(harness.get_alerts("labels_missing")) == has_label_topic
    harness.run_traffic(frame[750:800])
    harness.run_traffic(frame[800:])
    status = harness.monitor.get_status()
    assert (status.condition, status.notes) == ("ok", [])


@pytest.mark.parametrize(("has_label_topic", "has_ticks"), [(False, False), (True, False), (False, True), (True, True)])
def test_labels_that_all_arrive_after_label_window_are_named_within_minutes(has_label_topic, has_ticks):
    harness, frame = MonitorHarness.from_reference(label_window="1h"), make_regression_log(3_750, rate=0.5)
    harness.monitor.state.has_label_topic = has_label_topic
    for start in range(0, len(frame), 30):  # One minute each. The first label arrives 5 minutes before the end.
        labels = build_labels(frame[start - 3_600 :][:30], 7_200) if start >= 3_600 else None
        block = Block(1, "m", build_predictions(frame[start : start + 30]), labels)
        harness.record_output(harness.monitor.advance_time(60 * has_ticks))
        harness.record_output(harness.monitor.process_block(block))
    status = harness.monitor.get_status()
    assert status.condition == "warning"
    assert "about 2 h after their predictions, which expire after label_window (1h)" in status.state
    assert not harness.get_alerts("labels_missing", "resolved")


def test_some_late_labels_raise_no_alert():
    harness, frame = MonitorHarness.from_reference(label_window="10m"), make_regression_log(3_000, rate=1)
    is_late = frame.index % 2 == 0
    labels = frame.assign(timestamp=frame.timestamp + 5 + 1_000 * is_late).sort_values("timestamp")[:2_400]
    harness.record_output(harness.monitor.process_block(Block(1, "m", build_predictions(frame), build_labels(labels))))
    assert harness.monitor.state.label_join.late_labels.delay_seconds == 1_005
    assert not harness.get_alerts("labels_missing")
