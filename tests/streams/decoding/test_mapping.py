import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from producers.messages import Message, build_headers
from support.decoding import RECORD_TIMESTAMP, build_records, decode_records, get_column_values

from trimtab.config import ModelConfig, convert_config
from trimtab.errors import ConfigError
from trimtab.streams.decoding.paths import WILDCARD, format_path, parse_path


def test_fields_are_read_from_body_key_and_headers():
    body = {"a": {"b.c": [{"x": 1}, {"x": 2.5}]}, "text": '{"scores": {"no": 0.25, "yes": 0.75}}', "shap": {"km": 4}}
    headers = build_headers(**{"X-Version": "1.10", "sent-at": "2026-03-02T00:00:01Z", "route": '{"pool": "blue"}'})
    result = decode_records(
        build_records(Message("t", 0, body, b'{"request": 17}', headers)),
        id="@key.request",
        timestamp="missing | @header.Sent_At",
        model_version="@header.x-version",
        features={"first": 'a["b.c"][0].x', "topic": "@topic", "kind": "'fixed'"},
        probabilities="text.scores",
        uncertainty='a["b.c"][-1].x',
        attributions="shap",
        decision="@header.route.pool",
        context="shap",
    )
    assert result.get_prediction_rows() == [
        {"id": "17", "prediction": "yes", "first": 1, "topic": "t", "kind": "fixed", "p_no": 0.25, "p_yes": 0.75}
    ]
    table = result.predictions
    assert get_column_values(table.version) == ["1.10"]
    assert get_column_values(table.uncertainty) == [2.5]
    assert get_column_values(table.decision) == ["blue"]
    assert get_column_values(table.attributions["km"]) == [4]
    assert get_column_values(table.context) == ['{"km":4}']
    assert table.time.tolist() == [RECORD_TIMESTAMP + 1]


def test_flat_event_features_exclude_mapped_fields_and_label():
    event = {
        "trip": 1,
        "at": RECORD_TIMESTAMP,
        "out": {"eta": 3, "ms": 9},
        "km": 2,
        "rider": {"age": 30},
        "label": 4,
        "kind": "a",
    }
    result = decode_records(
        build_records(event), id="trip", timestamp="at", prediction="out.eta", features="*", where={"kind": "a"}
    )
    assert result.get_prediction_rows() == [{"id": "1", "prediction": 3, "out.ms": 9, "km": 2, "rider.age": 30}]


def test_excluding_an_object_excludes_its_nested_features():
    features = {"rider": {"email": "a@b", "home": {"x": 1}}, "car": {"plate": "p", "age": 3}}
    model_table = {"predictions": {"topic": "t"}, "exclude_features": ["rider", "car.plate"]}
    result = decode_records(build_records({"id": 1, "prediction": 2, "features": features}), model_table)
    assert result.get_prediction_rows() == [{"id": "1", "prediction": 2, "car.age": 3}]


def test_excluded_name_is_removed_in_any_case_at_any_depth_and_from_the_context():
    rider = {"Email": "a@b", "age": 30}
    model_table = {"predictions": {"topic": "t", "context": "trace"}, "exclude_features": ["email"]}
    event = {"id": 1, "prediction": 2, "features": {"EMAIL": "a@b", "rider": rider}, "trace": [rider]}
    result = decode_records(build_records(event), model_table)
    assert result.get_prediction_rows() == [{"id": "1", "prediction": 2, "rider.age": 30}]
    assert get_column_values(result.predictions.context) == ['[{"age":30}]']


def test_excluding_an_object_excludes_its_positional_features():
    model_table = {"predictions": {"topic": "t"}, "exclude_features": ["rider"]}
    records = build_records({"id": 1, "prediction": 2, "features": [3, 4]})
    result = decode_records(records, model_table, feature_order=["rider.age", "km"])
    assert result.get_prediction_rows() == [{"id": "1", "prediction": 2, "km": 4}]
    assert "rider" not in repr(convert_config(model_table, ModelConfig).build_naming(["rider.age"]))


def test_wildcard_lists_are_paired_by_index_and_row_ids_extend_the_request_id():
    records = build_records(
        {"id": "a", "x": [[1], [2]], "y": [10, 20], "v": 7},
        {"id": "b", "x": [[3]], "y": [1, 2]},
        {"id": "c", "y": []},
    )
    result = decode_records(records, features="x[*]", prediction="y[*]", model_version="v", feature_order=["km"])
    assert result.get_prediction_rows() == [
        {"id": "a", "prediction": 10, "km": 1},
        {"id": "a#1", "prediction": 20, "km": 2},
    ]
    assert get_column_values(result.predictions.version) == ["7", "7"]
    assert result.dead_letter_causes == ["it has 2 rows, but features has 1"]


def test_record_with_too_many_rows_is_a_dead_letter():
    result = decode_records(build_records({"id": 1, "y": [0] * 50_001}), prediction="y[*]")
    assert (result.predictions, result.dead_letter_causes) == (None, ["it has over 50,000 rows"])


@pytest.mark.parametrize(
    ("event", "classes", "expected"),
    [
        ({"prediction": [[2.5]]}, [], {"prediction": 2.5}),
        ({"prediction": [0.2, 0.8]}, ["no", "yes"], {"prediction": "yes", "p_no": 0.2, "p_yes": 0.8}),
        ({"prediction": {"a": 0.6, "b": 0.4}}, [], {"prediction": "a", "p_a": 0.6, "p_b": 0.4}),
        ({"probabilities": 0.3}, [], {"prediction": 0, "p_1": 0.3}),
        ({"probabilities": 0.7}, ["ok", "fraud"], {"prediction": "fraud", "p_fraud": 0.7}),
        ({"probabilities": "0.3"}, ["ok", "fraud"], {"prediction": "ok", "p_fraud": 0.3}),
        ({"prediction": None}, [], {"prediction": None}),
    ],
)
def test_prediction_is_a_scalar_or_probabilities(event, classes, expected):
    model_table = {"predictions": {"topic": "t"}, "classes": classes}
    result = decode_records(build_records({"id": 1} | event), model_table)
    assert result.get_prediction_rows() == [{"id": "1"} | expected]


def test_filtered_records_are_ignored_and_a_missing_model_name_is_a_dead_letter():
    events = [
        {"id": index, "prediction": 1, "m": model_name, "live": is_live}
        for index, (model_name, is_live) in enumerate([("eta", True), ("fare", True), ("eta", False), (None, True)])
    ]
    result = decode_records(build_records(*events), model="m", where={"live": True})
    assert [row["id"] for row in result.get_prediction_rows()] == ["0"]
    assert result.dead_letter_causes == ["it has no model at m"]


def test_requests_responses_and_labels_can_share_a_topic():
    records = build_records(
        {"id": 1, "label": 5},
        {"id": 1, "prediction": 4, "label": None},
        {"id": 1, "features": {"km": 2}},
        {"id": 1},
    )
    result = decode_records(records, {"predictions": {"topic": "t"}, "requests": True, "labels": {}})
    assert result.get_prediction_rows() == [{"id": "1", "prediction": 4, "km": 2}]
    assert result.get_labels_by_id() == {"1": 5}
    assert result.dead_letter_causes == ["it has no prediction at prediction"]


def test_requests_on_the_prediction_topic_inherit_its_paths():
    model_table = {"predictions": {"topic": "t", "id": "n", "features": "x"}, "requests": True}
    result = decode_records(build_records({"n": 1, "x": {"km": 2}}, {"n": 1, "prediction": 4}), model_table)
    assert result.get_prediction_rows() == [{"id": "1", "prediction": 4, "km": 2}]


def test_each_topic_can_have_a_different_mapping():
    records = build_records({"id": 1, "prediction": 4}, topic="old") + build_records({"key": 2, "eta": 5}, topic="new")
    model_table = {"predictions": [{"topic": "old"}, {"topic": "new", "id": "key", "prediction": "eta"}]}
    assert decode_records(records, model_table).get_prediction_rows() == [
        {"id": "1", "prediction": 4},
        {"id": "2", "prediction": 5},
    ]


def test_dead_letter_cause_contains_no_record_value():
    events = [
        {"id": 1, "prediction": 1, name: "private"} for name in ("timestamp", "features", "embedding", "accepted")
    ]
    response = {"outputs": [{"name": "a", "shape": ["private"], "data": [1]}]}
    causes = decode_records(build_records(*events)).dead_letter_causes
    causes += decode_records(build_records(response), format="oip").dead_letter_causes
    assert len(causes) == 5
    assert "private" not in json.dumps([(cause, cause.kind) for cause in causes])


@pytest.mark.parametrize(
    ("model_table", "expected_message"),
    [
        ({"predictions": {"topic": "t", "format": "Kserv"}}, "Did you mean kserve"),
        ({"predictions": [{"topic": "t", "featuers": "x"}]}, "Did you mean features"),
        ({"predictions": {"topic": "t", "id": "a..b"}}, "predictions.id: 'a..b' is not a path"),
        ({"predictions": {"topic": "t", "id": "a[*].b[*]"}}, "twice"),
        ({"predictions": {"topic": "t", "id": "@header"}}, "needs a name"),
        ({"predictions": {"topic": "t", "model": "a[*].b"}}, "predictions.model: .* whole records"),
        ({"predictions": {"topic": "t", "where": {"a[*].b": 1}}}, "predictions.where: .* whole records"),
        ({"predictions": {"topic": "t", "timestamp": True}}, "timestamp must be a path or false"),
        ({"predictions": {"topic": "t", "features": ["a.time", "b.time"]}}, "Name each"),
        ({"predictions": {"topic": "t", "prediction": ["a", "b"]}}, "predictions.prediction"),
        ({"predictions": {"topic": "t", "prediction": False, "probabilities": False}}, "need a prediction"),
        ({"predictions": {"topic": "t", "format": "seldon-v2"}}, "requests.topic"),
        ({"predictions": [{"topic": "t"}, {"topic": "t", "id": "x"}]}, "named twice"),
        (
            {"predictions": {"topic": "t"}, "labels": {"topic": "t", "format": "connect"}},
            "two formats: json and connect",
        ),
        ({"labels": {"topic": "t", "features": "x"}}, "labels have only"),
        ({"requests": {"topic": "t"}}, "needs predictions"),
    ],
)
def test_invalid_mapping_reports_its_cause(model_table, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        convert_config(model_table, ModelConfig)


@given(st.lists(st.text() | st.integers(-9, 9), max_size=4), st.booleans())
def test_formatted_path_parses_to_the_same_steps(steps, has_wildcard):
    steps = (*steps, WILDCARD) if has_wildcard else tuple(steps)
    (alternative,) = parse_path(format_path("body", steps)).alternatives
    assert (alternative.root, alternative.steps) == ("body", steps)
