"""A guard during broker faults, and inside a forking server."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import batched
from urllib.request import ProxyHandler, build_opener

import pytest
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource
from support import traffic
from support.brokers import Broker, find_free_port, has_java, start_jvm_broker, wait_for_broker
from support.deployment import Deployment, wait_until

SERVICE_SOURCE = """
import os
from aiohttp import web
from trimtab import Guard

guard = Guard.from_config("trimtab.toml", "eta", cache_dir=".")

def serve_request(request_id):
    verdict = guard.check(request_id, {"load": 0.5}, 100.0)
    guard.label(request_id, 101.0)
    return f"{os.getpid()} {verdict.policy_version}".encode()

def handle_wsgi_request(environ, start_response):
    start_response("200 OK", [])
    return [serve_request(environ["PATH_INFO"])]

async def handle_aiohttp_request(request):
    return web.Response(body=serve_request(request.path))

wsgi_app = handle_wsgi_request
aiohttp_app = web.Application()
aiohttp_app.router.add_get("/{id}", handle_aiohttp_request)
"""


@contextmanager
def override_block_topic_config(deployment, name, value):
    admin = AdminClient({"bootstrap.servers": deployment.broker.address, "log_level": 0})

    def alter_config(operation):
        entry = ConfigEntry(name, value, incremental_operation=operation)
        topic = ConfigResource("topic", f"{deployment.prefix}.blocks", incremental_configs=[entry])
        admin.incremental_alter_configs([topic])[topic].result()
        is_set = operation == AlterConfigOpType.SET
        wait_until(lambda: (admin.describe_configs([topic])[topic].result()[name].value == value) == is_set)

    alter_config(AlterConfigOpType.SET)
    yield
    alter_config(AlterConfigOpType.DELETE)


@pytest.mark.skipif(not has_java(), reason="needs Java 25 and Maven, for a broker that the test can stop")
def test_every_event_is_delivered_or_counted_as_dropped_during_broker_faults(tmp_path):
    with (
        start_jvm_broker(find_free_port(), tmp_path) as jvm_broker,
        Deployment(Broker(jvm_broker.address, "jvm"), "t", tmp_path) as deployment,
    ):
        wait_for_broker(jvm_broker.address)
        deployment.write_config(with_source_topics=False, eta=deployment.write_reference(traffic.make_reference()))
        worker, guard = deployment.start_worker(), deployment.create_guard("eta", queue_size=1_000, cache_dir=tmp_path)
        wait_until(lambda: guard.stats().policy_version)
        deployment.stop_worker(worker)
        frame, request_count = traffic.make_regression_log(5_000), 0

        def serve_during_fault():
            nonlocal request_count
            previous_drop_count, rejection_count = guard.stats().dropped, 0
            for row in frame.to_dict("records"):
                request_count += 1
                verdict = guard.check(request_count, traffic.extract_features(row), row["prediction"])
                rejection_count += not verdict.accepted
                assert guard.stats().queued <= 1_000
            assert rejection_count == pytest.approx(500, abs=100)
            assert guard.stats().dropped - previous_drop_count >= 2_000

        # This simulates a full topic: the broker refuses every message, since its timestamp is in the past.
        full_topic = override_block_topic_config(deployment, "message.timestamp.before.max.ms", "0")
        for fault in (jvm_broker.suspend_process(), jvm_broker.simulate_outage(), full_topic):
            with fault:
                serve_during_fault()
            wait_until(lambda: guard.stats().connected and not guard.stats().queued)

        with override_block_topic_config(deployment, "max.message.bytes", "20000"):
            previous_drop_count = guard.stats().dropped
            request_count += 2_000
            first_ids, last_ids = batched(range(request_count - 1_999, request_count + 1), 1_000, strict=True)
            guard.check_many(first_ids, [{"load": 0.5}] * 1_000, [100.0] * 1_000)
            wait_until(lambda: guard.stats().dropped >= previous_drop_count + 1_000)
            # The guard must report both oversized blocks, although it is closed between its two errors.
            guard.check_many(last_ids, [{"load": 0.5}] * 1_000, [100.0] * 1_000)
            guard.close(30)
        deployment.start_worker()
        status = deployment.wait_for_status(
            "eta", lambda status: status["predictions"] + status["guard_drops"] >= request_count
        )
        drop_count = guard.stats().dropped
        assert (status["predictions"], status["guard_drops"]) == (request_count - drop_count, drop_count)


def run_gunicorn_until_policies_load(directory, app_name, worker_option):
    """Send requests to two gunicorn workers until both have a policy, and return the number of requests."""
    address, request_count = f"127.0.0.1:{find_free_port()}", 0
    policy_versions = {}  # By process id.

    def send_request(request_index):
        with build_opener(ProxyHandler({})).open(f"http://{address}/{app_name}{request_index}") as response:
            process_id, policy_version = map(int, response.read().split())
        policy_versions[process_id] = policy_version

    def poll_workers():
        nonlocal request_count
        with ThreadPoolExecutor(8) as executor:
            list(executor.map(send_request, range(request_count, request_count + 40)))
        request_count += 40
        return len(policy_versions) == 2 and all(policy_versions.values())

    options = ["--preload", "--workers=2", "--no-control-socket", f"--bind={address}", worker_option]
    command = [sys.executable, "-m", "gunicorn", *options, f"service:{app_name}"]
    with subprocess.Popen(command, cwd=directory, stderr=subprocess.PIPE) as server:
        try:
            assert any(b"Listening" in line for line in server.stderr)
            wait_until(poll_workers)
        finally:
            server.terminate()
            server.communicate()
    return request_count


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_each_preloaded_gunicorn_worker_gets_a_policy_and_reports_every_event(deployment):
    deployment.write_config(with_source_topics=False, eta=deployment.write_reference(traffic.make_reference()))
    deployment.start_worker()
    (deployment.directory / "service.py").write_text(SERVICE_SOURCE)
    worker_options = {"wsgi_app": "--threads=4", "aiohttp_app": "--worker-class=aiohttp.GunicornWebWorker"}
    request_count = sum(
        run_gunicorn_until_policies_load(deployment.directory, app_name, worker_option)
        for app_name, worker_option in worker_options.items()
    )
    status = deployment.wait_for_status("eta", lambda status: status["labels_joined"] >= request_count)
    assert (status["predictions"], status["duplicate_predictions"], status["guard_drops"]) == (request_count, 0, 0)
