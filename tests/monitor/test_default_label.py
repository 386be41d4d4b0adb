"""Feedback that reports only positives, as chargebacks do."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from support import traffic

from trimtab.monitor import Monitor
from trimtab.protocol.blocks import Block
from trimtab.quality.metrics.records import build_records
from trimtab.settings import Settings

WINDOW_ROW_COUNT = 1_000
SETTINGS = {"default_label": "c0", "positive_class": "c1", "label_window": "30s", "metrics_window": WINDOW_ROW_COUNT}


def make_log(row_count):
    return traffic.make_classification_log(row_count, classes=2)


def select_positives(log, delay_seconds=5.0):
    positives = log[log.label == "c1"]
    return positives.assign(timestamp=positives.timestamp + delay_seconds)


def run_monitor(log, labels, **settings):
    """Return the monitor, its alerts, and its metrics by window, slice and name."""
    monitor = Monitor("m", Settings(**SETTINGS | {"estimator": "reported"} | settings))
    output = monitor.process_block(Block(1, "m", traffic.build_predictions(log), traffic.build_labels(labels)))
    windows, context = output.metric_windows + monitor.release_metric_windows(), monitor.state.get_context()
    records = {
        (record.window, record.slice, record.metric): record
        for window in windows
        for record in build_records(context, window)
    }
    return monitor, output.alerts, records


def get_window_rows(log, index):
    return log[index * WINDOW_ROW_COUNT : (index + 1) * WINDOW_ROW_COUNT]


def test_metrics_equal_those_of_the_complete_labels():
    log = make_log(4_000)
    monitor, alerts, records = run_monitor(log, select_positives(log))
    status = monitor.get_status()
    labeled_count = sum(records[i, "", "accuracy"].label_count for i in range(4))
    assert 3_300 < labeled_count <= 3_400  # All but the last 30 s, at 20 rows a second.
    for index in range(4):  # Also the last window, whose later positives have arrived without their negatives.
        rows = get_window_rows(log[:labeled_count], index)
        expected = metrics.precision_score(rows.label, rows.prediction, pos_label="c1")
        assert records[index, "", "precision"].value == pytest.approx(expected)
    assert status.labels_defaulted == (log.label[:labeled_count] == "c0").sum()
    assert status.labels_joined == (log.label == "c1").sum()
    assert not [alert for alert in alerts if alert.severity != "info"]
    assert records[2, "", "precision"].estimate == pytest.approx(records[2, "", "precision"].value, abs=0.06)


def test_downsampling_keeps_positives_and_negatives_equally():
    log = make_log(8_000)
    monitor, *_ = run_monitor(log, select_positives(log, 0.1), label_window="100s", max_pending=500)
    rows = monitor.state.versions[""].calibrator.labeled.rows
    positive_share = np.mean(monitor.state.schema.get_class_indices(rows.label) == 1)
    assert monitor.get_status().predictions_sampled_out > 4_000
    assert positive_share == pytest.approx(0.5, abs=3 * 0.5 / np.sqrt(len(rows)))


def test_label_after_the_window_is_late_and_changes_no_metric():
    log = make_log(3_000)
    labels = select_positives(log)
    late_ids = labels.id[:7]
    labels = labels.assign(timestamp=labels.timestamp + 40 * labels.id.isin(late_ids))
    monitor, _, records = run_monitor(log, pd.concat([labels, labels[:2].assign(timestamp=labels.timestamp[:2] + 1)]))
    status, rows = monitor.get_status(), get_window_rows(log, 0)
    assert (status.labels_late, status.duplicate_labels, status.waiting_labels) == (7, 2, 0)
    expected = metrics.accuracy_score(rows.label.mask(rows.id.isin(late_ids), "c0"), rows.prediction)
    assert records[0, "", "accuracy"].value == pytest.approx(expected)


def test_outage_of_the_labels_invents_no_negatives():
    log = make_log(12_000)
    labels = select_positives(log)
    elapsed_seconds = labels.timestamp - traffic.START_TIMESTAMP
    monitor, alerts, records = run_monitor(log, labels[~elapsed_seconds.between(100, 500)])
    assert [(alert.kind, alert.state) for alert in alerts if alert.severity != "info"] == [
        ("labels_missing", "firing"),
        ("labels_missing", "resolved"),
    ]
    assert monitor.get_status().predictions_expired == pytest.approx(8_000, abs=100)
    precisions = [record.value for (_, name, metric), record in records.items() if (name, metric) == ("", "precision")]
    assert len(list(filter(None, precisions))) >= 4
    assert all(precision is None or precision > 0.7 for precision in precisions)


def test_metrics_that_need_unobserved_rows_are_absent():
    log = make_log(3_000)
    log["decision"] = np.where((log.prediction == "c1") & (log.zone != "east"), "decline", "approve")
    labels = select_positives(log[log.decision == "approve"])
    _, _, records = run_monitor(log, labels, unobserved_decisions=["decline"], segments="zone")
    values = {(name, metric): r.value for (i, name, metric), r in records.items() if i == 1 and r.value is not None}
    assert {key for key in values if key[0] != "zone=east"} == {("class=c0", "precision")}
    rows = get_window_rows(log, 1)
    east_rows = rows[rows.zone == "east"]
    assert values["class=c0", "precision"] == pytest.approx((rows.label[rows.prediction == "c0"] == "c0").mean())
    expected_recall = metrics.recall_score(east_rows.label, east_rows.prediction, pos_label="c1")
    assert values["zone=east", "recall"] == pytest.approx(expected_recall)


def test_reviewed_decisions_restore_the_metrics():
    log = make_log(3_000)
    log["decision"] = np.where(log.prediction == "c1", "decline", "approve")
    labels = log[(log.decision == "decline") | (log.label == "c1")]
    _, _, records = run_monitor(log, labels, unobserved_decisions=["decline"])
    rows = get_window_rows(log, 1)
    assert records[1, "", "accuracy"].value == pytest.approx(metrics.accuracy_score(rows.label, rows.prediction))


def test_misspelled_default_is_reported_and_not_used():
    log = make_log(1_500)
    monitor, *_ = run_monitor(log, select_positives(log), default_label="co")
    status = monitor.get_status()
    assert (status.labels_defaulted, status.metrics, monitor.state.schema.classes) == (0, None, ["c0", "c1"])
    assert any("default_label is 'co'" in note for note in status.notes)
    with pytest.raises(ValueError, match="default_label must be a class"):
        Settings(classes=["c0", "c1"], default_label="co")
