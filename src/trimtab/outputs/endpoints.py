"""A worker's HTTP server: /metrics, /healthz and /readyz."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app, start_http_server

from trimtab.errors import ConfigError
from trimtab.outputs.metrics import WorkerCollector
from trimtab.outputs.snapshots import WorkerSnapshot

# For each probe's path, a function that returns why the probe fails, or None if it passes.
_PROBES: frozendict[str, Callable[[WorkerSnapshot], str | None]] = frozendict(
    {"/healthz": lambda snapshot: snapshot.unhealthy_reason, "/readyz": lambda snapshot: snapshot.unready_reason}
)


@contextmanager
def serve_endpoints(host: str, port: int, get_snapshot: Callable[[], WorkerSnapshot]) -> Iterator[str]:
    """Serve the endpoints on background threads, and yield the URL of /metrics. Port 0 selects a free port."""
    registry = CollectorRegistry()
    registry.register(WorkerCollector(get_snapshot))
    ProcessCollector(registry=registry)
    metrics_app = make_wsgi_app(registry)

    def handle_request(request: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if (path := request["PATH_INFO"]) in ("/", "/metrics"):
            return list(metrics_app(request, start_response))
        if path not in _PROBES:  # A mistyped probe must not pass.
            status, body = "404 Not Found", "Unknown path. The paths are /metrics, /healthz and /readyz."
        elif failure_reason := _PROBES[path](get_snapshot()):
            status, body = "503 Service Unavailable", failure_reason
        else:
            status, body = "200 OK", "ok"
        start_response(status, [("Content-Type", "text/plain; charset=utf-8")])
        return [f"{body}\n".encode()]

    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise ConfigError(
            f"cannot serve metrics on {host}:{port}: {error.strerror}. "
            "Set another port with --metrics-port, or another host or port in [metrics]."
        ) from error
    server.set_app(handle_request)
    try:
        yield f"http://{host}:{server.server_port}/metrics"
    finally:
        server.shutdown()
        server.server_close()
