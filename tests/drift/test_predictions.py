import numpy as np
import pytest
from scipy.special import expit
from support.metric_windows import restore_monitor
from support.traffic import MonitorHarness, make_regression_log

from trimtab.drift.class_rates import ClassRateTest


def make_rare_class_log(row_count, first_index, positive_share=0.015):
    is_positive = np.random.default_rng(first_index).random(row_count) < positive_share
    frame = make_regression_log(row_count, first_index=first_index, rate=100)
    return frame.assign(prediction=np.where(is_positive, "fraud", "ok")).drop(columns="label")


def make_score_log(row_count, first_index, factor=1.0):
    """No score reaches 0.5, so the predicted class shows no change."""
    scores = factor * expit(np.random.default_rng(first_index).normal(-5, 1.2, row_count))
    return make_rare_class_log(row_count, first_index, 0).assign(p_fraud=scores, p_ok=1 - scores)


@pytest.mark.parametrize(
    ("make_log", "change", "expected_text"),
    [
        (make_rare_class_log, 0.075, "prediction = fraud in"),
        (make_rare_class_log, 0.0, "prediction = fraud in 0"),
        (make_score_log, 1 / 20, "the probability of a wrong class has a median of 0.0003"),
    ],
)
def test_change_of_a_rare_class_or_of_the_scores_is_prediction_drift(make_log, change, expected_text):
    harness = MonitorHarness.from_reference(make_log(4_000, 10**6), estimator="euclidean")
    harness.run_traffic(make_log(1_000, 0), None)
    assert not harness.get_alerts()
    detector = harness.monitor.state.versions[""].detectors.decisions
    if change != 0:  # As in the checkpoint of an earlier release.
        detector.class_rates = detector.score_profile = None
    harness.monitor = restore_monitor(harness.monitor)
    harness.run_traffic(make_log(5_000 if change == 0 else 2_000, 1_000, change), None)
    [alert] = harness.get_alerts("prediction_drift")
    assert expected_text in alert.summary
    assert not harness.get_alerts(state="resolved")


@pytest.mark.parametrize("class_count", [2, 1_000])
def test_class_rates_are_silent_on_steady_traffic_and_detect_a_rise(class_count):
    for seed in range(20):
        rng, shares = np.random.default_rng(seed), 1 / np.arange(1, class_count + 1) ** (5 if class_count == 2 else 1)
        shares /= shares.sum()
        test = ClassRateTest.from_reference(rng.choice(class_count, 4_000, p=shares), class_count)
        assert not any(test.update_statistics(counts) for counts in rng.multinomial(500, shares, 200))
        shares[1] *= 5
        changes = [test.update_statistics(counts) for counts in rng.multinomial(500, shares / shares.sum(), 6)]
        assert changes[-1].class_index == 1
        assert not [test.update_statistics(counts) for counts in rng.multinomial(500, test.reference_shares, 4)][-1]


def test_cycle_in_the_reference_is_not_a_change():
    rng, shares = np.random.default_rng(0), np.tile(np.repeat([0.005, 0.06], [3_200, 800]), 2)
    test = ClassRateTest.from_reference((rng.random(len(shares)) < shares) * 1, 2)
    windows = (rng.random((10, len(shares))) < shares).reshape(-1, 200) * 1
    assert not any(test.update_statistics(np.bincount(window, minlength=2)) for window in windows)
    assert [test.update_statistics(np.array([150, 50])) for _ in range(4)][-1].share == pytest.approx(0.25, abs=0.1)
