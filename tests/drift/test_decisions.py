import numpy as np
import pytest
from support.scenarios import run_change
from support.traffic import MonitorHarness, make_reference, make_regression_log


def test_decision_shift_is_detected_without_decisions_in_the_reference():
    rng, harness = np.random.default_rng(5), MonitorHarness.from_reference(make_reference())
    harness.run_traffic(make_regression_log(3_000).assign(decision=rng.choice(["a", "b"], 3_000, p=[0.8, 0.2])))
    assert not harness.get_alerts()
    frame = make_regression_log(500, first_index=3_000)
    harness.run_traffic(frame.assign(decision=rng.choice(["a", "b"], 500, p=[0.1, 0.9])))
    (alert,) = harness.get_paging_alerts()
    assert (alert.kind, alert.causes[0].effect) == ("decision_rate", pytest.approx(0.7, abs=0.2))
    assert "decision = b in" in alert.summary
    assert harness.monitor.get_open_alerts().alerts[0].features == ("decision",)


@pytest.mark.parametrize(("share", "alert_count"), [(0.12, 0), (0, 1)])
def test_one_decision_of_four_that_stops_is_detected(share, alert_count):
    def add_decisions(frame, first_share):
        shares = [first_share, *[(1 - first_share) / 3] * 3]
        return frame.assign(decision=np.random.default_rng(len(frame)).choice(list("abcd"), len(frame), p=shares))

    harness = MonitorHarness.from_reference(add_decisions(make_reference(), 0.25))
    harness.run_traffic(add_decisions(make_regression_log(1_000), share))
    assert ["; a in 0%, was 2" in alert.summary for alert in harness.get_paging_alerts()] == [True] * alert_count


@pytest.mark.parametrize(("reference_pauses", "alert_count"), [(True, 0), (False, 1)])
def test_decision_that_pauses_nightly_pages_only_if_the_reference_lacks_the_pause(reference_pauses, alert_count):
    def add_decisions(frame, pauses):
        is_paused = pauses & (np.arange(len(frame)) % 1_600 < 400)
        decisions = np.random.default_rng(len(frame)).choice(list("abc"), len(frame))
        return frame.assign(decision=np.where(is_paused & (decisions == "a"), "b", decisions))

    harness = MonitorHarness.from_reference(add_decisions(make_reference(), reference_pauses))
    harness.run_traffic(add_decisions(make_regression_log(2_000), pauses=True))
    assert [alert.kind for alert in harness.get_paging_alerts()] == ["decision_rate"] * alert_count


def test_new_decision_is_named():
    harness = MonitorHarness.from_reference(make_reference().assign(decision="a"))
    harness.run_traffic(make_regression_log(600).assign(decision="b"))
    assert "decision = b in 100% of requests, was 0%; a in 0%, was 100%" in harness.get_paging_alerts()[0].summary


@pytest.mark.parametrize(("share", "alert_count"), [(0.9, 0), (0.99, 1)])
def test_model_share_above_its_maximum_pages(share, alert_count):
    def add_decisions(frame):
        return frame.assign(decision=np.where(np.random.default_rng(5).random(len(frame)) < share, "model", "rule"))

    harness = run_change(add_decisions, max_model_share=0.95, model_decisions=["model"])
    assert ["max_model_share" in alert.summary for alert in harness.get_paging_alerts()] == [True] * alert_count
    assert harness.get_version_status().recent.model_share == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize(("gap_stop", "alert_count"), [(1_500, 0), (2_000, 1)])
def test_gap_in_rejections_pages_only_if_it_is_sustained(gap_stop, alert_count):
    def add_decisions(frame):
        index = np.arange(len(frame))
        is_in_gap = (index > 900) & (index < gap_stop)
        return frame.assign(decision=np.where((index % 6 > 0) | is_in_gap, "model", "rule"))

    harness = run_change(add_decisions, max_model_share=0.95, model_decisions=["model"])
    assert ["max_model_share" in alert.summary for alert in harness.get_paging_alerts()] == [True] * alert_count


def test_model_decisions_can_match_by_prefix():
    def add_decisions(frame, model_share):
        prefixes = np.where(np.random.default_rng(5).random(len(frame)) < model_share, "model/", "rule/")
        return frame.assign(decision=prefixes + frame.zone)

    settings = {"max_model_share": 0.95, "model_decisions": ["model/*"]}
    harness = MonitorHarness.from_reference(add_decisions(make_reference(), 0.5), **settings)
    harness.run_traffic(add_decisions(make_regression_log(1_000), 0.5))
    assert not harness.get_paging_alerts()
    assert harness.get_version_status().recent.model_share == pytest.approx(0.5, abs=0.05)
    harness.run_traffic(add_decisions(make_regression_log(600, first_index=1_000), 1))
    (alert,) = harness.get_paging_alerts()
    assert "The distribution of decisions changed: decision = model/" in alert.summary
    assert "The model makes 100.0% of decisions" in alert.summary


@pytest.mark.parametrize(("missing_interval", "alert_count"), [(2, 1), (20, 0)])
def test_frequently_missing_predictions_page(missing_interval, alert_count):
    harness, frame = MonitorHarness.from_reference(make_reference(row_count=1_000)), make_regression_log(800)
    harness.run_traffic(frame.assign(prediction=frame.prediction.where(frame.index % missing_interval > 0)))
    summaries = [alert.summary for alert in harness.get_paging_alerts()]
    assert ["no usable prediction in 50%" in summary for summary in summaries] == [True] * alert_count
