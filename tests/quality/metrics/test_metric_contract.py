"""Every registered metric equals scikit-learn's, with weights, and after statistics are merged."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from support.metric_windows import CLASS_REFERENCES, REGRESSION_REFERENCES, compute_class_metric

from trimtab.estimators.tasks import TASKS
from trimtab.quality.metrics.class_statistics import ClassStatistics
from trimtab.quality.metrics.registry import METRICS_BY_TASK
from trimtab.quality.metrics.regression_statistics import RegressionStatistics
from trimtab.quality.metrics.samples import Samples
from trimtab.quality.metrics.window import VERDICT_BIN_BUDGET

REGRESSION_METRICS = METRICS_BY_TASK["regression"].metrics
CLASSIFICATION_METRICS = METRICS_BY_TASK["classification"].metrics


def build_samples(predictions, labels, weights, probabilities=None):
    row_count, zeros = len(labels), np.zeros(len(labels), int)
    uncertainties, shares = np.full(row_count, np.nan), np.empty((row_count, 0))
    if probabilities is not None:
        others = probabilities * (np.arange(probabilities.shape[1]) != predictions[:, None])
        uncertainties = others.sum(axis=1)
        shares = others / uncertainties[:, None]
    return Samples(
        metrics_key=zeros,
        version=zeros,
        is_rejected=zeros,
        prediction=predictions.astype(float),
        label=labels.astype(float),
        weight=weights,
        model_uncertainty=uncertainties,
        other_class_shares=shares,
        label_delay_seconds=zeros,
    )


def accumulate_in_parts(statistics_type, samples, class_count=0):
    """Add `samples` in three batches to two groups, and merge the groups."""
    parts, total = (statistics_type.create_empty(group_count, VERDICT_BIN_BUDGET) for group_count in (2, 1))
    for indices in np.array_split(np.arange(len(samples)), 3):
        parts.add_samples(indices % 2, samples[indices], class_count)
    total.add_statistics(np.zeros(2, int), parts)
    return total


def draw_classes(rng, row_count, class_count):
    probabilities = np.exp(rng.normal(0, 2, (row_count, class_count)))
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    labels = (probabilities.cumsum(axis=1) < rng.random((row_count, 1))).sum(axis=1)
    return probabilities.argmax(axis=1), labels, rng.uniform(1, 5, row_count), probabilities


def test_every_task_has_metrics_and_every_metric_has_an_expected_value():
    assert METRICS_BY_TASK.keys() == TASKS.keys()
    assert REGRESSION_METRICS.keys() == REGRESSION_REFERENCES.keys()
    assert CLASSIFICATION_METRICS.keys() == CLASS_REFERENCES.keys()


@pytest.mark.parametrize("offset", [0, 1.8e9])
@pytest.mark.parametrize("name", REGRESSION_METRICS)
def test_regression_metric_equals_scikit_learn(name, offset):
    rng = np.random.default_rng(1)
    labels, weights = offset + rng.normal(1, 3, 500), rng.uniform(1, 5, 500)
    predictions = labels + rng.normal(0.5, 1, 500)
    statistics = accumulate_in_parts(RegressionStatistics, build_samples(predictions, labels, weights))
    expected = REGRESSION_REFERENCES[name](labels, predictions, sample_weight=weights)
    assert REGRESSION_METRICS[name].compute_values(statistics) == pytest.approx([expected], rel=1e-6)


@pytest.mark.parametrize("class_count", [2, 5])
@pytest.mark.parametrize("name", CLASSIFICATION_METRICS)
def test_class_metric_equals_scikit_learn(name, class_count):
    predictions, labels, weights, probabilities = draw_classes(np.random.default_rng(2), 2_000, class_count)
    samples = build_samples(predictions, labels, weights, probabilities)
    statistics, metric = accumulate_in_parts(ClassStatistics, samples, class_count), CLASSIFICATION_METRICS[name]
    rows = pd.DataFrame(probabilities).add_prefix("p_").assign(prediction=predictions, label=labels)
    expected = [compute_class_metric(name, rows, index, weights) for index in range(class_count)]
    tolerance = 2e-3 if name in ("roc_auc", "average_precision") else 1e-9
    assert metric.compute_values(statistics)[0] == pytest.approx(expected, abs=tolerance)
    expected_total = {
        "accuracy": metrics.accuracy_score(labels, predictions, sample_weight=weights),
        "brier": metrics.brier_score_loss(labels, probabilities, sample_weight=weights, scale_by_half=False),
    }.get(name, np.mean(expected))
    total = metric.combine_classes(statistics, metric.compute_values(statistics))
    assert total == pytest.approx([expected_total], abs=tolerance)


def test_ranking_resolves_scores_near_zero():
    rng = np.random.default_rng(3)
    scores = np.exp(rng.normal(-9, 1, 5_000))
    labels = (rng.random(5_000) < 300 * scores).astype(int)
    samples = build_samples(np.zeros(5_000), labels, np.ones(5_000), np.column_stack([1 - scores, scores]))
    value = CLASSIFICATION_METRICS["roc_auc"].compute_values(accumulate_in_parts(ClassStatistics, samples, 2))[0, 1]
    assert value == pytest.approx(metrics.roc_auc_score(labels, scores), abs=2e-3)


def test_statistics_do_not_depend_on_when_classes_become_known():
    samples = build_samples(*draw_classes(np.random.default_rng(4), 300, 3))
    early, late = (ClassStatistics.create_empty(1, VERDICT_BIN_BUDGET) for _ in range(2))
    early.add_samples(np.zeros(300, int), samples, 40)
    late.add_samples(np.zeros(300, int), samples, 3)
    late.extend_classes(40)
    assert early.histogram.shape == (1, 40, 2, 128)
    np.testing.assert_allclose(late.histogram, early.histogram)


def test_undefined_values_are_nan():
    ones = np.ones(999)
    constant = accumulate_in_parts(RegressionStatistics, build_samples(ones, 0.1 * ones, ones))
    zero = accumulate_in_parts(RegressionStatistics, build_samples(ones, 0 * ones, ones))
    assert np.isnan(REGRESSION_METRICS["r2"].compute_values(constant)).all()
    assert np.isnan(REGRESSION_METRICS["wape"].compute_values(zero)).all()
    negatives = accumulate_in_parts(ClassStatistics, build_samples(0 * ones, 0 * ones, ones), 2)
    values = {name: metric.compute_values(negatives)[0, 1] for name, metric in CLASSIFICATION_METRICS.items()}
    assert {name: value for name, value in values.items() if not np.isnan(value)} == {"accuracy": 1}
