"""Tensor data as bytes: the raw contents of a protobuf message, and the binary tensor extension of HTTP."""

from json import JSONDecodeError, JSONDecoder
from typing import Any

import numpy as np

from trimtab.streams.formats.format import Headers, ParseFunction, Unreadable
from trimtab.streams.formats.payload import parse_json

_DTYPE_CODES = (
    {"BOOL": "?", "FP16": "<f2", "FP32": "<f4", "FP64": "<f8"}
    | {f"INT{8 * byte_count}": f"<i{byte_count}" for byte_count in (1, 2, 4, 8)}
    | {f"UINT{8 * byte_count}": f"<u{byte_count}" for byte_count in (1, 2, 4, 8)}
)
_NUMPY_DTYPES = frozendict({datatype: np.dtype(code) for datatype, code in _DTYPE_CODES.items()})
DATATYPES = frozenset({*_NUMPY_DTYPES, "BF16", "BYTES"})
_SIZE_PARAMETER = "binary_data_size"


def decode_raw_contents(contents: bytes, datatype: str) -> list[Any]:
    """Return the elements of a flat, little-endian tensor. Those of the datatype BYTES are returned as text."""
    if datatype == "BYTES":  # Each element has a 4-byte length prefix.
        elements, start = [], 0
        while start < len(contents):
            length = int.from_bytes(contents[start : start + 4], "little")
            elements.append(contents[start + 4 : start + 4 + length].decode(errors="replace"))
            start += 4 + length
        return elements
    if datatype == "BF16":  # The upper 16 bits of an FP32.
        return list((np.frombuffer(contents, "<u2").astype(np.uint32) << 16).view(np.float32).tolist())
    return list(np.frombuffer(contents, _NUMPY_DTYPES[datatype]).tolist())


def has_binary_tensors(value: bytes) -> bool:
    return b'"binary_data_size"' in value and value.lstrip()[:1] == b"{"


def parse_http_body(parse: ParseFunction, value: bytes, headers: Headers) -> Any:
    """Like `parse`, but also accepts JSON that is followed by binary tensors, which become the tensors' `data`."""
    if not has_binary_tensors(value):
        return parse(value, headers)
    try:
        # The JSON's length is in an HTTP header, which is not logged. In Latin-1, each byte is one character.
        _, start = JSONDecoder().raw_decode((value := value.lstrip()).decode("latin-1"))
    except JSONDecodeError:
        return parse(value, headers)
    body = parse_json(value[:start])
    tensors = body.get("inputs") or body.get("outputs")
    for tensor in tensors if type(tensors) is list else ():
        if "data" not in tensor and (byte_count := (tensor.get("parameters") or {}).get(_SIZE_PARAMETER)) is not None:
            if not 0 <= byte_count <= len(value) - start:
                raise Unreadable(f"a tensor's {_SIZE_PARAMETER} does not fit in the record", "binary_tensor_size")
            tensor["data"] = decode_raw_contents(value[start : start + byte_count], tensor["datatype"])
            start += byte_count
    return body
