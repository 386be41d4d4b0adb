"""`trimtab check` summarizes a sample, and reports each problem with its fix."""

import tomllib
from base64 import b64encode

import pytest
from support.decoding import RECORD_TIMESTAMP
from support.topics import InMemoryTopics

MODEL_TABLE = {"predictions": {"topic": "p"}, "labels": {"topic": "l"}}


def build_topics(override_prediction=lambda i: {}, override_label=lambda i: {}):
    """Return 200 predictions and 200 labels, of which 150 join. Each argument gives fields to override, by index."""
    predictions = [
        {"id": f"q{i}", "timestamp": RECORD_TIMESTAMP + i, "features": {"km": i, "zone": "a"}, "prediction": i + 0.5}
        | override_prediction(i)
        for i in range(200)
    ]
    labels = [
        {"id": f"q{i}", "timestamp": RECORD_TIMESTAMP + i + 600, "label": i} | override_label(i) for i in range(50, 250)
    ]
    return InMemoryTopics(p=predictions, l=labels)


def test_report_summarizes_the_sample():
    report, errors = build_topics(lambda i: {"timestamp": "noon"} if i == 7 else {}).run_check(MODEL_TABLE)
    assert not errors
    for expected in (
        "199 from p (json), in all 200 records",
        "regression (inferred)",
        "1 numeric: km; 1 categorical: zone",
        "id q199 at 2026-03-02T00:03:19Z: prediction 199.5",
        "150 of 200 labels (75%)",
        "half come within 10 min",
        "1 of 200 records of p would be dead letters. Partition 0, offset 7: timestamp",
    ):
        assert expected in report


def test_excluded_feature_is_not_shown():
    assert "zone" in build_topics().run_check(MODEL_TABLE)[0]
    assert "zone" not in build_topics().run_check(MODEL_TABLE | {"exclude_features": ["zone"]})[0]


def test_dead_letters_are_grouped_by_kind_of_cause():
    def build_record(index):
        if index % 4 == 0:  # Each of these has a syntax error at another position.
            return b'{"id": ' + b" " * index + b"?}"
        return {"id": f"q{index}", "prediction": 0.5} if index % 8 != 1 else {"id": f"q{index}"}

    _, errors = InMemoryTopics(p=map(build_record, range(40))).run_check({"predictions": {"topic": "p"}})
    assert [error.partition(" would be dead letters")[0] for error in errors] == [
        "10 of 40 records of p",
        "5 of 40 records of p",
    ]


def test_suggested_mapping_fixes_the_error():
    topics = build_topics(override_label=lambda i: {"id": f"event{i}", "trip": f"q{i}"})
    report, (error,) = topics.run_check(MODEL_TABLE)
    assert "prediction 'q199', label 'event249'" in error
    _, suggestion = report.split("Suggested settings, inferred from the records:")
    assert topics.run_check(tomllib.loads(suggestion))[1] == []


@pytest.mark.parametrize(
    ("topics", "overrides", "expected"),
    [
        (build_topics(), {"predictions": {"topic": "p", "prediction": "eta"}}, "no prediction at eta"),
        (build_topics(lambda i: {"m": "fare"}), {"predictions": {"topic": "p", "model": "m"}}, "values of m are: fare"),
        (build_topics(), {"labels": {"topic": "l", "timestamp": "tme"}}, "No record of l has tme"),
        (build_topics(lambda i: {"prediction": i % 3}), {}, "Set task"),
        (build_topics(), {"decision_threshold": 0.5}, "predictions are outside 0 to 1"),
        (build_topics(lambda i: {"prediction": "Yes"}, lambda i: {"label": "Y"}), {}, "No predicted class (Yes)"),
        (build_topics(override_label=lambda i: {"label": "late"}), {}, "the labels are not"),
        (build_topics(override_label=lambda i: {"timestamp": RECORD_TIMESTAMP - 3_000}), {}, "time zones"),
        (build_topics(), {"label_window": "1m"}, "Increase label_window"),
        (build_topics(lambda i: {"id": f"q{50 + i % 5}"}), {}, "Most ids repeat"),
        (build_topics(override_label=lambda i: {"label": b64encode(i.to_bytes(2)).decode()}), {}, "decimals in base64"),
        (build_topics(), {"requests": {"topic": "l", "features": "*", "id": "label"}}, "No response matches a request"),
    ],
)
def test_problem_is_reported_as_an_error(topics, overrides, expected):
    _, errors = topics.run_check(MODEL_TABLE | overrides)
    assert any(expected in error for error in errors), errors


def test_unmatched_labels_are_an_error_only_if_the_sample_is_complete():
    topics = build_topics(override_label=lambda i: {"id": f"old{i}"})
    report, errors = topics.run_check(MODEL_TABLE, record_count=20)
    assert "a larger --records" in report
    assert not errors
    _, (error,) = topics.run_check(MODEL_TABLE)
    assert "No label matches a prediction" in error
