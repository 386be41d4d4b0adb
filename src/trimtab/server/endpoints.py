"""The endpoints below /v1/models/{model}, from a request's body to its verdicts."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Annotated, Any, override

import msgspec
from msgspec import Meta

from trimtab.protocol.verdict import Verdict
from trimtab.server.errors import RequestError
from trimtab.server.events import (
    MAX_DEPTH,
    MAX_EVENT_COUNT,
    FailureEvent,
    FallbackEvent,
    LabelEvent,
    PredictionEvent,
    RequestEvent,
)
from trimtab.server.guard_pool import MAX_NEW_VERSION_COUNT, GuardPool
from trimtab.server.plain_lists import decode_plain_list
from trimtab.server.served_guard import ServedGuard
from trimtab.streams.formats.format import Unreadable
from trimtab.streams.formats.payload import parse_json

MODEL_PATH_PREFIX = "/v1/models/"


class Endpoint:
    """Takes one event of `event_type`, or a list. `handle_events` returns verdicts if those are `RequestEvent`s."""

    def __init__(
        self, summary: str, event_type: Any, handle_events: Callable[[ServedGuard, list[Any]], list[Verdict] | None]
    ) -> None:
        self.summary = summary
        self.body_type: Any = event_type | Annotated[list[event_type], Meta(max_length=MAX_EVENT_COUNT)]
        self.has_verdicts = issubclass(event_type, RequestEvent)
        self._handle_events = handle_events
        self._decoder: msgspec.json.Decoder[Any] = msgspec.json.Decoder(self.body_type)

    def process_body(self, pool: GuardPool, model: str, body: bytes) -> Verdict | list[Verdict] | None:
        """Raises RequestError, before any event is recorded, if one is invalid or a limit is reached."""
        decoded = self._decode_body(body)
        if not self.has_verdicts:
            if events := decoded if isinstance(decoded, list) else [decoded]:
                self._process_events(pool.acquire_any_guard(model), events, len(body))
            return None
        if isinstance(decoded, list):
            return self._compute_list_verdicts(pool, model, decoded, len(body))
        return self._process_events(pool.acquire_guard(model, decoded.model_version), [decoded], len(body))[0]

    def _process_events(self, guard: ServedGuard, events: list[Any], byte_count: int) -> list[Verdict]:
        guard.reserve_capacity(byte_count)
        return self._handle_events(guard, events) or []

    def _decode_body(self, body: bytes) -> Any:
        try:
            try:
                return self._decoder.decode(body)
            except ValueError:  # `parse_json` also reads NaN, Infinity and numbers that overflow a float.
                return msgspec.convert(parse_json(body), self.body_type)
        except msgspec.ValidationError as error:
            raise RequestError(HTTPStatus.UNPROCESSABLE_CONTENT, str(error)) from None
        except Unreadable as error:
            raise RequestError(HTTPStatus.BAD_REQUEST, f"Invalid body: {error}") from None
        except RecursionError:
            message = f"The body's fields must be nested at most {MAX_DEPTH} levels deep"
            raise RequestError(HTTPStatus.UNPROCESSABLE_CONTENT, message) from None

    def _compute_list_verdicts(self, pool: GuardPool, model: str, events: list[Any], byte_count: int) -> list[Verdict]:
        events_by_version: dict[str, list[Any]] = {}
        for event in events:
            events_by_version.setdefault(event.model_version, []).append(event)
        if len(events_by_version) > MAX_NEW_VERSION_COUNT:
            message = f"A list must have at most {MAX_NEW_VERSION_COUNT} values of `model_version`"
            raise RequestError(HTTPStatus.UNPROCESSABLE_CONTENT, message)
        verdicts_by_version = {}
        for guard in pool.acquire_guards(model, events_by_version):
            version_events = events_by_version[guard.version]
            version_byte_count = byte_count * len(version_events) // len(events)
            verdicts_by_version[guard.version] = iter(self._process_events(guard, version_events, version_byte_count))
        return [next(verdicts_by_version[event.model_version]) for event in events]


class CheckEndpoint(Endpoint):
    """Adds a faster path, with the same results, for a list of plain predictions."""

    @override
    def process_body(self, pool: GuardPool, model: str, body: bytes) -> Verdict | list[Verdict] | None:
        if not (plain_list := decode_plain_list(body)):
            return super().process_body(pool, model, body)
        guard = pool.acquire_guard(model, plain_list.model_version)
        guard.reserve_capacity(len(body))
        return guard.check_block(plain_list.batch, plain_list.timestamps) or guard.check_events(self._decode_body(body))


ENDPOINTS = frozendict(
    check=CheckEndpoint("Get the verdict on a prediction, and report both", PredictionEvent, ServedGuard.check_events),
    failure=Endpoint("Report that the model failed, and get a rejection", FailureEvent, ServedGuard.report_failures),
    label=Endpoint("Report the true outcome of a request", LabelEvent, ServedGuard.report_labels),
    fallback=Endpoint("Report the fallback's answer and its cost", FallbackEvent, ServedGuard.report_fallbacks),
)
