"""Decode a long list of predictions to a batch, without running Python code for each event.

An event is plain if its types alone show that `PredictionEvent` would accept it and leave it unchanged.
"""

import re
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter
from time import time
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from trimtab.columnar.table import Array
from trimtab.guard.batches import MIN_VECTORIZED_ROW_COUNT, RequestBatch
from trimtab.protocol.blocks import MAX_FEATURE_COUNT, MAX_ID_BYTES
from trimtab.server.events import MAX_EVENT_COUNT, build_request_batch, normalize_version
from trimtab.server.feature_structs import FeatureStruct, find_struct_type
from trimtab.streams.decoding.timestamps import parse_timestamps
from trimtab.streams.decoding.validation import ClassValues, NumberLike, Scalar

_FEATURES_KEY = b'"features"'
_FLAT_OBJECT_PATTERN = re.compile(rb"\s*:\s*(\{[^{}]{0,30000}+\})")  # The length limits the names that are cached.
_FLAT_FEATURES_TYPE = (
    Annotated[dict[str, Scalar], Meta(max_length=MAX_FEATURE_COUNT)]
    | Annotated[list[Scalar], Meta(max_length=MAX_FEATURE_COUNT)]
)


class _PlainEvent(msgspec.Struct, kw_only=True, gc=False, forbid_unknown_fields=True):
    """`_build_decoder` adds the field `features`."""

    id: (
        Annotated[str, Meta(min_length=1, max_length=MAX_ID_BYTES // 4)]  # A character has at most 4 bytes.
        | Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
    )
    prediction: float | int | bool | Annotated[str, Meta(pattern=r"\w\Z")]  # Other strings may hold a list.
    timestamp: NumberLike = None
    model_version: str | int | None = None
    probabilities: ClassValues | NumberLike = None
    uncertainty: NumberLike = None


class PlainList(msgspec.Struct):
    model_version: str
    batch: RequestBatch
    timestamps: Array | float  # Unix times: one for each event, or one for all.


def decode_plain_list(body: bytes) -> PlainList | None:
    """Return None unless `body` is a list of plain events of one version, which is long enough for a block."""
    if body.count(_FEATURES_KEY) < MIN_VECTORIZED_ROW_COUNT:
        return None
    for features_type in filter(None, [_find_first_struct_type(body), _FLAT_FEATURES_TYPE]):
        with suppress(ValueError):  # The general path names the cause.
            return _build_plain_list(_build_decoder(features_type).decode(body))
    return None


def _find_first_struct_type(body: bytes) -> type[FeatureStruct] | None:
    """Return a type for the first event's features. It is only a guess, which decoding confirms or refutes."""
    if match := _FLAT_OBJECT_PATTERN.match(body, body.find(_FEATURES_KEY) + len(_FEATURES_KEY)):
        with suppress(ValueError, RecursionError):
            return find_struct_type(msgspec.json.decode(match[1]))
    return None


@lru_cache(maxsize=64)
def _build_decoder(features_type: Any) -> msgspec.json.Decoder[Any]:
    event_type: Any = msgspec.defstruct("PlainEvent", [("features", features_type)], bases=(_PlainEvent,))
    length = Meta(min_length=MIN_VECTORIZED_ROW_COUNT, max_length=MAX_EVENT_COUNT)
    return msgspec.json.Decoder(Annotated[list[event_type], length])


def _build_plain_list(events: list[Any]) -> PlainList | None:
    """Raises ValueError for an invalid version or timestamp."""
    version, *other_versions = set(map(attrgetter("model_version"), events))
    if other_versions:
        return None
    timestamps: Array | float = time()
    if (stated_timestamps := [*map(attrgetter("timestamp"), events)]).count(None) < len(events):
        timestamps = np.nan_to_num(parse_timestamps(stated_timestamps), nan=timestamps)
    batch = build_request_batch(events, ("probabilities", "uncertainty"))
    if isinstance(first_row := events[0].features, FeatureStruct):
        batch.features = first_row.build_columns([*batch.features])
    return PlainList(normalize_version(version), batch, timestamps)
