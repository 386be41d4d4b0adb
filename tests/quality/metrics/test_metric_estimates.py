import numpy as np
import pandas as pd
import pytest
from support.metric_windows import build_blocks, create_monitor, run_blocks, select_values
from support.traffic import make_classification_log, make_reference, make_regression_log

from trimtab.quality.metrics.estimation.bounds import ErrorHistory
from trimtab.quality.metrics.estimation.estimator import MetricEstimator

ESTIMATE_COLUMNS = ["estimate", "estimate_lower", "estimate_upper"]


def run_log(frame, reference, label_delay_seconds=100.0, **settings):
    """Rows are 0.1 ms apart, so that the monitor runs few updates."""
    frame = frame.assign(timestamp=1_780_000_000 + np.arange(len(frame)) / 10_000)
    monitor = create_monitor(reference, **{"metrics_window": len(frame)} | settings)
    return run_blocks(monitor, build_blocks(frame, label_delay_seconds))


def make_overconfident_log(row_count, seed, min_load=0.0):
    """The score ignores `load`, but above a load of 0.7 the label is random."""
    rng, frame = np.random.default_rng(seed), make_regression_log(row_count, seed)
    scores, loads = rng.beta(0.3, 0.3, row_count), rng.uniform(min_load, 1, row_count)
    is_positive = rng.random(row_count) < np.where(loads > 0.7, 0.5, scores)
    return frame.assign(load=loads, p_1=scores, prediction=(scores > 0.5) * 1, label=is_positive * 1)


def test_regression_estimates_follow_a_shift_to_harder_inputs():
    reference, frame = make_reference(), make_regression_log(6_000).query("load > 0.7")
    for log in (reference, frame):
        log["label"] += 4 * log.load
    table = run_log(frame, reference).query("slice == ''").set_index("metric")
    assert table.value.mae > 1.4 * (reference.label - reference.prediction).abs().mean()
    for metric in ("mae", "rmse", "wape", "bias"):
        assert table.estimate[metric] == pytest.approx(table.value[metric], rel=0.12)
    assert table.estimate.r2 == pytest.approx(table.value.r2, abs=0.1)


@pytest.mark.parametrize(("factor", "offset"), [(10, 0), (1, 30), (0, 0)])
def test_regression_estimates_do_not_overshoot_an_abrupt_change(factor, offset):
    frame = make_regression_log(1_500)
    frame["label"] = frame.prediction + factor * (frame.label - frame.prediction) + offset
    table = run_log(frame, make_reference(row_count=1_000), 0.05, metrics_window=750)
    before, after = select_values(table, "mae", column="estimate")
    realized = select_values(table, "mae")[1]
    assert abs(after - realized) < abs(before - realized)
    assert after < 1.3 * max(realized, before)


def test_regression_estimates_match_the_latest_errors_after_a_skewed_bias_appears():
    """No feature explains the change, and the reference has more rows than the new period."""
    frame = make_regression_log(5_000)
    frame["label"] += np.random.default_rng(0).exponential(10 * frame.load)
    table = run_log(frame, make_reference(row_count=6_000), 0.1, metrics_window=1_000).query("window >= 3")
    for metric in ("mae", "bias"):
        estimates, realized = (np.mean(select_values(table, metric, column=name)) for name in ("estimate", "value"))
        assert estimates == pytest.approx(realized, rel=0.08)


def test_class_estimates_use_features_that_the_score_ignores():
    reference, frame = make_overconfident_log(3_000, 1), make_overconfident_log(2_000, 2, min_load=0.6)
    table = run_log(frame, reference, task="classification").query("slice == ''").set_index("metric")
    assert table.value.accuracy < (reference.label == reference.prediction).mean() - 0.12
    assert len(table) == 7
    assert table.estimate.to_dict() == pytest.approx(table.value.to_dict(), abs=0.06)


@pytest.mark.parametrize("has_probabilities", [True, False])
def test_each_class_is_estimated_from_its_confusions(has_probabilities):
    """Class c2 is predicted as c0 half of the time, and is the only class that is ever missed."""

    def make_log(seed):
        rng = np.random.default_rng(seed)
        labels = rng.choice(["c0", "c1", "c2"], 1_500)
        predictions = np.where((labels == "c2") & (rng.random(1_500) < 0.5), "c0", labels)
        frame = make_regression_log(1_500, seed).assign(label=labels, prediction=predictions)
        probabilities = {"p_c0": 0.6 * (predictions == "c0"), "p_c1": 1.0 * (predictions == "c1")}
        return frame.assign(**probabilities) if has_probabilities else frame

    table = run_log(make_log(1), make_log(2))
    estimates = [select_values(table, "recall", f"class=c{index}", "estimate")[0] for index in range(3)]
    assert estimates == pytest.approx([1, 1, 0.5], abs=0.05)


def test_an_estimate_does_not_depend_on_later_labels_and_uses_earlier_ones():
    reference, frame = make_reference(row_count=600), make_regression_log(1_000)
    shifted = frame.assign(label=frame.label + 100)
    original, changed = (run_log(log, reference, metrics_window=500) for log in (frame, shifted))
    assert original.estimate.notna().all()
    pd.testing.assert_frame_equal(original[ESTIMATE_COLUMNS], changed[ESTIMATE_COLUMNS])
    [estimate] = select_values(run_log(shifted, reference, label_delay_seconds=0.001), "bias", column="estimate")
    assert estimate == pytest.approx(-100, abs=1.5)


def test_bounds_contain_most_realized_values_of_steady_traffic():
    reference, frame = make_reference(make_classification_log, 1_500), make_classification_log(4_000)
    table = run_log(frame, reference, 0.025, metrics_window=200).query("slice == ''")
    assert len(table) == 20 * 7
    assert 0.8 <= table.value.between(table.estimate_lower, table.estimate_upper).mean() < 1


def test_a_version_without_labels_has_no_estimate():
    frame = make_regression_log(400).assign(model_version=["old", "new"] * 200, label=np.nan)
    table = run_log(frame, make_reference(row_count=400).assign(model_version="old"), metrics_window=1_000)
    assert set(table.model_version) == {"old"}
    assert table.value.isna().all()


def test_missing_constant_and_many_features_are_usable():
    reference, frame = make_reference(row_count=600), make_regression_log(300)
    rng = np.random.default_rng(0)
    reference, frame = (
        log.assign(
            **{f"a{index}": rng.random(len(log)) for index in range(40)}, constant=1, idle=log.idle.mask(log.load > 0.5)
        )
        for log in (reference, frame)
    )
    reference.loc[3, "label"] = 1e30
    [estimate] = select_values(run_log(frame.drop(columns="a1"), reference), "mae", column="estimate")
    assert 1 < estimate < 10


def test_past_errors_widen_the_bounds_but_never_narrow_them_below_the_noise():
    large, small = ErrorHistory(), ErrorHistory()
    for _ in range(100):
        large.add_error(-5, noise=1, labeled_share=1)
        small.add_error(0.1, noise=1, labeled_share=1)
    t_quantile = 1.796  # At 0.95, with 11 degrees of freedom.
    assert (large.get_width_factor(), small.get_width_factor()) == pytest.approx((5 * t_quantile, t_quantile), rel=1e-3)


def test_the_rate_of_estimates_is_limited_in_event_time():
    estimator = MetricEstimator()
    assert sum(estimator.consume_token(index / 8) for index in range(820)) == 32 + 20
