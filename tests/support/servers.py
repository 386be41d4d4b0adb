"""`trimtab serve` for tests: on a thread with no Kafka, or as a process."""

import asyncio
import json
import os
import re
import socket
import subprocess
from contextlib import closing, contextmanager
from functools import cache
from http.client import HTTPConnection
from threading import Event, Thread

import msgspec
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from support import traffic
from support.deployment import TRIMTAB_COMMAND, assert_no_warnings, wait_until
from trimtab.connection.client import get_model_partition
from trimtab.guard.cache import PolicyCache
from trimtab.protocol.policy import hash_estimator
from trimtab.protocol.topics import READY_KEY, build_record_key
from trimtab.server.access import AccessControl
from trimtab.server.app import Application
from trimtab.server.guard_pool import GuardPool
from trimtab.server.listener import serve_requests
from trimtab.server.metrics import ServerMetrics

PARTITION_COUNT = 3
TOKEN = "a-token-for-the-tests"
EVENT = {"id": "r1", "features": {"load": 0.1, "size": 100, "idle": 0, "zone": "north"}, "prediction": 100.0}


@cache
def fit_bundle(make_log=traffic.make_regression_log, **settings):
    reference = traffic.make_reference(make_log, row_count=600)
    return traffic.MonitorHarness.from_reference(reference, **settings).monitor.get_policy()


def build_prediction_events(frame):
    """Return a log's rows in the default shape, without timestamps."""
    events = []
    for row in frame.to_dict("records"):
        event = {"id": row["id"], "features": traffic.extract_features(row), "prediction": row["prediction"]}
        if probabilities := {key[2:]: value for key, value in row.items() if key.startswith("p_")}:
            event["probabilities"] = probabilities
        events.append(event)
    return events


class PoolHarness:
    """A pool whose Kafka thread is replaced by method calls."""

    def __init__(self, cache_directory, models=(), max_guard_count=1_000, is_ready=True):
        self.pool = GuardPool(models, max_guard_count, lambda *key: PolicyCache(cache_directory, *key))
        self.partitions = set(self.pool.select_partitions(PARTITION_COUNT))
        for partition_index in self.partitions if is_ready else ():
            self.pool.read_records(partition_index, [(READY_KEY, b"{}")])

    def publish_record(self, model, kind, value, version=""):
        record = build_record_key(model, kind, version), None if value is None else msgspec.json.encode(value)
        self.pool.read_records(get_model_partition(model, PARTITION_COUNT), [record])

    def publish_policy(self, model, bundle, version="", policy_version=1):
        estimator_id = hash_estimator(msgspec.json.encode(bundle.estimator))
        self.publish_record(model, "estimator", bundle.estimator, version)
        policy = replace(bundle.policy, version=policy_version, estimator_id=estimator_id)
        self.publish_record(model, "policy", policy.hide_rules(), version)

    def drain_blocks(self):
        blocks = []
        for channel in self.pool.list_channels():
            channel.refresh_policy()
            blocks += iter(channel.drain_block, None)
        return blocks


class ServerClient:
    """Opens a connection for each request."""

    def __init__(self, port, token=None):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})

    def send_request(self, method, path, body=None, headers=frozendict()):
        """Return the status and the body, parsed if it is JSON. A header whose value is None is not sent."""
        headers = {name: value for name, value in (self.headers | dict(headers)).items() if value is not None}
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method, path, json.dumps(body) if isinstance(body, dict | list) else body, headers)
            response = connection.getresponse()
            content = response.read()
        is_json = response.headers["Content-Type"] == "application/json"
        return response.status, msgspec.json.decode(content) if is_json else content.decode()

    def post_events(self, endpoint, body, model="m", **options):
        return self.send_request("POST", f"/v1/models/{model}/{endpoint}", body, **options)

    def check_events(self, body, model="m"):
        status, verdicts = self.post_events("check", body, model)
        assert status == 200, verdicts
        return verdicts

    def scrape_metrics(self):
        families = text_string_to_metric_families(self.send_request("GET", "/metrics")[1])
        return {
            (sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples
        }

    def open_connection(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)


@contextmanager
def start_server_thread(pool, token=None, allows_any_host=False, max_connection_count=100):
    """Yield a client, with `application`, `thread` and the event `stop_requested` as attributes."""
    access_control = AccessControl(token and token.encode(), allows_any_host)
    with socket.create_server(("127.0.0.1", 0)) as listening_socket:
        client = ServerClient(listening_socket.getsockname()[1], token)
        client.application = Application(pool, access_control, ServerMetrics(pool, lambda: True), max_connection_count)
        client.stop_requested = Event()
        serving = serve_requests(client.application, listening_socket, client.stop_requested.is_set)
        client.thread = Thread(target=asyncio.run, args=[serving])
        client.thread.start()
        try:
            yield client
        finally:
            client.application.last_request_at = float("-inf")  # Do not wait for further requests.
            client.stop_requested.set()
            client.thread.join(60)


@contextmanager
def start_server_process(directory, *arguments, token=None):
    """Yield a client, with `process` and `log_path` as attributes. `directory` holds trimtab.toml."""
    log_path, environment = directory / "serve.log", os.environ | ({"TRIMTAB_SERVE_TOKEN": token} if token else {})
    command = [*TRIMTAB_COMMAND, "serve", "--port", "0", "--cache-dir", directory / "cache", *arguments]
    with log_path.open("wb") as log, subprocess.Popen(command, cwd=directory, env=environment, stderr=log) as process:
        try:
            wait_until(lambda: "Serving at" in log_path.read_text() or process.poll() is not None, 120)
            assert process.poll() is None, log_path.read_text()
            client = ServerClient(int(re.search(r"Serving at http://127.0.0.1:(\d+)", log_path.read_text())[1]), token)
            client.process, client.log_path = process, log_path
            yield client
        finally:
            process.kill()
    assert_no_warnings(log_path.read_text())
