import msgspec
import numpy as np
import pytest
from support.metric_windows import build_blocks, compute_class_metric, create_monitor
from support.traffic import make_classification_log, make_reference, make_regression_log

from trimtab.outputs.metrics import WorkerCollector
from trimtab.outputs.snapshots import ModelSnapshot, WorkerSnapshot
from trimtab.outputs.text import format_status
from trimtab.quality.metrics import tracker
from trimtab.status import ModelStatus, Totals


def build_status(frame, reference=None, label_delay_seconds=0.0, **settings):
    monitor = create_monitor(reference, **settings)
    frame = frame.assign(timestamp=1_780_000_000 + np.arange(len(frame)) / 10_000)
    monitor.process_block(next(build_blocks(frame, label_delay_seconds)))
    return msgspec.json.decode(msgspec.json.encode(monitor.get_status()), type=ModelStatus)


def collect_samples(status, name, *label_names):
    families = WorkerCollector(lambda: WorkerSnapshot([ModelSnapshot(status, Totals())])).collect()
    samples = [sample for family in families for sample in family.samples if sample.name == f"trimtab_{name}"]
    return {tuple(sample.labels[label_name] for label_name in label_names): sample.value for sample in samples}


def test_status_and_prometheus_show_the_latest_windows_and_the_positive_class():
    frame = make_classification_log(2_700, classes=2)
    reference = make_reference(make_classification_log, 400, classes=2)
    status = build_status(frame, reference, metrics_window=500, positive_class="c0")
    recall = compute_class_metric("recall", frame[500:], "c0")
    assert status.metrics.slices[""].values["recall"] == pytest.approx(recall)
    text = format_status(status)
    assert f"recall {recall:.3g}, " in text
    assert "(2,200 labels; the positive class is c0)" in text
    assert "rejected: accuracy" in text
    values = collect_samples(status, "quality", "slice", "metric")
    assert values["", "recall"] == values["class=c0", "recall"] == pytest.approx(recall)
    assert values["verdict=accepted", "accuracy"] > values["verdict=rejected", "accuracy"]
    assert collect_samples(status, "quality_labels", "slice")["",] == 2_200
    assert collect_samples(status, "positive_class", "class") == {("c0",): 1}


def test_the_model_merges_its_versions_and_windows_with_different_segments():
    frame = make_regression_log(300).assign(model_version=["a", "b"] * 150, zone=[f"z{i // 3}" for i in range(300)])
    status, errors = build_status(frame, metrics_window=100, segments="zone"), (frame.prediction - frame.label).abs()
    assert status.metrics.slices[""].values["mae"] == pytest.approx(errors.mean())
    assert status.versions["b"].metrics.slices[""].values["mae"] == pytest.approx(errors[1::2].mean())
    assert status.metrics.slices["zone=z1"].values["mae"] == pytest.approx(errors[3:6].mean())
    assert len(status.metrics.slices) <= 36


def test_only_the_classes_with_most_labels_are_exported():
    outcomes = [*[f"c{index}" for index in range(100)], "c99"]
    status = build_status(make_regression_log(101).assign(prediction=outcomes, label=outcomes))
    class_slices = [name for (name,) in collect_samples(status, "quality", "slice") if name.startswith("class=")]
    assert len(class_slices) == 20
    assert "class=c99" in class_slices
    assert status.positive_class is None


def test_notes_report_late_labels_and_an_unknown_positive_class(monkeypatch):
    monkeypatch.setattr(tracker, "MAX_WINDOW_COUNT", 2)
    status = build_status(make_classification_log(50, classes=2), None, 1, metrics_window=10, positive_class="fraud")
    assert status.notes[0].startswith("30 labels count in no metric")
    assert status.notes[1].startswith("positive_class is 'fraud', which is not a class")


def test_estimates_are_marked_and_kept_apart_from_realized_values():
    status = build_status(
        make_regression_log(300).assign(label=np.nan), make_reference(row_count=400), metrics_window=300
    )
    mae = status.versions[""].estimated_metrics.values["mae"]
    assert 0 < mae.lower < mae.estimate < mae.upper
    assert f"estimated mae {mae.estimate:.3g} [{mae.lower:.3g}, {mae.upper:.3g}], " in format_status(status)
    exported = [
        collect_samples(status, f"quality_estimate{suffix}", "metric")["mae",] for suffix in ("", "_lower", "_upper")
    ]
    assert exported == [mae.estimate, mae.lower, mae.upper]
    assert status.metrics is None
    assert not collect_samples(status, "quality")
