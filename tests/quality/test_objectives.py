import numpy as np
import pytest
from sklearn import metrics
from support import traffic

from trimtab.config import parse_config
from trimtab.errors import ConfigError
from trimtab.settings import Objective


def make_binary_log(row_count, **options):
    return traffic.make_classification_log(row_count, classes=2, **options)


def start_harness(make_log, *objectives, **settings):
    reference = traffic.make_reference(make_log, row_count=1_000)
    return traffic.MonitorHarness.from_reference(reference, objectives=[*objectives], estimator="reported", **settings)


def list_unevaluated_notes(harness):
    return [note for note in harness.monitor.get_status().notes if "has not been evaluated" in note]


def test_only_the_broken_objectives_of_a_classifier_are_reported():
    log = make_binary_log(8_000)
    east = log[log.zone == "east"]
    recall = metrics.recall_score(log.label, log.prediction, pos_label="c1")
    east_precision = metrics.precision_score(east.label, east.prediction, pos_label="c1")
    auc = metrics.roc_auc_score(log.label == "c1", log.p_c1)
    harness = start_harness(
        make_binary_log,
        Objective("recall", min=recall - 0.01),
        Objective("roc_auc", min=auc - 0.01),
        Objective("precision", min=east_precision - 0.02, slice="zone=east"),
        Objective("recall", min=0.9, slice="class=C0"),
        Objective("accuracy", min=0.8, slice="verdict=rejected"),
        positive_class="c1",
    )
    harness.run_traffic(log)
    [alert] = harness.monitor.get_status().alerts
    assert (alert.kind, alert.severity, alert.summary.count("The objective")) == ("performance", "warning", 2)
    assert "recall >= 0.9 for class=C0 is not met" in alert.summary
    assert "accuracy >= 0.8 for verdict=rejected is not met" in alert.summary
    assert not list_unevaluated_notes(harness)


def test_objective_ignores_a_dip_and_resolves_after_recovery():
    log = traffic.make_regression_log(7_000)
    log.loc[600:799, "label"] -= 3  # One window.
    log.loc[2_000:3_999, "label"] -= 1.5
    harness = start_harness(traffic.make_regression_log, Objective("bias", min=-0.5, max=0.5))
    harness.run_traffic(log[:2_000])
    assert not harness.get_paging_alerts()
    assert not list_unevaluated_notes(harness)
    harness.run_traffic(log[2_000:])
    [firing], [resolved] = harness.get_alerts("performance"), harness.get_alerts("performance", "resolved")
    assert "bias >= -0.5 and <= 0.5 is not met" in firing.summary
    assert resolved.id == firing.id


def test_objective_that_cannot_be_evaluated_is_named_and_silent():
    log = make_binary_log(2_000)
    log["decision"] = np.where(log.prediction == "c1", "decline", "approve")
    harness = start_harness(
        make_binary_log,
        Objective("recall", min=0.5),  # It would be 0 on the approved rows.
        Objective("mae", max=1),
        Objective("precision", min=0.5, slice="class=c9"),
        Objective("precision", min=0.5, slice="class=c0"),
        positive_class="c1",
        unobserved_decisions=["decline"],
    )
    harness.run_traffic(log, is_labeled=lambda rows: rows.decision == "approve")
    assert not harness.get_alerts("performance")
    assert [note.split()[2] for note in list_unevaluated_notes(harness)] == ["recall", "mae", "precision"]


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        ({"metric": "recal", "min": 0.5}, "Choose from: .*recall"),
        ({"metric": "recall"}, "needs a min or a max"),
        ({"metric": "recall", "min": 50}, "from 0 to 1"),
        ({"metric": "recall", "min": 0.5, "slice": "eu"}, "slice must be like"),
        ({"metric": "mae", "max": 3}, "Choose from: accuracy"),
    ],
)
def test_invalid_objective_is_refused(objective, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        parse_config({"models": {"m": {"task": "classification", "objectives": [objective]}}}, tmp_path)
