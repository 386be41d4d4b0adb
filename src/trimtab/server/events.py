"""The events in request bodies. The decoders and the OpenAPI document are both derived from these types.

msgspec reports a ValueError of `__post_init__` as a validation error, with the event's position.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from operator import attrgetter
from time import time
from typing import Annotated, Any, Literal, override

import msgspec
from msgspec import UNSET, Meta, UnsetType

from trimtab.columnar.hashing import MAX_EMBEDDING_WIDTH
from trimtab.columnar.values import MAX_CATEGORY_LENGTH, encode_id, replace_surrogates
from trimtab.guard.batches import RequestBatch
from trimtab.protocol.blocks import MAX_ID_BYTES
from trimtab.protocol.events import to_class_probabilities
from trimtab.protocol.policy import FeatureNaming
from trimtab.protocol.probabilities import ProbabilityScaleError
from trimtab.streams.decoding.features import flatten_features
from trimtab.streams.decoding.outcomes import parse_container_text, parse_outcomes
from trimtab.streams.decoding.timestamps import parse_timestamp
from trimtab.streams.decoding.validation import (
    ClassValues,
    FallbackReport,
    FeatureValues,
    NumberLike,
    Scalar,
    resolve_outputs,
)

MAX_EVENT_COUNT = 1_000  # In one list. Other requests wait while a list is evaluated.
MAX_DEPTH = 32  # Of the arrays and objects in one field.
_CONTAINER_TYPES = frozenset({list, dict})

Outcome = Scalar | list[Any] | dict[str, Any]  # A container holds one item, or class probabilities.


class Event(msgspec.Struct, kw_only=True, gc=False):
    id: Annotated[str, Meta(min_length=1)] | int | float
    timestamp: NumberLike = None  # After validation, it is a float of seconds since 1970.

    def __post_init__(self) -> None:
        if len(encode_id(self.id)) > MAX_ID_BYTES:
            raise ValueError(f"`id` must have at most {MAX_ID_BYTES} bytes")
        try:
            timestamp = time() if self.timestamp is None else parse_timestamp(self.timestamp)
        except ValueError as error:
            raise ValueError(f"Invalid `timestamp`: {error}") from None
        self.timestamp = timestamp if timestamp == timestamp else time()  # NaN is a missing value.


class RequestEvent(Event, kw_only=True):
    """An event that gets a verdict."""

    model_version: str | int | float | None = None  # After validation, it is a string.
    features: FeatureValues | None = None

    @override
    def __post_init__(self) -> None:
        super().__post_init__()
        self.model_version = normalize_version(self.model_version)
        features = self.features = self.features or {}
        if not _CONTAINER_TYPES.isdisjoint(map(type, _get_items(features))):
            _validate_depth("features", features)
            self.features = _remove_containers(flatten_features(features) if isinstance(features, dict) else features)


class PredictionEvent(RequestEvent, kw_only=True):
    """One prediction. It needs `prediction`, `probabilities` or both."""

    prediction: Outcome | UnsetType = UNSET
    probabilities: ClassValues | NumberLike = None
    uncertainty: NumberLike = None
    embedding: Annotated[list[float | None], Meta(max_length=MAX_EMBEDDING_WIDTH)] | None = None
    attributions: FeatureValues | None = None
    decision: Scalar = None
    context: Any = None
    fallback: FallbackReport | None = None

    @override
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prediction is UNSET:
            if self.probabilities is None:
                raise ValueError("Object missing required field `prediction` or `probabilities`")
            self.prediction = None
        elif type(self.prediction) is not float:
            self.prediction = _validate_outcome("prediction", self.prediction)
        if self.attributions is not None:
            _validate_depth("attributions", self.attributions)
            self.attributions = _remove_containers(self.attributions)
        if self.context is not None:
            _validate_depth("context", self.context)

    def resolve_prediction(self, naming: FeatureNaming) -> None:
        """Make `prediction` a scalar, as a worker does for an event that has only probabilities."""
        if self.prediction is None or type(self.prediction) in _CONTAINER_TYPES:
            fields: dict[str, Any] = {"prediction": parse_outcomes([self.prediction], naming.classes)}
            with suppress(ProbabilityScaleError):  # The guard then finds the event unscorable.
                if self.probabilities is not None:
                    fields["probabilities"] = [to_class_probabilities(self.probabilities, naming.classes)]
            (self.prediction,), probability_rows = resolve_outputs(fields, 1, naming)
            if self.probabilities is None and probability_rows:
                self.probabilities = probability_rows[0]


class FailureEvent(RequestEvent, kw_only=True):
    """A request for which the model raised an error or timed out."""

    reason: Literal["model_error", "model_timeout"] = "model_error"


class LabelEvent(Event, kw_only=True):
    """The true outcome of a request. `timestamp` is the time when it became known."""

    label: Outcome

    @override
    def __post_init__(self) -> None:
        super().__post_init__()
        self.label = _validate_outcome("label", self.label)


class FallbackEvent(Event, kw_only=True):
    """The fallback's answer to a request, and its cost in the units of the model's error."""

    answer: Scalar = None
    cost: float | None = None


def normalize_version(model_version: str | float | None) -> str:
    """Raises ValueError if `model_version` is too long."""
    version = "" if model_version is None else replace_surrogates(str(model_version))
    if len(version) > MAX_CATEGORY_LENGTH:
        raise ValueError(f"`model_version` must have at most {MAX_CATEGORY_LENGTH} characters")
    return version


def build_request_batch(events: Sequence[Any], keywords: Iterable[str]) -> RequestBatch:
    """`keywords` are those of `Guard.check` that are fields of the prediction `events`."""

    def get_column(field_name: str) -> list[Any]:
        return list(map(attrgetter(field_name), events))

    keyword_columns = {
        keyword: column for keyword in keywords if (column := get_column(keyword)).count(None) < len(events)
    }
    return RequestBatch(get_column("id"), get_column("features"), get_column("prediction"), keyword_columns)


def _get_items(container: list[Any] | dict[str, Any]) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def _remove_containers(values: list[Any] | dict[str, Any]) -> list[Any] | dict[str, Any]:
    """Replace arrays and objects, which count as missing. In the queue they could take 25 times their JSON's size."""
    scalars = [None if type(value) in _CONTAINER_TYPES else value for value in _get_items(values)]
    return dict(zip(values, scalars, strict=True)) if isinstance(values, dict) else scalars


def _validate_depth(field_name: str, value: Any) -> None:
    values: Iterable[Any] = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (containers := [item for item in values if type(item) in _CONTAINER_TYPES]):
            return
        values = chain.from_iterable(map(_get_items, containers))
    raise ValueError(f"`{field_name}` must be nested at most {MAX_DEPTH} levels deep")


def _validate_outcome(field_name: str, value: Any) -> Any:
    """Return `value`, or the container that it holds as text. Raises ValueError if it has several outputs."""
    if type(value := parse_container_text(value)) in _CONTAINER_TYPES:
        _validate_depth(field_name, value)
        try:
            parse_outcomes([value], ())
        except ValueError:
            raise ValueError(
                f"`{field_name}` must be one value, or probabilities that sum to 1. Several outputs need one model each"
            ) from None
    return value
