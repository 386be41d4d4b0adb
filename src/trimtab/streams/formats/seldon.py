"""Seldon Core v1's request logging, written directly to Kafka or through a CloudEvents bridge."""

from base64 import b64decode
from typing import Any

import numpy as np

from trimtab.streams.formats.cloudevents import get_event_type, unwrap_cloud_event
from trimtab.streams.formats.format import Format, Headers, ParseFunction, get_header_text, get_same_topic
from trimtab.streams.formats.kserve import normalize_inference_body
from trimtab.streams.formats.tensors import ROW_FIELDS, split_tensor_rows

_EVENT_TYPE_PREFIX = "io.seldon.serving"
_EVENT_TYPE_PATH = "@header.type | @header.ce_type"
_UNNAMED_COLUMN = "t:0"  # Seldon's placeholder for the first column when columns have no names.
_TENSORFLOW_DTYPES = frozendict(DT_FLOAT="<f4", DT_DOUBLE="<f8", DT_INT32="<i4", DT_INT64="<i8")


def _parse_message_rows(message: dict[str, Any]) -> list[Any] | None:
    """Return the rows of a SeldonMessage, as objects if its columns are named. Returns None if it has no `data`."""
    if type(data := message.get("data")) is not dict:
        return None
    if "ndarray" in data:
        rows = data["ndarray"]
    elif "tensor" in data:
        rows = split_tensor_rows(data["tensor"]["values"], data["tensor"]["shape"])
    else:
        rows = _parse_tensorflow_rows(data["tftensor"])
    names = data.get("names") or ()
    if not names or names[0] == _UNNAMED_COLUMN or not rows:
        return list(rows)
    if type(rows[0]) is not list:  # A vector is one row if it has one value for each name, and otherwise one column.
        rows = [rows] if len(names) == len(rows) > 1 else [[row] for row in rows]
    return [dict(zip(names, row, strict=True)) if len(row) == len(names) else row for row in rows]


def _parse_tensorflow_rows(tensor: dict[str, Any]) -> list[Any]:
    shape = [int(dimension["size"]) for dimension in tensor["tensorShape"].get("dim", ())]
    if "tensorContent" in tensor:
        values = np.frombuffer(b64decode(tensor["tensorContent"]), _TENSORFLOW_DTYPES[tensor["dtype"]]).tolist()
    else:
        values = next(values for name, values in tensor.items() if name.endswith("Val"))
    return split_tensor_rows(values, shape)


def _decode_seldon_event(value: bytes, headers: Headers, parse: ParseFunction) -> Any:
    if (body := unwrap_cloud_event(value, headers, parse)) is None:
        return None
    if type(body.get("truth")) is dict:
        body["truths"] = _parse_message_rows(body["truth"])
    elif (rows := _parse_message_rows(body)) is not None:
        # Requests and responses have the same structure. Only a header distinguishes them.
        if get_header_text(headers, "type", "ce_type").endswith(".request"):
            body["instances"] = [row if type(row) in (list, dict) else [row] for row in rows]
        else:
            body["predictions"] = rows
    else:  # A deployment can also use the TensorFlow protocol, or V2.
        return normalize_inference_body(body)
    return body


SELDON_V1 = Format(
    decode=_decode_seldon_event,
    recognises=lambda sample: (sample.get_header("type") or get_event_type(sample)).startswith(_EVENT_TYPE_PREFIX),
    fields={
        **ROW_FIELDS,
        "id": "response.meta.puid | @header.requestid | @header.ce_requestid",
        "timestamp": "@header.ce_time",
        "label": "truths[*]",
    },
    where={
        "requests": {_EVENT_TYPE_PATH: f"{_EVENT_TYPE_PREFIX}.inference.request"},
        "predictions": {_EVENT_TYPE_PATH: f"{_EVENT_TYPE_PREFIX}.inference.response"},
        "labels": {_EVENT_TYPE_PATH: f"{_EVENT_TYPE_PREFIX}.feedback"},
    },
    model_path="@header.modelid | @header.ce_modelid",
    derive_request_topic=get_same_topic,
    has_feedback=True,
)
