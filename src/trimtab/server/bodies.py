"""Read request bodies, within limits on size and time."""

import asyncio
from http import HTTPStatus

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from trimtab.server.errors import RequestError

MAX_BODY_BYTES = 4 * 2**20
BODY_TIMEOUT_SECONDS = 10.0
MAX_BUFFERED_BYTES = 64 * 2**20  # Of all incomplete bodies together.
JSON_CONTENT_TYPE = "application/json"


class BodyReader:
    def __init__(self) -> None:
        self._buffered_bytes = 0

    async def read_body(self, request: web.BaseRequest) -> bytes:
        """Return the JSON body of `request`. Raises RequestError."""
        headers = request.headers
        # A web page can send this content type only after a CORS preflight, which the server never approves.
        if headers.get("Content-Type", "").partition(";")[0].strip().lower() != JSON_CONTENT_TYPE:
            message = f"The header `Content-Type` must be {JSON_CONTENT_TYPE}"
            raise RequestError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, message)
        if headers.get("Content-Encoding", "identity") != "identity":
            raise RequestError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "The header `Content-Encoding` is not supported")
        try:
            if request.content.is_eof():  # The usual case, which needs no timer.
                _validate_size(len(body := request.content.read_nowait()))
                return body
            _validate_size(request.content_length or 0)
            async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                return await self._read_chunks(request)
        except TimeoutError:
            message = f"The body must arrive within {BODY_TIMEOUT_SECONDS:g} s"
            raise RequestError(HTTPStatus.REQUEST_TIMEOUT, message) from None
        except ConnectionError, HttpProcessingError, web.RequestPayloadError:
            raise RequestError(HTTPStatus.BAD_REQUEST, "The body is incomplete, or its chunks are invalid") from None

    async def _read_chunks(self, request: web.BaseRequest) -> bytes:
        if request.headers.get("Expect", "").lower() == "100-continue" and request.version == HttpVersion11:
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = bytearray()
        try:
            async for chunk in request.content.iter_any():
                body += chunk
                self._buffered_bytes += len(chunk)
                _validate_size(len(body))
                if self._buffered_bytes > MAX_BUFFERED_BYTES and not request.content.is_eof():
                    raise RequestError(HTTPStatus.SERVICE_UNAVAILABLE, "The server is receiving too many large bodies")
            return bytes(body)
        finally:
            self._buffered_bytes -= len(body)


def _validate_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        raise RequestError(HTTPStatus.CONTENT_TOO_LARGE, f"The body must have at most {MAX_BODY_BYTES:,} bytes")
