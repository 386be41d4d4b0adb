import json
import os
import re
import shutil
import subprocess
import tracemalloc

import msgspec
import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace
from support import traffic
from support.report_page import ReportPage, run_replay

from trimtab import Guard
from trimtab.alerts.tracker import AlertTracker
from trimtab.columnar.column import Column
from trimtab.detection.findings import Finding
from trimtab.monitor import MonitorOutput
from trimtab.protocol.blocks import Block, Labels, Predictions, ServedVerdicts
from trimtab.protocol.verdict import REASON_CODES, Reason
from trimtab.report.page import write_report
from trimtab.report.recorder import ReportRecorder
from trimtab.status import Alert, Cause
from trimtab.streams.clock import format_timestamp

CATEGORY_WITH_MARKUP = "</script><img src=x onerror=alert(1)>'\"<b>"


def build_drift_alert(start_time, **changes):
    alert = Alert(
        id=str(start_time),
        model="m",
        model_version="",
        kind="feature_drift",
        severity="info",
        state="firing",
        time=format_timestamp(start_time + 9),
        since=format_timestamp(start_time),
        summary="x" * 500,
        causes=[Cause("x", 1, "x")],
    )
    return replace(alert, **changes)


@pytest.fixture(scope="module")
def degraded_replay(tmp_path_factory):
    """The report, the rows and the reference of a model that degrades in one zone. Two names contain HTML."""
    frame = traffic.make_regression_log(4_000)
    frame.loc[(frame.index >= 1_000) & (frame.zone == "south"), "label"] += 30
    frame.loc[1_000:, "idle"] += 5
    frame, reference = (
        rows.replace("south", CATEGORY_WITH_MARKUP).rename(columns={"idle": "<a href=x>=1+1</a>"})
        for rows in (frame, traffic.make_reference())
    )
    return *run_replay(tmp_path_factory.mktemp("report"), frame, reference, ["--metrics-window=500"]), reference


def test_rates_match_the_decisions_and_a_guard_with_a_fixed_policy(degraded_replay, tmp_path):
    page, rows, reference = degraded_replay
    is_bad = (rows.label - rows.prediction).abs() > (reference.label - reference.prediction).abs().quantile(0.9)
    first_policy = traffic.MonitorHarness.from_reference(reference).policies[0]
    (tmp_path / "policy.json").write_bytes(msgspec.json.encode(first_policy))
    guard, feature_names = Guard.from_file(tmp_path / "policy.json"), reference.columns[2:6]
    frozen, reference_verdicts = (
        pd.DataFrame(msgspec.to_builtins(guard.check_many(table.id, table[feature_names], table.prediction)))
        for table in (rows, reference)
    )
    frozen_threshold = reference_verdicts.uncertainty.quantile(0.9)
    frozen = frozen.assign(label=rows.label, accepted=frozen.uncertainty <= frozen_threshold)
    rejection, risk, coverage = map(page.get_overall_rates, ("Rejection", "Risk", "Coverage"))
    for name, served, tolerance in (("trimtab", rows, 0.0006), ("frozen threshold", frozen, 0.002)):
        assert rejection[name] == pytest.approx(traffic.compute_rejection_rate(served), abs=tolerance)
        assert risk[name] == pytest.approx(is_bad[served.accepted].mean(), abs=tolerance)
        assert coverage[name] == pytest.approx(traffic.compute_coverage(served), abs=tolerance)
    assert risk["no guard"] == pytest.approx(is_bad.mean(), abs=0.0006)
    window_rates = page.charts["Rejection over time"]["data"][-1]["y"]
    assert window_rates == pytest.approx(1 - rows.accepted.to_numpy().reshape(len(window_rates), -1).mean(axis=1))


def test_report_shows_the_category_that_has_the_errors(degraded_replay):
    page, *_ = degraded_replay
    assert page.get_text("h1") == "The model needs retraining"
    assert f"zone = {CATEGORY_WITH_MARKUP}: MAE rose from" in page.get_text("header")
    _, bad_before, _, bad_after = page.charts["zone before and after"]["data"]
    assert (bad_before["y"][1], bad_after["y"][1]) == (pytest.approx(0.1, abs=0.03), pytest.approx(1, abs=0.05))
    assert bad_after["y"][0] < 0.15


def test_metric_charts_match_metrics_csv(degraded_replay):
    page, rows, _ = degraded_replay
    records = pd.read_csv(page.path.with_name("metrics.csv")).query("slice.isna()")
    for metric, expected in records.groupby("metric"):
        lower, upper, estimate, realized = (trace["y"] for trace in page.charts[f"{metric} over time"]["data"])
        assert realized == pytest.approx(expected.value.tolist(), rel=1e-5)
        expected_estimates = expected[["estimate_lower", "estimate_upper", "estimate"]].dropna().to_numpy()
        assert np.column_stack([lower, upper, estimate]) == pytest.approx(expected_estimates, rel=1e-5)
    assert f"<h3>mae <b>{(rows.label - rows.prediction).abs().mean():.3g}</b>" in page.markup


def test_worst_slice_is_the_degraded_category(degraded_replay):
    page, rows, reference = degraded_replay
    errors, reference_errors = (
        (table.label - table.prediction).abs()[table.zone == CATEGORY_WITH_MARKUP] for table in (rows, reference)
    )
    _, _, worst, *others = page.get_table("slices")
    assert not [row for row in others if "load" in row[0]]  # The added errors are independent of it.
    assert worst[:2] == [f"zone = {CATEGORY_WITH_MARKUP}", f"{len(errors):,}"]
    assert worst[3:5] == [f"{reference_errors.mean():.3g}", f"{errors.mean():.3g}"]


def test_predicted_against_actual_shows_the_served_intervals(degraded_replay):
    page, rows, _ = degraded_replay
    _, lower, upper, _, medians = page.charts["Predicted against actual"]["data"]
    expected = rows.groupby(pd.qcut(rows.prediction, 20), observed=True)[["lower", "upper", "label"]].median()
    assert np.column_stack([lower["y"], upper["y"], medians["y"]]) == pytest.approx(expected.to_numpy(), rel=1e-5)


def test_each_legend_has_a_style(degraded_replay):
    page, *_ = degraded_replay
    css_classes = set(re.findall(r'class="swatch (\w+)"', page.markup))
    assert css_classes == {"trimtab", *re.findall(r"\.swatch\.(\w+)", page.markup)}  # trimtab's is the default style.


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_browser_renders_every_chart_and_escapes_user_text(degraded_replay, tmp_path):
    page, *_ = degraded_replay
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --enable-logging=stderr --virtual-time-budget=5000 --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}", page.path.as_uri()]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert "CONSOLE" not in process.stderr  # A script error, or a request that the content security policy blocked.
    dom = process.stdout
    body = re.sub(r'="[^"]*"', "", dom[dom.index("<main>") : dom.index("</main>")])
    assert dom.count('class="chart js-plotly-plot"') == len(page.charts) >= 8
    assert not re.search("<(img|a|script)[ >]", body)
    assert re.search(r"<text[^>]*>&lt;a href=x&gt;=1\+1&lt;/a&gt;", body)


def test_classification_rates_match_the_decisions_without_a_reference(tmp_path):
    page, rows = run_replay(tmp_path, traffic.make_classification_log(3_000))
    rows = rows[rows.reason != "no_policy"].assign(classes=rows.classes.str.split("|"))
    expected_risk = (rows.label != rows.prediction)[rows.accepted].mean()
    expected_coverage = traffic.compute_coverage(rows.dropna(subset="classes"))
    assert page.get_text("h1") == "No incident"
    assert page.get_overall_rates("Risk")["trimtab"] == pytest.approx(expected_risk, abs=6e-4)
    assert page.get_overall_rates("Coverage")["trimtab"] == pytest.approx(expected_coverage, abs=0.01)
    assert "labels inside their class set" in page.get_text("section")
    assert "A prediction is bad if its class is wrong." in page.get_text("footer")
    assert "policy after 2,000 requests" in page.get_text("footer")


@pytest.mark.parametrize(
    ("row_count", "expected_text"), [(1, "too few rows"), (600, "With no labels, degradation cannot be detected")]
)
def test_report_states_that_data_is_insufficient(tmp_path, row_count, expected_text):
    page, _ = run_replay(tmp_path, traffic.make_regression_log(row_count).drop(columns="label"))
    assert expected_text in page.get_text("header")
    assert "Risk over time" not in page.charts


def test_resolved_alert_shows_its_summary_once_with_its_later_cause_and_its_resolution(tmp_path):
    tracker, recorder = AlertTracker("m"), ReportRecorder()
    for now, features in enumerate(["x", "x", "xy", "xy", *[""] * 10], int(traffic.START_TIMESTAMP)):
        causes = [Cause(name, 1, f"{name} is missing") for name in features]
        finding = Finding("warning", "The first summary.", causes, all_causes=causes) if causes else None
        tracker.apply_findings({"data_quality": finding}, None, now, now)
        recorder.add_block(Block(format=1, model="m"), MonitorOutput(alerts=tracker.take_changes(now)[0]))
    status = traffic.MonitorHarness.from_reference(traffic.make_reference(row_count=300)).monitor.get_status()
    write_report(tmp_path / "report.html", recorder.build_report_data(), replace(status, condition="ok"), "a stream")
    page = ReportPage(tmp_path / "report.html")
    assert page.get_text("h1") == "One incident, now over"
    for text in (page.get_text("header"), page.get_text("details")):
        assert text.count("The first summary.") == text.count("The condition has ended.") == 1
    assert "Another feature is affected: y is missing" in page.get_text("details")


def test_long_stream_needs_bounded_memory_and_gives_a_small_page(tmp_path):
    rng, recorder, block_size, allocated_bytes = np.random.default_rng(0), ReportRecorder(), 50_000, []
    ones = np.ones(block_size)
    tracemalloc.start()
    for start in range(0, 20 * block_size, block_size):
        indices = np.arange(start, start + block_size)
        ids, timestamps = (indices + 1).view("S8"), traffic.START_TIMESTAMP + indices
        is_rejected = rng.random(block_size) < 0.2
        reasons = np.where(is_rejected, REASON_CODES[Reason.UNCERTAIN], REASON_CODES[Reason.TRUSTED])
        predictions = Predictions(ids, timestamps, Column(0 * ones), {"x": Column(rng.random(block_size))})
        predictions.served = ServedVerdicts(
            reason=reasons.astype(np.uint8),
            lower=-ones,
            upper=ones,
            classes=Column.create_empty(block_size),
            policy_version=indices,
        )
        labels = Labels(ids, timestamps, Column(rng.normal(0, 1, block_size)))
        alerts = [
            build_drift_alert(start_time, state=state)
            for start_time in timestamps[::500].tolist()
            for state in ("firing", "resolved")
        ]
        block = Block(format=1, model="m", predictions=predictions, labels=labels)
        recorder.add_block(block, MonitorOutput(alerts=alerts))
        allocated_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert max(allocated_bytes[10:]) < 1.3 * max(allocated_bytes[:5])
    status = traffic.MonitorHarness.from_reference(traffic.make_reference(row_count=300)).monitor.get_status()
    write_report(tmp_path / "report.html", recorder.build_report_data(), status, "a stream")
    page = ReportPage(tmp_path / "report.html")
    assert page.path.stat().st_size < 6e6
    assert page.get_overall_rates("Rejection")["trimtab"] == pytest.approx(0.2, abs=0.005)
    assert page.get_overall_rates("Coverage")["trimtab"] == pytest.approx(0.6827, abs=0.005)
    assert "from a sample of" in page.get_text("footer")


@pytest.mark.shared
@pytest.mark.parametrize(
    ("scenario_name", "cause_template", "next_step"),
    [
        ("segment", "The errors are concentrated at {} = eu", "Retrain it"),
        ("broken", "{} is missing", "Check the job or service that supplies it"),
        ("partial", "The errors are concentrated at {} > ", "Retrain it"),
    ],
)
def test_alert_status_and_report_name_the_cause_and_the_next_step(
    shared, tmp_path, monkeypatch, capsys, scenario_name, cause_template, next_step
):
    monkeypatch.syspath_prepend(shared / "scorecard")
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    import scenarios

    scenario = scenarios.build(scenario_name, 1)
    frame = scenario.predictions.merge(scenario.labels[["id", "label"]])
    frame = frame[scenarios.CHANGE - 500 : scenarios.CHANGE + 2_000]
    frame["timestamp"] = traffic.START_TIMESTAMP + np.arange(len(frame)) / 10
    page, _ = run_replay(tmp_path, frame, scenario.reference)
    alerts = map(json.loads, (tmp_path / "alerts.jsonl").read_text().splitlines())
    first_paging_summary = next(alert["summary"] for alert in alerts if alert["severity"] != "info")
    status_line = capsys.readouterr().out.splitlines()[1]
    for text in (first_paging_summary, status_line, page.get_text("header")):
        assert cause_template.format(*scenario.culprits) in text
        assert next_step in text
    assert f"{scenario.culprits[0]} before and after" in page.charts
