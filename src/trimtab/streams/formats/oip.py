"""The Open Inference Protocol (V2), and the model servers that write it to Kafka."""

import re
from typing import Any

from trimtab.streams.formats.binary_tensors import has_binary_tensors, parse_http_body
from trimtab.streams.formats.format import Format, Headers, ParseFunction, RecordSample, Unreadable, get_same_topic
from trimtab.streams.formats.tensors import ROW_FIELDS, Tensors, build_instances, map_output_tensors, split_tensor_rows
lazy from trimtab.streams.formats.oip_protobuf import is_inference_message, parse_inference_message

_REQUEST_ID_PATH = "id | @header.x-request-id | @key"
_SELDON_V2_TOPIC_PATTERN = re.compile(r"\.(model|pipeline)\..+\.(inputs|outputs)\Z")


def is_tensor_list(value: Any) -> bool:
    """Return whether `value` is a list of tensors with data. A request's `outputs` only names tensors."""
    return (
        type(value) is list and value != [] and type(first := value[0]) is dict and "shape" in first and "data" in first
    )


def _parse_tensor_list(tensor_list: list[dict[str, Any]]) -> Tensors:
    return {tensor["name"]: split_tensor_rows(tensor["data"], tensor["shape"]) for tensor in tensor_list}


def expand_tensors(body: Any) -> Any:
    """Key a JSON body's tensors by name and add the keys that ROW_FIELDS reads, in place. Returns the body."""
    if is_tensor_list(body.get("inputs")):
        body["inputs"] = _parse_tensor_list(body["inputs"])
        body["instances"] = build_instances(body["inputs"])
    if is_tensor_list(body.get("outputs")):
        body |= map_output_tensors(_parse_tensor_list(body["outputs"]))
    elif body.get("error"):
        raise Unreadable("it is an error response from the model server", "error_response")
    return body


def _decode_json(value: bytes, headers: Headers, parse: ParseFunction) -> Any:
    return expand_tensors(parse_http_body(parse, value, headers))


def _decode_json_or_protobuf(value: bytes, headers: Headers, parse: ParseFunction) -> Any:
    """Expose the output tensors as inputs too, unless the message has inputs.

    Only the topic distinguishes a protobuf request from a response, and in a pipeline one model's response is the next
    model's request.
    """
    if value[:1] == b"{":
        body = expand_tensors(parse_http_body(parse, value, headers))
    else:
        body, tensors = parse_inference_message(value, headers)
        body |= map_output_tensors(tensors)
    if "instances" not in body and type(body.get("outputs")) is dict:
        body["inputs"], body["instances"] = body["outputs"], build_instances(body["outputs"])
    return body


def _has_json_tensors(sample: RecordSample) -> bool:
    tensor_lists = (sample.body.get("inputs"), sample.body.get("outputs"))
    return any(map(is_tensor_list, tensor_lists)) or has_binary_tensors(sample.value)


def _has_protobuf_tensors(sample: RecordSample) -> bool:
    return is_inference_message(sample.value, sample.headers)


def _is_mlserver_record(sample: RecordSample) -> bool:
    if sample.get_header("mlserver_model"):
        return True
    return sample.get_header("ce_specversion") == "0.3" and _has_json_tensors(sample)


def _is_seldon_v2_record(sample: RecordSample) -> bool:
    return "x_request_id" in sample.headers and bool(_SELDON_V2_TOPIC_PATTERN.search(sample.topic))


def _replace_last(topic: str, old: str, new: str) -> str:
    """Return `topic` with the last occurrence of `old` replaced by `new`, or "" if there is none."""
    return new.join(topic.rsplit(old, 1)) if old in topic else ""


OIP = Format(
    decode=_decode_json,
    recognises=_has_json_tensors,
    fields={**ROW_FIELDS, "id": _REQUEST_ID_PATH},
    model_path="model_name",
    derive_request_topic=get_same_topic,
)
OIP_PROTOBUF = Format(
    decode=_decode_json_or_protobuf,
    recognises=_has_protobuf_tensors,
    fields={**ROW_FIELDS, "id": _REQUEST_ID_PATH},
    model_path="model_name",
    derive_request_topic=lambda topic: (
        _replace_last(topic, "response", "request") or _replace_last(topic, "output", "input")
    ),
)
MLSERVER = Format(
    decode=_decode_json,
    recognises=_is_mlserver_record,
    fields={**ROW_FIELDS, "id": "@key | @header.ce-id | id"},
    model_path="@header.ce-modelid | @header.mlserver-model | model_name",
    derive_request_topic=lambda topic: _replace_last(topic, "output", "input"),
)
SELDON_V2 = Format(
    decode=_decode_json_or_protobuf,
    recognises=_is_seldon_v2_record,
    fields={**ROW_FIELDS, "id": "@header.x-request-id"},
    derive_request_topic=lambda topic: _replace_last(topic, ".outputs", ".inputs"),
)
