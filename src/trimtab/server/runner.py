"""The server's process: its start, its signals and its exit."""

import asyncio
import gc
import logging
import os
import signal
from pathlib import Path

import msgspec

from trimtab.config import KafkaConfig
from trimtab.connection.client import build_client_options
from trimtab.errors import ConfigError
from trimtab.guard.cache import PolicyCache
from trimtab.guard.kafka_thread import KafkaThread
from trimtab.protocol.topics import validate_model_name
from trimtab.server.access import create_access_control
from trimtab.server.app import Application
from trimtab.server.guard_pool import GuardPool
from trimtab.server.listener import open_socket, resolve_address, serve_requests
from trimtab.server.metrics import ServerMetrics

log = logging.getLogger("trimtab.server")
_STARTUP_TIMEOUT_SECONDS = 10.0
_FLUSH_TIMEOUT_SECONDS = 10.0


class ServerOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The flags of `trimtab serve`."""

    host: str
    port: int
    is_auth_disabled: bool
    models: list[str]
    cache_directory: Path | None
    max_guard_count: int
    max_connection_count: int


def run_server(kafka: KafkaConfig, options: ServerOptions) -> None:
    """Serve until SIGTERM or SIGINT. Raises ConfigError if it cannot start."""
    _, host, _ = address = resolve_address(options.host, options.port)
    access_control = create_access_control(host, os.environ, options.is_auth_disabled)
    pool = _create_pool(kafka, options)
    try:
        kafka_thread = KafkaThread(build_client_options(kafka.servers, kafka.security), kafka.topics, pool)
    except ValueError as error:
        raise ConfigError(f"kafka.security: {error}.") from error
    metrics = ServerMetrics(pool, lambda: kafka_thread.is_connected)
    application = Application(pool, access_control, metrics, options.max_connection_count)
    received_signals: list[int] = []
    with open_socket(address) as listening_socket:
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, lambda number, _: received_signals.append(number))
        kafka_thread.start()
        try:
            # Connections wait in the backlog meanwhile. Answering them now would accept predictions with no policy.
            kafka_thread.first_attempt_finished.wait(_STARTUP_TIMEOUT_SECONDS)
            gc.freeze()  # A full collection would otherwise scan every imported module, and delay requests.
            url = f"http://{f'[{host}]' if ':' in host else host}:{listening_socket.getsockname()[1]}"
            log.info("Serving at %s, with %s.", url, "a bearer token" if access_control.token else "no token")
            asyncio.run(serve_requests(application, listening_socket, lambda: bool(received_signals)))
        finally:
            kafka_thread.close(_FLUSH_TIMEOUT_SECONDS)
            for guard in pool.list_guards():
                guard.save_policy()
    log.info("Stopped.")


def _create_pool(kafka: KafkaConfig, options: ServerOptions) -> GuardPool:
    def create_cache(model: str, version: str) -> PolicyCache:
        return PolicyCache(options.cache_directory, kafka.bootstrap_servers, kafka.prefix, model, version)

    try:
        return GuardPool(list(map(validate_model_name, options.models)), options.max_guard_count, create_cache)
    except ValueError as error:
        raise ConfigError(f"--model: {error}.") from error
