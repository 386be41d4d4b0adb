"""`init` and `check` infer what a worker infers, and `init` writes only classes that the records name."""

import pytest
from discovery.test_init import IS_FRAUD, KM, SCORES, build_label_events, build_prediction_events, repeat_values
from support.topics import InMemoryTopics

from trimtab.errors import InputError

NAMED_LABELS = ["fraud" if is_fraud else "ok" for is_fraud in IS_FRAUD]


@pytest.mark.parametrize("labels", [None, repeat_values("fraud")], ids=["no_labels", "one_class"])
@pytest.mark.parametrize(("field", "expected_task"), [("prediction", None), ("probability", "classification")])
def test_score_without_two_labeled_classes_is_left_to_the_worker(field, expected_task, labels):
    label_topics = {"l": build_label_events(labels)} if labels else {}
    topics = InMemoryTopics(p=build_prediction_events(**{field: SCORES}), **label_topics)
    (model,) = topics.run_init(predictions=["p"], labels=list(label_topics)).values()
    assert (model.get("task"), model.get("classes")) == (expected_task, None)
    assert [row["prediction"] for row in topics.decode_topics(model).get_prediction_rows()] == SCORES


def test_probability_vector_with_too_few_labeled_classes_has_no_default_answer():
    vectors = [[score / 2, score / 2, 1 - score] for score in SCORES]
    topics = InMemoryTopics(p=build_prediction_events(output=vectors), l=build_label_events(NAMED_LABELS))
    assert topics.run_init("fraud, review, ok")["p"]["classes"] == ["fraud", "review", "ok"]
    assert topics.questions[0].options == []
    with pytest.raises(InputError, match="needs 3 distinct classes"):
        topics.run_init("fraud,ok")


def test_prefixed_fields_that_name_no_class_are_not_probabilities():
    columns = {"prediction": NAMED_LABELS, "p_value": SCORES, "p_max": [km / 20 for km in KM]}
    topics = InMemoryTopics(p=build_prediction_events(**columns), l=build_label_events(NAMED_LABELS))
    (model,) = topics.run_init().values()
    assert "with the classes fraud, ok\n" in topics.run_check(model)[0]


def test_check_describes_a_score_and_the_feature_types():
    features = [{"km": km, "zip": f"0{index % 7}", "day": "2026-03-02"} for index, km in enumerate(KM)]
    predictions = build_prediction_events(prediction=SCORES, features=features)
    topics = InMemoryTopics(p=predictions, l=build_label_events(NAMED_LABELS))
    report, errors = topics.run_check({"predictions": {"topic": "p"}, "labels": {"topic": "l"}})
    assert errors == []
    assert "classification (inferred) by a score: the prediction is the probability of fraud." in report
    assert "1 numeric: km; 1 categorical: zip" in report
    assert "day (a date)" in report
