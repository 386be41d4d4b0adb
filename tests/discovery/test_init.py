"""`trimtab init` infers a working mapping for the event shapes that services commonly log."""

import json

import numpy as np
import pytest
from producers.messages import Message, build_headers
from support.decoding import RECORD_TIMESTAMP, get_column_values
from support.topics import InMemoryTopics

from trimtab.discovery.topic_catalog import RegistryRequiredError
from trimtab.errors import InputError

ROW_COUNT = 300
RNG = np.random.default_rng(0)
KM, NOISE, FRAUD_THRESHOLDS = (RNG.uniform(1, 9, ROW_COUNT).round(3).tolist() for _ in range(3))
ETA = [round(3 * km + 2, 3) for km in KM]
LABELS = [round(eta + noise / 5 - 1, 3) for eta, noise in zip(ETA, NOISE, strict=True)]
SCORES = [round(km / 10 + 1e-5, 5) for km in KM]
IS_FRAUD = [threshold / 10 < score for threshold, score in zip(FRAUD_THRESHOLDS, SCORES, strict=True)]
EXPECTED_ROWS = [{"id": f"q{i}", "prediction": ETA[i], "km": KM[i]} for i in range(ROW_COUNT)]


def build_events(build_event):
    return [build_event(i) for i in range(ROW_COUNT)]


def build_label_events(labels=LABELS):
    return build_events(lambda i: {"id": f"q{i}", "timestamp": RECORD_TIMESTAMP + 60, "label": labels[i]})


def build_prediction_events(**columns):
    """Each event has an id, one feature, and its value of each of `columns`."""
    return build_events(
        lambda i: {"id": f"q{i}", "features": {"km": KM[i]}} | {name: values[i] for name, values in columns.items()}
    )


def repeat_values(*values):
    return [values[i % len(values)] for i in range(ROW_COUNT)]


def test_default_shape_needs_only_topic_names():
    topics = InMemoryTopics(
        **{"eta.predictions": build_prediction_events(prediction=ETA), "eta.outcomes": build_label_events()}
    )
    assert topics.run_init() == {
        "eta": {"task": "regression", "predictions": {"topic": "eta.predictions"}, "labels": {"topic": "eta.outcomes"}}
    }


def test_id_is_the_join_key_and_not_the_event_id():
    def build_prediction(i):
        return {
            "id": f"e{i}",
            "orderNo": i + 1_000,
            "createdAt": "2026-03-02T00:00:00Z",
            "km": KM[i],
            "etaPrediction": ETA[i],
            "modelVersion": 3,
        }

    def build_label(i):
        return {"id": i, "order": str(i + 1_000), "deliveredAt": RECORD_TIMESTAMP + 9, "minutes": LABELS[i]}

    topics = InMemoryTopics(p=build_events(build_prediction), l=build_events(build_label))
    (model,) = topics.run_init().values()
    decoded = topics.decode_topics(model)
    assert decoded.get_prediction_rows()[0] == {"id": "1000", "prediction": ETA[0], "km": KM[0]}
    assert decoded.get_labels_by_id()["1000"] == LABELS[0]
    assert get_column_values(decoded.predictions.version)[0] == "3"
    assert (decoded.predictions.time[0], decoded.labels.time[0]) == (RECORD_TIMESTAMP, RECORD_TIMESTAMP + 9)


def test_timestamp_is_the_field_that_increases():
    def build_event(i):
        signup_time = RECORD_TIMESTAMP - int(NOISE[i] * 1e6)
        return {"id": i, "prediction": ETA[i], "signup_time": signup_time, "finished": RECORD_TIMESTAMP + i}

    assert InMemoryTopics(p=build_events(build_event)).run_init()["p"]["predictions"]["timestamp"] == "finished"


@pytest.mark.parametrize(
    "wrap_row",
    [
        lambda row: {"op": "c", "source": {"ts_ms": 1_772_443_800_000}, "after": row},
        lambda row: {"specversion": "1.0", "type": "scored", "id": "e", "time": "2026-03-02T09:30:00Z", "data": row},
    ],
    ids=["debezium", "cloudevents"],
)
def test_row_without_timestamp_uses_the_envelope_timestamp(wrap_row):
    topics = InMemoryTopics(p=build_events(lambda i: wrap_row({"id": f"q{i}", "km": KM[i], "prediction": ETA[i]})))
    assert set(topics.decode_topics(topics.run_init()["p"]).predictions.time) == {1_772_443_800}


def test_prediction_is_the_field_closest_to_the_labels_if_no_name_matches():
    predictions = build_events(lambda i: {"id": f"q{i}", "a": KM[i], "b": ETA[i], "c": NOISE[i]})
    topics = InMemoryTopics(p=predictions, l=build_label_events())
    (model,) = topics.run_init(predictions=["p"]).values()
    expected_row = {"id": "q0", "prediction": ETA[0], "a": KM[0], "c": NOISE[0]}
    assert topics.decode_topics(model).get_prediction_rows()[0] == expected_row


def test_ambiguous_prediction_is_resolved_by_a_question_or_an_override():
    topics = InMemoryTopics(p=build_events(lambda i: {"id": f"q{i}", "a": KM[i], "b": ETA[i]}))
    assert topics.run_init("b", predictions=["p"])["p"]["predictions"]["prediction"] == "b"
    (question,) = topics.questions
    assert (question.options, question.flag_template) == (["a", "b"], "--set predictions.prediction={}")
    with pytest.raises(InputError, match="has a value at"):
        topics.run_init("a..b", predictions=["p"])
    models = topics.run_init(predictions=["p"], model_overrides={"predictions": {"prediction": "a"}})
    assert models["p"]["predictions"]["prediction"] == "a"


@pytest.mark.parametrize(("distinct_count", "expected_task"), [(3, "classification"), (40, "regression")])
def test_integer_predictions_prompt_for_the_task(distinct_count, expected_task):
    values = repeat_values(*range(distinct_count))
    topics = InMemoryTopics(p=build_prediction_events(prediction=values), l=build_label_events(values))
    assert topics.run_init(expected_task)["p"]["task"] == expected_task
    assert topics.questions[0].options[0] == expected_task


@pytest.mark.parametrize(("negative", "positive"), [(0, 1), (False, True), ("ok", "fraud"), ("benign", "spam")])
@pytest.mark.parametrize(
    "columns", [{"score": SCORES}, {"prediction": SCORES}, {"output": [[1 - score, score] for score in SCORES]}]
)
def test_scores_are_mapped_to_probabilities_of_the_correct_classes(columns, negative, positive):
    labels = [positive if is_fraud else negative for is_fraud in IS_FRAUD]
    topics = InMemoryTopics(p=build_prediction_events(**columns), l=build_label_events(labels))
    (model,) = topics.run_init().values()
    rows = topics.decode_topics(model).get_prediction_rows()
    assert model["task"] == "classification"
    assert [row["prediction"] for row in rows] == [positive if score >= 0.5 else negative for score in SCORES]
    assert rows[0][f"p_{positive if isinstance(positive, str) else 1}"] == SCORES[0]
    assert topics.run_check(model)[1] == []


def test_flat_probabilities_and_an_inline_label_are_mapped():
    def build_event(i):
        return {"uuid": f"q{i}", "km": KM[i], "pred": "a", "prob_a": SCORES[i], "prob_b": 1 - SCORES[i], "y_true": "b"}

    topics = InMemoryTopics(p=build_events(build_event))
    decoded = topics.decode_topics(topics.run_init()["p"])
    expected_row = {"id": "q0", "prediction": "a", "km": KM[0], "p_a": SCORES[0], "p_b": 1 - SCORES[0]}
    assert decoded.get_prediction_rows()[0] == expected_row
    assert decoded.get_labels_by_id()["q0"] == "b"


def test_unmapped_inline_label_is_not_a_feature():
    predictions = build_events(lambda i: {"id": f"q{i}", "km": KM[i], "prediction": ETA[i], "actual": LABELS[i]})
    topics = InMemoryTopics(p=predictions, l=build_label_events())
    (model,) = topics.run_init(labels=["l"]).values()
    assert topics.decode_topics(model).get_prediction_rows()[0] == EXPECTED_ROWS[0]


def test_classifier_output_named_label_is_not_the_ground_truth():
    classes = repeat_values("a", "b")
    outputs = build_events(lambda i: {"label": classes[i], "score": SCORES[i]})
    topics = InMemoryTopics(p=build_prediction_events(output=outputs))
    assert topics.run_init()["p"]["predictions"] == {"topic": "p", "prediction": "output.label"}
    topics = InMemoryTopics(p=build_prediction_events(label=classes, score=SCORES))
    assert topics.run_init("label")["p"]["predictions"] == {"topic": "p", "prediction": "label"}
    assert topics.run_init("score")["p"]["predictions"]["label"] == "label"


@pytest.mark.parametrize(
    "build_batch",
    [
        lambda indices: {
            "batch": "x",
            "items": [{"id": f"q{i}", "features": {"km": KM[i]}, "prediction": ETA[i]} for i in indices],
        },
        lambda indices: {"items": [{"id": f"q{i}", "km": KM[i], "forecast": ETA[i]} for i in indices]},
        lambda indices: [{"id": f"q{i}", "features": {"km": KM[i]}, "prediction": ETA[i]} for i in indices],
        lambda indices: {
            "ids": [f"q{i}" for i in indices],
            "inputs": [{"km": KM[i]} for i in indices],
            "predictions": [ETA[i] for i in indices],
        },
    ],
    ids=["nested_items", "flat_items", "top_level_list", "parallel_lists"],
)
def test_event_with_several_rows_is_mapped(build_batch):
    topics = InMemoryTopics(p=[build_batch((i, i + 1)) for i in range(0, ROW_COUNT, 2)], l=build_label_events())
    assert topics.decode_topics(topics.run_init()["p"]).get_prediction_rows() == EXPECTED_ROWS


@pytest.mark.parametrize("is_single_topic", [True, False])
def test_separate_request_response_and_label_events_are_joined(is_single_topic):
    requests = build_events(lambda i: {"request_id": f"q{i}", "inputs": {"km": KM[i]}})
    responses = build_events(lambda i: {"request_id": f"q{i}", "prediction": ETA[i]})
    labels = build_events(lambda i: {"request_id": f"q{i}", "actual": LABELS[i]})
    interleaved = [event for events in zip(requests, responses, labels, strict=True) for event in events]
    topics = InMemoryTopics(p=interleaved) if is_single_topic else InMemoryTopics(p=responses, r=requests, l=labels)
    decoded = topics.decode_topics(topics.run_init()["p"])
    assert decoded.get_prediction_rows() == EXPECTED_ROWS
    assert (len(decoded.get_labels_by_id()), decoded.dead_letter_causes) == (ROW_COUNT, [])


@pytest.mark.parametrize("request_topic", ["eta.requests", "etaInput"])
@pytest.mark.parametrize("has_labels", [True, False])
@pytest.mark.parametrize("build_body", [lambda i: {"payload": {"km": KM[i]}}, lambda i: {"km": KM[i]}])
def test_topic_with_a_request_suffix_is_read_as_features(request_topic, has_labels, build_body):
    events_by_topic = {
        "p": build_events(lambda i: {"id": f"q{i}", "prediction": ETA[i]}),
        request_topic: build_events(lambda i: {"id": f"q{i}"} | build_body(i)),
    }
    if has_labels:
        events_by_topic["trips"] = build_events(lambda i: {"id": f"q{i}", "minutes": LABELS[i]})
    topics = InMemoryTopics(**events_by_topic)
    model = topics.run_init()["p"]
    assert model.get("labels", {}).get("topic") == ("trips" if has_labels else None)
    assert topics.decode_topics(model).get_prediction_rows() == EXPECTED_ROWS


def test_header_id_embedded_json_and_conflicting_field_names_are_mapped():
    def build_message(i):
        body = {
            "features": json.dumps({"km": KM[i]}),
            "prediction": ETA[i],
            "accepted": "by the rider",
            "fallback": False,
        }
        return Message(topic="p", timestamp=0, value=body, headers=build_headers(**{"X-Request-Id": f"q{i}"}))

    topics = InMemoryTopics(p=build_events(build_message), l=build_label_events())
    decoded = topics.decode_topics(topics.run_init()["p"])
    assert (decoded.get_prediction_rows()[0], decoded.dead_letter_causes) == (EXPECTED_ROWS[0], [])


def test_each_model_gets_a_table_with_a_sanitized_name():
    predictions = build_prediction_events(prediction=ETA, model_name=repeat_values("eta", 'fare "v2"\n[kafka]'))
    topics = InMemoryTopics(p=predictions, l=build_label_events())
    models = topics.run_init()
    assert list(models) == ["eta", "fare-v2-kafka"]
    first_ids = [topics.decode_topics(table, name).get_prediction_rows()[0]["id"] for name, table in models.items()]
    assert first_ids == ["q0", "q1"]
    with pytest.raises(InputError, match="has no model tip"):
        topics.run_init(model="tip")


def test_top_level_field_named_model_can_be_a_feature():
    topics = InMemoryTopics(p=build_events(lambda i: {"id": i, "model": ["Golf", "Polo"][i % 2], "prediction": ETA[i]}))
    assert list(topics.run_init("yes")) == ["Golf", "Polo"]
    expected_row = {"id": "1", "prediction": ETA[1], "model": "Polo"}
    for models in (topics.run_init("no"), topics.run_init(model_overrides={"predictions": {"model": ""}})):
        assert topics.decode_topics(models["p"]).get_prediction_rows()[1] == expected_row


def test_late_labels_are_joined_with_older_predictions():
    predictions = [
        {"ref": f"q{i}", "session": f"s{i}", "features": {"km": 1}, "prediction": 0.5 + i} for i in range(40_000)
    ]
    topics = InMemoryTopics(p=predictions, l=[{"key": f"q{i}", "label": i} for i in range(0, 20_000, 10)])
    (model,) = topics.run_init().values()
    assert (model["predictions"]["id"], model["labels"]["id"]) == ("ref", "key")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([], "is empty"),
        ([b"a,b"], "not JSON"),
        ([b"\0\0\0\0\1\2"], "--registry URL"),
        ([{"prediction": 1.5}] * 9, "could be the id"),
    ],
)
def test_unusable_topic_raises_an_error_with_the_cause(values, message):
    with pytest.raises(InputError, match=message):
        InMemoryTopics(p=values).run_init(predictions=["p"])


def test_topic_search_names_the_topic_that_needs_a_registry():
    with pytest.raises(RegistryRequiredError) as raised:
        InMemoryTopics(clicks=[{"page": "home"}], framed=[b"\0\0\0\0\1\2"]).run_init()
    assert raised.value.topic == "framed"
