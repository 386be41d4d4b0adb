"""The retraining benchmark must not favor a policy: no label is used early, and each row has its serving version."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

from benchmarks.retraining import interpolate_retrain_count, measure_policy
from benchmarks.retraining_policies import RetrainableLog, retrain_by_calendar, retrain_on_triggers

REFERENCE_ROW_COUNT, LIVE_ROW_COUNT, LABEL_DELAY_SECONDS = 400, 2_410, 100


def write_log(directory, labels):
    """Write a log of one request a second, with an uninformative feature and the prediction 0."""
    times = pd.to_datetime(np.arange(len(labels)) + 1_780_000_000, unit="s", utc=True)
    rows = pd.DataFrame({"id": range(len(labels)), "timestamp": times, "size": 1.0, "prediction": 0.0, "label": labels})
    live = rows[REFERENCE_ROW_COUNT:]
    tables = {
        "reference": rows[:REFERENCE_ROW_COUNT],
        "predictions": live.drop(columns="label"),
        "labels": live[["id", "label"]].assign(timestamp=live.timestamp + pd.Timedelta(seconds=LABEL_DELAY_SECONDS)),
    }
    for stem, table in tables.items():
        table.to_csv(directory / f"{stem}.csv.gz", index=False)


def test_each_version_is_fitted_to_the_labels_known_at_its_release(tmp_path):
    labels = np.arange(REFERENCE_ROW_COUNT + LIVE_ROW_COUNT, dtype=float)
    write_log(tmp_path, labels)
    retrain_by_calendar(log := RetrainableLog(tmp_path), retrain_count=2)
    assert log.retrain_indices == [1_250, 2_050]
    expected = np.zeros(len(labels))
    for index in log.retrain_indices:
        expected[index:] = labels[: index - LABEL_DELAY_SECONDS].mean()
    assert log.predictions == pytest.approx(expected)
    expected_ratio = (labels - expected)[REFERENCE_ROW_COUNT:].sum() / labels[REFERENCE_ROW_COUNT:].sum()
    assert measure_policy(tmp_path, partial(retrain_by_calendar, retrain_count=2)) == pytest.approx((2, expected_ratio))


def test_first_trigger_follows_the_labels_of_a_shift(tmp_path):
    labels, shift_index = np.random.default_rng(0).normal(size=REFERENCE_ROW_COUNT + LIVE_ROW_COUNT), 1_600
    labels[shift_index:] += 10
    write_log(tmp_path, labels)
    retrain_on_triggers(log := RetrainableLog(tmp_path))
    assert log.retrain_indices[0] > shift_index + LABEL_DELAY_SECONDS


@pytest.mark.parametrize(("error", "expected_count"), [(1.1, 0), (0.9, 1), (0.7, 6), (0.5, None)])
def test_calendar_retrain_count_is_interpolated(error, expected_count):
    curve = [(0, 1.0), (2, 0.8), (4, 0.8), (8, 0.6)]
    assert interpolate_retrain_count(curve, error) == pytest.approx(expected_count)
