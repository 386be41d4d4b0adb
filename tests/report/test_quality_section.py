import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support, roc_auc_score
from support import traffic
from support.metric_windows import build_blocks, create_monitor
from support.report_page import ReportPage, run_replay

from trimtab.monitor import MonitorOutput
from trimtab.protocol.blocks import Block
from trimtab.report import metric_history
from trimtab.report.page import write_report
from trimtab.report.recorder import ReportRecorder

CLASS_WITH_MARKUP = "</td><img src=x>"


def write_unmonitored_report(directory, frame, classes=()):
    """Return the report of `frame`, whose rows no monitor has processed, and so have no metric windows."""
    task = "classification" if classes else "regression"
    recorder, reference = ReportRecorder(), frame[:300]
    block = Block(1, "m", traffic.build_predictions(frame), traffic.build_labels(frame))
    recorder.add_block(block, MonitorOutput(), classes)
    status = traffic.MonitorHarness.from_reference(reference, estimator="euclidean", task=task).monitor.get_status()
    write_report(directory / "report.html", recorder.build_report_data(), status, "a stream")
    return ReportPage(directory / "report.html")


def test_binary_classifier_section_matches_scikit_learn(tmp_path):
    frame = traffic.make_classification_log(2_000, classes=2).replace("c1", CLASS_WITH_MARKUP)
    frame = frame.rename(columns={"p_c1": f"p_{CLASS_WITH_MARKUP}"})
    options = ["--metrics-window=400", f"--positive-class={CLASS_WITH_MARKUP}"]
    page, _ = run_replay(tmp_path, frame, options=options)
    is_positive, scores = frame.label == CLASS_WITH_MARKUP, frame[f"p_{CLASS_WITH_MARKUP}"]
    assert "<img" not in page.markup
    (_, *classes), *rows = page.get_table("confusion")
    expected_counts = confusion_matrix(frame.label, frame.prediction, labels=classes).tolist()
    assert [[int(cell.replace(",", "")) for cell in row[1:]] for row in rows] == expected_counts
    _, *rows = page.get_table("classes")
    expected_values = precision_recall_fscore_support(
        frame.label, frame.prediction, labels=[row[0] for row in rows], average=None
    )
    assert pytest.approx(np.array(expected_values[:3]), abs=1e-3) == np.array([row[3:] for row in rows], float).T
    chart = page.charts["Reliability diagram"]
    expected_shares, expected_scores = calibration_curve(is_positive, scores, n_bins=10, strategy="uniform")
    assert chart["data"][1]["y"] == pytest.approx(expected_shares, abs=1e-5)
    assert chart["data"][1]["x"] == pytest.approx(expected_scores, abs=1e-5)
    assert chart["layout"]["xaxis"]["title"]["text"] == "probability of &lt;/td&gt;&lt;img src=x&gt;"
    expected_histogram = np.histogram(scores[is_positive], 20, (0, 1))[0] / is_positive.sum()
    assert page.charts["Score distribution"]["data"][1]["y"] == pytest.approx(expected_histogram, abs=1e-4)
    expected_areas = [roc_auc_score(is_positive[i : i + 400], scores[i : i + 400]) for i in range(0, 2_000, 400)]
    assert page.charts["roc_auc over time"]["data"][-1]["y"] == pytest.approx(expected_areas, abs=1e-3)


def test_confusion_matrix_counts_default_labels_as_the_metrics_do(tmp_path):
    """The labels that arrive also differ from their class in letter case."""
    frame = traffic.make_classification_log(1_500, classes=2)
    options = ["--set=default_label=c0", "--label-window=20s"]
    page, _ = run_replay(tmp_path, frame.assign(label=frame.label.map({"c1": "C1"})), options=options)
    label_counts = {row[0]: int(row[1]) for row in page.get_table("classes")[1:]}
    assert 400 < label_counts["c0"] < (frame.label == "c0").sum()
    assert {row[0]: sum(map(int, row[1:])) for row in page.get_table("confusion")[1:]} == label_counts


def test_thousand_classes_give_small_tables_that_lead_with_the_worst_class(tmp_path):
    rng, frame = np.random.default_rng(0), traffic.make_regression_log(8_000)
    classes = np.array([f"c{index}" for index in range(1_000)])
    frame["label"] = classes[np.where(rng.random(len(frame)) < 0.01, 700, rng.integers(0, 1_000, len(frame)))]
    frame["prediction"] = frame.label.where(rng.random(len(frame)) < 0.9, rng.choice(classes, len(frame)))
    frame.loc[frame.label == "c700", "prediction"] = "c3"
    page = write_unmonitored_report(tmp_path, frame, classes.tolist())
    matrix, class_rows = page.get_table("confusion"), page.get_table("classes")
    assert (len(matrix), len(class_rows)) == (12, 13)
    assert matrix[1][:3] == ["c700", "", str((frame.label == "c700").sum())]
    assert class_rows[1][0] == "c700"
    assert len(page.markup) < 100_000


def test_errors_that_are_independent_of_the_features_give_no_slice(tmp_path):
    rng, frame = np.random.default_rng(0), traffic.make_regression_log(3_000)
    frame = frame.join(pd.DataFrame(rng.random((len(frame), 30))).add_prefix("x"))
    page = write_unmonitored_report(tmp_path, frame.assign(label=frame.prediction + rng.standard_t(3, len(frame))))
    assert [row[:2] for row in page.get_table("slices")[1:]] == [["All traffic", "3,000"]]
    assert "No slice is significantly worse." in page.markup


@pytest.mark.parametrize("labels", [0.0, 1e12, [1e30, *[5.5] * 299], np.geomspace(1, 1e6, 300)])
def test_constant_and_extreme_labels_give_valid_charts(tmp_path, labels):
    frame = traffic.make_regression_log(300).assign(label=labels, prediction=labels)
    page = write_unmonitored_report(tmp_path, frame)
    heatmap = page.charts["Predicted against actual"]["data"][0]
    assert (np.diff(heatmap["x"]) > 0).all()
    assert any(map(any, heatmap["z"]))
    assert "NaN" not in page.markup


def record_windows(frame, window_row_count):
    history, monitor = metric_history.MetricHistory(), create_monitor(metrics_window=window_row_count)
    windows = [window for block in build_blocks(frame, 0) for window in monitor.process_block(block).metric_windows]
    history.add_windows(monitor.state.get_context(), windows + monitor.release_metric_windows())
    return history


def test_last_window_with_few_rows_is_not_charted():
    values = record_windows(traffic.make_regression_log(303), 100).build_series().values
    assert np.isnan(values).all(axis=1).tolist() == [False, False, False, True]


def test_windows_beyond_the_limit_merge_into_points(monkeypatch):
    monkeypatch.setattr(metric_history, "MAX_POINT_COUNT", 4)
    history = record_windows(frame := traffic.make_regression_log(1_100), 100)
    series, errors = history.build_series(), (frame.label - frame.prediction).abs()
    assert series.windows_per_point == 4
    assert series.values[:, 0] == pytest.approx(errors.groupby(frame.index // 400).mean().to_numpy())
    assert series.timestamps == pytest.approx(frame.timestamp.groupby(frame.index // 400).mean().to_numpy(), abs=0.01)
    assert history.compute_total_table().values[0, 0] == pytest.approx(errors.mean())
