"""No value makes a guard raise an error or lose another event, and a number's type does not change the verdict."""

import itertools
import weakref
from decimal import Decimal
from fractions import Fraction
from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import sparse
from support import traffic

from trimtab.guard.local import LocalGuard
from trimtab.protocol.blocks import Labels, Predictions, decode_block, encode_block
from trimtab.protocol.policy import FeatureNaming

NAMES = ["load", "size", "idle"]
FEATURES = {"load": 0.25, "size": 101.0, "idle": -0.5}
GENERATORS = {"regression": traffic.make_regression_log, "classification": traffic.make_classification_log}
PREDICTIONS = {"regression": 100.5, "classification": "c0"}
KEYWORDS = ("probabilities", "uncertainty", "embedding", "attributions", "decision", "context")
BATCH_ROW_COUNT = 64


def raise_error(*_):
    raise RuntimeError("a special method failed")


def create_failing_object(method_name, base=object, *arguments):
    return type("Failing", (base,), {method_name: raise_error, "__repr__": lambda _: f"Failing({method_name})"})(
        *arguments
    )


def create_unusual_values():
    recursive_list, recursive_array = [], np.empty(1, object)
    recursive_list.append(recursive_list)
    recursive_array[0] = recursive_array
    method_names = [
        "__float__",
        "__str__",
        "__iter__",
        "__len__",
        "__bool__",
        "__getattr__",
        "__array__",
        "__call__",
        "__eq__",
        "__index__",
    ]
    return [
        *map(create_failing_object, method_names),
        *[create_failing_object(name, str, "north") for name in ("__str__", "__hash__", "strip", "encode")],
        *[create_failing_object(name, float, 0.5) for name in ("__mul__", "__lt__", "is_integer")],
        {create_failing_object("__str__"): 1.0},
        weakref.proxy(set()),  # Even `isinstance` raises an error for a dead proxy.
        *(recursive_list, recursive_array, itertools.count(), range(10**12), object(), int, Ellipsis),
        *(10**400, -(10**5_000), [10**400, 1], Fraction(10**400), Decimal("sNaN"), Decimal("1e999999")),
        *("\ud800", "x" * 1_000_000, b"a" + b"\0" * 300, dict.fromkeys(range(3_000), 1.0)),
        *(np.ma.masked, np.ma.array([1.0, 2.0], mask=[1, 0]), np.zeros((2, 0)), np.datetime64("NaT", "s")),
        *(np.float16(60_000), np.float32(3e38), np.longdouble("1e4000"), np.uint64(2**64 - 1)),
        *(pd.NA, pd.NaT, pd.Series([1.0, 2.0]), pd.DataFrame(), pd.DataFrame({"load": [1, 2], "size": [3, 4]})),
    ]


UNUSUAL_VALUES = create_unusual_values()
SCALARS = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.decimals(), st.fractions(), st.complex_numbers()),
    *(st.text(max_size=4), st.binary(max_size=4), st.datetimes(), st.timedeltas(), st.uuids()),
)
KEYS = st.sampled_from([*NAMES, "zone", "c0", "c1", 0, 1.5, None, b"load", (1, 2)])
# The unusual values are wrapped in a function, so that Hypothesis does not inspect them.
VALUE_FACTORIES = st.recursive(
    SCALARS.map(lambda value: lambda: value)
    | st.integers(0, len(UNUSUAL_VALUES) - 1).map(lambda index: lambda: UNUSUAL_VALUES[index]),
    lambda factories: (
        st.lists(factories, max_size=3).map(lambda items: lambda: [create() for create in items])
        | st.dictionaries(KEYS, factories, max_size=3).map(
            lambda items: lambda: {key: create() for key, create in items.items()}
        )
    ),
    max_leaves=5,
)


@cache
def fit_bundle(task_name):
    reference = traffic.make_reference(GENERATORS[task_name], 1_000).drop(columns="zone")
    return traffic.MonitorHarness.from_reference(reference, estimator="learned").monitor.get_policy()


def create_guard(task_name="regression"):
    guard = LocalGuard("m", FeatureNaming(1), classes=["c0", "c1", "c2"])
    guard.set_policy(fit_bundle(task_name))
    return guard


def drain_tables(guard):
    """Return the predictions and the labels, as a worker would decode them."""
    blocks = [decode_block(message) for block in guard.drain_blocks() for message in encode_block(block)]
    predictions = Predictions.concat([block.predictions for block in blocks if block.predictions])
    labels = [block.labels for block in blocks if block.labels]
    return predictions, Labels.concat(labels) if labels else None, sum(block.count_events() for block in blocks)


def pass_value_everywhere(task_name, value):
    """Pass `value` as each argument of each method, between valid events that must all be reported."""
    guard, prediction = create_guard(task_name), PREDICTIONS[task_name]
    requests = [
        {"request_id": value},
        {"features": value},
        {"features": FEATURES | {"load": value}},
        {"features": [value, 100.0, 0.0]},
        {"prediction": value},
        *[{keyword: value} for keyword in KEYWORDS],
        {"probabilities": {"c0": value, "c1": 0.5}},
    ]
    expected_verdict = guard.check("first", FEATURES, prediction)
    guard.label("first", 1.0)
    for arguments in requests:
        guard.check(**{"request_id": "r", "features": FEATURES, "prediction": prediction} | arguments)
    guard.failure(value, value, value)
    for request_id in (value, "r"):
        guard.label(request_id, value)
        guard.fallback(request_id, answer=value, cost=value)
        guard.note(request_id, value)
    guard.label("last", 2.0)
    # One batch for each argument that the vectorized path accepts. Only its first row has `value`.
    valid_row = {"request_ids": "last", "features": FEATURES, "predictions": prediction, "uncertainty": None}
    overrides = [*zip(valid_row, itertools.repeat(value)), ("features", FEATURES | {"load": value})]
    for name, entry in overrides:
        columns = {key: [valid_entry] * BATCH_ROW_COUNT for key, valid_entry in valid_row.items()}
        columns[name][0] = entry
        columns["request_ids"][0] = entry if name == "request_ids" else "r"
        verdicts = guard.check_many(**columns)
        assert len(verdicts) == BATCH_ROW_COUNT
        assert verdicts[-1].uncertainty == pytest.approx(expected_verdict.uncertainty)

    predictions, labels, event_count = drain_tables(guard)
    is_valid = np.isin(predictions.ids, [b"first", b"last"])
    assert is_valid.sum() == 1 + len(overrides) * (BATCH_ROW_COUNT - 1)
    assert {name: set(predictions.features[name].numbers[is_valid]) for name in NAMES} == {
        name: {number} for name, number in FEATURES.items()
    }
    assert labels.label.numbers[np.isin(labels.ids, [b"first", b"last"])].tolist() == [1.0, 2.0]
    assert event_count + guard.stats().dropped == 10 + len(requests) + len(overrides) * BATCH_ROW_COUNT


@pytest.mark.parametrize("task_name", GENERATORS)
@given(VALUE_FACTORIES)
@example(lambda: Decimal("0.5"))
def test_an_arbitrary_value_raises_no_error_and_loses_no_other_event(task_name, create_value):
    pass_value_everywhere(task_name, create_value())


@pytest.mark.parametrize("value_index", range(len(UNUSUAL_VALUES)))
def test_an_unusual_value_raises_no_error_and_loses_no_other_event(value_index):
    pass_value_everywhere([*GENERATORS][value_index % 2], UNUSUAL_VALUES[value_index])


def test_an_invalid_timestamp_drops_only_its_event():
    timestamps = iter([1.0, "noon", 3.0, 4.0])
    guard = LocalGuard("m", FeatureNaming(1), clock=timestamps.__next__)
    for request_id in range(4):
        guard.check(request_id, FEATURES, 1.0)
    assert (drain_tables(guard)[0].ids.tolist(), guard.stats().dropped) == ([b"0", b"2", b"3"], 1)


@pytest.mark.parametrize(
    "convert",
    [
        Decimal,
        Fraction,
        np.float16,
        np.float32,
        np.longdouble,
        np.array,
        pd.Series,
        lambda number: np.array([[number]]),
    ],
)
@pytest.mark.parametrize("task_name", GENERATORS)
def test_the_type_of_a_number_does_not_change_the_verdict(task_name, convert):
    def check_request(convert):
        guard, prediction = create_guard(task_name), PREDICTIONS[task_name]
        verdict = guard.check(
            convert(17.0),
            {name: convert(number) for name, number in FEATURES.items()},
            prediction if isinstance(prediction, str) else convert(prediction),
            probabilities={"c0": convert(0.5), "c1": convert(0.375), "c2": convert(0.125)},
            uncertainty=convert(0.75),
        )
        table = drain_tables(guard)[0]
        columns = [table.prediction.to_classes(), table.uncertainty.to_classes()]
        columns += [column.to_classes() for column in (table.features | table.probabilities).values()]
        return verdict, table.ids.tolist(), [column.categories for column in columns]

    assert check_request(convert) == check_request(float)


VALUES = [*FEATURES.values()]


@pytest.mark.parametrize(
    "features",
    [
        pd.DataFrame([FEATURES], index=[7]),
        pd.Series(FEATURES).to_frame(),
        pd.DataFrame([FEATURES]).to_records(index=False),
        pd.DataFrame([FEATURES]).to_records(index=False)[0],
        np.array([VALUES], np.float32),
        np.array([VALUES]).T,
        sparse.csr_array([VALUES]),
        [VALUES],
        [[number] for number in VALUES],
        [FEATURES],
    ],
)
@pytest.mark.parametrize("prediction", [[100.5], [[100.5]], pd.DataFrame({"eta": [100.5]})])
def test_a_table_of_one_row_or_a_column_vector_has_the_verdict_of_plain_floats(features, prediction):
    guard = create_guard()
    assert guard.check(1, features, prediction) == create_guard().check(1, FEATURES, 100.5)
    table = drain_tables(guard)[0]
    assert {name: column.numbers.item() for name, column in table.features.items()} == FEATURES
    assert table.prediction.numbers.tolist() == [100.5]


def test_a_table_of_several_rows_is_unscorable():
    assert create_guard().check(1, pd.DataFrame([FEATURES] * 2), 100.5).reason == "unscorable"


@pytest.mark.parametrize("row_count", [3, BATCH_ROW_COUNT])
@pytest.mark.parametrize("to_column", [pd.Series.to_frame, lambda series: series.to_numpy()[:, None]])
@pytest.mark.parametrize("task_name", GENERATORS)
def test_check_many_accepts_column_vectors_and_tables(task_name, to_column, row_count):
    frame = GENERATORS[task_name](row_count)
    probabilities = frame.filter(like="p_") if task_name == "classification" else None
    expected_verdicts = create_guard(task_name).check_many(
        frame.id.tolist(),
        frame[NAMES].to_dict("records"),
        frame.prediction.tolist(),
        uncertainty=frame.load.tolist(),
        **{} if probabilities is None else {"probabilities": probabilities.to_numpy().tolist()},
    )
    for features in (frame[NAMES].map(Decimal), frame[NAMES].to_records(index=False), frame[NAMES].to_dict("list")):
        guard = create_guard(task_name)
        keywords = {"uncertainty": to_column(frame.load), "probabilities": probabilities}
        verdicts = guard.check_many(to_column(frame.id), features, to_column(frame.prediction), **keywords)
        assert verdicts == expected_verdicts
        assert np.strings.decode(drain_tables(guard)[0].ids).tolist() == frame.id.tolist()


def test_a_huge_integer_in_an_embedding_is_clipped():
    guard = create_guard()
    assert guard.check(1, FEATURES, 100.5, embedding=[10**400, 1]).accepted
    assert drain_tables(guard)[0].features["embedding[0]"].numbers.tolist() == [1e30]


def test_the_error_of_a_decision_function_is_logged_without_its_message(caplog):
    assert create_guard().check(1, FEATURES, 100.5, decision=raise_error).accepted
    assert "raised RuntimeError" in caplog.text
    assert "special method" not in caplog.text
