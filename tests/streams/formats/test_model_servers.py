"""What KServe and Seldon Core 2 write with other than their default settings."""

import json
import struct
from dataclasses import replace

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient, header_schema_id_serializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from producers.framed import SERIALIZER_OPTIONS, bind_serializer
from producers.messages import FEATURE_NAMES, add_row_labels, build_cloud_event, serialize_with_server
from support.decoding import build_records, decode_records
from support.topics import InMemoryTopics

from trimtab.broker.cluster import ClusterClient
from trimtab.broker.embedded import start_embedded_broker
from trimtab.explain.lookup import build_trace, find_request
from trimtab.protocol.blocks import encode_block
from trimtab.protocol.topics import Topics

EVENT_UUID, BODY_UUID = "0b0e8a52-6f0c-4c57-9d3e-5a1f2b7c8d90", "f47c1d20-3b9a-4e61-8a02-77d5c6e4b1aa"


def build_kserve_event(event_type, event_id, body, is_structured=False):
    attributes = {"id": event_id, "type": f"org.kubeflow.serving.inference.{event_type}"}
    if isinstance(body, bytes):
        attributes["datacontenttype"] = "application/octet-stream"
    return build_cloud_event("t", 1_772_409_600_000, attributes, body, is_structured)


def build_tensor(name, shape, data):
    return {"name": name, "datatype": "FP64", "shape": shape, "data": data}


def assert_rows_equal(result, source_rows):
    assert not result.dead_letter_causes
    expected_rows = {row["id"]: row for row in source_rows[["id", "prediction", *FEATURE_NAMES]].to_dict("records")}
    assert {row["id"]: row for row in result.get_prediction_rows()} == expected_rows


def init_and_decode(messages, registry_url=None):
    """Decode `messages` with the mapping that `init` infers for them."""
    topic_names = {message.topic for message in messages}
    values_by_topic = {name: [message for message in messages if message.topic == name] for name in topic_names}
    topics = InMemoryTopics(registry_url, **values_by_topic)
    ((model_name, model_table),) = topics.run_init().items()
    return topics.decode_topics(model_table, model_name)


def test_binary_tensors_are_decoded_with_and_without_the_kserve_logger(source_rows):
    rows = source_rows[:60]
    results = serialize_with_server("kserve-binary", rows)
    assert all(b"binary_data_size" in value for _, *values in results for value in values)
    events = [
        build_kserve_event(event_type, batch["id"], value, is_structured=index % 2)
        for index, (batch, *values) in enumerate(results)
        for event_type, value in zip(("request", "response"), values, strict=True)
    ]
    assert_rows_equal(decode_records(build_records(*events), format="kserve"), rows)
    bodies = build_records(*[value for _, *values in results for value in values])
    assert_rows_equal(init_and_decode(add_row_labels(bodies, rows, "t", "oip")[0]), rows)


def test_binary_and_json_tensors_can_be_mixed_and_a_truncated_one_is_refused():
    binary_tensor = {"name": "é", "datatype": "UINT8", "shape": [1], "parameters": {"binary_data_size": 1}}
    request = {"id": "r", "inputs": [build_tensor("a", [1], [5]), binary_tensor]}
    header = json.dumps(request, ensure_ascii=False).encode()
    response = {"id": "r", "outputs": [build_tensor("y", [1], [1])]}
    result = decode_records(build_records(header + struct.pack("B", 32), response, header), format="oip")
    assert result.get_prediction_rows() == [{"id": "r", "prediction": 1, "a": 5, "é": 32}]
    assert result.dead_letter_causes == ["a tensor's binary_data_size does not fit in the record"]


@pytest.mark.parametrize(
    ("shape", "data", "is_valid"),
    [
        ([-1, 3], [1, 2, 3, 4, 5, 6], True),
        ([2, -1], [1, 2, 3, 4, 5, 6], True),
        ([-1, -1], [[1, 2, 3], [4, 5, 6]], True),
        ([-1, -1], [1, 2, 3, 4, 5, 6], False),
        ([-1, 4], [1, 2, 3, 4, 5, 6], False),
        ([-1, 0], [1, 2, 3, 4, 5, 6], False),
        ([-2, -3], [1, 2, 3, 4, 5, 6], False),
    ],
)
def test_a_dimension_of_minus_one_is_inferred(shape, data, is_valid):
    request = {"id": "r", "inputs": [build_tensor("x", shape, data)]}
    response = {"id": "r", "outputs": [build_tensor("y", [-1], [7, 8])]}
    result = decode_records(build_records(request, response), format="oip", feature_order=["a", "b", "c"])
    if is_valid:
        assert result.get_prediction_rows()[1] == {"id": "r#1", "prediction": 8, "a": 4, "b": 5, "c": 6}
    else:
        assert result.dead_letter_causes == ["a tensor's data does not match its shape"]


@pytest.mark.parametrize("has_schema_header", [False, True])
def test_seldon_v2_reads_framed_protobuf_with_no_registry(has_schema_header, get_messages, source_rows, registry):
    """Confluent's serializer frames the messages, whose fields it preserves as unknown fields of an empty type."""
    proto_file = descriptor_pb2.FileDescriptorProto(name="v2.proto", message_type=[{"name": "In"}, {"name": "Out"}])
    pool = descriptor_pool.DescriptorPool()
    pool.Add(proto_file)
    client = SchemaRegistryClient({"url": registry.url})
    options = SERIALIZER_OPTIONS | ({"schema.id.serializer": header_schema_id_serializer} if has_schema_header else {})

    def frame_message(message):
        if "seldon.prod" not in message.topic:
            return replace(message)
        type_name = "In" if message.topic.endswith("inputs") else "Out"
        message_class = message_factory.GetMessageClass(pool.FindMessageTypeByName(type_name))
        serialize_datum = bind_serializer(ProtobufSerializer(message_class, client, options), message.topic)
        value, headers = serialize_datum(message_class.FromString(message.value))
        return replace(message, value=value, headers=[*message.headers, *headers])

    messages, _ = get_messages("seldon-v2")
    framed_messages = list(map(frame_message, messages[:300]))
    rows = source_rows[source_rows.timestamp_ms < messages[300].timestamp]
    result = init_and_decode([message for message in framed_messages if message.timestamp < messages[300].timestamp])
    assert_rows_equal(result, rows)


def build_kserve_exchange(event_id, request_id, response_id):
    """Return the events of one request with two rows, the response first."""
    request = {"inputs": [build_tensor("x", [2], [1, 2])]} | ({"id": request_id} if request_id else {})
    response = {"id": response_id, "outputs": [build_tensor("y", [2], [3, 4])]}
    return [build_kserve_event("response", event_id, response), build_kserve_event("request", event_id, request, True)]


@pytest.mark.parametrize(
    ("event_id", "request_id", "response_id", "mapping", "expected_id"),
    [
        (EVENT_UUID, "trip-1", "trip-1", {}, "trip-1"),
        (EVENT_UUID, BODY_UUID, BODY_UUID, {}, BODY_UUID),
        (EVENT_UUID, "trip-1", None, {}, "trip-1"),
        (EVENT_UUID, None, BODY_UUID, {}, EVENT_UUID),
        ("trip-1", BODY_UUID, BODY_UUID, {}, "trip-1"),
        (EVENT_UUID, None, BODY_UUID, {"id": "id"}, BODY_UUID),
        (EVENT_UUID, BODY_UUID, BODY_UUID, {"id": "@header.ce_id"}, EVENT_UUID),
    ],
)
def test_kserve_rows_have_the_id_that_the_caller_knows(event_id, request_id, response_id, mapping, expected_id):
    records = build_records(*build_kserve_exchange(event_id, request_id, response_id))
    result = decode_records(records, format="kserve", **mapping)
    assert result.get_prediction_rows() == [
        {"id": expected_id, "prediction": 3, "x": 1},
        {"id": f"{expected_id}#1", "prediction": 4, "x": 2},
    ]
    row_id = f"{expected_id}#1".encode()
    trace = build_trace(result.blocks, row_id, build_trace(result.blocks, row_id).pair_key)
    assert (*trace.prediction.prediction.numbers, *trace.prediction.features["x"].numbers) == (4, 2)


@pytest.mark.parametrize(("has_request_id", "label_id"), [(True, BODY_UUID), (False, BODY_UUID), (False, EVENT_UUID)])
def test_init_selects_the_kserve_id_that_labels_have(has_request_id, label_id):
    messages = []
    for index in range(50):
        event_id, body_id = f"{EVENT_UUID[:-2]}{index:02}", f"{BODY_UUID[:-2]}{index:02}"
        messages += build_kserve_exchange(event_id, body_id if has_request_id else None, body_id)
    labels = [{"request": f"{label_id[:-2]}{index:02}", "actual": 3.5 + index} for index in range(50)]
    result = init_and_decode(build_records(*messages) + build_records(*labels, topic="outcomes"))
    assert len(result.get_labels_by_id()) == 50
    assert set(result.get_labels_by_id()) <= {row["id"] for row in result.get_prediction_rows()}


def test_explain_finds_a_kserve_response_in_a_block_without_the_rows_id():
    events = build_records(*build_kserve_exchange(EVENT_UUID, BODY_UUID, BODY_UUID))
    values = [value for event in events for value in encode_block(*decode_records([event], format="kserve").blocks)]
    assert [BODY_UUID.encode() in value for value in values] == [False, True]
    with start_embedded_broker() as address:
        cluster, topics = ClusterClient([address]), Topics.from_prefix("t")
        cluster.auto_create_topic(topics.blocks)
        cluster.send_records(topics.blocks, [("eta", b"eta", value) for value in values])
        row = find_request(cluster, topics, "eta", BODY_UUID.encode()).prediction
    assert (*row.prediction.numbers, *row.features["x"].numbers) == (3, 1)
