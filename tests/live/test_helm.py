"""Run the commands that the Helm chart renders against Kafka, in the order in which Helm creates their pods."""

import json
import re
import shutil
import socket
from contextlib import ExitStack

import pytest
from support import traffic
from support.brokers import find_free_port
from support.deployment import wait_until
from support.helm import get_pod_templates, render_chart, requires_helm
from support.pods import LocalPod

TOKEN = "0123456789abcdef"


@pytest.fixture
def secrets():
    with socket.socket() as webhook_socket:  # It only reserves a port. No notification is expected.
        webhook_socket.bind(("127.0.0.1", 0))
        yield {"trimtab": {"token": TOKEN, "webhook": f"http://127.0.0.1:{webhook_socket.getsockname()[1]}/"}}


@requires_helm
@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
@pytest.mark.real_kafka
def test_install_upgrade_and_rollback_with_a_read_only_root(deployment, secrets, tmp_path):
    settings = deployment.write_reference(traffic.make_reference()[:600]) + "target_rejection = 0.1"
    deployment.write_config('[notify]\nwebhook_url_env = "HOOK"', with_source_topics=False, eta=settings)
    values = {
        "listenAddress": "127.0.0.1",
        "worker": {"port": find_free_port(), "secretEnv": {"HOOK": {"name": "trimtab", "key": "webhook"}}},
        "serve": {
            "enabled": True,
            "port": find_free_port(),
            "secretEnv": {"TRIMTAB_SERVE_TOKEN": {"name": "trimtab", "key": "token"}},
        },
        "monitoring": {"serviceMonitor": {"enabled": True}},
    }

    def render_revision():
        files = f"config={deployment.config_path},references.reference\\.csv={tmp_path / 'reference.csv'}"
        return render_chart("--set-file", files, **values)

    def run_config_job(manifests):
        with LocalPod(manifests, "config", secrets, tmp_path).start_container() as job:
            assert job.wait_for_exit() == 0
        return job.read_log()

    def scrape_metrics(pod, component):
        (endpoint,) = first_revision["ServiceMonitor", component]["spec"]["endpoints"]
        key = endpoint.get("authorization", {}).get("credentials")
        return pod.send_request(endpoint["port"], endpoint["path"], token=key and secrets[key["name"]][key["key"]])

    def wait_for_target(target_rejection):
        sample = f'trimtab_target_rejection_ratio{{model="eta"}} {target_rejection}\n'
        wait_until(lambda: sample in scrape_metrics(worker, "worker")[1], 120)

    def check_prediction(token):
        event = {"id": "r1", "prediction": 100.0, "features": {"load": 0.1, "size": 100, "idle": 0, "zone": "north"}}
        return server.send_request("http", "/v1/models/eta/check", event, token)

    first_revision = render_revision()
    assert "Published version 1." in run_config_job(first_revision)
    with ExitStack() as stack:
        worker, server = [
            stack.enter_context(LocalPod(first_revision, component, secrets, tmp_path).start_container())
            for component in ("worker", "serve")
        ]
        worker.wait_for_probes()
        server.wait_for_probes()
        wait_for_target(0.1)
        assert (check_prediction(token=None)[0], scrape_metrics(server, "serve")[0]) == (401, 200)
        # The worker has no reference file, and no label is sent. So an interval shows that the Job published the rows.
        wait_until(lambda: json.loads(check_prediction(TOKEN)[1])["lower"])
        wait_until(lambda: re.search(r"trimtab_predictions_total\S+ [1-9]", scrape_metrics(worker, "worker")[1]))

        deployment.edit_config("target_rejection = 0.1", "target_rejection = 0.2")
        assert "+ models.eta.target_rejection = 0.2" in run_config_job(second_revision := render_revision())
        assert get_pod_templates(second_revision) == get_pod_templates(first_revision)  # No pod is replaced.
        wait_for_target(0.2)
        assert "Published version 3." in run_config_job(first_revision)
        wait_for_target(0.1)

        assert (server.terminate_container(), worker.terminate_container()) == (0, 0)
    assert list(server.directory.glob("trimtab-tmp/policies/**/*.json"))
    assert "Read-only" not in worker.read_log() + server.read_log()
