"""A wide model's guard packs its features. That changes neither its verdicts nor its telemetry."""

from decimal import Decimal
from functools import cache

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace
from support import traffic

from trimtab.estimators.packed_features import PackedFeatures
from trimtab.guard.local import LocalGuard
from trimtab.protocol.blocks import decode_block, encode_block
from trimtab.protocol.naming import hash_feature_names
from trimtab.protocol.policy import FeatureNaming
from trimtab.protocol.sparse_features import expand_features

ROW_COUNT = 40


@cache
def fit_wide_bundle():
    """Return a policy whose segments are the values of a numeric feature, and rows with 140 additional features."""
    extra_features = pd.DataFrame(np.random.default_rng(0).normal(size=(600, 140))).add_prefix("x")
    frame = traffic.make_regression_log(600).join(extra_features).assign(lane=[1, 2] * 300)
    bundle = traffic.MonitorHarness.from_reference(frame, estimator="learned").monitor.get_policy()
    segments = {"2": replace(bundle.policy.rule, lower_margin=5.0)}
    bundle = replace(bundle, policy=replace(bundle.policy, segment_feature="lane", segments=segments))
    return bundle, [traffic.extract_features(row) for row in frame[:ROW_COUNT].to_dict("records")]


def create_guard(is_packing=True, naming=None):
    guard, (bundle, _) = LocalGuard("m", FeatureNaming(1), clock=lambda: 5.0), fit_wide_bundle()
    guard.set_policy(replace(bundle, naming=naming or bundle.naming))
    if not is_packing:
        guard._policy = replace(guard._policy, copy_features=dict.copy)
    return guard


def check_rows(guard, rows):
    """Return the verdicts, the number of packed rows, and the block as a worker would decode it."""
    verdicts = []
    for index, row in enumerate(rows):
        verdicts.append(guard.check(index, features := dict(row), 100.0))
        features.update(dict.fromkeys(features, -1.0))  # The caller reuses its dict.
    packed_count = sum(isinstance(event[2], PackedFeatures) for event in guard._telemetry.checks)
    ((message,),) = map(encode_block, guard.drain_blocks())
    return verdicts, packed_count, decode_block(message).predictions


def summarize_features(predictions):
    return {
        name: (column.numbers.tobytes(), column.map_categories(hash, 0).tolist())
        for name, column in expand_features(predictions).features.items()
    }


def assert_packing_changes_nothing(rows, expected_packed_count):
    verdicts, packed_count, predictions = check_rows(create_guard(), rows)
    expected_verdicts, _, expected_predictions = check_rows(create_guard(is_packing=False), rows)
    assert packed_count == expected_packed_count
    for verdict, expected_verdict in zip(verdicts, expected_verdicts, strict=True):
        assert verdict.to_dict() | {"quantiles": 0} == pytest.approx(expected_verdict.to_dict() | {"quantiles": 0})
    assert summarize_features(predictions) == summarize_features(expected_predictions)
    return predictions, expected_predictions


def test_packed_features_keep_their_order_and_values():
    rows = [dict(reversed(row.items())) for row in fit_wide_bundle()[1]]
    predictions, _ = assert_packing_changes_nothing(rows, ROW_COUNT)
    assert list(predictions.features) == list(rows[0])
    assert predictions.features["x7"].numbers.tolist() == [row["x7"] for row in rows]


@pytest.mark.parametrize(
    ("value", "is_packed"),
    [
        *[(value, True) for value in (0, 1.0, np.float32(0.3), 40.0, np.nan, -np.inf, 1e300, 2**70)],
        *[(value, False) for value in (True, np.False_, None, "0.5", "007", "high", [0.5], 10**400, Decimal(1))],
    ],
    ids=lambda value: repr(value)[:20],
)
def test_an_unusual_value_has_the_result_of_a_dict(value, is_packed):
    bundle, rows = fit_wide_bundle()
    inputs = bundle.estimator.inputs
    overrides = {3: inputs.numeric_features[0], 9: inputs.projected_features.names[0]}
    rows = [row | {overrides[index]: value} if index in overrides else row for index, row in enumerate(rows)]
    assert_packing_changes_nothing(rows, ROW_COUNT if is_packed else ROW_COUNT - len(overrides))


def test_rows_may_differ_in_their_keys():
    rows = [*fit_wide_bundle()[1]]
    rows[0] = {np.str_(key): value for key, value in rows[0].items() if key != "zone"}
    rows[2] = rows[2] | {"rare": "a"}
    rows[3] = rows[3] | {"other": 2.5}  # It has as many keys as the row before.
    rows[4] = rows[4] | {"zone": "moon"}
    rows[5] = rows[5] | {17: 1.5}
    rows[6] = {key: value for key, value in rows[6].items() if key != "x3"}
    predictions, _ = assert_packing_changes_nothing(rows, ROW_COUNT - 2)
    assert predictions.sparse_features.count_values() == {"rare": 1, "other": 1}


def test_an_excluded_feature_is_not_sent_although_the_policy_reads_it():
    guard = create_guard(naming=FeatureNaming(1, excluded=hash_feature_names(["x7", "zone"])))
    _, packed_count, predictions = check_rows(guard, rows := fit_wide_bundle()[1])
    assert (packed_count, set(rows[0]) - set(predictions.features)) == (ROW_COUNT, {"x7", "zone"})


def test_a_block_holds_rows_from_before_and_after_a_new_estimator():
    guard, (bundle, rows) = LocalGuard("m", FeatureNaming(1)), fit_wide_bundle()
    for index, row in enumerate(rows[:9]):
        if index in (3, 6):
            guard.set_policy(replace(bundle, estimator=replace(bundle.estimator)))
        guard.check(index, row, 100.0)
    (block,) = guard.drain_blocks()
    assert block.predictions.features["x7"].numbers.tolist() == [row["x7"] for row in rows[:9]]
