"""Irregular input as real streams have it, from the bytes to a monitor's counters and alerts.

Timestamp and number formats, and invalid records, are tested in test_validation.py.
"""

import csv
import io

import pytest
from support import traffic
from support.decoding import RECORD_TIMESTAMP, build_records, decode_records
from support.deployment import build_events
from support.traffic import MonitorHarness

from trimtab.files.csv_export import write_csv_table
from trimtab.files.export_table import ExportTable
from trimtab.outputs.notifiers.slack import build_slack_payload

MODEL_TABLE = {"predictions": {"topic": "predictions"}, "labels": {"topic": "labels"}}


def process_events(harness, events):
    """Decode `events`, which are (role, event) pairs, pass them to the monitor, and return its status."""
    records = []
    for topic in MODEL_TABLE:
        records += build_records(*[event for role, event in events if role == topic], topic=topic)
    for block in decode_records(records, MODEL_TABLE).blocks:
        harness.record_output(harness.monitor.process_block(block))
    return harness.monitor.get_status()


def build_prediction(request_id, value=1.5, timestamp=RECORD_TIMESTAMP):
    return "predictions", {"id": request_id, "timestamp": timestamp, "prediction": value}


def build_label(request_id, value=2, timestamp=RECORD_TIMESTAMP):
    return "labels", {"id": request_id, "timestamp": timestamp, "label": value}


def test_label_before_its_prediction_is_joined():
    harness = MonitorHarness.from_reference()
    process_events(harness, [build_label("a")])
    assert process_events(harness, [build_prediction("a", timestamp=RECORD_TIMESTAMP + 5)]).labels_joined == 1


def test_duplicates_and_corrected_labels_are_counted_once():
    harness = MonitorHarness.from_reference()
    process_events(harness, [build_prediction("a"), build_prediction("a"), build_label("a"), build_label("a")])
    status = process_events(harness, [build_prediction("a"), build_label("a", 9)])
    assert (status.predictions, status.labels, status.labels_joined) == (1, 1, 1)
    assert (status.duplicate_predictions, status.duplicate_labels) == (2, 2)


def test_ids_and_classes_match_across_json_types_and_letter_case():
    harness = MonitorHarness.from_reference(task="classification")
    events = [
        build_prediction(17, 1),
        build_label("17", "1"),
        build_prediction("18", "1"),
        build_label(18.0, 1.0),
        build_prediction(19, 1.0),
        build_label(19, 1),
    ]
    assert process_events(harness, events).labels_joined == 3
    process_events(harness, [build_prediction("a", "yes"), build_label("a", "YES")])
    assert harness.monitor.state.schema.classes == ["1", "yes"]


@pytest.mark.parametrize("outlier_timestamp", [0, "2099-01-01"])
def test_outlier_timestamp_is_counted_and_expires_no_prediction(outlier_timestamp):
    events = build_events(traffic.make_regression_log(600), label_delay_seconds=20)
    events.insert(300, build_prediction("outlier", timestamp=outlier_timestamp))
    status = process_events(MonitorHarness.from_reference(label_window="1h"), events)
    assert (status.suspect_timestamps, status.predictions_expired, status.labels_joined) == (1, 0, 600)


def test_features_match_by_name_and_an_added_or_removed_feature_fires_an_alert():
    harness, log = MonitorHarness.from_reference(traffic.make_reference()), traffic.make_regression_log(4_500)
    process_events(harness, build_events(log[:1_500][log.columns[::-1]]))
    assert not harness.get_alerts("data_quality") + harness.get_alerts("feature_drift")
    process_events(harness, build_events(log[1_500:3_000].assign(added=1.0)))
    process_events(harness, build_events(log[3_000:].drop(columns="idle")))
    assert [alert.causes[0].feature for alert in harness.get_alerts("data_quality")] == ["added", "idle"]


def test_labels_missing_alert_shows_the_shape_of_an_id_from_each_topic():
    events = [
        (role, event | {"id": f"order-{event['id']}"} if role == "labels" else event)
        for role, event in build_events(traffic.make_regression_log(3_000, rate=5))
    ]
    harness = MonitorHarness.from_reference()
    process_events(harness, events)
    summary = harness.get_alerts("labels_missing")[0].summary
    assert "like 'a999" in summary
    assert "like 'aaaaa-a999" in summary


@pytest.mark.parametrize("labels_stop", [False, True])
def test_labels_missing_fires_in_a_long_block_only_if_labels_stop(labels_stop):
    log = traffic.make_regression_log(12_000, rate=0.1)
    unlabeled_ids = set(log.id[4_000:]) if labels_stop else set()
    events = [
        (role, event)
        for role, event in build_events(log, label_delay_seconds=12_000)
        if role != "labels" or event["id"] not in unlabeled_ids
    ]
    harness = MonitorHarness.from_reference()
    process_events(harness, events)
    assert bool(harness.get_alerts("labels_missing")) == labels_stop


def test_two_versions_have_separate_policies_and_one_tolerance():
    log = traffic.make_regression_log(4_000)
    log["model_version"] = ["1", "2"] * 2_000
    log.loc[log.model_version == "2", "label"] += 30
    harness = MonitorHarness.from_reference(traffic.make_reference().assign(model_version="1"))
    status = process_events(harness, build_events(log))
    assert {bundle.policy.model_version for bundle in harness.policies} == {"1", "2"}
    assert status.tolerance == MonitorHarness.from_reference(traffic.make_reference()).monitor.get_status().tolerance
    critical_alerts = [alert for alert in harness.get_alerts("performance") if alert.severity == "critical"]
    assert [alert.model_version for alert in critical_alerts] == ["2"]


def test_markup_in_feature_names_is_escaped_in_slack_and_csv():
    """tests/report checks the same for the HTML report, in a browser."""
    names = {"idle": "<!channel>", "size": "=1+1", "load": "<script>"}
    log = traffic.make_regression_log(2_000).assign(idle=None, load=None).rename(columns=names)
    harness = MonitorHarness.from_reference(traffic.make_reference().rename(columns=names))
    events = build_events(log)
    process_events(harness, events)
    slack_text = build_slack_payload(harness.incidents[0])["text"]
    assert "&lt;!channel&gt;" in slack_text
    assert "<" not in slack_text

    _, first_event = events[0]
    csv_file = io.StringIO()
    predictions = decode_records(build_records(first_event)).predictions
    write_csv_table(csv_file, ExportTable(lambda: [(predictions, predictions.prediction)], with_labels=False))
    assert "'=1+1" in next(csv.reader(io.StringIO(csv_file.getvalue())))
