"""Tests against a broker that requires TLS and a login, and grants only the ACLs in docs/security.md."""

import json
import re
import shlex
from uuid import uuid4

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    AdminClient,
    NewTopic,
    ResourcePatternType,
    ResourceType,
)
from support import traffic
from support.brokers import has_java
from support.deployment import Deployment, build_events, wait_until
from support.secured import AWS_ENVIRONMENT, PASSWORD, READER_USERNAME, USERNAME, create_token, start_secured_broker
from support.servers import EVENT, start_server_process

from trimtab import Guard
from trimtab.broker import cluster
from trimtab.cli.main import main
from trimtab.connection.client import build_client_options
from trimtab.connection.config_file import parse_security
from trimtab.errors import BrokerError

pytestmark = pytest.mark.skipif(not has_java(), reason="needs Java 25 and Maven, for a broker with security")
LOGIN_SETTINGS = {"username": USERNAME, "password_env": "KAFKA_PASSWORD"}
# Each method's listener, and its settings in `[kafka.security]`.
AUTHENTICATION_METHODS = {
    "tls": ("tls", {}),
    "mutual": (
        "mutual",
        {"cert_file": f"{USERNAME}.pem", "key_file": f"{USERNAME}.key", "key_password_env": "KAFKA_PASSWORD"},
    ),
    "plain": ("sasl", {"sasl": "plain"} | LOGIN_SETTINGS),
    "scram-sha-256": ("sasl", {"sasl": "scram-sha-256"} | LOGIN_SETTINGS),
    "scram-sha-512": ("sasl", {"sasl": "scram-sha-512"} | LOGIN_SETTINGS),
    "token_url": ("sasl", {"sasl": "oauthbearer", "token_url": ""} | LOGIN_SETTINGS),
    "token_file": ("sasl", {"sasl": "oauthbearer", "token_file": "token"}),
    "extensions": (
        "cloud",
        {
            "sasl": "oauthbearer",
            "token_file": "token",
            "extensions": '{logicalCluster="lkc-1",identityPoolId="pool-1"}',
        },
    ),
    "aws-msk-iam": ("cloud", {"sasl": "aws-msk-iam", "aws_region": "eu-west-1"}),
}


@pytest.fixture(scope="module")
def secured_broker(tmp_path_factory):
    with start_secured_broker(tmp_path_factory.mktemp("secured")) as broker:
        (broker.directory / "token").write_text(create_token() + "\n")
        yield broker


@pytest.fixture
def deployment(secured_broker, tmp_path, monkeypatch):
    for name, value in (AWS_ENVIRONMENT | {"KAFKA_PASSWORD": PASSWORD}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    for file_name in ("ca.pem", f"{USERNAME}.pem", f"{USERNAME}.key", "token"):
        (tmp_path / file_name).write_bytes((secured_broker.directory / file_name).read_bytes())
    with Deployment(secured_broker.plaintext_broker, f"t{uuid4().hex[:8]}", tmp_path) as deployment:
        deployment.admin = AdminClient({"bootstrap.servers": secured_broker.plaintext_broker.address, "log_level": 0})
        for role in ("predictions", "labels"):
            deployment.create_topic(deployment.get_topic_name("eta", role))
        deployment.send_events("eta", build_events(traffic.make_regression_log(400)))
        yield deployment


def grant_worker_acls(deployment, user, *trimtab_topic_operations):
    """Let `user` read the source topics, join the consumer groups, and use trimtab's topics with these operations."""
    rules = [(ResourceType.TOPIC, f"{deployment.prefix}-eta.", "READ"), (ResourceType.GROUP, deployment.prefix, "READ")]
    rules += [(ResourceType.TOPIC, f"{deployment.prefix}.", operation) for operation in trimtab_topic_operations]
    create_acls(deployment, user, rules)


def create_acls(deployment, user, rules):
    """Each rule is a resource type, a name prefix and the name of an allowed operation."""
    bindings = [
        AclBinding(
            restype=resource_type,
            name=name_prefix,
            resource_pattern_type=ResourcePatternType.PREFIXED,
            principal=f"User:{user}",
            host="*",
            operation=AclOperation[operation],
            permission_type=AclPermissionType.ALLOW,
        )
        for resource_type, name_prefix, operation in rules
    ]
    for future in deployment.admin.create_acls(bindings).values():
        future.result()


def run_init(deployment, address, security):
    settings = {f"kafka.security.{key}": value for key, value in security.items()}
    settings |= {"metrics.port": 0, "kafka.partitions": 1}
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    topics = [f"--{role}={deployment.get_topic_name('eta', role)}" for role in ("predictions", "labels")]
    main(["init", f"--bootstrap-servers={address}", f"--prefix={deployment.prefix}", "--model=eta", *topics, *flags])


@pytest.mark.parametrize("method", AUTHENTICATION_METHODS)
def test_the_worker_the_guard_and_the_commands_use_the_same_security_settings(
    method, secured_broker, deployment, capsys
):
    listener, security = AUTHENTICATION_METHODS[method]
    security = (
        security | {"ca_file": "ca.pem"} | ({"token_url": secured_broker.token_url} if method == "token_url" else {})
    )
    grant_worker_acls(deployment, USERNAME, "CREATE", "READ", "WRITE")
    run_init(deployment, secured_broker.listener_addresses[listener], security)
    main(["check"])
    worker = deployment.start_worker()
    with Guard.from_config("trimtab.toml", "eta") as guard:
        wait_until(lambda: guard.stats().policy_version)
        guard.check("live", {"load": 0.5}, 100.0)
    deployment.wait_for_status("eta", lambda status: (status["predictions"], status["labels_joined"]) == (401, 400))
    earlier_output = capsys.readouterr().out
    main(["status", "--json"])
    assert json.loads(capsys.readouterr().out)["models"]["eta"]["predictions"] == 401
    assert PASSWORD not in earlier_output + deployment.config_path.read_text() + worker.log.read_text()


def test_the_server_uses_the_security_settings_of_the_file(secured_broker, deployment):
    listener, security = AUTHENTICATION_METHODS["scram-sha-512"]
    grant_worker_acls(deployment, USERNAME, "CREATE", "READ", "WRITE")
    run_init(deployment, secured_broker.listener_addresses[listener], security | {"ca_file": "ca.pem"})
    deployment.start_worker()
    with start_server_process(deployment.directory) as server:
        wait_until(lambda: server.check_events(EVENT, "eta")["policy_version"])
        deployment.wait_for_status("eta", lambda status: status["predictions"] > 400)
    assert PASSWORD not in server.log_path.read_text()


@pytest.mark.parametrize(
    ("listener", "security", "message"),
    [
        ("tls", {"tls": "true"}, "CERTIFICATE_VERIFY_FAILED.*ca_file"),
        ("tls", {}, "If it needs TLS or SASL"),
        ("localhost", {"ca_file": "ca.pem"}, "not valid for 'localhost'.*check_hostname"),
        ("mutual", {"ca_file": "ca.pem"}, "cert_file"),
        (
            "sasl",
            {"ca_file": "ca.pem", "sasl": "plain", "username": "nobody", "password_env": "KAFKA_PASSWORD"},
            "credentials",
        ),
        ("sasl", {"sasl": "plain", "username": USERNAME, "password_env": "UNSET"}, "UNSET is not set"),
        ("cloud", {"ca_file": "ca.pem", "sasl": "oauthbearer", "token_file": "token"}, "logicalCluster.*credentials"),
        ("sasl", {"ca_file": "absent.pem"}, "absent.pem is not a readable PEM file"),
        ("sasl", {"sasl": "plain", "username": USERNAME, "password": PASSWORD}, "Did you mean password_env"),
        ("mutual", {"cert_file": f"{USERNAME}.pem", "key_file": f"{USERNAME}.key"}, "needs key_password_env"),
    ],
)
def test_the_error_names_the_invalid_setting(listener, security, message, secured_broker, deployment, monkeypatch):
    monkeypatch.setattr(
        cluster,
        "build_client_options",
        lambda *arguments: build_client_options(*arguments) | {"bootstrap_timeout_ms": 2_500},
    )
    addresses = secured_broker.listener_addresses
    address = addresses["tls"].replace("127.0.0.1", "localhost") if listener == "localhost" else addresses[listener]
    with pytest.raises(SystemExit, match=message) as exit_info:
        run_init(deployment, address, security)
    assert PASSWORD not in str(exit_info.value)


def test_a_worker_without_the_create_acl_lists_missing_topics_and_a_guard_needs_two_acls(secured_broker, deployment):
    grant_worker_acls(deployment, READER_USERNAME, "READ", "WRITE")
    address, security = (
        secured_broker.listener_addresses["sasl"],
        {"ca_file": "ca.pem", "sasl": "plain"} | LOGIN_SETTINGS,
    )
    run_init(deployment, address, security | {"username": READER_USERNAME})
    with pytest.raises(SystemExit) as exit_info:
        main(["run"])
    commands = [shlex.join(shlex.split(line)) for line in str(exit_info.value).splitlines()[1:]]
    assert len(commands) == 11
    for command in commands:
        name, partition_count = re.search(r"--create --topic (\S+) --partitions (\d+)", command).groups()
        topic = NewTopic(name, int(partition_count), 1, config=dict(re.findall(r"--config (\S+)=(\S+)", command)))
        deployment.admin.create_topics([topic])[name].result()
    guard_rules = [
        (ResourceType.TOPIC, f"{deployment.prefix}.policies", "READ"),
        (ResourceType.TOPIC, f"{deployment.prefix}.blocks", "WRITE"),
    ]
    create_acls(deployment, USERNAME, guard_rules)
    deployment.start_worker()
    with Guard("eta", address, prefix=deployment.prefix, security=security) as guard:
        wait_until(lambda: guard.stats().policy_version)
        guard.check("live", {"load": 0.5}, 100.0)
    deployment.wait_for_status("eta", lambda status: (status["predictions"], status["labels_joined"]) == (401, 400))

    guard_login = cluster.ClusterClient([address], parse_security(security))
    with pytest.raises(BrokerError, match="ACL"):
        guard_login.send_records(f"{deployment.prefix}.config", [(0, b"version/1", b"{}")])
    deployer_rules = [(ResourceType.TOPIC, f"{deployment.prefix}.config", operation) for operation in ("READ", "WRITE")]
    create_acls(deployment, USERNAME, [*deployer_rules, (ResourceType.TOPIC, f"{deployment.prefix}-eta.", "DESCRIBE")])
    wait_until(lambda: deployment.get_topic_name("eta", "labels") in guard_login.list_topics())
    deployment.edit_config(f'"{READER_USERNAME}"', f'"{USERNAME}"')
    deployment.edit_config("[models.eta]", '[models.eta]\nexclude_features = ["email"]')
    main(["config", "apply"])
    deployment.wait_for_status("eta", lambda status: status["config_version"] == 2)
