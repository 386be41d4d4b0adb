"""Tests of docker-compose.yml that need no Docker engine."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml
from support import brokers
from support.deployment import TRIMTAB_COMMAND, wait_until
from support.prometheus import REPOSITORY_ROOT, fetch_json, run_process

SERVICES = yaml.safe_load((REPOSITORY_ROOT / "docker-compose.yml").read_text())["services"]
ENTRYPOINTS = {
    "demo": TRIMTAB_COMMAND,
    "worker": TRIMTAB_COMMAND,
    "prometheus": ["prometheus"],
    "alertmanager": ["prometheus-alertmanager"],
}


def get_bind_mounts(service):
    """Return {path in the container: path in the repository}."""
    volumes = [volume.split(":") for volume in SERVICES[service].get("volumes", []) if volume.startswith("./")]
    return {target: REPOSITORY_ROOT / source for source, target, _ in volumes}


def test_compose_config_is_valid():
    command = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    if not brokers.get_command_output(*command, "version"):
        pytest.skip("needs Docker Compose")
    result = subprocess.run(
        [*command, "config", "--quiet"], cwd=REPOSITORY_ROOT, capture_output=True, text=True, check=False
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_services_have_pinned_images_health_checks_loopback_ports_and_no_root_user():
    dockerfile = (REPOSITORY_ROOT / "Dockerfile").read_text()
    images = re.findall(r"^FROM (\S+)", dockerfile, re.M)
    images += [service["image"] for service in SERVICES.values() if "image" in service]
    assert all(re.search(r":v?\d+\.\d+\.\d+", image) for image in images)
    assert int(re.findall(r"^USER (\d+)", dockerfile, re.M)[-1]) > 0
    for name, service in SERVICES.items():
        assert service["healthcheck"]["test"]
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))
        assert all(path.exists() for path in get_bind_mounts(name).values())


def test_grafana_is_provisioned_with_dashboards_and_scrape_interval():
    mounts = get_bind_mounts("grafana")

    def read_provisioning(kind):
        return yaml.safe_load((mounts[f"/etc/grafana/provisioning/{kind}"] / "trimtab.yml").read_text())

    (data_source,) = read_provisioning("datasources")["datasources"]
    (provider,) = read_provisioning("dashboards")["providers"]
    prometheus_config = yaml.safe_load((REPOSITORY_ROOT / "deploy/prometheus/prometheus.yml").read_text())
    assert data_source["url"] == "http://prometheus:9090"
    assert data_source["jsonData"]["timeInterval"] == prometheus_config["global"]["scrape_interval"]
    dashboard_directory = provider["options"]["path"]
    home_dashboard = Path(SERVICES["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert (mounts[dashboard_directory] / home_dashboard.relative_to(dashboard_directory)).exists()


@pytest.mark.skipif(
    not all(map(shutil.which, ["prometheus", "prometheus-alertmanager", "wget"])),
    reason="needs Prometheus, Alertmanager and wget",
)
def test_services_connect_when_run_as_local_processes(tmp_path, monkeypatch):
    """Only the hosts, the ports and the root of the paths differ from the containers'."""
    if brokers.detect_broker_kind() != "jvm":
        pytest.skip("needs Kafka on the JVM")
    ports = {port: brokers.find_free_port() for port in ("9090", "9092", "9093", "9094", "9095", "9464")}

    def localize_text(text):
        """Replace the containers' hosts, ports and paths with local ones."""
        text = re.sub(r"\b(kafka|worker|alertmanager|0\.0\.0\.0)(?=:9|\")|(?<=://)(?=:9)", "127.0.0.1", str(text))
        text = re.sub(r"\b9\d{3}\b", lambda match: str(ports[match[0]]), text)
        return re.sub(r"(?<![\w/])/(etc/trimtab|data|prometheus|alertmanager)\b", rf"{tmp_path}/\1", text)

    def build_kafka_properties(port, *_, **__):
        ports["9092"] = port
        return {
            key.removeprefix("KAFKA_").lower().replace("_", "."): localize_text(value)
            for key, value in SERVICES["kafka"]["environment"].items()
        }

    monkeypatch.setattr(brokers, "build_broker_properties", build_kafka_properties)
    environment = os.environ | {"TMPDIR": str(tmp_path), "no_proxy": "127.0.0.1"}
    for directory_name in ("data", "kafka"):
        (tmp_path / directory_name).mkdir()

    def is_healthy(name):
        program, *arguments = map(localize_text, SERVICES[name]["healthcheck"]["test"][1:])
        check_command = [sys.executable if program == "python" else program, *arguments]
        return subprocess.run(check_command, env=environment, capture_output=True, check=False).returncode == 0

    with ExitStack() as stack:
        stack.enter_context(brokers.start_broker("jvm", tmp_path / "kafka"))
        for name in ("prometheus", "alertmanager", "demo", "worker"):
            for target, source in get_bind_mounts(name).items():
                for file in source.iterdir() if source.is_dir() else [source]:
                    copy_path = Path(localize_text(target)) / file.relative_to(source)
                    copy_path.parent.mkdir(parents=True, exist_ok=True)
                    copy_path.write_text(file.read_text() if "rules" in file.name else localize_text(file.read_text()))
            command = [*ENTRYPOINTS[name], *map(localize_text, SERVICES[name]["command"])]
            if name in ("prometheus", "alertmanager"):
                command.append(f"--web.listen-address={localize_text(SERVICES[name]['ports'][0].rpartition(':')[0])}")
            stack.enter_context(run_process(command, tmp_path / f"{name}.log", env=environment))
            wait_until(lambda name=name: is_healthy(name))

        def query_prometheus(path, **parameters):
            return fetch_json(ports["9090"], f"/api/v1/{path}", **parameters)["data"]

        traffic_query = "trimtab_predictions_total > 0 and on () trimtab_worker_ready == 1"
        wait_until(lambda: query_prometheus("query", query=traffic_query)["result"])
        assert query_prometheus("alertmanagers")["activeAlertmanagers"]
        rule_health = [rule["health"] for group in query_prometheus("rules")["groups"] for rule in group["rules"]]
        assert set(rule_health) == {"ok"}
