"""A list of plain predictions takes a faster path, which has the results of the general one."""

import json
import time

import numpy as np
import pytest
from support import traffic
from support.servers import EVENT, PoolHarness, build_prediction_events, fit_bundle

from trimtab.protocol.blocks import encode_block
from trimtab.server.endpoints import ENDPOINTS, CheckEndpoint, Endpoint
from trimtab.server.errors import RequestError
from trimtab.server.plain_lists import decode_plain_list

EVENT_COUNT = 70
FEATURES = EVENT["features"]


def process_events(directory, endpoint_type, make_log, events):
    """Return the verdicts and the encoded blocks, or the error."""
    harness = PoolHarness(directory / endpoint_type.__name__)
    harness.publish_policy("m", fit_bundle(make_log))
    try:
        verdicts = endpoint_type.process_body(ENDPOINTS["check"], harness.pool, "m", json.dumps(events).encode())
    except RequestError as error:
        return error.status, str(error), harness.drain_blocks()
    return verdicts, [message for block in harness.drain_blocks() for message in encode_block(block)]


def assert_paths_agree(directory, events, is_plain, make_log=traffic.make_regression_log):
    events = [{"timestamp": 1_780_000_000 + index} | event for index, event in enumerate(events)]
    assert bool(decode_plain_list(json.dumps(events).encode())) == is_plain
    results = [process_events(directory, path, make_log, events) for path in (CheckEndpoint, Endpoint)]
    assert results[0] == results[1]


@pytest.mark.parametrize("make_log", [traffic.make_regression_log, traffic.make_classification_log])
def test_a_log_has_the_same_verdicts_and_blocks(tmp_path, make_log):
    assert_paths_agree(tmp_path, build_prediction_events(make_log(EVENT_COUNT)), True, make_log)


def test_a_class_that_the_policy_lacks_is_evaluated_row_by_row(tmp_path):
    events = build_prediction_events(traffic.make_classification_log(EVENT_COUNT))
    events[3]["prediction"] = "new"
    assert_paths_agree(tmp_path, events, True, traffic.make_classification_log)


PLAIN_FIELDS = [
    *[{"features": FEATURES | {"load": value}} for value in (None, True, "0.5", "007", 1, 1e300, 2**70)],
    *[{"features": FEATURES | {name: 1.5}} for name in ("new", 'a"b', "}", "", "__class__", "x" * 200)],
    *({"features": features} for features in (dict(reversed(FEATURES.items())), {"load": 0.5}, {}, [0.5])),
    *({"id": 17}, {"id": "\U0001f600" * 64}, {"prediction": "101"}, {"prediction": True}, {"uncertainty": "0.5"}),
    *({"timestamp": "2026-03-02T09:30:00Z"}, {"timestamp": 1_780_000_000_500}, {"probabilities": [-3, 4]}),
]
OTHER_FIELDS = [
    *[{"features": FEATURES | {"load": value}} for value in ({"mean": 0.5}, [0.5], np.nan)],
    *({"id": ""}, {"id": 17.0}, {"id": "é" * 129}, {"id": 10**300}, {"timestamp": 1e30}, {"timestamp": "noon"}),
    *({"prediction": "[101]"}, {"prediction": [3, 4]}, {"prediction": None}, {"features": None}),
    *({"model_version": "v" * 97}, {"decision": "a"}, {"fallback": {"cost": 2}}, {"unknown": 1}),
]


@pytest.mark.parametrize("index", [0, 5, None], ids=["first", "later", "all"])
def test_unusual_fields_have_the_same_result(tmp_path, index):
    for is_plain, cases in ((True, PLAIN_FIELDS), (False, OTHER_FIELDS)):
        for fields in cases:
            events = [EVENT | {"id": row} | (fields if index in (row, None) else {}) for row in range(EVENT_COUNT)]
            assert_paths_agree(tmp_path, events, is_plain)


@pytest.mark.parametrize(("versions", "is_plain"), [([7], True), ([7, None], False), ([1, 1.0], False)])
def test_a_plain_list_has_one_version(tmp_path, versions, is_plain):
    events = [EVENT | {"model_version": version} for version in versions * EVENT_COUNT]
    assert_paths_agree(tmp_path, events, is_plain)


@pytest.mark.parametrize("first_timestamp", [None, 86_400])
def test_an_event_without_a_timestamp_gets_the_servers_time(harness, server, first_timestamp):
    start_time = time.time()
    server.check_events([EVENT | {"timestamp": first_timestamp}, *[EVENT] * EVENT_COUNT])
    (block,) = harness.drain_blocks()
    first_time, *other_times = block.predictions.time.tolist()
    assert start_time <= min(other_times) <= max(other_times) <= time.time()
    assert first_time == (first_timestamp or other_times[0])
