import json

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace
from sklearn import metrics as sklearn_metrics
from support import traffic
from support.recorded_models import RecordedModel
from support.report_page import ReportPage

from trimtab.broker import joined_history
from trimtab.monitor import Monitor
from trimtab.monitor.intake import Decisions
from trimtab.protocol.blocks import Block, ServedVerdicts
from trimtab.protocol.verdict import IS_REJECTED, REASON_CODES, Reason
from trimtab.report import recorder

pytestmark = pytest.mark.real_kafka


@pytest.fixture
def run_report(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(joined_history, "MAX_CHUNK_BYTES", 100_000)

    def run_command(model, *arguments):
        """Return the summary, the page and metrics.csv."""
        arguments = "--since=earliest", f"--out={tmp_path}", "--json", *arguments
        exit_code, summary = model.run_command(capsys, "report", *arguments)
        assert exit_code == 0
        metrics = pd.read_csv(tmp_path / "metrics.csv").fillna({"slice": ""})
        return summary, ReportPage(tmp_path / "report.html"), metrics

    return run_command


def create_model(broker, reference=None, **settings):
    return RecordedModel.from_reference(reference, estimator="euclidean", **settings).connect_broker(broker)


def get_values(metrics, metric, slice_name=""):
    return metrics[(metrics.metric == metric) & (metrics.slice == slice_name)].value.tolist()


def test_guarded_model_shows_the_verdicts_that_were_served(broker, run_report, tmp_path, monkeypatch):
    """No policy gives these verdicts: the requests of one zone are rejected, and each interval has a width of 2."""
    frame = traffic.make_regression_log(3_000, rate=10)
    model = create_model(broker, traffic.make_reference(), tolerance=1.0, relative_tolerance=0.02)
    served = replace(
        ServedVerdicts.create_empty(3_000),
        reason=np.where(frame.zone == "south", REASON_CODES[Reason.UNCERTAIN], REASON_CODES[Reason.TRUSTED]),
        lower=frame.prediction.to_numpy() - 1,
        upper=frame.prediction.to_numpy() + 1,
        policy_version=np.ones(3_000, int),
    )
    model.record_log(frame, replace(served, reason=served.reason.astype(np.uint8)))
    arguments = f"--since={frame.timestamp[200]}", f"--until={frame.timestamp[2_900]}", "--metrics-window=1m"
    summary, page, metrics = run_report(model, *arguments)

    rows = frame[200:2_900]
    errors, is_accepted = (rows.label - rows.prediction).abs(), rows.zone != "south"
    assert (summary["prediction_count"], summary["label_count"], summary["gaps"]) == (2_700, 2_700, [])
    assert summary["metrics"]["r2"] == pytest.approx(sklearn_metrics.r2_score(rows.label, rows.prediction))
    for slice_name, slice_rows in (("", rows), ("verdict=rejected", rows[~is_accepted])):
        windows = [window for _, window in slice_rows.groupby(slice_rows.timestamp // 60)]
        expected = [sklearn_metrics.root_mean_squared_error(window.label, window.prediction) for window in windows]
        assert get_values(metrics, "rmse", slice_name) == pytest.approx(expected)
    expected_rates = {
        "Rejection": 1 - is_accepted.mean(),
        "Risk": (errors > np.maximum(1, 0.02 * rows.label))[is_accepted].mean(),
        "Coverage": (errors <= 1).mean(),
    }
    for name, expected_rate in expected_rates.items():
        assert page.get_overall_rates(name)["trimtab"] == pytest.approx(expected_rate, abs=6e-4)
    assert "The service sent" in page.markup
    assert "frozen threshold" not in page.markup
    assert pd.read_csv(tmp_path / "policies.csv")[["policy", "request_count"]].to_numpy().tolist() == [[1, 2_700]]

    monkeypatch.setattr(recorder, "MAX_SAMPLE_ROW_COUNT", 500)
    sampled_summary, page, sampled_metrics = run_report(model, *arguments)
    assert (sampled_summary, "come from a sample" in page.markup) == (summary, True)
    pd.testing.assert_frame_equal(sampled_metrics, metrics)


def test_unguarded_classifier_shows_its_recorded_shadow_verdicts(broker, run_report, tmp_path):
    frame = traffic.make_classification_log(3_000)
    frame.loc[::4, "label"] = None
    model = create_model(broker, segments="zone", metrics_window=1_300)
    verdicts = Decisions.concat(model.record_log(frame, block_size=500)).verdicts
    summary, page, metrics = run_report(model)

    assert (summary["prediction_count"], summary["label_count"]) == (3_000, 2_250)
    windows = [window.dropna() for _, window in frame.groupby(frame.index // 1_300)]
    for slice_name, query in (("", "index >= 0"), ("zone=east", "zone == 'east'")):
        tables = [window.query(query) for window in windows]
        expected = [sklearn_metrics.f1_score(rows.label, rows.prediction, average="macro") for rows in tables]
        assert get_values(metrics, "f1", slice_name) == pytest.approx(expected)
    rows = frame.dropna()
    expected_auc = sklearn_metrics.roc_auc_score(rows.label, rows.filter(like="p_"), multi_class="ovr")
    assert summary["metrics"]["roc_auc"] == pytest.approx(expected_auc, abs=2e-4)
    rejected = metrics[(metrics.slice == "verdict=rejected") & (metrics.metric == "accuracy")]
    assert rejected.row_count.sum() == IS_REJECTED[verdicts.reason].sum() > 100
    expected_counts = pd.Series(verdicts.policy_version[verdicts.policy_version > 0]).value_counts().to_dict()
    assert pd.read_csv(tmp_path / "policies.csv").set_index("policy").request_count.to_dict() == expected_counts
    assert sum(int(row[-1].replace(",", "")) for row in page.get_table("policies")[1:]) == sum(expected_counts.values())
    assert "trimtab would have sent" in page.markup


def test_alerts_are_those_of_the_range_and_lose_values_that_are_now_hidden(broker, run_report, tmp_path):
    frame, model = traffic.make_regression_log(6_000), create_model(broker, traffic.make_reference())
    frame.loc[1_000:2_000, "zone"] = "atlantis"
    frame.loc[5_000:, "size"] = np.nan
    model.record_log(frame, block_size=200)

    def read_alerts():
        return [json.loads(line) for line in (tmp_path / "alerts.jsonl").read_text().splitlines()]

    _, page, _ = run_report(model)
    assert sorted((alert["id"], alert["state"], alert["summary"]) for alert in read_alerts()) == sorted(
        (alert.id, alert.state, alert.summary) for alert in model.alerts
    )
    assert "atlantis" in page.markup
    assert 'class="conclusion ok"' not in page.markup
    summary, page, _ = run_report(model, f"--until={frame.timestamp[700]}")
    assert (summary["alert_count"], page.get_text("h1")) == (0, "No incident")
    run_report(model, f"--since={frame.timestamp[4_900]}")
    assert {cause["feature"] for alert in read_alerts() for cause in alert["causes"]} == {"size"}

    for settings, hidden_text in (({"hide_values": ["zone"]}, "atlantis"), ({"exclude_features": ["zone"]}, "zone")):
        model.monitor = Monitor("m", replace(model.monitor.state.settings, **settings), model.monitor.state)
        model.record_log(traffic.make_regression_log(1_200, first_index=model.monitor.state.totals.predictions))
        summary, page, _ = run_report(model)
        assert summary["alert_count"] >= 2
        texts = [page.markup, *[path.read_text() for path in tmp_path.iterdir() if path != page.path]]
        assert not any(hidden_text in text for text in texts)


def test_default_label_is_not_given_to_recent_predictions_or_during_a_label_outage(broker, run_report):
    frame = traffic.make_classification_log(9_000, classes=2)
    frame["timestamp"] = traffic.START_TIMESTAMP + np.arange(9_000) / 2
    is_sent = (frame.label == "c1") & ~frame.index.isin(range(2_000, 5_000))
    model = create_model(broker, default_label="c0", positive_class="c1", label_window="100s")
    model.record_log(frame.assign(label=frame.label.where(is_sent)), block_size=500)
    assert model.get_alerts("labels_missing", "resolved")
    assert not model.monitor.state.label_join.outages.periods  # The monitor has forgotten the outage.
    summary, _, metrics = run_report(model, "--metrics-window=1000")
    windows = metrics[(metrics.metric == "precision") & (metrics.slice == "")].set_index("window")
    assert windows.index.tolist() == [0, 1, 5, 6, 7, 8]
    assert windows.value[0] == pytest.approx(
        sklearn_metrics.precision_score(frame.label[:1_000], frame.prediction[:1_000], pos_label="c1")
    )
    assert windows.label_count[8] <= 800
    assert any("default_label" in note for note in summary["notes"])


def test_missing_parts_of_the_range_are_named(broker, run_report, capsys, tmp_path):
    frame, model = traffic.make_regression_log(4_000), create_model(broker, traffic.make_reference())
    frame.loc[:1_500, "size"] = np.nan
    model.record_log(frame[:2_000], block_size=500)
    model.send_block(Block(1, "m", traffic.build_predictions(frame[2_000:])))
    assert model.producer.flush(60) == 0
    model.delete_records(model.topics.blocks, 2)
    model.delete_records(model.topics.alerts, -1)
    summary, page, _ = run_report(model)
    assert (summary["prediction_count"], summary["label_count"]) == (3_500, 1_500)
    expected_texts = ["records before 2026-05-28T20:27:05Z", "may have deleted alerts", "No worker has processed"]
    for gap, expected_text in zip(summary["gaps"], expected_texts, strict=True):
        assert expected_text in gap
        assert expected_text in page.get_text("header")
    assert "part of the range is missing" in page.get_text("h1")
    assert summary["alert_count"] == len(model.monitor.get_status().alerts) > 0
    assert any("2,000 requests have no recorded verdict" in note for note in summary["notes"])

    model.delete_records(model.topics.blocks, -1)
    error, _ = model.run_command(capsys, "report", "--since=earliest", f"--out={tmp_path / 'empty'}")
    assert "all of the requested range" in error
    assert not (tmp_path / "empty").exists()
