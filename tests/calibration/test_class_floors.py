"""Class-conditional conformal sets, and the retained rows of rare classes."""

import numpy as np
import pytest
from msgspec.structs import replace
from support.rare_classes import make_rare_class_log
from support.traffic import MonitorHarness, compute_coverage, make_classification_log, make_reference

from trimtab.calibration.class_floors import LabelScores, compute_class_floors
from trimtab.calibration.class_history import MAX_RETAINED_ROW_COUNT, MIN_ROWS_PER_CLASS, retain_rare_rows
from trimtab.calibration.context import ModelContext
from trimtab.calibration.quantiles import compute_conformal_quantile, compute_group_conformal_quantiles
from trimtab.calibration.rolling_set import RollingSet, create_empty_set
from trimtab.settings import Settings
from trimtab.streams.rows import Rows
from trimtab.streams.schema import Schema


@pytest.mark.parametrize("seed", range(5))
def test_group_quantiles_equal_the_quantile_of_each_group(seed):
    rng = np.random.default_rng(seed)
    groups, scores, weights = rng.choice([0, 1, 3], 200, p=[0.9, 0.03, 0.07]), rng.random(200), 0.1 + rng.random(200)
    levels = rng.uniform(0, 1.1, 5)
    expected = [
        compute_conformal_quantile(scores[groups == group], weights[groups == group], level)
        if group in groups
        else np.nan
        for group, level in enumerate(levels)
    ]
    np.testing.assert_array_equal(compute_group_conformal_quantiles(groups, scores, weights, levels), expected)


def test_floor_shrinks_toward_the_prior_only_for_a_class_with_few_labels():
    context = ModelContext("m", Settings(), "classification", Schema(), None)
    max_floors = np.concatenate([np.arange(1, 100) / 100, np.full(5, 0.1)])
    scores = LabelScores(np.repeat([0, 1], [99, 5]), max_floors, np.ones(104))
    floors = compute_class_floors(context, scores, np.full(3, 0.9), np.full(3, 0.5))
    # The 10th smallest of 99 scores; 5 of the 20 labels that a class needs; no labels.
    assert floors == pytest.approx([0.1, 0.25 * 0.1 + 0.75 * 0.5, 0.5])


def stream_labels(labels, capacity):
    """Return the retained rows and the rolling set after all `labels`. Each row's `time` is its index."""
    rows = replace(Rows.create_empty(len(labels)), label=labels.astype(float), time=np.arange(len(labels)))
    retained, current = create_empty_set(), create_empty_set()
    for start in range(0, len(rows), 250):
        newer = RollingSet.from_unscored(rows[start : start + 250])
        evicted, current = current.get_evicted_rows(newer, capacity), current.append_rows(newer, capacity)
        retained = retain_rare_rows(retained, evicted, current, by_label=True)
    return retained, current


def test_rare_class_keeps_its_latest_rows_and_a_common_class_keeps_none():
    labels = np.random.default_rng(0).random(20_000) < 0.01
    retained, current = stream_labels(labels, capacity=1_000)
    kept_indices = [*retained.rows.time, *current.rows.time[current.rows.label == 1]]
    assert kept_indices == np.flatnonzero(labels)[-MIN_ROWS_PER_CLASS:].tolist()


def test_retained_rows_are_bounded_with_a_thousand_classes():
    retained, _ = stream_labels(np.random.default_rng(0).integers(1_000, size=10_000), capacity=1_000)
    assert len(retained) == MAX_RETAINED_ROW_COUNT


@pytest.mark.parametrize("settings", [{}, {"segments": "zone"}, {"estimator": "euclidean"}], ids=str)
def test_rare_class_is_covered_with_small_sets(settings):
    harness = MonitorHarness.from_reference(make_reference(make_rare_class_log, 6_000), **settings)
    served = harness.run_traffic(make_rare_class_log(6_000))
    assert compute_coverage(served[served.label == "fraud"]) == pytest.approx(0.9, abs=0.06)
    assert compute_coverage(served[served.label == "ok"]) > 0.9
    assert served.classes.map(len).min() == 1
    assert served.classes.map(len).mean() < 1.35
    assert all("ok" in class_set for class_set in served.classes[served.p_ok > 0.95])


def test_each_class_is_covered_when_the_model_underestimates_one():
    def make_biased_log(row_count, first_index=0):
        frame = make_classification_log(row_count, first_index=first_index)
        probabilities = frame.filter(like="p_") * [0.1, 1, 1]
        frame[probabilities.columns] = probabilities.div(probabilities.sum(axis=1), axis=0)
        return frame.assign(prediction=probabilities.idxmax(axis=1).str.removeprefix("p_"))

    served = MonitorHarness.from_reference(make_reference(make_biased_log)).run_traffic(make_biased_log(4_000))
    for _, class_rows in served.groupby("label"):
        assert compute_coverage(class_rows) == pytest.approx(0.9, abs=0.025)
