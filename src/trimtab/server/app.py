"""Route HTTP requests, and convert results and errors to responses."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from time import monotonic

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from trimtab.server.access import AccessControl
from trimtab.server.bodies import JSON_CONTENT_TYPE, BodyReader
from trimtab.server.connections import ConnectionTable
from trimtab.server.endpoints import ENDPOINTS, MODEL_PATH_PREFIX
from trimtab.server.errors import ErrorBody, RequestError
from trimtab.server.guard_pool import GuardPool
from trimtab.server.metrics import ServerMetrics
from trimtab.server.openapi import PROBE_SUMMARIES, build_openapi_document

log = logging.getLogger("trimtab.server")
_encode_json = msgspec.json.Encoder().encode
_UNKNOWN_PATH_MESSAGE = (
    f"Unknown path. The paths are {MODEL_PATH_PREFIX}MODEL/{{{','.join(ENDPOINTS)}}}, "
    "/healthz, /readyz, /metrics and /openapi.json"
)


class Application:
    """`handle_request` is the handler of aiohttp's low-level server, which has no router."""

    def __init__(
        self, pool: GuardPool, access_control: AccessControl, metrics: ServerMetrics, max_connection_count: int
    ) -> None:
        self._pool = pool
        self._access_control = access_control
        self._metrics = metrics
        self._body_reader = BodyReader()
        self._openapi_json = _encode_json(build_openapi_document())
        self.connections = ConnectionTable(max_connection_count)
        self.is_draining = False
        # These two describe only authorized requests below MODEL_PATH_PREFIX.
        self.active_request_count = 0
        self.last_request_at = float("-inf")  # On the monotonic clock.

    async def handle_request(self, request: web.BaseRequest) -> web.Response:
        started_at, path = monotonic(), request.path
        model, _, endpoint_name = path.removeprefix(MODEL_PATH_PREFIX).partition("/")
        is_api_request = endpoint_name in ENDPOINTS and path.startswith(MODEL_PATH_PREFIX)
        try:
            if path not in PROBE_SUMMARIES:
                self._access_control.authorize_request(request.headers)
                self.connections.record_authorized_request(request.protocol)
            if is_api_request:
                self.last_request_at = started_at
                response = await self._handle_events(request, model, endpoint_name)
            else:
                response = self._handle_get(request.method, path)
        except RequestError as error:
            response = _build_json_response(ErrorBody(str(error)), error.status, error.headers)
        except Exception:
            log.exception("A request failed.")
            response = _build_json_response(
                ErrorBody("The server's log has the cause"), HTTPStatus.INTERNAL_SERVER_ERROR
            )
        response.headers["Server"] = "trimtab"  # The default names the versions of Python and aiohttp.
        if self.is_draining or not request.content.is_eof():
            response.force_close()
        if is_api_request:
            self._metrics.record_request(endpoint_name, response.status, monotonic() - started_at)
        return response

    async def _handle_events(self, request: web.BaseRequest, model: str, endpoint_name: str) -> web.Response:
        if request.method != "POST":
            raise RequestError(HTTPStatus.METHOD_NOT_ALLOWED, "The method must be POST", {"Allow": "POST"})
        self._pool.validate_model(model)
        self.active_request_count += 1
        try:
            body = await self._body_reader.read_body(request)
        finally:
            self.active_request_count -= 1
        result = ENDPOINTS[endpoint_name].process_body(self._pool, model, body)
        if result is None:
            return web.Response(status=HTTPStatus.NO_CONTENT)
        verdict_counts = self._metrics.verdict_counts
        for verdict in result if isinstance(result, list) else [result]:
            verdict_counts[verdict.reason] += 1
        return _build_json_response(result)

    def _handle_get(self, method: str, path: str) -> web.Response:
        if path not in (*PROBE_SUMMARIES, "/metrics", "/openapi.json"):
            raise RequestError(HTTPStatus.NOT_FOUND, _UNKNOWN_PATH_MESSAGE)
        if method not in ("GET", "HEAD"):
            raise RequestError(HTTPStatus.METHOD_NOT_ALLOWED, "The method must be GET", {"Allow": "GET, HEAD"})
        if path == "/metrics":
            return web.Response(body=self._metrics.encode_text(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})
        if path == "/openapi.json":
            return web.Response(body=self._openapi_json, content_type=JSON_CONTENT_TYPE)
        if path == "/readyz" and self.is_draining:
            return web.Response(status=HTTPStatus.SERVICE_UNAVAILABLE, text="Shutting down.\n")
        return web.Response(text="ok\n")


def _build_json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(body=_encode_json(value), status=status, headers=headers, content_type=JSON_CONTENT_TYPE)
