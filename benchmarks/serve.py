"""`trimtab serve` with telemetry on, against a FastAPI service that calls MAPIE. CPU time is each server's own."""

import asyncio
import json
import socket
import subprocess
import sys
from contextlib import contextmanager
from itertools import batched

import msgspec
import numpy as np
from support.brokers import find_free_port
from support.deployment import wait_until
from support.servers import start_server_process

from benchmarks.cluster import open_deployment, start_real_broker
from benchmarks.common import generate_workload, get_feature_names, print_header, print_row
from benchmarks.http_load import encode_request, get_process_cpu_seconds, send_requests

REFERENCE_ROW_COUNT = 3_850
REPEAT_COUNT = 3


class Load(msgspec.Struct, frozen=True, kw_only=True):
    request_count: int  # In each repeat.
    connection_count: int
    rate: float | None = None  # Requests a second.
    list_length: int | None = None


LOADS = frozendict(
    {
        "16 connections": Load(request_count=5_000, connection_count=16),
        "1 connection": Load(request_count=3_000, connection_count=1),
        "500 requests a second": Load(request_count=2_000, connection_count=16, rate=500),
        "Lists of 100, 1 connection": Load(request_count=300, connection_count=1, list_length=100),
    }
)


def accepts_connections(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def start_peer(reference_path):
    """Yield the process id and the port."""
    port = find_free_port()
    with subprocess.Popen([sys.executable, "-m", "benchmarks.fastapi_peer", reference_path, str(port)]) as process:
        try:
            wait_until(lambda: accepts_connections(port) or process.poll() is not None, 120)
            yield process.pid, port
        finally:
            process.kill()


def build_bodies(load):
    live = generate_workload(load.request_count * (load.list_length or 1), seed=1)
    rows = zip(live.id, live[get_feature_names(live)].to_dict("records"), live.prediction, strict=True)
    events = [{"id": key, "features": features, "prediction": prediction} for key, features, prediction in rows]
    bodies = batched(events, load.list_length, strict=True) if load.list_length else events
    return [json.dumps(body).encode() for body in bodies]


def measure_server(pid, port, requests, load, is_finished=lambda: True):
    """Return the requests per CPU-second until `is_finished` returns True, and the p50 and p99 latency in ms."""
    start_seconds = get_process_cpu_seconds(pid)
    latencies = asyncio.run(send_requests(port, requests, load.connection_count, load.rate))
    wait_until(is_finished)
    return len(requests) / (get_process_cpu_seconds(pid) - start_seconds), *np.quantile(latencies, [0.5, 0.99]) * 1e3


def print_load_row(name, load, server, peer):
    bodies = build_bodies(load)
    requests = [encode_request("/v1/models/eta/check", body) for body in bodies]
    peer_requests = [encode_request("/check-list" if load.list_length else "/check", body) for body in bodies]

    def has_sent_telemetry():
        return not server.scrape_metrics()["trimtab_server_queued_events",]

    # The runs are interleaved, because the machine's speed varies over time.
    results = [
        (
            measure_server(server.process.pid, server.port, requests, load, has_sent_telemetry),
            measure_server(*peer, peer_requests, load),
        )
        for _ in range(REPEAT_COUNT)
    ]
    (rate, p50, p99), (peer_rate, peer_p50, peer_p99) = np.median(results, axis=0)
    rate_cells = f"{rate:,.0f}", f"{peer_rate:,.0f}", f"{rate / peer_rate:.1f}x"
    print_row(name, *rate_cells, f"{p50:.2f}, {p99:.2f}", f"{peer_p50:.2f}, {peer_p99:.2f}", f"{peer_p99 / p99:.1f}x")


def main():
    with start_real_broker() as broker, open_deployment(broker, "bench") as deployment:
        settings = deployment.write_reference(generate_workload(REFERENCE_ROW_COUNT))
        deployment.write_config(with_source_topics=False, eta=settings)
        deployment.start_worker()
        deployment.wait_for_status("eta", lambda status: status["policy_version"])
        deployment.stop_worker(deployment.workers.pop())
        directory = deployment.directory
        with start_server_process(directory) as server, start_peer(directory / "reference.csv") as peer:
            wait_until(lambda: server.scrape_metrics()["trimtab_server_kafka_connected",])
            print_header(
                "Load", "Requests per CPU-second", "Peer", "Ratio", "ms: p50, p99", "Peer's ms", "Ratio of p99"
            )
            for name, load in LOADS.items():
                print_load_row(name, load, server, peer)
            metrics = server.scrape_metrics()
    assert not metrics["trimtab_server_dropped_events_total",]
    assert not metrics["trimtab_server_verdicts_total", "no_policy"]
