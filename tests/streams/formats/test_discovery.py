"""`trimtab init` without options, on a cluster that also has unrelated topics."""

import pytest
from producers.messages import FEATURE_NAMES, MESSAGE_BUILDERS
from support.topics import InMemoryTopics


@pytest.mark.parametrize("format_name", MESSAGE_BUILDERS)
def test_init_infers_topics_format_and_mapping(format_name, get_messages, source_rows, shared_registry):
    messages, _ = get_messages(format_name)
    model_topics = {
        topic: [message for message in messages if message.topic == topic]
        for topic in {message.topic for message in messages}
    }
    unrelated_topics = {
        "clicks": [{"id": f"c{index}", "page": "home"} for index in range(50)],
        "empty": [],
        "pictures": [b"\x89PNG"],
    }
    topics = InMemoryTopics(shared_registry.url, **model_topics, **unrelated_topics)
    models = topics.run_init()
    model_name = "eta" if "eta" in models else next(iter(models))
    assert len(models) == (2 if format_name == "nested" else 1)

    result = topics.decode_topics(models[model_name], model_name)
    expected_rows = {row["id"]: row for row in source_rows[["id", "prediction", *FEATURE_NAMES]].to_dict("records")}
    assert {row["id"]: row for row in result.get_prediction_rows()} == expected_rows, models
    assert result.get_labels_by_id() == dict(zip(source_rows.id, source_rows.label, strict=True))
    assert models[model_name]["task"] == "regression"
    _, errors = topics.run_check(models[model_name], model_name)
    assert errors == []
