from pathlib import Path
from uuid import uuid4

import pytest
from hypothesis import HealthCheck, settings
from producers.registry import start_schema_registry
from support.brokers import detect_broker_kind, start_broker
from support.deployment import Deployment
from threadpoolctl import threadpool_limits

from trimtab.cli.main import main

SHARED_DIRECTORY = Path(__file__).parents[2] / "shared"
BROKER_KIND_KEY = pytest.StashKey[str]()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.stash[BROKER_KIND_KEY] = detect_broker_kind()


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.write_line(
        {
            "docker": "Broker: Apache Kafka 4, in Docker.",
            "jvm": "Broker: Apache Kafka 4, on the JVM.",
            "embedded": "Broker: the embedded one, not Apache Kafka, which needs Docker, or Java 25 and Maven.",
        }[config.stash[BROKER_KIND_KEY]]
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_kafka") and item.config.stash[BROKER_KIND_KEY] == "embedded":
        pytest.skip("needs Apache Kafka: a Docker engine, or Java 25 and Maven")
    if item.get_closest_marker("shared") and not (SHARED_DIRECTORY / "logs").is_dir():
        pytest.skip("needs the logs in ../shared, which may not be redistributed")


@pytest.fixture(autouse=True, scope="session")
def isolate_environment(tmp_path_factory):
    import sklearn.cluster  # noqa: F401  Its thread pool must exist before it can be limited.

    with pytest.MonkeyPatch.context() as patch, threadpool_limits(1):
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("DO_NOT_TRACK", "1")
        yield


@pytest.fixture(scope="session")
def shared():
    return SHARED_DIRECTORY


@pytest.fixture(scope="session")
def broker(pytestconfig, tmp_path_factory):
    with start_broker(pytestconfig.stash[BROKER_KIND_KEY], tmp_path_factory.mktemp("kafka")) as started:
        yield started


@pytest.fixture
def registry():
    with start_schema_registry() as server:
        yield server


@pytest.fixture
def deployment(broker, tmp_path):
    with Deployment(broker, f"t{uuid4().hex[:8]}", tmp_path) as created:
        yield created


@pytest.fixture
def run_cli(deployment, monkeypatch, capsys):
    """Run a command in this process, in the deployment's directory, and return its output."""
    monkeypatch.chdir(deployment.directory)

    def run_command(*arguments):
        capsys.readouterr()
        main(arguments)
        return capsys.readouterr().out

    return run_command
