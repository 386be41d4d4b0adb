"""From a request's body to its verdicts and its telemetry."""

import json
import time
from unittest.mock import patch

import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from openapi_spec_validator import validate
from support import traffic
from support.servers import EVENT, PoolHarness, build_prediction_events, fit_bundle

from trimtab.guard import guard as guard_module
from trimtab.guard.local import LocalGuard
from trimtab.protocol.naming import hash_feature_names
from trimtab.protocol.policy import FeatureNaming
from trimtab.server.endpoints import ENDPOINTS
from trimtab.server.errors import RequestError

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(st.characters(), max_size=4) | st.just(10**400),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.sampled_from(["load", "cost", "c0"]), values),
    max_leaves=4,
)
FIELD_NAMES = sorted(
    {name for endpoint in ENDPOINTS.values() for name in endpoint.body_type.__args__[0].__struct_fields__}
)


def build_nested_list(depth):
    return json.loads("[" * depth + "]" * depth)


def compute_guard_verdicts(bundle, events):
    guard = LocalGuard("m", FeatureNaming(1))
    guard.set_policy(replace(bundle, policy=replace(bundle.policy, version=1)))
    return [
        guard.check(event["id"], event["features"], event["prediction"], probabilities=event.get("probabilities"))
        for event in events
    ]


@pytest.mark.parametrize(
    ("make_log", "settings"),
    [(traffic.make_regression_log, {"quantiles": (0.5, 0.9)}), (traffic.make_classification_log, {})],
)
def test_single_events_and_lists_get_the_verdicts_of_a_guard(harness, server, make_log, settings):
    bundle, events = fit_bundle(make_log, **settings), build_prediction_events(make_log(200))
    events[5]["features"]["load"], events[6]["features"]["zone"] = float("nan"), "west"
    events[7] |= {"prediction": None, "probabilities": None}
    expected = [verdict.to_dict() for verdict in compute_guard_verdicts(bundle, events)]
    assert {"trusted", "uncertain"} <= {verdict["reason"] for verdict in expected}
    for model in ("single", "list"):
        harness.publish_policy(model, bundle)
    assert [server.check_events(event, "single") for event in events] == expected

    with patch.object(guard_module, "compute_batch_verdicts", wraps=guard_module.compute_batch_verdicts) as block_path:
        verdicts = server.check_events(events, "list")
    assert block_path.call_count == 1
    for verdict, expected_verdict in zip(verdicts, expected, strict=True):
        assert verdict.pop("quantiles") == pytest.approx(expected_verdict.pop("quantiles"))
        assert verdict.pop("classes") == expected_verdict.pop("classes")
        assert verdict == pytest.approx(expected_verdict)


def test_a_list_with_several_versions_keeps_its_order(harness, server):
    harness.publish_policy("m", fit_bundle(), version="7", policy_version=70)
    harness.publish_policy("m", fit_bundle(), version="a/b", policy_version=80)
    events = [EVENT | {"model_version": version} for version in (7, None, "a/b", "new", "7")]
    assert [verdict["policy_version"] for verdict in server.check_events(events)] == [70, 1, 80, 0, 70]
    assert server.check_events([]) == []


@pytest.mark.parametrize("number", ["NaN", "Infinity", "-Infinity", "1e999", "null"])
def test_a_number_that_is_not_finite_is_a_missing_value(server, number):
    missing_feature = server.check_events(EVENT | {"features": {"size": 100, "idle": 0, "zone": "north"}})
    assert server.check_events(json.dumps(EVENT).replace("0.1", number)) == missing_feature
    assert server.check_events(json.dumps(EVENT).replace("100.0", number))["reason"] == "unscorable"


def test_probabilities_give_the_prediction_as_they_do_in_a_worker(harness, server):
    harness.publish_policy("kind", fit_bundle(traffic.make_classification_log))
    harness.publish_record("kind", "naming", FeatureNaming(1, classes=["c0", "c1", "c2"]))
    event, probabilities = {"id": 1, "features": EVENT["features"]}, [0.01, 0.98, 0.01]
    expected = server.check_events(event | {"prediction": "c1", "probabilities": probabilities}, "kind")
    assert expected["classes"] == ["c1"]
    for fields in ({"probabilities": probabilities}, {"prediction": probabilities}, {"probabilities": [1, 98, 1]}):
        assert server.check_events(event | fields, "kind") == expected
    assert server.check_events(event | {"probabilities": [-3, 4, 0]}, "kind")["reason"] == "unscorable"


@pytest.mark.parametrize("event_count", [1, 100])
def test_telemetry_has_stated_timestamps_and_flat_features_without_the_excluded(harness, server, event_count):
    harness.publish_record("m", "naming", FeatureNaming(1, excluded=hash_feature_names(["email"])))
    fields = {"features": {"load": 0.1, "rider": {"age": 30, "email": "a@example.com"}}, "fallback": {"cost": 2}}
    server.check_events([EVENT | fields | {"timestamp": 1_780_000_000_000 + 500 * i} for i in range(event_count)])
    (block,) = harness.drain_blocks()
    assert list(block.predictions.features) == ["load", "rider.age"]
    assert block.predictions.time.tolist() == [1_780_000_000 + index / 2 for index in range(event_count)]
    assert block.fallbacks.cost.tolist() == [2] * event_count


def test_labels_fallbacks_and_failures_are_reported(harness, server):
    start_time = time.time()
    labels = [{"id": 17, "label": [19], "timestamp": "1970-01-02T00:00:00Z"}, {"id": "r2", "label": 3}]
    assert server.post_events("label", labels) == (204, "")
    assert server.post_events("fallback", {"id": 17, "answer": 18, "cost": 0.5}) == (204, "")
    _, verdicts = server.post_events("failure", [{"id": 1}, {"id": 2, "reason": "model_timeout"}])
    assert [(verdict["accepted"], verdict["reason"]) for verdict in verdicts] == [
        (False, "model_error"),
        (False, "model_timeout"),
    ]
    (block,) = harness.drain_blocks()
    assert (block.labels.ids.tolist(), block.labels.label.numbers.tolist()) == ([b"17", b"r2"], [19, 3])
    assert block.labels.time[0] == 86_400
    assert start_time <= block.labels.time[1] <= time.time()
    assert (block.fallbacks.answer.numbers.item(), block.fallbacks.cost.item()) == (18, 0.5)
    assert np.isnan(block.predictions.prediction.numbers).tolist() == [True, True]


def test_an_invalid_event_is_named_and_its_list_is_not_recorded(harness, server):
    invalid_fields = [
        ("id", None),
        ("id", ""),
        ("id", "é" * 129),
        ("timestamp", "confidential"),
        ("timestamp", 1e30),
        ("model_version", "v" * 97),
        ("features", "confidential"),
        ("features", [0] * 2_049),
        ("features", {"a": build_nested_list(32)}),
        ("prediction", [3, 4]),
        ("probabilities", [[0.5]]),
        ("uncertainty", {}),
        ("embedding", ["confidential"]),
        ("context", build_nested_list(33)),
        ("fallback", 1),
    ]
    for name, value in invalid_fields:
        status, body = server.post_events("check", [EVENT, EVENT | {name: value}])
        assert status == 422, name
        assert name in body["error"]
        assert "$[1]" in body["error"]
        assert "confidential" not in body["error"]
    invalid_bodies = [
        ("check", {"id": 1}, 422, "`prediction`"),
        ("check", {"prediction": 1}, 422, "`id`"),
        ("label", {"id": 1}, 422, "`label`"),
        ("label", [{"id": 1, "label": 1}, {"id": 1, "label": [3, 4]}], 422, "`label`"),
        ("failure", {"id": 1, "reason": "trusted"}, 422, "reason"),
        ("check", [EVENT] * 1_001, 422, "1000"),
        ("check", [EVENT | {"model_version": index} for index in range(9)], 422, "`model_version`"),
        ("check", '{"id": 1, "context": ' + "[" * 10**6, 422, "nested"),
        ("check", '{"id": 1, ', 400, "not JSON"),
        ("check", b"\xff", 400, "not JSON"),
        ("check", "", 400, "not JSON"),
    ]
    for endpoint, body, expected_status, expected_text in invalid_bodies:
        status, response = server.post_events(endpoint, body)
        assert (status, expected_text in response["error"]) == (expected_status, True), response
    assert not harness.drain_blocks()
    assert server.check_events(EVENT | {"context": build_nested_list(32)})["accepted"]


def test_any_json_is_either_refused_or_reported(tmp_path):
    harness = PoolHarness(tmp_path)
    harness.publish_policy("m", fit_bundle(traffic.make_classification_log))

    @given(st.dictionaries(st.sampled_from(FIELD_NAMES), JSON_VALUES, min_size=1, max_size=2), st.sampled_from([1, 64]))
    def check_fields(fields, event_count):
        body = json.dumps([EVENT | {"prediction": "c0", "label": 1} | fields] * event_count).encode()
        for endpoint in ENDPOINTS.values():
            try:
                endpoint.process_body(harness.pool, "m", body)
            except RequestError as error:
                assert (error.status, harness.drain_blocks()) == (422, [])
            else:
                (block,) = harness.drain_blocks()
                assert block.count_events() >= event_count
                assert not block.dropped

    check_fields()


def test_the_openapi_document_is_valid_and_describes_the_real_messages(harness, server):
    harness.publish_policy("m", fit_bundle(quantiles=(0.5, 0.9)), policy_version=2)
    _, document = server.send_request("GET", "/openapi.json")
    validate(document)

    def is_valid(value, definition):
        schema = definition["content"]["application/json"]["schema"] | {"components": document["components"]}
        return jsonschema.Draft202012Validator(schema).is_valid(value)

    for name in ENDPOINTS:
        operation, event = document["paths"][f"/v1/models/{{model}}/{name}"]["post"], EVENT | {"label": 1}
        for body in (event, [event], event | {"id": None}, [event] * 1_001):
            status, response = server.post_events(name, body)
            assert is_valid(body, operation["requestBody"]) == (status < 400)
            definition = operation["responses"][str(status) if status < 400 else "default"]
            assert status == 204 or (is_valid(response, definition) and not is_valid({}, definition))
