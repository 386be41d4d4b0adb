"""The refusal of one request."""

from collections.abc import Mapping
from http import HTTPStatus

import msgspec


class ErrorBody(msgspec.Struct):
    """The cause of a refusal. For an invalid event, it names the field and the event's index in the list."""

    error: str


class RequestError(Exception):
    """None of the request's events was recorded. The message must not quote a feature, an outcome or a header."""

    def __init__(self, status: HTTPStatus, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers
