"""A guard's one-row verdicts equal a worker's block verdicts, for every estimator and any input."""

from functools import cache

import msgspec
import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from msgspec.structs import replace
from support import traffic
from support.rare_classes import make_rare_class_log

from trimtab.estimators.tasks import TASKS
from trimtab.estimators.weekly_profile import HOURS_PER_WEEK, Adjustment, WeeklyProfile
from trimtab.guard.local import LocalGuard
from trimtab.protocol.events import build_predictions
from trimtab.protocol.policy import FeatureNaming, PolicyBundle
from trimtab.protocol.verdict import REASON_CODES
from trimtab.scoring.block_evaluator import build_requests, compute_verdicts
from trimtab.scoring.compiled_policy import compile_policy
from trimtab.scoring.rejection import RejectionCounters
from trimtab.scoring.row_evaluator import SharedCounters

LOG_GENERATORS = {"regression": traffic.make_regression_log, "classification": traffic.make_classification_log}
ESTIMATOR_NAMES = ("auto", "learned", "weighted", "reported", "euclidean", "mahalanobis")
TASKS_AND_SETTINGS = [
    *[(task_name, f"estimator={estimator_name}") for task_name in TASKS for estimator_name in ESTIMATOR_NAMES],
    *[(task_name, "segments=zone") for task_name in TASKS],
    ("regression", "max_width=12"),
    ("regression", "max_relative_width=0.1"),
    ("regression", "audit=0.3"),
    ("regression", "quantiles=[0.02,0.5,0.95]"),
    ("classification", "adapt=false"),
    ("classification", "max_class_rejection=0.1"),
    ("classification", "coverage=0.5"),
    ("regression", "observe=true"),
]
EDGE_CASE_VALUES = st.one_of(
    st.floats(),
    st.floats(-3, 130),
    st.integers(),
    st.none(),
    st.booleans(),
    st.text(max_size=3),
    st.just(10**400),
    st.sampled_from(["north", " south ", "1.5", "NaN", "TRUE", [1], {}, b"2", np.float32(0.5), np.array([0.5])]),
)
ROW_OVERRIDES = st.dictionaries(
    st.sampled_from(["load", "size", "idle", "zone", "prediction", "p_c0", "uncertainty"]), EDGE_CASE_VALUES
)
WIDE_ROW_OVERRIDES = st.dictionaries(
    st.sampled_from([f"x{index}" for index in range(0, 100, 7)]), EDGE_CASE_VALUES, max_size=2
)


def generate_log(task_name, row_count, first_index=0):
    """The log has either class probabilities or a reported uncertainty."""
    frame = LOG_GENERATORS[task_name](row_count, first_index=first_index)
    return frame if TASKS[task_name].has_classes else frame.assign(uncertainty=frame.load)


@cache
def fit_bundle(task_name, setting):
    """Fit a policy with one setting, given as "name=value", and pass it through JSON as a guard receives it."""
    name, text = setting.split("=")
    value = text if name in ("estimator", "segments") else msgspec.json.decode(text)
    harness = traffic.MonitorHarness.from_reference(generate_log(task_name, 2_000, first_index=10**6), **{name: value})
    return msgspec.json.decode(msgspec.json.encode(harness.monitor.get_policy()), type=PolicyBundle)


@cache
def fit_wide_bundle():
    """Return a policy for 100 additional features, and three rows that have them."""
    extra_features = pd.DataFrame(np.random.default_rng(0).normal(size=(1_000, 100))).add_prefix("x")
    frame = generate_log("regression", 1_000).join(extra_features)
    return traffic.MonitorHarness.from_reference(frame).monitor.get_policy(), frame[:3].to_dict("records")


def get_row_arguments(row):
    """Return the arguments of a RowEvaluator for one row of a log."""
    probabilities = {key.removeprefix("p_"): value for key, value in row.items() if key.startswith("p_")}
    return row["id"], traffic.extract_features(row), row["prediction"], probabilities or None, row.get("uncertainty")


def assert_evaluators_agree(bundle, rows):
    arguments_by_row = [get_row_arguments(row) for row in rows]
    ids, *columns = zip(*arguments_by_row, strict=True)
    predictions = build_predictions(ids, np.array([row["timestamp"] for row in rows]), *columns)
    classes = bundle.policy.classes
    if classes and set(predictions.prediction.to_classes().categories) - set(classes):
        return  # A worker would add the new class to the policy first.
    requests = build_requests(predictions, classes)
    estimates = requests.estimate_errors(bundle.estimator)
    expected = compute_verdicts(bundle, requests, estimates, RejectionCounters(), first_sequence_number=1)
    evaluate_row = compile_policy(bundle, SharedCounters()).evaluate_row
    for index, arguments in enumerate(arguments_by_row):
        verdict = evaluate_row(*arguments, rows[index]["timestamp"])
        assert REASON_CODES[verdict.reason] == expected.reason[index]
        if verdict.uncertainty is None:
            continue
        numbers = np.array([verdict.uncertainty, verdict.lower, verdict.upper], float)
        expected_numbers = [expected.uncertainty[index], expected.lower[index], expected.upper[index]]
        assert numbers == pytest.approx(expected_numbers, rel=1e-7, nan_ok=True)
        assert set(verdict.classes or ()) == {classes[column] for column in np.flatnonzero(expected.class_set[index])}
        expected_quantiles = {level: column.numbers[index] for level, column in expected.quantiles.items()}
        assert dict(verdict.quantiles) == pytest.approx(expected_quantiles, rel=1e-7)
        assert list(verdict.quantiles.values()) == sorted(verdict.quantiles.values())
        assert np.isfinite(verdict.uncertainty)
        assert verdict.lower is None or -np.inf < verdict.lower <= verdict.upper < np.inf


@pytest.mark.parametrize(("task_name", "setting"), TASKS_AND_SETTINGS)
def test_evaluators_agree_while_the_threshold_level_and_token_bucket_change(task_name, setting):
    frame = generate_log(task_name, 900)
    frame.loc[300:500, "load"] = frame.load**0.1
    frame.loc[700:800, "idle"] += 15
    assert_evaluators_agree(fit_bundle(task_name, setting), frame.to_dict("records"))


@pytest.mark.parametrize("settings", [{}, {"segments": "zone", "audit": 0.2}, {"max_risk": 0.025}], ids=str)
def test_evaluators_agree_while_the_bucket_of_a_rare_class_changes(settings):
    harness = traffic.MonitorHarness.from_reference(traffic.make_reference(make_rare_class_log), **settings)
    bundle, frame = harness.monitor.get_policy(), make_rare_class_log(3_000)
    assert any(bundle.policy.get_class_limits())
    # Sorted by score, so that the bucket both fills and empties.
    assert_evaluators_agree(bundle, frame.sort_values("p_fraud").to_dict("records"))


@pytest.mark.parametrize(
    ("task_name", "setting"),
    [("regression", "quantiles=[0.02,0.5,0.95]"), ("regression", "max_width=12"), ("classification", "segments=zone")],
)
def test_evaluators_agree_at_every_hour_of_a_weekly_profile(task_name, setting):
    values = np.random.default_rng(0).uniform([0.2, -1, 0.2], [5, 1, 5], (HOURS_PER_WEEK, 3))
    profile, bundle = WeeklyProfile([Adjustment(*row) for row in values.tolist()]), fit_bundle(task_name, setting)
    bundle = replace(bundle, estimator=replace(bundle.estimator, weekly_profile=profile))
    frame = generate_log(task_name, 400).assign(timestamp=np.arange(-10, 390) * 1_800.0)
    frame.loc[:2, "timestamp"] = [np.nan, np.inf, 1e300]
    assert_evaluators_agree(
        msgspec.json.decode(msgspec.json.encode(bundle), type=PolicyBundle), frame.to_dict("records")
    )


def test_evaluators_agree_on_intervals_that_exclude_the_prediction():
    reference = traffic.make_regression_log(500, first_index=10**6)
    harness = traffic.MonitorHarness.from_reference(reference.assign(label=reference.label + 30), max_width=20.0)
    assert_evaluators_agree(harness.monitor.get_policy(), traffic.make_regression_log(50).to_dict("records"))


@pytest.mark.parametrize(("task_name", "setting"), TASKS_AND_SETTINGS)
@given(st.lists(ROW_OVERRIDES, min_size=1, max_size=4))
def test_evaluators_agree_on_edge_case_values(task_name, setting, overrides_by_row):
    rows = generate_log(task_name, len(overrides_by_row)).to_dict("records")
    modified_rows = [
        {key: overrides.get(key, value) for key, value in row.items()}
        for row, overrides in zip(rows, overrides_by_row, strict=True)
    ]
    assert_evaluators_agree(fit_bundle(task_name, setting), modified_rows)


@given(WIDE_ROW_OVERRIDES, st.booleans())
@example({"x0": 1e300, "x7": 1e300}, False)  # Both are clipped, and cancel on some axes of the projection.
def test_evaluators_agree_on_projected_features(overrides, omits_features):
    bundle, (first_row, *other_rows) = fit_wide_bundle()
    assert bundle.estimator.inputs.projected_features
    if omits_features:
        modified_row = {key: value for key, value in first_row.items() if key not in overrides}
    else:
        modified_row = first_row | overrides
    assert_evaluators_agree(bundle, [modified_row, *other_rows])


def summarize_output(verdicts, telemetry):
    """Return a guard's verdicts and telemetry as values to compare exactly, and arrays to compare approximately."""
    exact_values = [
        [(verdict.accepted, verdict.reason, verdict.classes, verdict.policy_version) for verdict in verdicts],
        [list(verdict.quantiles) for verdict in verdicts],
        telemetry.ids.tolist(),
        telemetry.served.reason.tolist(),
        telemetry.served.classes.categories,
        telemetry.version.categories,
        list(telemetry.probabilities),
        [column.map_categories(hash, 0).tolist() for column in telemetry.features.values()],
    ]
    verdict_arrays = np.array([(verdict.uncertainty, verdict.lower, verdict.upper) for verdict in verdicts], float).T
    feature_arrays = [column.numbers for column in telemetry.features.values()]
    return exact_values, [*verdict_arrays, telemetry.served.lower, *feature_arrays]


@pytest.mark.parametrize(("task_name", "setting"), TASKS_AND_SETTINGS)
def test_batch_has_the_same_verdicts_and_telemetry_as_single_rows(task_name, setting):
    row_count = 700
    frame = generate_log(task_name, row_count).astype({"idle": object, "prediction": object})
    frame.loc[300:500, "load"] = frame.load**0.1
    frame.loc[[3, 4, 5], "idle"] = [None, "x", True]
    frame.loc[7, "prediction"] = None
    frame.loc[8, "zone"] = "moon"
    features = frame[["load", "size", "idle", "zone"]]
    if TASKS[task_name].has_classes:
        columns = {"probabilities": frame.filter(like="p_").to_numpy()}
    else:
        columns = {"uncertainty": frame.uncertainty}

    def check_in_batches(feature_rows, batch_size):
        naming = FeatureNaming(1, list(features))
        guard = LocalGuard("m", naming, classes=["c0", "c1", "c2"], version=7, clock=lambda: 5.0)
        guard.set_policy(fit_bundle(task_name, setting))
        verdicts = []
        for start in range(0, row_count, batch_size):
            batch = slice(start, start + batch_size)
            batch_columns = {name: column[batch] for name, column in columns.items()}
            verdicts += guard.check_many(frame.id[batch], feature_rows[batch], frame.prediction[batch], **batch_columns)
        # Only the one-row path queues single events, so this shows which path ran.
        assert len(guard._telemetry.checks) == (row_count if batch_size == 1 else 0)
        assert (verdicts[7].uncertainty, verdicts[7].lower) == (None, None)
        (block,) = guard.drain_blocks()
        return summarize_output(verdicts, block.predictions)

    expected_values, expected_arrays = check_in_batches(features, 1)
    for feature_rows, batch_size in ((features, 350), (features.to_numpy(), 700), (features.to_dict("records"), 100)):
        exact_values, arrays = check_in_batches(feature_rows, batch_size)
        assert exact_values == expected_values
        np.testing.assert_allclose(arrays, expected_arrays, rtol=1e-7)
