"""`trimtab samples` on recorded topics. tests/live/test_samples.py runs it with a worker."""

import io
import time

import msgspec
import numpy as np
import pandas as pd
import pytest
from support import traffic
from support.recorded_models import RecordedModel

from trimtab.alerts.retrain import RetrainData, RetrainEvent
from trimtab.broker import block_scan
from trimtab.protocol.blocks import Block, encode_block
from trimtab.streams.clock import format_timestamp

pytestmark = pytest.mark.real_kafka


def export_samples(model, capsys, *arguments):
    exit_code, output = model.run_command(capsys, "samples", *map(str, arguments))
    assert exit_code == 0
    return pd.read_csv(io.StringIO(output))


def test_default_label_is_exported_for_the_rows_whose_window_has_ended(broker, capsys, tmp_path):
    log = traffic.make_classification_log(2_000, classes=2)
    settings = {"default_label": "c0", "label_window": "30s", "estimator": "reported"}
    model = RecordedModel.from_reference(**settings).connect_broker(broker)
    model.record_block(Block(1, "m", traffic.build_predictions(log), traffic.build_labels(log[log.label == "c1"], 5)))
    model.publish_state()
    rows = export_samples(model, capsys, "--all")
    assert 1_300 < len(rows) <= 1_500  # All but the last 30 s, at 20 rows a second.
    pd.testing.assert_frame_equal(rows[["id", "label"]], log[["id", "label"]][: len(rows)])
    assert (rows.label == "c0").sum() == model.monitor.get_status().labels_defaulted
    pending_rows = log[len(rows) :]
    assert list(export_samples(model, capsys, "--unlabelled").id) == list(pending_rows.id[pending_rows.label == "c0"])
    _, summary = model.run_command(capsys, "samples", "--out", str(tmp_path / "rows.parquet"), "--json")
    assert (summary["rows"], "label_window (30s)" in summary["warnings"][0]) == (1_000, True)


def test_only_the_end_of_the_topic_is_read_if_it_has_the_rows(broker, capsys, monkeypatch):
    """There is one record an hour, for 100 hours."""
    log = traffic.make_regression_log(2_000)
    log["timestamp"] = time.time() - 180.0 * np.arange(len(log), 0, -1)
    log["model_version"] = np.where(log.index < 100, "old", "new")
    model = RecordedModel.from_reference().connect_broker(broker)
    for _, rows in log.groupby(log.index // 20):
        (value,) = encode_block(Block(1, "m", traffic.build_predictions(rows), traffic.build_labels(rows, 1)))
        model.producer.produce(model.topics.blocks, value, "m", timestamp=int(rows.timestamp.max() * 1e3))
    model.publish_state()
    decoded_offsets, decode_block = [], block_scan.decode_model_block
    monkeypatch.setattr(
        block_scan,
        "decode_model_block",
        lambda record, name: decoded_offsets.append(record.offset) or decode_block(record, name),
    )
    for arguments, expected_rows, max_record_count in [
        (("--count", 10), log[-10:], 10),
        (("--count", 200), log[-200:], 33),
        (("--all", "--among", 30), log[-30:], 10),
        (("--model-version", "old"), log[:100], 133),
    ]:
        decoded_offsets.clear()
        assert list(export_samples(model, capsys, *arguments).id) == list(expected_rows.id)
        assert 0 < len(decoded_offsets) <= max_record_count


def test_trigger_omits_an_unlabeled_row_with_the_same_id_and_timestamp(broker, capsys):
    log = traffic.make_regression_log(2).assign(id="customer", timestamp=traffic.START_TIMESTAMP)
    model = RecordedModel.from_reference().connect_broker(broker)
    model.record_block(Block(1, "m", traffic.build_predictions(log), traffic.build_labels(log[1:], 5)))
    timestamp = format_timestamp(traffic.START_TIMESTAMP)
    data = RetrainData("m", "", "bad_share", "", 1, 0, timestamp, timestamp, [], ["customer"], None, [timestamp])
    event = RetrainEvent(id="1", source="/trimtab/m", subject="m", time=timestamp, data=data)
    model.producer.produce(model.topics.retrain, msgspec.json.encode(event), "m")
    model.publish_state()
    assert list(export_samples(model, capsys, "--trigger").label) == pytest.approx([log.label[1]])
