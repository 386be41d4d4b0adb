import json
import os
import shutil
import subprocess
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.request import ProxyHandler, build_opener

import pytest
from producers.messages import build_messages, generate_rows
from support import traffic
from support.brokers import find_free_port
from support.deployment import build_events, run_trimtab, wait_until

from trimtab.columnar.table import encode_msgpack
from trimtab.protocol.blocks import Block
from trimtab.protocol.problems import Fault, ProblemCause, Recovery


class RecordingHandler(BaseHTTPRequestHandler):
    """Records each POST, and answers with the status that the test has set for its path, or 200."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.statuses.get(self.path, 200)
        self.server.posts.append((self.path, status, body))
        self.send_response(status)
        self.send_header("Retry-After", str(self.server.retry_after_seconds))
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver():
    server = ThreadingHTTPServer(("127.0.0.1", 0), RecordingHandler)
    server.posts, server.statuses, server.url = [], {}, f"http://127.0.0.1:{server.server_port}"
    server.retry_after_seconds = 1
    server.get_delivered = lambda path: [
        body for post_path, status, body in server.posts if (post_path, status) == (path, 200)
    ]
    Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def alertmanager(tmp_path, receiver):
    executable = shutil.which("prometheus-alertmanager") or shutil.which("alertmanager")
    if not executable:
        assert not os.environ.get("CI"), "CI must install Alertmanager"
        pytest.skip("needs Alertmanager on the path")
    address, config_path = f"127.0.0.1:{find_free_port()}", tmp_path / "alertmanager.json"
    config_path.write_text(
        json.dumps(
            {
                "route": {"receiver": "pager", "group_by": ["incident"], "group_wait": "0s", "group_interval": "1s"},
                "receivers": [{"name": "pager", "webhook_configs": [{"url": f"{receiver.url}/pager"}]}],
            }
        )
    )
    options = [
        f"--config.file={config_path}",
        f"--storage.path={tmp_path}",
        f"--web.listen-address={address}",
        "--cluster.listen-address=",
    ]
    process = subprocess.Popen([executable, *options], stderr=subprocess.DEVNULL)

    def is_ready():
        with suppress(OSError):
            return build_opener(ProxyHandler({})).open(f"http://{address}/-/ready").status == 200

    wait_until(is_ready)
    yield f"http://{address}"
    process.kill()
    process.wait()


def build_incident_events():
    """Return the events of a degradation, and those of the recovery after it."""
    frame = traffic.make_regression_log(12_000)
    frame.loc[(frame.index < 2_000) & (frame.zone == "south"), "label"] += 30
    events = build_events(frame)
    return events[:4_000], events[4_000:]


def test_failing_destination_blocks_nothing_and_receives_its_messages_after_a_restart(
    deployment, receiver, monkeypatch
):
    monkeypatch.setenv("SLACK", f"{receiver.url}/s3cret")
    monkeypatch.setenv("HOOK", f"{receiver.url}/hook")
    receiver.statuses["/s3cret"] = 429
    deployment.write_config(
        kafka_toml='[notify]\nslack_url_env = "SLACK"\nwebhook_url_env = "HOOK"',
        eta=deployment.write_reference(traffic.make_reference()),
    )
    worker = deployment.start_worker()
    deployment.send_events("eta", [event for events in build_incident_events() for event in events])
    deployment.wait_for_status("eta", lambda status: status["labels_joined"] == 12_000)
    wait_until(lambda: len(receiver.get_delivered("/hook")) == 2 and "status 429" in worker.log.read_text())
    assert not receiver.get_delivered("/s3cret")
    deployment.stop_worker(worker)

    receiver.statuses.clear()
    deployment.start_worker()
    wait_until(lambda: len(receiver.get_delivered("/s3cret")) == 2)
    firing_text, resolved_text = (body["text"] for body in receiver.get_delivered("/s3cret"))
    assert (firing_text[:22], resolved_text[:22]) == ("CRITICAL: eta, retrain", "Resolved: eta, retrain")
    assert receiver.get_delivered("/hook") == deployment.read_json_values("incidents")
    assert "s3cret" not in worker.log.read_text()


def test_alertmanager_pages_once_across_a_kill_and_resolves(deployment, receiver, alertmanager):
    deployment.write_config(
        kafka_toml=f'[notify]\nalertmanager = ["{alertmanager}"]',
        eta=deployment.write_reference(traffic.make_reference()),
    )
    worker, (degradation_events, recovery_events) = deployment.start_worker(), build_incident_events()
    deployment.send_events("eta", degradation_events)
    (page,) = wait_until(lambda: receiver.get_delivered("/pager"))
    assert (page["commonLabels"]["kind"], page["commonLabels"]["severity"]) == ("retrain", "critical")
    assert "zone = south" in page["commonAnnotations"]["summary"]
    wait_until(lambda: deployment.read_records("incidents"))
    worker.kill()
    second_worker = deployment.start_worker()
    wait_until(lambda: ("trimtab_predictions_total", "eta") in deployment.scrape_metrics(second_worker))
    deployment.send_events("eta", recovery_events)
    wait_until(lambda: len(receiver.get_delivered("/pager")) > 1)
    assert [page["status"] for page in receiver.get_delivered("/pager")] == ["firing", "resolved"]


def test_silence_applies_to_every_destination_across_a_kill(deployment, receiver, alertmanager, run_cli, monkeypatch):
    monkeypatch.setenv("SLACK", f"{receiver.url}/slack")
    monkeypatch.setenv("HOOK", f"{receiver.url}/hook")
    notify_table = f'[notify]\nalertmanager = ["{alertmanager}"]\nslack_url_env = "SLACK"\nwebhook_url_env = "HOOK"'
    deployment.write_config(kafka_toml=notify_table, with_source_topics=False, partition_count=1, eta="", other="")
    worker = deployment.start_worker()

    def report_problem(model, report):
        record = model, model.encode(), encode_msgpack(Block(1, model, problems=[report]))
        deployment.cluster.send_records(f"{deployment.prefix}.blocks", [record])

    def fetch_alertmanager_items(path):
        with build_opener(ProxyHandler({})).open(f"{alertmanager}/api/v2/{path}") as response:
            return json.load(response)

    def wait_for_notifications(expected):
        """Each queue is in order, so a silenced notification would precede the last expected one."""
        wait_until(lambda: min(len(receiver.get_delivered(path)) for path in ("/hook", "/slack")) >= len(expected))
        assert [(body["model"], body["state"]) for body in receiver.get_delivered("/hook")] == expected
        assert len(receiver.get_delivered("/slack")) == len(expected)

    def wait_for_alert_states(**expected):
        def fetch_states():
            return {alert["labels"]["model"]: alert["status"]["state"] for alert in fetch_alertmanager_items("alerts")}

        wait_until(lambda: fetch_states() == expected)

    def list_pages(model):
        return [page["status"] for page in receiver.get_delivered("/pager") if page["commonLabels"]["model"] == model]

    fault = Fault(cause=ProblemCause.SCHEMA_REGISTRY, summary="The summary.")
    deployment.wait_for_status("eta", bool)
    assert "eta: All notifications are silenced until" in run_cli("silence", "eta", "--for", "1h", "--comment", "a b")
    worker.kill()
    report_problem("eta", fault)
    report_problem("other", fault)
    worker = deployment.start_worker()
    wait_for_notifications([("other", "firing")])
    wait_for_alert_states(other="active")
    status = deployment.wait_for_status("eta", lambda status: status["condition"] == "warning")
    assert json.loads(run_cli("silence", "--list", "--json")) == {"silences": {"eta": status["silences"]}}
    assert "Comment: a b" in run_cli("status", "eta")
    assert deployment.scrape_metrics(worker)["trimtab_silenced", "eta", "telemetry"] == 1

    assert run_cli("silence", "eta", "--end") == "eta has no silence.\n"
    wait_for_notifications([("other", "firing"), ("eta", "firing")])
    wait_until(lambda: list_pages("eta") and list_pages("other"))

    assert "not silenced: telemetry" in run_cli("silence", "eta", "--for", "1h", "--kind", "coverage")
    for model, alert_states in (("eta", ["suppressed", "active"]), ("other", ["suppressed"] * 2)):
        run_cli("silence", model, "--for", "1h", "--kind", "telemetry")
        wait_for_alert_states(**dict(zip(("eta", "other"), alert_states, strict=True)))
    report_problem("eta", Recovery(cause=fault.cause))
    wait_for_notifications([("other", "firing"), ("eta", "firing"), ("eta", "resolved")])
    wait_until(lambda: list_pages("eta") == ["firing", "resolved"])
    assert list_pages("other") == ["firing"]
    states = [silence["status"]["state"] for silence in fetch_alertmanager_items("silences")]
    assert sorted(states) == ["active", "expired"]  # The silence of eta was renewed, not created again.


def test_a_registry_outage_and_failing_destinations_are_in_the_status_and_the_metrics(
    deployment, receiver, registry, monkeypatch
):
    """The outage is the incident, which Slack refuses and the webhook cannot take until later."""
    monkeypatch.setenv("SLACK", f"{receiver.url}/s3cret")
    monkeypatch.setenv("HOOK", f"{receiver.url}/hook")
    receiver.statuses.update({"/s3cret": 404, "/hook": 503})
    receiver.retry_after_seconds = 10
    rows = generate_rows(30, start_timestamp=time.time() - 60)
    messages, model_table = build_messages("avro", rows, registry.url, prefix=f"{deployment.prefix}-")
    deployment.publish_messages(messages)
    mapping = "\n".join(f'predictions.{key} = "{value}"' for key, value in model_table["predictions"].items())
    tables = f'[registry]\nurl = "{registry.url}"\n[notify]\nslack_url_env = "SLACK"\nwebhook_url_env = "HOOK"'
    deployment.write_config(kafka_toml=tables, with_source_topics=False, partition_count=1, eta=mapping)
    registry.down = True
    worker = deployment.start_worker()

    def wait_for_problems(*subjects):
        deployment.wait_for_status(
            "eta", lambda status: {problem["subject"] for problem in status["problems"]} == set(subjects)
        )

    wait_for_problems(model_table["predictions"]["topic"], "slack", "webhook")
    output = " ".join(deployment.run_command("status").split())
    for expected_text in ("schema registry", "slack answered with status 404", "webhook answered with status 503"):
        assert expected_text in output
    metrics = deployment.scrape_metrics(worker)
    assert [metrics["trimtab_destination_retrying", name] for name in ("slack", "webhook")] == [0, 1]
    assert [metrics["trimtab_notifications_dropped_total", name] for name in ("slack", "webhook")] == [1, 0]

    registry.down = False
    receiver.statuses.clear()
    wait_for_problems("slack")
    deployment.wait_for_status("eta", lambda status: (status["predictions"], status["dead_letters"]) == (30, 0))
    assert receiver.get_delivered("/hook")
    assert "s3cret" not in output + worker.log.read_text()


def test_missing_url_variable_is_named_in_the_error(deployment):
    deployment.write_config(kafka_toml='[notify]\nslack_url_env = "NOT_SET_ANYWHERE"', with_source_topics=False, eta="")
    assert "names NOT_SET_ANYWHERE, which is not set" in run_trimtab("run", cwd=deployment.directory).stderr
