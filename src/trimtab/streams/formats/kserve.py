"""The KServe inference logger: CloudEvents whose data is the body of a V1 or V2 request or response."""

import re
from functools import partial
from typing import Any

from trimtab.streams.formats.binary_tensors import parse_http_body
from trimtab.streams.formats.cloudevents import get_event_type, unwrap_cloud_event
from trimtab.streams.formats.format import Format, Headers, ParseFunction, get_header_text, get_same_topic
from trimtab.streams.formats.oip import expand_tensors, is_tensor_list
from trimtab.streams.formats.tensors import ROW_FIELDS, build_instances, map_output_tensors

_EVENT_TYPE_PREFIX = "org.kubeflow.serving.inference"
# A transformer or an explainer logs under the same id as its predictor.
_PREDICTOR_FILTER = frozendict({"@header.ce_component | 'predictor'": "predictor"})
_GENERATED_ID_PATTERN = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}")  # A random UUID.


def normalize_inference_body(body: Any) -> Any:
    """Add the keys that ROW_FIELDS reads to a V1 or V2 body, in place, and return the body."""
    inputs, outputs = body.get("inputs"), body.get("outputs")
    if is_tensor_list(inputs) or is_tensor_list(outputs):
        return expand_tensors(body)
    # V1 also has a columnar form: one tensor, or several by name.
    if inputs is not None:
        body["instances"] = build_instances(inputs) if type(inputs) is dict else inputs
    if outputs is not None and "instances" not in body:
        body |= map_output_tensors(outputs if type(outputs) is dict else {"outputs": outputs})
    if type(rows := body.get("instances")) is list and rows and type(rows[0]) not in (list, dict):
        body["instances"] = [[row] for row in rows]
    return body


def _decode_logger_event(value: bytes, headers: Headers, parse: ParseFunction) -> Any:
    body = unwrap_cloud_event(value, headers, partial(parse_http_body, parse))
    if body is None:
        return None
    body["caller_id"] = _get_caller_id(body, headers)
    return normalize_inference_body(body)


def _get_caller_id(body: Any, headers: Headers) -> Any:
    """Return the body's id if the caller identifies the request by it, and otherwise None.

    The logger generates the event's id unless the caller sends `Ce-Id`. The server generates the id of a response whose
    request has none, so a UUID in a response is not known to be the caller's.
    """
    body_id = body.get("id") or None
    if body_id is None or not _GENERATED_ID_PATTERN.fullmatch(get_header_text(headers, "ce_id")):
        return None
    is_request = get_header_text(headers, "ce_type").endswith(".request")
    return body_id if is_request or not _GENERATED_ID_PATTERN.fullmatch(str(body_id)) else None


KSERVE = Format(
    decode=_decode_logger_event,
    recognises=lambda sample: get_event_type(sample).startswith(_EVENT_TYPE_PREFIX),
    fields={**ROW_FIELDS, "id": "caller_id | @header.ce_id", "timestamp": "@header.ce_time"},
    where={
        "requests": {"@header.ce_type": f"{_EVENT_TYPE_PREFIX}.request", **_PREDICTOR_FILTER},
        "predictions": {"@header.ce_type": f"{_EVENT_TYPE_PREFIX}.response", **_PREDICTOR_FILTER},
    },
    model_path="@header.ce_inferenceservicename",
    derive_request_topic=get_same_topic,
    pair_id_path="@header.ce_id",
)
