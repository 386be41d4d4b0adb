import numpy as np
import pytest
from msgspec.structs import replace
from sklearn import metrics as sklearn_metrics
from support.comparisons import BINARY, REGRESSION, Scenario

from trimtab.columnar.column import Column
from trimtab.errors import ConfigError
from trimtab.quality.comparison.intervals import MetricResampler
from trimtab.quality.comparison.requests import match_requests, pair_rows
from trimtab.quality.comparison.rows import VersionRows, create_array_context
from trimtab.quality.comparison.verdict import Criterion, compare_versions


def build_rows(errors, ids=None, times=None, **options):
    """Every label is 100, or is missing where the error is NaN."""
    ids = np.arange(len(errors)) if ids is None else ids
    labels = np.where(np.isnan(errors), np.nan, 100)
    return VersionRows.from_arrays(ids, ids if times is None else times, 100 + np.nan_to_num(errors), labels, **options)


def test_weighted_regression_metrics_match_scikit_learn():
    rng, ids = np.random.default_rng(0), np.arange(2_000)
    labels, weights = rng.normal(50, 10, 2_000), rng.uniform(1, 5, 2_000)
    predictions = labels + rng.normal(0, [[1], [2]], (2, 2_000))
    a, b = (VersionRows.from_arrays(ids, ids, values, labels, weights=weights) for values in predictions)
    comparison = compare_versions(REGRESSION, a, b[::-1])
    functions = {"mae": "mean_absolute_error", "rmse": "root_mean_squared_error", "r2": "r2_score"}
    for name, function in functions.items():
        expected = [getattr(sklearn_metrics, function)(labels, row, sample_weight=weights) for row in predictions]
        actual = comparison.metrics[name]
        assert [actual.a, actual.b, actual.difference] == pytest.approx([*expected, expected[1] - expected[0]])
        assert actual.lower < actual.difference < actual.upper
    assert (comparison.verdict, comparison.metric, comparison.paired_count) == ("worse", "mae", 2_000)
    assert comparison.margin == pytest.approx(0.05 * comparison.metrics["mae"].a)


def test_jackknife_values_match_scikit_learn_without_each_block():
    rng, ids = np.random.default_rng(0), np.arange(960)
    labels = rng.integers(3, size=960)
    probabilities = rng.dirichlet([1, 1, 1], (2, 960)) / 1.3 + np.eye(3)[labels] * 0.3 / 1.3
    a, b = (VersionRows.from_arrays(ids, ids, p.argmax(axis=1), labels, probabilities=p) for p in probabilities)
    resampler = MetricResampler(create_array_context("classification", 3), (a, b), None)
    values = resampler.resample_metrics(match_requests(a, b).requests).jackknife_values[1]
    for block in (0, 13, 31):
        kept_labels, kept = labels[ids // 30 != block], probabilities[1, ids // 30 != block]
        assert values[block, 3] == pytest.approx(sklearn_metrics.f1_score(kept_labels, kept.argmax(1), average="macro"))
        expected_auc = sklearn_metrics.roc_auc_score(kept_labels, kept, multi_class="ovr")
        assert values[block, 4] == pytest.approx(expected_auc, abs=2e-4)


@pytest.mark.parametrize("metric", ["mae", "rmse", "accuracy", "f1", "roc_auc"])
def test_verdict_follows_the_direction_of_the_metric(metric):
    scenario, criterion = Scenario(metric), Criterion(metric=metric)
    a, b = scenario.generate_versions(4_000, error_ratio=1.8, seed=0)
    assert compare_versions(scenario.context, a, b, criterion).verdict == "worse"
    assert compare_versions(scenario.context, b, a, criterion).verdict == "better"
    assert compare_versions(scenario.context, a, b, replace(criterion, margin=2.0)).verdict == "no_worse"
    assert compare_versions(scenario.context, a[:150], b[:150], criterion).verdict == "unknown"


def test_metric_without_a_direction_is_refused():
    rows = build_rows(np.ones(10))
    with pytest.raises(ConfigError, match="must be one of mae, rmse, wape, r2, got 'bias'"):
        compare_versions(REGRESSION, rows, rows, Criterion(metric="bias"))


def test_versions_without_rows_or_labels_are_unknown():
    rows, unlabeled = build_rows(np.ones(300)), build_rows(np.full(300, np.nan))
    for context in (REGRESSION, BINARY):
        for a, b in ((unlabeled, unlabeled), (rows[:0], rows[:0]), (unlabeled, rows[:0])):
            comparison = compare_versions(context, a, b)
            assert (comparison.verdict, comparison.label_counts, comparison.margin) == ("unknown", [0, 0], None)


def test_identical_predictions_pass_only_once_a_rare_loss_would_have_shown():
    a, _ = Scenario("accuracy").generate_versions(2_000, 1.0, seed=0)
    verdicts = [compare_versions(BINARY, a[:count], a[:count], Criterion(metric="accuracy")) for count in (400, 2_000)]
    assert [comparison.verdict for comparison in verdicts] == ["unknown", "no_worse"]


def test_pairing_cancels_a_corrupt_label_that_both_versions_share():
    errors = np.random.default_rng(0).normal(0, [[2], [1]], (2, 20_000))
    errors[:, 7] += 1e6
    assert compare_versions(REGRESSION, *map(build_rows, errors)).verdict == "better"
    assert compare_versions(REGRESSION, *map(build_rows, errors[::-1])).verdict == "unknown"


def test_shadow_of_a_hard_segment_is_compared_on_that_segment():
    errors = np.random.default_rng(0).normal(0, np.where(np.arange(10_000) % 5, 1, 10))
    comparison = compare_versions(REGRESSION, build_rows(errors), build_rows(0.8 * errors)[::5])
    assert (comparison.verdict, comparison.label_counts, comparison.paired_count) == ("better", [2_000, 2_000], 2_000)


def test_partly_paired_traffic_counts_both_parts():
    errors, ids = np.random.default_rng(0).normal(size=9_000), np.arange(9_000)
    a, b = build_rows(errors)[ids % 3 != 1], build_rows(errors * np.where(ids % 3, 2, 1))[ids % 3 != 2]
    comparison = compare_versions(REGRESSION, a, b)
    assert (comparison.verdict, comparison.paired_count, comparison.label_counts) == ("worse", 3_000, [6_000, 6_000])
    assert comparison.metrics["mae"].b / comparison.metrics["mae"].a == pytest.approx(1.5, abs=0.06)


def test_rollout_during_a_rise_of_errors_is_not_blamed_on_the_new_version():
    rng, progress = np.random.default_rng(0), np.linspace(0, 1, 30_000)
    errors, is_b = rng.normal(0, 1 + 3 * progress), rng.random(30_000) < progress
    assert np.abs(errors[is_b]).mean() > 1.4 * np.abs(errors[~is_b]).mean()
    comparison = compare_versions(
        REGRESSION, build_rows(errors)[~is_b], build_rows(errors)[is_b], Criterion(margin=0.1)
    )
    assert comparison.verdict == "no_worse"
    assert comparison.metrics["mae"].lower < 0 < comparison.metrics["mae"].upper


@pytest.mark.parametrize("id_count", [10_000, 300])
def test_versions_of_different_periods_get_no_verdict(id_count):
    times = np.arange(10_000)
    rows = build_rows(np.random.default_rng(0).normal(0, np.where(times < 5_020, 2, 1)), times % id_count, times)
    comparison = compare_versions(REGRESSION, rows[:5_020], rows[5_020:])
    assert (comparison.verdict, comparison.metrics["mae"].lower) == ("unknown", None)
    assert "different times" in comparison.reason
    assert comparison.metrics["mae"].difference == pytest.approx(-0.8, abs=0.05)


@pytest.mark.parametrize("batch_size", [1, 200])
def test_split_traffic_with_coarse_timestamps_or_batches_is_compared(batch_size):
    ids = np.arange(20_000)
    is_b = ids // batch_size % 2 == 1
    rows = build_rows(np.random.default_rng(0).normal(0, 1 + is_b), times=ids // 5_000 if batch_size == 1 else ids)
    comparison = compare_versions(REGRESSION, rows[~is_b], rows[is_b])
    assert (comparison.verdict, comparison.label_counts) == ("worse", [10_000, 10_000])


def test_recurring_id_pairs_with_its_nearest_request():
    a = build_rows(np.zeros(4), np.array([1, 1, 1, 2]), np.array([0, 20, 500, 0]))
    b = build_rows(np.zeros(3), np.array([1, 1, 3]), np.array([19, 900, 0]))
    assert pair_rows(a, b).tolist() == [[1, 0]]
    assert pair_rows(a[2:], b[1:]).tolist() == [[0, 0]]  # Unique ids pair at any distance.


def build_rejecting_version(scale, rejection_rate, label_rate, seed):
    """Return rows with every second id, whose largest errors are flagged and get a label at `label_rate`."""
    rng = np.random.default_rng(seed)
    errors = rng.normal(0, scale, 20_000)
    is_flagged = np.abs(errors) > np.quantile(np.abs(errors), 1 - rejection_rate)
    errors[is_flagged & (rng.random(20_000) >= label_rate)] = np.nan
    return build_rows(errors, 2 * np.arange(20_000) + seed, is_flagged=is_flagged)


def test_rarely_labeled_rejections_are_weighted_by_their_label_rate():
    a, b = build_rejecting_version(1, 0.1, 0.1, seed=0), build_rejecting_version(1.3, 0.3, 0.1, seed=1)
    assert np.nanmean(np.abs(b.samples.prediction - b.samples.label)) < 0.75
    comparison = compare_versions(REGRESSION, a, b)
    assert comparison.verdict == "worse"
    assert [comparison.metrics["mae"].a, comparison.metrics["mae"].b] == pytest.approx([0.8, 1.04], abs=0.03)


def test_version_cannot_pass_by_rejecting_more_unlabeled_requests():
    a, b = build_rejecting_version(1, 0.1, 0, seed=0), build_rejecting_version(1.1, 0.3, 0, seed=1)
    comparison = compare_versions(REGRESSION, a, b)
    assert comparison.metrics["mae"].upper < 0
    assert comparison.verdict == "unknown"
    assert "rejected 10.0% and the second 30.0%" in comparison.reason
    comparison = compare_versions(REGRESSION, a, build_rejecting_version(0.8, 0.1, 0, seed=1))
    assert (comparison.verdict, len(comparison.notes)) == ("better", 1)


def test_version_cannot_pass_by_failing_on_requests():
    errors = np.random.default_rng(0).normal(size=3_000)
    a, b = build_rows(errors), build_rows(errors / 2)
    assert compare_versions(REGRESSION, a, b).verdict == "better"
    b.samples.prediction[::10] = np.nan
    comparison = compare_versions(REGRESSION, a, b)
    assert comparison.verdict == "unknown"
    assert "no valid prediction for 10.0%" in comparison.reason


def test_only_the_slice_that_differs_is_listed():
    rng, context = np.random.default_rng(0), create_array_context("regression")
    zones = rng.choice(["north", "south", "east"], 12_000, p=[0.6, 0.35, 0.05])
    features = {f"x{index}": Column(rng.normal(size=12_000)) for index in range(10)}
    matrix = context.schema.encode_features(features | {"zone": Column.from_values(zones.tolist())}, 12_000)
    errors = rng.normal(size=(2, 12_000))
    errors[1] *= np.where(zones == "east", 1.8, 1)
    comparison = compare_versions(context, *[replace(build_rows(row), features=matrix) for row in errors])
    assert [(entry.slice, entry.is_worse) for entry in comparison.slices] == [("zone = east", True)]
    assert comparison.tested_slice_count == 53
    assert comparison.slices[0].b == pytest.approx(np.abs(errors[1, zones == "east"]).mean())


def test_class_whose_recall_fell_is_listed():
    ids = np.arange(10_000)
    labels = np.where(ids % 25, ids % 2, 2)
    a, b = (VersionRows.from_arrays(ids, ids, row, labels) for row in (labels, np.where(ids % 50, labels, 0)))
    [entry] = compare_versions(create_array_context("classification", 3), a, b).slices
    assert (entry.slice, entry.metric, entry.a, entry.b, entry.is_worse) == ("class = 2", "recall", 1, 0.5, True)
