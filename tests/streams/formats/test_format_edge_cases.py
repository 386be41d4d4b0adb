"""Records that each format's specification allows, but that its usual producers do not write."""

import json
import struct
from base64 import b64encode

import pytest
from producers.messages import Message, build_headers
from support.decoding import RECORD_TIMESTAMP, build_records, decode_records


def build_tensor(name, shape, data):
    return {"name": name, "datatype": "FP32", "shape": shape, "data": data}


def encode_protobuf_field(field_number, data):
    """Encode a length-delimited field of fewer than 128 bytes."""
    return bytes([field_number << 3 | 2, len(data)]) + data


@pytest.mark.parametrize("data", [[0.7, 0.2, 0.1, 0.05, 0.15, 0.8], [[0.7, 0.2, 0.1], [0.05, 0.15, 0.8]]])
def test_flat_and_nested_tensors_are_row_major(data):
    request = {"id": "r", "inputs": [build_tensor("x", [2, 2], [1, 2, 3, 4])], "outputs": [{"name": "proba"}]}
    response = {"id": "r", "outputs": [build_tensor("proba", [2, 3], data)], "model_version": None}
    result = decode_records(build_records(response, request), format="oip", feature_order=["a", "b"])
    assert result.get_prediction_rows() == [
        {"id": "r", "prediction": 0, "a": 1, "b": 2, "p_0": 0.7, "p_1": 0.2, "p_2": 0.1},
        {"id": "r#1", "prediction": 2, "a": 3, "b": 4, "p_0": 0.05, "p_1": 0.15, "p_2": 0.8},
    ]


def test_two_outputs_with_unconventional_names_need_a_mapping():
    records = build_records({"id": "r", "outputs": [build_tensor("mean", [1], [5]), build_tensor("std", [1], [2])]})
    assert decode_records(records, format="oip").dead_letter_causes == ["it has no prediction at predictions[*]"]
    table = decode_records(
        records, format="oip", prediction="outputs.mean[*]", uncertainty="outputs.std[*]"
    ).predictions
    assert (table.prediction.numbers.tolist(), table.uncertainty.numbers.tolist()) == ([5], [2])


@pytest.mark.parametrize(
    ("body", "expected_cause"),
    [
        ({"id": "r", "outputs": [build_tensor("y", [3], [1, 2])]}, "does not match its shape"),
        ({"id": "r", "outputs": [build_tensor("y", [10**12, 10**12], [])]}, "does not match its shape"),
        ({"error": "out of memory"}, "is an error response"),
    ],
)
def test_invalid_response_reports_its_cause(body, expected_cause):
    (cause,) = decode_records(build_records(body), format="oip").dead_letter_causes
    assert expected_cause in cause


@pytest.mark.parametrize(
    ("datatype", "raw_contents"),
    [("FP16", struct.pack("<2e", 1.5, -2)), ("BF16", b"\xc0\x3f\x00\xc0"), ("FP32", struct.pack("<2f", 1.5, -2))],
)
def test_raw_tensors_are_little_endian(datatype, raw_contents):
    tensor = b"".join(map(encode_protobuf_field, (1, 2, 3), (b"y", datatype.encode(), b"\x02")))
    response = b"".join(map(encode_protobuf_field, (3, 5, 6), (b"r", tensor, raw_contents)))
    model_table = {"predictions": {"topic": "t", "format": "oip-protobuf"}, "requests": False}
    assert decode_records(build_records(response), model_table).get_prediction_rows() == [
        {"id": "r", "prediction": 1.5},
        {"id": "r#1", "prediction": -2},
    ]


def test_seldon_v2_reads_json_and_an_upstream_response_as_the_request():
    headers = build_headers(**{"x-request-id": "q"})
    upstream_response = Message("a.inputs", 0, {"outputs": [build_tensor("km", [1], [3])]}, headers=headers)
    response = Message("a.outputs", 0, {"outputs": [build_tensor("eta", [1, 1], [9])]}, headers=headers)
    model_table = {"predictions": {"topic": "a.outputs", "format": "seldon-v2"}}
    result = decode_records(build_records(upstream_response, response), model_table)
    assert result.get_prediction_rows() == [{"id": "q", "prediction": 9, "km": 3}]


def test_seldon_v1_reads_bridged_events_named_classes_and_feedback_by_puid():
    def build_event(event_type, body, request_id="q"):
        headers = build_headers(
            ce_id=event_type, ce_specversion="1.0", ce_type=f"io.seldon.serving.{event_type}", ce_requestid=request_id
        )
        return Message("t", 0, body, headers=headers)

    tensor = {"tensorShape": {"dim": [{"size": "1"}, {"size": "2"}]}, "floatVal": [1, 2]}
    truth = {"data": {"names": ["no", "yes"], "ndarray": [[1, 0]]}}
    records = build_records(
        build_event("inference.request", {"data": {"names": ["a", "b"], "tftensor": tensor}}),
        build_event("inference.response", {"data": {"names": ["no", "yes"], "ndarray": [[0.3, 0.7]]}}),
        build_event("feedback", {"response": {"meta": {"puid": "q"}}, "truth": truth}, request_id="other"),
    )
    result = decode_records(records, format="seldon-v1")
    assert result.get_prediction_rows() == [{"id": "q", "prediction": "yes", "a": 1, "b": 2, "p_no": 0.3, "p_yes": 0.7}]
    assert result.get_labels_by_id() == {"q": "no"}


def test_kserve_reads_the_v1_columnar_form():
    def build_event(event_type, body):
        headers = build_headers(**{"Ce-Id": "q", "Ce-Type": f"org.kubeflow.serving.inference.{event_type}"})
        return Message("t", 0, body, headers=headers)

    records = build_records(
        build_event("request", {"inputs": {"a": [1], "b": [[2, 3]]}}), build_event("response", {"outputs": [4]})
    )
    assert decode_records(records, format="kserve").get_prediction_rows() == [
        {"id": "q", "prediction": 4, "a": 1, "b[0]": 2, "b[1]": 3}
    ]


def test_structured_cloud_event_needs_no_content_type_and_may_have_base64_data():
    empty_event = {"specversion": "1.0", "id": "p", "source": "/", "type": "t", "time": "2026-03-02T00:00:05Z"}
    event = empty_event | {"data_base64": b64encode(b'{"prediction": 3}').decode()}
    result = decode_records(build_records(event, empty_event), format="cloudevents")
    assert result.get_prediction_rows() == [{"id": "p", "prediction": 3}]
    assert result.predictions.time.tolist() == [RECORD_TIMESTAMP + 5]
    assert result.tombstone_count == 1


@pytest.mark.parametrize(("encoded_label", "expected_label"), [("B1M=", 18.75), ("/wY=", -2.5), (18.75, 18.75)])
def test_connect_converts_decimals_and_dates(encoded_label, expected_label):
    decimal_type = {"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}}
    date_type = {"type": "int32", "name": "org.apache.kafka.connect.data.Date"}
    event = {
        "schema": {"type": "struct", "fields": [{"field": "label"} | decimal_type, {"field": "timestamp"} | date_type]},
        "payload": {"label": encoded_label, "timestamp": RECORD_TIMESTAMP // 86_400},
    }
    key = b'{"schema": {"type": "int64"}, "payload": 7}'
    model_table = {"labels": {"topic": "t", "format": "connect", "id": "@key.payload"}}
    result = decode_records(build_records(Message("t", 0, event, key)), model_table)
    assert result.get_labels_by_id() == {"7": expected_label}
    assert result.labels.time.tolist() == [RECORD_TIMESTAMP]


def test_debezium_reads_rows_and_skips_deletes():
    change_ms = RECORD_TIMESTAMP * 1_000 + 500

    def build_change_event(operation, after):
        return {"op": operation, "before": {"id": 9}, "after": after, "source": {"ts_ms": change_ms}, "ts_ms": 1}

    records = build_records(
        build_change_event("r", {"id": 1, "label": 2}),
        build_change_event("d", None),
        None,
        build_change_event("t", None),
        build_change_event("c", '{"id": 2, "label": 3}'),
        {"id": 3, "label": 4, "__deleted": "true"},
        {"id": 4, "label": 5, "__deleted": "false", "__source_ts_ms": change_ms},
    )
    result = decode_records(records, {"labels": {"topic": "t", "format": "debezium"}})
    assert result.get_labels_by_id() == {"1": 2, "2": 3, "4": 5}
    assert (result.tombstone_count, result.dead_letter_causes) == (4, [])
    assert set(result.labels.time) == {RECORD_TIMESTAMP + 0.5}


def test_connect_record_that_begins_like_the_previous_one_is_still_validated():
    def encode_envelope(scale, payload_text):
        decimal_type = {"name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": scale}}
        schema = {"type": "struct", "fields": [decimal_type | {"field": "prediction"}]}
        return f'{{"schema":{json.dumps(schema)},"payload":{payload_text}}}'.encode()

    payload_text = '{"id":1,"prediction":"ZA=="}'  # The unscaled value is 100.
    valid_values = [encode_envelope(scale, payload_text) for scale in ("1", "1", "2", "1")]
    invalid_values = [valid_values[0][:-1] + b"]", encode_envelope("1", f'{payload_text},"other":1')]
    values = [*valid_values, *invalid_values, valid_values[0] + b"\n"]
    result = decode_records(build_records(*values), format="connect")
    assert result.predictions.prediction.numbers.tolist() == [10, 10, 1, 10, 10]
    assert [cause.kind.partition(":")[0] for cause in result.dead_letter_causes] == ["invalid_json", "missing"]


@pytest.mark.parametrize("other_time", ["2026-03-02T01:00:00+01:00", "2026-03-02T00:00:00", "2026-03-02 00:00:00 UTC"])
def test_cloud_event_times_with_and_without_a_zone_are_the_same_instant(other_time):
    events = [
        {"specversion": "1.0", "id": time, "time": time, "data": {"prediction": 1.5}}
        for time in ("2026-03-02T00:00:00Z", other_time)
    ]
    predictions = decode_records(build_records(*events), format="cloudevents").predictions
    assert (predictions.time.tolist(), predictions.has_kafka_time) == ([RECORD_TIMESTAMP] * 2, None)
