"""The long-term sample, its weight beside the calibration set, and coverage across the range of predictions."""

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace
from support.traffic import MonitorHarness, make_reference, make_regression_log

from trimtab.calibration.fitting.forest_fitter import ForestFitter
from trimtab.calibration.fitting.training_set import TrainingSet
from trimtab.calibration.long_term_sample import MAX_FEATURE_VALUE_COUNT, MAX_ROW_COUNT, LongTermSample
from trimtab.calibration.quantiles import compute_group_quantiles
from trimtab.estimators.tasks import TASKS
from trimtab.streams.rows import Rows


def fill_sample(row_count, feature_count):
    """Return the sample of `row_count` rows, whose labels are their indices."""
    sample = LongTermSample()
    for labels in np.arange(float(row_count)).reshape(-1, 500):
        rows = replace(Rows.create_empty(500), label=labels, features=np.zeros((500, feature_count), np.float32))
        sample.add_rows(rows, np.ones(500))
    return sample.build_rows()


def test_sample_is_bounded_and_spans_the_whole_history():
    labels = fill_sample(200_000, feature_count=3).label
    assert 0.9 * MAX_ROW_COUNT <= len(labels) <= MAX_ROW_COUNT
    assert (np.diff(labels) > 0).all()
    assert np.mean(labels > 150_000) == pytest.approx(0.5, abs=0.07)
    assert np.mean(labels < 50_000) == pytest.approx(1 - 0.75**0.5, abs=0.03)
    assert 0 < fill_sample(5_000, feature_count=1_000).features.size <= MAX_FEATURE_VALUE_COUNT


def make_training_set(inputs, deviations):
    vectors = np.column_stack([inputs, np.full((len(inputs), 4), np.nan)])
    residuals, weights = np.random.default_rng(0).normal(0, deviations), np.ones(len(inputs))
    task = TASKS["regression"]
    return TrainingSet(task=task, vectors=vectors, residuals=residuals, weights=weights, tail_probability=0.05, seed=0)


def select_rows(training_set, index):
    columns = {name: getattr(training_set, name)[index] for name in ("vectors", "residuals", "weights")}
    return replace(training_set, **columns)


def fit_in_steps(training_set, row_counts):
    """Fit to the first rows for each of `row_counts`, evaluate each fit on the next rows, and return the last."""
    fitter, previous_count = ForestFitter(), 0
    for row_count in row_counts:
        fitter.evaluate_weightings(select_rows(training_set, slice(previous_count, row_count)))
        fit = fitter.fit_forest(select_rows(training_set, slice(row_count)), 4_000, None, has_changed=False)
        previous_count = row_count
    return fit.component


def estimate_error_ratio(forest):
    """Return the expected error at an input of 0.95, divided by that at 0.25."""
    high, low = forest.predict_block(np.array([[0.95], [0.25]]))[:, 0]
    return high / low


def test_errors_of_a_season_that_the_calibration_set_has_forgotten_are_remembered():
    inputs = np.random.default_rng(1).random(8_000)
    inputs[3_000:] *= 0.8
    training_set = make_training_set(inputs, np.where(inputs > 0.85, 5, 1))
    assert estimate_error_ratio(fit_in_steps(training_set, [7_000, 8_000])) > 3.5
    assert estimate_error_ratio(fit_in_steps(select_rows(training_set, slice(4_000, None)), [4_000])) < 1.5


def test_old_rows_lose_their_weight_after_a_real_change():
    inputs = np.random.default_rng(1).random(12_000)
    is_large = np.where(np.arange(12_000) < 11_000, inputs < 0.5, inputs > 0.5)
    forest = fit_in_steps(make_training_set(inputs, np.where(is_large, 5, 1)), [9_000, 10_000, 11_000, 11_500, 12_000])
    # The last 4,000 rows with a half-life of 2,500 would give 0.68, and all rows equally 0.29.
    assert estimate_error_ratio(forest) > 1.2


def test_leaves_are_updated_between_full_fits():
    harness, frame = MonitorHarness.from_reference(make_reference(row_count=4_000)), make_regression_log(2_800)
    harness.run_traffic(frame.assign(label=frame.label + 1))
    forests = {bundle.policy.estimator_id: bundle.estimator.components[0][1] for bundle in harness.policies}
    assert len({tuple(forest.thresholds) for forest in forests.values()}) == 2
    assert len({forest.leaves[0][0] for forest in forests.values()}) > 4
    assert len(harness.monitor.state.versions[""].calibrator.fitter.long_term.build_rows()) > 2_000


def test_coverage_holds_in_each_decade_of_the_predictions():
    def make_log(row_count, first_index=0):
        frame = make_regression_log(row_count, first_index=first_index)
        prediction = 10 ** (3 * frame.load)
        return frame.assign(prediction=prediction, label=prediction * np.exp(0.1 * frame.pop("idle")), idle=0.0)

    served = MonitorHarness.from_reference(make_reference(make_log, 4_000), max_risk=1).run_traffic(make_log(3_000))
    coverage = served.label.between(served.lower, served.upper).groupby(pd.qcut(served.prediction, 5)).mean()
    assert coverage.tolist() == pytest.approx([0.9] * 5, abs=0.04)


def test_group_quantiles_equal_those_of_numpy_under_each_weighting():
    rng = np.random.default_rng(0)
    values, groups, weights = np.sort(rng.normal(size=300)), rng.choice([1, 2, 4], 300), rng.random((2, 300))
    (quantiles,) = compute_group_quantiles(groups, values, weights, (0.9,), 6)
    for weighting, group in np.ndindex(2, 6):
        if (is_in_group := groups == group).any():
            expected = np.quantile(
                values[is_in_group], 0.9, weights=weights[weighting, is_in_group], method="inverted_cdf"
            )
        else:
            expected = np.quantile(values, 0.9, method="lower")
        assert quantiles[weighting, group] == expected
