"""An HTTP load generator that costs much less CPU time than the servers that it measures."""

import asyncio
import re
from time import perf_counter

from prometheus_client import ProcessCollector

_CONTENT_LENGTH_PATTERN = re.compile(rb"content-length: (\d+)", re.IGNORECASE)


def encode_request(path, body):
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n".encode() + body


def get_process_cpu_seconds(pid):
    """Return the user and system time of all threads. It needs Linux."""
    metrics = ProcessCollector(pid=lambda: pid, registry=None).collect()
    return next(metric.samples[0].value for metric in metrics if metric.name == "process_cpu_seconds")


async def send_requests(port, requests, connection_count, rate=None):
    """Send each request once, on persistent connections, and return the latencies in seconds.

    Without `rate`, a connection sends its next request when it has a response. With `rate`, in requests a second,
    requests follow a fixed schedule, and the time that one waits for a free connection counts as latency.
    """
    pending_requests, latencies = enumerate(requests), []

    async def use_connection(reader, writer):
        for index, request in pending_requests:
            started_at = first_due_at + index / rate if rate else perf_counter()
            if (delay_seconds := started_at - perf_counter()) > 0:
                await asyncio.sleep(delay_seconds)
                started_at = perf_counter()  # The timer's own lateness is not the server's.
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(_CONTENT_LENGTH_PATTERN.search(head)[1]))
            latencies.append(perf_counter() - started_at)
            assert head.startswith(b"HTTP/1.1 200"), head + body
        writer.close()

    connections = [await asyncio.open_connection("127.0.0.1", port) for _ in range(connection_count)]
    first_due_at = perf_counter()
    await asyncio.gather(*(use_connection(*connection) for connection in connections))
    return latencies
