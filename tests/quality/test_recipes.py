"""The settings in docs/recipes.md do what that page says."""

import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit
from support import traffic

from trimtab.config import parse_config
from trimtab.monitor import Monitor
from trimtab.outputs.text import format_status

RECIPES = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
MODELS = parse_config(tomllib.loads("\n".join(re.findall(r"```toml\n(.*?)```", RECIPES, re.DOTALL))), Path()).models


def start_harness(name):
    return traffic.MonitorHarness(Monitor(name, MODELS[name].settings))


def test_fraud_recipe_warns_when_chargebacks_exceed_the_objective():
    log, rng = traffic.make_regression_log(6_000, rate=40 / 86_400), np.random.default_rng(1)
    log["prediction"] = expit(2 * log.idle - 4)
    log["decision"] = np.where(log.prediction >= 0.2, "decline", "approve")
    log["label"] = np.where(rng.random(len(log)) < log.prediction, "fraud", "ok")
    harness = start_harness("fraud")
    harness.run_traffic(log, 20 * 86_400, lambda rows: (rows.label == "fraud") & (rows.decision == "approve"))
    status, approved = harness.monitor.get_status(), log[log.decision == "approve"]
    assert status.metrics.slices["class=ok"].values == {
        "precision": pytest.approx((approved.label == "ok").mean(), abs=0.01)
    }
    assert not status.metrics.slices[""].values
    assert not status.versions[""].estimated_metrics.values
    assert "class=ok: precision 0.9" in format_status(status)
    [alert] = harness.get_paging_alerts()
    assert "precision >= 0.995 for class=ok is not met" in alert.summary


def test_decline_rate_holds_while_scores_drift():
    log = traffic.make_regression_log(6_000)
    log["uncertainty"] = expit(2 * log.idle - 4 + np.linspace(0, 1, len(log)))
    log["prediction"] = np.where(log.uncertainty > 0.5, "fraud", "ok")
    log["label"] = np.where(np.random.default_rng(1).random(len(log)) < log.uncertainty, "fraud", "ok")
    harness = start_harness("risk")
    served = harness.run_traffic(log)[2_000:]
    assert traffic.compute_rejection_rate(served) == pytest.approx(0.02, abs=0.004)
    assert served.uncertainty[~served.accepted].median() > served.uncertainty.quantile(0.97)
    thresholds = harness.monitor.get_thresholds("")
    assert thresholds.score == "uncertainty"
    assert (served.uncertainty[-2_000:] > thresholds.threshold).mean() == pytest.approx(0.02, abs=0.01)


def test_thumbs_down_recipe_rejects_the_answers_that_get_one():
    log = traffic.make_regression_log(6_000, rate=0.2)
    log["uncertainty"], log["prediction"] = log.load, "good"
    log["label"] = np.where(np.random.default_rng(1).random(len(log)) < 0.15 * log.load**8, "bad", "good")
    harness = start_harness("assistant")
    served = harness.run_traffic(log, 60, lambda rows: rows.label == "bad")[3_000:]
    assert traffic.compute_rejection_rate(served) == pytest.approx(0.1, abs=0.02)
    assert (served.label[~served.accepted] == "bad").mean() > 4 * (served.label[served.accepted] == "bad").mean()
    accuracy = harness.monitor.get_status().metrics.slices[""].values["accuracy"]
    assert accuracy == pytest.approx((log.label == "good").mean(), abs=0.01)
    assert not harness.get_paging_alerts()
