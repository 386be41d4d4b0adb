"""A broker for tests: Apache Kafka in Docker, else on the JVM, else the embedded one."""

import os
import re
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient
lazy from testcontainers.core.container import DockerContainer

from trimtab.broker.embedded import start_embedded_broker

KAFKA_VERSION = "4.4.0"
JAR_DIRECTORY = Path(__file__).parents[2] / ".kafka"
BROKER_JARS = (f"org.apache.kafka:kafka_2.13:{KAFKA_VERSION}", "org.slf4j:slf4j-simple:1.7.36")


@dataclass(frozen=True)
class Broker:
    address: str
    kind: str

    @property
    def is_real(self):
        return self.kind != "embedded"


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def get_command_output(*command):
    """Return the standard output, or an empty string if the command is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout
    except OSError, subprocess.SubprocessError:
        return ""


def get_java_version():
    match = re.match(r"\w+ (\d+)", get_command_output("java", "--version"))
    return int(match[1]) if match else 0


@cache
def has_java():
    return get_java_version() >= 25 and bool(shutil.which("mvn"))


def detect_broker_kind():
    """TRIMTAB_TEST_BROKER may name one: docker, jvm, embedded, or real for either of the first two."""
    requested_kind = os.environ.get("TRIMTAB_TEST_BROKER", "")
    if requested_kind in ("docker", "jvm", "embedded"):
        return requested_kind
    if get_command_output("docker", "info"):
        return "docker"
    if has_java():
        return "jvm"
    if requested_kind == "real":
        raise RuntimeError("real Kafka needs a Docker engine, or Java 25 and Maven")
    return "embedded"


def build_broker_properties(port, controller_port, host):
    return {
        "process.roles": "broker,controller",
        "node.id": "1",
        "controller.quorum.voters": f"1@127.0.0.1:{controller_port}",
        "listeners": f"PLAINTEXT://{host}:{port},CONTROLLER://127.0.0.1:{controller_port}",
        "advertised.listeners": f"PLAINTEXT://127.0.0.1:{port}",
        "controller.listener.names": "CONTROLLER",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT",
        "offsets.topic.replication.factor": "1",
        "offsets.topic.num.partitions": "1",
        "transaction.state.log.replication.factor": "1",
        "transaction.state.log.min.isr": "1",
        "transaction.state.log.num.partitions": "1",
        "group.initial.rebalance.delay.ms": "0",
        "group.min.session.timeout.ms": "1000",
        "auto.create.topics.enable": "false",
        "log.cleaner.backoff.ms": "1000",
    }


def wait_for_broker(address):
    client, deadline = AdminClient({"bootstrap.servers": address, "log_level": 0}), time.monotonic() + 90
    while time.monotonic() < deadline:
        try:
            if client.list_topics(timeout=1).brokers:
                return
        except KafkaException:
            time.sleep(0.2)
    raise RuntimeError(f"Kafka did not start at {address}")


@contextmanager
def start_docker_broker(port):
    container = DockerContainer(f"apache/kafka:{KAFKA_VERSION}")
    container.ports[port] = ("127.0.0.1", port)  # `with_bind_ports` would publish it on every interface.
    for name, value in build_broker_properties(port, 9093, host="").items():
        container.with_env("KAFKA_" + name.upper().replace(".", "_"), value)
    with container:
        yield


def download_maven_jars(name, *artifacts):
    """Return a directory with `artifacts` and their dependencies."""
    if not (JAR_DIRECTORY / name).exists():
        JAR_DIRECTORY.mkdir(exist_ok=True)
        entry = "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"
        with TemporaryDirectory(dir=JAR_DIRECTORY) as temporary_directory:
            Path(temporary_directory, "pom.xml").write_text(
                "<project><modelVersion>4.0.0</modelVersion><groupId>trimtab</groupId><artifactId>tests</artifactId>"
                "<version>1</version><dependencies>"
                + "".join(entry.format(*artifact.split(":")) for artifact in artifacts)
                + "</dependencies></project>"
            )
            command = ["mvn", "-q", "-B", "dependency:copy-dependencies", "-DoutputDirectory=jars"]
            subprocess.run(command, cwd=temporary_directory, check=True)
            with suppress(OSError):  # Another process of the same run created it first.
                Path(temporary_directory, "jars").rename(JAR_DIRECTORY / name)
    return JAR_DIRECTORY / name


class JvmBroker:
    """A broker's process, for tests that make it fail."""

    def __init__(self, start, address):
        self._start, self.address, self.process = start, address, start()

    def kill_process(self):
        self.process.kill()
        self.process.wait()

    def restart_process(self):
        self.kill_process()
        self.process = self._start()
        wait_for_broker(self.address)

    @contextmanager
    def simulate_outage(self):
        self.kill_process()
        yield
        self.restart_process()

    @contextmanager
    def suspend_process(self):
        self.process.send_signal(signal.SIGSTOP)
        yield
        self.process.send_signal(signal.SIGCONT)


@contextmanager
def start_jvm_broker(port, directory, get_overrides=lambda settings: {}, storage_arguments=()):
    """`get_overrides` returns further broker properties. `directory` is on the broker's class path."""
    jars = download_maven_jars(KAFKA_VERSION, *BROKER_JARS)
    settings = build_broker_properties(port, find_free_port(), "127.0.0.1") | {"log.dirs": directory / "data"}
    settings |= get_overrides(settings)
    properties_path = directory / "server.properties"
    properties_path.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    java = [
        "java",
        "-Xmx768m",
        "-XX:+UseSerialGC",
        "-XX:TieredStopAtLevel=1",
        "-cp",
        f"{jars}/*{os.pathsep}{directory}",
    ]
    format_arguments = [
        "kafka.tools.StorageTool",
        "format",
        "-t",
        "dHJpbXRhYi10ZXN0cy0wMQ",
        "-c",
        properties_path,
        *storage_arguments,
    ]

    def start_java(*arguments):
        with (directory / "kafka.log").open("ab") as log:
            return subprocess.Popen([*java, *arguments], stdout=log, stderr=log)

    assert start_java(*format_arguments).wait() == 0, (directory / "kafka.log").read_text()
    jvm = JvmBroker(lambda: start_java("kafka.Kafka", properties_path), f"127.0.0.1:{port}")
    try:
        yield jvm
    finally:
        jvm.kill_process()
        shutil.rmtree(directory / "data")


@contextmanager
def start_broker(kind, directory):
    with ExitStack() as stack:
        if kind == "embedded":
            address = stack.enter_context(start_embedded_broker())
        else:
            address = f"127.0.0.1:{(port := find_free_port())}"
            stack.enter_context(start_docker_broker(port) if kind == "docker" else start_jvm_broker(port, directory))
            wait_for_broker(address)
        yield Broker(address, kind)
