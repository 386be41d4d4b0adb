import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.decoding import RECORD_TIMESTAMP, build_records, decode_records, json_values

from trimtab.monitor import Monitor
from trimtab.settings import Settings
from trimtab.streams.decoding.mapping import MAPPING_FIELDS


def decode_predictions(*events):
    return decode_records(build_records(*events)).predictions


@pytest.mark.parametrize(
    "timestamp",
    [
        RECORD_TIMESTAMP,
        float(RECORD_TIMESTAMP),
        RECORD_TIMESTAMP * 1_000,
        RECORD_TIMESTAMP * 10**6,
        RECORD_TIMESTAMP * 10**9,
        str(RECORD_TIMESTAMP),
        None,
        "2026-03-02T00:00:00Z",
        "2026-03-02 00:00:00",
        "2026-03-02T01:00:00.000000000+01:00",
        "2026-03-02",
    ],
)
def test_every_timestamp_format_gives_the_same_instant(timestamp):
    assert decode_predictions({"id": 1, "timestamp": timestamp, "prediction": 1}).time.tolist() == [RECORD_TIMESTAMP]


def test_numeric_strings_are_numbers_and_unquoted_nan_is_missing():
    table = decode_predictions(
        {"id": 1, "prediction": "2.5", "features": {"a": "1e3", "b": float("nan")}},
        {"id": 2, "prediction": 3, "features": {"b": 4, "a": float("inf"), "c": "x"}},
    )
    assert table.prediction.numbers.tolist() == [2.5, 3]
    np.testing.assert_equal([table.features[name].numbers for name in "ab"], [[1_000, np.nan], [np.nan, 4]])
    assert table.features["c"].codes.tolist() == [-1, 0]


def test_positional_features_and_probabilities_get_the_configured_names():
    model_table = {"predictions": {"topic": "t"}, "classes": ["no", "yes"], "exclude_features": ["secret"]}
    event = {"id": 1, "prediction": "no", "features": [5, 6], "probabilities": [0.8, 0.2]}
    table = decode_records(build_records(event), model_table, feature_order=["a", "secret"]).predictions
    assert (list(table.features), table.probabilities["yes"].numbers.tolist()) == (["a"], [0.2])


@pytest.mark.parametrize(
    ("value", "expected_cause"),
    [
        (b"{", "not JSON"),
        (b"", "not JSON"),
        (b"[]", "no prediction"),
        ({"prediction": 1}, "no id"),
        ({"id": {}, "prediction": 1}, "id at id: Expected"),
        ({"id": 1, "prediction": [3, 4]}, "not probabilities"),
        ({"id": 1}, "prediction"),
        ({"id": 1, "prediction": 1, "features": "x"}, "features"),
        ({"id": "é" * 200, "prediction": 1}, "longer"),
        ({"id": 1, "prediction": 1, "timestamp": "noon"}, "timestamp"),
        ({"id": 1, "prediction": 1, "timestamp": 1e30}, "years"),
        ({"id": 1, "prediction": 1, "pad": "x" * 2_000_000}, "limit"),
        pytest.param(b'{"id": 1, "prediction": 1, "features": {"a": ' + b"[" * 50_000, "nested", id="nested"),
    ],
)
def test_invalid_record_reports_its_cause_and_does_not_affect_others(value, expected_cause):
    records = build_records({"id": "before", "prediction": 1}, value, None, {"id": "after", "prediction": 1})
    result = decode_records(records)
    assert [row["id"] for row in result.get_prediction_rows()] == ["before", "after"]
    (cause,) = result.dead_letter_causes
    assert expected_cause in cause
    assert result.tombstone_count == 1


@given(
    st.lists(
        st.binary(max_size=8) | st.dictionaries(st.sampled_from(MAPPING_FIELDS), json_values, max_size=3),
        min_size=1,
        max_size=6,
    )
)
def test_any_record_is_decoded_or_skipped_and_the_monitor_processes_the_result(values):
    events = [
        {"id": index, "prediction": 0.5, "label": 1} | value if isinstance(value, dict) else value
        for index, value in enumerate(values)
    ]
    prediction_result = decode_records(build_records(*events))
    label_result = decode_records(build_records(*events), {"labels": {"topic": "t"}})
    for result, table in ((prediction_result, prediction_result.predictions), (label_result, label_result.labels)):
        assert len(table or ()) + len(result.dead_letter_causes) + result.tombstone_count == len(values)
    monitor = Monitor("eta", Settings())
    for block in (*prediction_result.blocks, *label_result.blocks):
        monitor.process_block(block)
    status = monitor.get_status()
    assert status.predictions + status.duplicate_predictions == len(prediction_result.predictions or ())
