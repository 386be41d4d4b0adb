"""The listening socket and its connections, from the first request to the shutdown."""

import asyncio
import logging
import socket
from collections.abc import Callable
from time import monotonic
from typing import override

from aiohttp import web

from trimtab.errors import ConfigError
from trimtab.server.app import Application

IDLE_TIMEOUT_SECONDS = 75.0  # Also for incomplete headers. It exceeds the 60 s after which most load balancers close.
_QUIET_SECONDS = 1.0  # A draining server stops listening after this time without a request.
_DRAIN_TIMEOUT_SECONDS = 5.0
_POLL_INTERVAL_SECONDS = 0.1
_BACKLOG = 1_024

# aiohttp logs the bytes of a malformed request, which may include the token.
_disabled_logger = logging.getLogger("trimtab.server.protocol")
_disabled_logger.disabled = True

type Address = tuple[socket.AddressFamily, str, int]


def resolve_address(host: str, port: int) -> Address:
    """Return an IPv4 address of `host` if it has one. Raises ConfigError if it has no address."""
    try:
        entries = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"--host {host!r} is not an address: {error}.") from error
    family, *_, socket_address = min(entries, key=lambda entry: entry[0] != socket.AF_INET)
    return family, str(socket_address[0]), port


def open_socket(address: Address) -> socket.socket:
    family, host, port = address
    try:
        is_dual_stack = host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server((host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=is_dual_stack)
    except OSError as error:
        raise ConfigError(f"cannot listen: {error.strerror}. Set another --host or --port.") from error


class _HttpServer(web.Server):
    """Keeps `application.connections` up to date."""

    def __init__(self, application: Application) -> None:
        super().__init__(
            application.handle_request,
            access_log=None,
            logger=_disabled_logger,
            keepalive_timeout=IDLE_TIMEOUT_SECONDS,
            auto_decompress=False,
            max_headers=64,
        )
        self._connection_table = application.connections

    @override
    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self._connection_table.add_connection(handler, transport)

    @override
    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._connection_table.remove_connection(handler)


async def serve_requests(
    application: Application, listening_socket: socket.socket, should_stop: Callable[[], bool]
) -> None:
    """Serve until `should_stop` returns True, and then drain for at most 12 s."""
    http_server = _HttpServer(application)
    listener = await asyncio.get_running_loop().create_server(http_server, sock=listening_socket, backlog=_BACKLOG)
    await _wait_until(should_stop)
    # A load balancer learns of a shutdown some time after the signal, and keeps sending requests until then.
    application.is_draining = True
    await _wait_until(lambda: monotonic() - application.last_request_at > _QUIET_SECONDS, _DRAIN_TIMEOUT_SECONDS)
    listener.close()
    # aiohttp's own shutdown would stop reading the bodies that are still arriving.
    await _wait_until(lambda: not application.active_request_count, _DRAIN_TIMEOUT_SECONDS)
    http_server.pre_shutdown()
    await http_server.shutdown(timeout=1.0)


async def _wait_until(condition: Callable[[], bool], timeout_seconds: float = float("inf")) -> None:
    deadline = monotonic() + timeout_seconds
    while not condition() and monotonic() < deadline:  # noqa: ASYNC110  A signal handler cannot set an asyncio.Event.
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
