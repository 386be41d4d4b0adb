"""The manifests that the Helm chart renders. tests/live/test_helm.py runs their commands."""

import json
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from support.helm import CHART_DIRECTORY, HelmError, get_pod_templates, render_chart, requires_helm, run_helm
from support.prometheus import DASHBOARDS, REPOSITORY_ROOT

from trimtab.config import parse_config

pytestmark = requires_helm
ALL_FEATURES_PATH = Path(__file__).with_name("all-features.yaml")
CHART = yaml.safe_load((CHART_DIRECTORY / "Chart.yaml").read_text())
KAFKA_TABLE = '[kafka]\nbootstrap_servers = "kafka:9092"\n'
WORKLOAD_KINDS = ("ConfigMap", "Deployment", "Service", "PodDisruptionBudget")


@pytest.fixture(scope="module")
def default_manifests():
    return render_chart()


@pytest.fixture(scope="module")
def manifests(tmp_path_factory):
    """Every feature, from the packaged chart, which has no symbolic links, and with the longest release name."""
    run_helm("package", CHART_DIRECTORY, "--destination", directory := tmp_path_factory.mktemp("chart"))
    (package_path,) = directory.iterdir()
    return render_chart("--values", ALL_FEATURES_PATH, chart=package_path, release="r" * 53)


def list_rules(groups):
    return [rule for group in groups for rule in group["rules"]]


@pytest.mark.parametrize("arguments", [(), ("--values", ALL_FEATURES_PATH)])
def test_chart_passes_lint(arguments):
    assert "0 chart(s) failed" in run_helm("lint", "--strict", CHART_DIRECTORY, *arguments)


def test_chart_matches_the_version_and_the_image():
    assert CHART["appVersion"] == tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]["version"]
    dockerfile = (REPOSITORY_ROOT / "Dockerfile").read_text()
    user_id = yaml.safe_load((CHART_DIRECTORY / "values.yaml").read_text())["podSecurityContext"]["runAsUser"]
    assert {f"USER {user_id}", 'ENTRYPOINT ["trimtab"]'} <= set(dockerfile.splitlines())


def test_defaults_render_only_workers_and_publish_no_configuration(default_manifests):
    assert set(default_manifests) == {(kind, "worker") for kind in WORKLOAD_KINDS}
    assert ("Job", "config") in render_chart(config=KAFKA_TABLE + "[models]")  # It removes the last model.


def test_manifests_match_the_kubernetes_schemas(default_manifests, manifests):
    custom_resources = {("ServiceMonitor", "worker"), ("ServiceMonitor", "serve"), ("PrometheusRule", "rules")}
    assert set(manifests) == custom_resources | {
        *[(kind, component) for kind in WORKLOAD_KINDS for component in ("worker", "serve")],
        *[("ConfigMap", "config"), ("Job", "config"), ("ConfigMap", "dashboards")],
    }
    oldest_version = re.search(r"\d+\.\d+", CHART["kubeVersion"])[0]
    for key, manifest in [*default_manifests.items(), *manifests.items()]:
        assert key[0] not in ("Service", "Job") or len(manifest["metadata"]["name"]) <= 63
        for version in (oldest_version, kubernetes_validate.latest_version()) if key not in custom_resources else ():
            kubernetes_validate.validate(manifest, version, strict=True)


def test_each_selector_matches_only_its_component(manifests):
    pod_labels = {component: pod["metadata"]["labels"] for component, pod in get_pod_templates(manifests).items()}
    service_labels = {name: manifests["Service", name]["metadata"]["labels"] for name in ("worker", "serve")}
    for component in service_labels:
        for kind in ("Deployment", "Service", "PodDisruptionBudget", "ServiceMonitor"):
            selector = manifests[kind, component]["spec"]["selector"]
            required_labels = selector.get("matchLabels", selector).items()
            candidates = service_labels if kind == "ServiceMonitor" else pod_labels
            assert [name for name, labels in candidates.items() if required_labels <= labels.items()] == [component]


def test_pods_are_restricted_and_the_guard_has_no_secret_of_the_workers(manifests):
    secret_names = {}
    for component, pod in get_pod_templates(manifests).items():
        spec = pod["spec"]
        (container,) = spec["containers"]
        assert (spec["securityContext"]["runAsNonRoot"], spec["automountServiceAccountToken"]) == (True, False)
        assert container["securityContext"] == {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        }
        assert [mount["mountPath"] for mount in container["volumeMounts"] if not mount.get("readOnly")] == ["/tmp"]
        assert {mount["name"] for mount in container["volumeMounts"]} == {volume["name"] for volume in spec["volumes"]}
        sources = [variable["valueFrom"] for variable in container["env"] if "valueFrom" in variable]
        secret_names[component] = {source["secretKeyRef"]["name"] for source in sources}
    assert secret_names == {"worker": {"trimtab"}, "config": {"trimtab"}, "serve": {"trimtab-serve"}}


def test_pods_get_only_their_own_tables(manifests):
    kafka_table = tomllib.loads(yaml.safe_load(ALL_FEATURES_PATH.read_text())["config"])["kafka"]
    worker_tables, serve_tables = [
        tomllib.loads(manifests["ConfigMap", component]["data"]["connection.toml"]) for component in ("worker", "serve")
    ]
    assert worker_tables == {"kafka": kafka_table, "metrics": {"host": "0.0.0.0", "port": 9464}}
    assert parse_config(worker_tables, Path()).kafka.partitions == 12
    serve_kafka = parse_config(serve_tables, Path()).kafka
    assert (serve_kafka.servers, serve_kafka.prefix) == (kafka_table["bootstrap_servers"], "monitoring")
    assert (list(serve_tables), serve_kafka.security.username) == (["kafka"], "guard")


def test_change_of_the_kafka_table_replaces_the_workers(default_manifests):
    assert get_pod_templates(render_chart(config=KAFKA_TABLE)) == get_pod_templates(default_manifests)
    assert get_pod_templates(render_chart(config=KAFKA_TABLE + 'prefix = "b"')) != get_pod_templates(default_manifests)


def test_job_gets_its_files_unchanged_before_each_install_upgrade_and_rollback(tmp_path):
    config = KAFKA_TABLE + "[models.eta]  # {{ .Release.Name }}\r\n"
    reference = '\ufeff a,b\r\n"x\n---\ny: ""z""",\\t\x85é\u2028😀\t \n\n'
    (tmp_path / "config").write_bytes(config.encode("utf-8-sig"))
    (tmp_path / "reference").write_bytes(reference.encode())
    rendered = render_chart("--set-file", f"config={tmp_path}/config,references.eta\\.csv={tmp_path}/reference")
    assert rendered["ConfigMap", "config"]["data"] == {"trimtab.toml": config, "eta.csv": reference}
    config_map, job = [rendered[kind, "config"]["metadata"]["annotations"] for kind in ("ConfigMap", "Job")]
    assert config_map["helm.sh/hook"] == job["helm.sh/hook"] == "pre-install,pre-upgrade,pre-rollback"
    assert int(config_map["helm.sh/hook-weight"]) < int(job.get("helm.sh/hook-weight", 0))


def test_binary_reference_is_refused(tmp_path):
    (path := tmp_path / "eta.parquet").write_bytes(b"PAR1\xff\x00")
    with pytest.raises(HelmError, match=r"eta\.parquet must be UTF-8 text"):
        render_chart("--set-file", f"references.eta\\.parquet={path}", config=KAFKA_TABLE + "[models.eta]")


def test_no_auth_is_passed_to_the_guard():
    pod = get_pod_templates(render_chart(serve={"enabled": True, "noAuth": True}))["serve"]
    assert "--no-auth" in pod["spec"]["containers"][0]["args"]


@pytest.mark.parametrize(
    ("values", "expected_error"),
    [
        ({"config": "trimtab.toml"}, "config is not valid TOML"),
        ({"config": "[models.eta]"}, "config must set kafka.bootstrap_servers"),
        ({"config": KAFKA_TABLE + '[notify]\nslack_url_env = "A"'}, "slack_url_env must name a variable of worker.sec"),
        ({"config": KAFKA_TABLE + '[registry]\nca_file = "ca.pem"'}, "registry.ca_file must be an absolute path"),
        ({"config": KAFKA_TABLE + "[models]", "references": {"a.csv": "1" * 500_000}}, "at most 500000 bytes"),
        ({"config": KAFKA_TABLE + "[kafka.security]", "serve": {"enabled": True}}, "serve.security is required"),
        ({"serve": {"enabled": True, "security": {"password_env": "A"}}}, "must name a variable of serve.secretEnv"),
        ({"serve": {"enabled": True}}, "either serve.secretEnv.TRIMTAB_SERVE_TOKEN or serve.noAuth"),
        ({"monitoring": {"rules": {"enabled": True}}}, "monitoring.rules needs monitoring.serviceMonitor.enabled"),
        ({"worker": {"replicaCount": 3}}, "/worker/replicaCount"),
        ({"worker": {"secretEnv": {"A": "text"}}}, "/worker/secretEnv/A"),
        ({"references": {"eta": {"csv": "text"}}}, "/references/eta"),
    ],
)
def test_invalid_values_are_named(values, expected_error):
    with pytest.raises(HelmError, match=expected_error):
        render_chart(**values)


def test_dashboards_and_rules_are_those_of_the_repository(manifests):
    files = manifests["ConfigMap", "dashboards"]["data"]
    assert {name: json.loads(text) for name, text in files.items()} == {
        f"trimtab-{name}.json": dashboard for name, dashboard in DASHBOARDS.items()
    }
    job = manifests["ServiceMonitor", "worker"]["spec"]["endpoints"][0]["relabelings"][0]["replacement"]
    expected_groups = []
    for name in ("pipeline", "models"):
        text = (REPOSITORY_ROOT / "deploy" / "prometheus" / f"{name}.rules.yml").read_text()
        expected_groups += yaml.safe_load(text.replace("http://localhost:3000", "https://grafana.example.invalid"))[
            "groups"
        ]
    rules = list_rules(manifests["PrometheusRule", "rules"]["spec"]["groups"])
    for rule, expected in zip(rules, list_rules(expected_groups), strict=True):
        assert rule["expr"].count(f'{{job="{job}"') == expected["expr"].count("trimtab_")
        query = rule["expr"].replace(f'{{job="{job}"}}', "").replace(f'job="{job}",', "")
        assert rule | {"expr": query} == expected | {"labels": expected.get("labels", {}) | {"job": job}}


@pytest.mark.parametrize(
    ("notify_table", "expected_count"),
    [("", 2), ("[notify]\nalertmanager = []", 2), ('[notify]\nalertmanager = ["http://alertmanager:9093"]', 1)],
)
def test_model_rules_are_included_unless_workers_notify(notify_table, expected_count):
    rendered = render_chart(config=KAFKA_TABLE + notify_table, monitoring={"jobName": "a", "rules": {"enabled": True}})
    assert len(rendered["PrometheusRule", "rules"]["spec"]["groups"]) == expected_count


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_rules_ignore_the_workers_of_another_release(tmp_path):
    rendered = render_chart(monitoring={"serviceMonitor": {"enabled": True}, "rules": {"enabled": True}})
    series = [
        'trimtab_worker_ready{job="other/trimtab",instance="a"}',
        'trimtab_alert_firing{job="other/trimtab",model="a",kind="retrain",severity="critical"}',
        'trimtab_alert_firing{job="ml/trimtab",model="b",kind="coverage",severity="warning"}',
    ]
    expected_labels = [f'{{alertname="Trimtab{name}",job="ml/trimtab"}}' for name in ("Coverage", "NoWorker")]
    expression_test = {
        "expr": 'count by (alertname, job) (ALERTS{alertstate="firing"})',
        "eval_time": "5m",
        "exp_samples": [{"labels": labels, "value": 1} for labels in expected_labels],
    }
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": "1x5"} for name in series],
        "promql_expr_test": [expression_test],
    }
    (tmp_path / "rules.yml").write_text(yaml.safe_dump(rendered["PrometheusRule", "rules"]["spec"]))
    (tmp_path / "cases.yml").write_text(yaml.safe_dump({"rule_files": ["rules.yml"], "tests": [case]}))
    command = ["promtool", "test", "rules", tmp_path / "cases.yml"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
