"""Start the demo's broker, service and worker, run the scenario, and remove everything except the report."""

import json
from contextlib import ExitStack, suppress
from pathlib import Path
from secrets import token_hex
from tempfile import TemporaryDirectory

from msgspec.structs import astuple

from trimtab.broker.cluster import ClusterClient
from trimtab.broker.embedded import start_embedded_broker
from trimtab.broker.history import read_current_bundle
from trimtab.config import KafkaConfig, convert_config
from trimtab.demo.report import write_demo_report
from trimtab.demo.scenario import DemoScenario, wait_until
from trimtab.demo.service import MODEL_NAME, DemoService
from trimtab.demo.view import open_view
from trimtab.demo.worker import start_demo_worker
from trimtab.errors import BrokerError

_CONFIG_TEMPLATE = """
[kafka]
bootstrap_servers = {servers}
prefix = "{prefix}"
partitions = 1

[models.{model}]
reference = "reference.csv"
max_rejection = 1  # The fallback can handle every order.
"""


def run_demo(bootstrap_servers: str | None, metrics_port: int, output_directory: Path) -> None:
    """Without `bootstrap_servers`, use an embedded broker. If `metrics_port` is 0, use a free port."""
    with ExitStack() as stack:
        view = stack.enter_context(open_view())
        temporary_directory = Path(stack.enter_context(TemporaryDirectory(prefix="trimtab-demo-")))
        address = bootstrap_servers or stack.enter_context(start_embedded_broker())
        # A random prefix separates the demo from the topics and the consumer group of any real deployment.
        kafka = convert_config({"bootstrap_servers": address, "prefix": f"trimtab-demo-{token_hex(3)}"}, KafkaConfig)
        cluster = kafka.create_cluster_client()
        if bootstrap_servers:
            cluster.get_partition_counts([kafka.topics.blocks])  # Fail early if the broker is unreachable.
            stack.callback(_delete_topics, cluster, kafka)
        broker_name = "Kafka" if bootstrap_servers else "an embedded broker"
        view.print_message(f"Starting a worker and a service on {broker_name} at {cluster.address}.")

        service = DemoService(temporary_directory, kafka)
        stack.callback(service.close)
        reference_path, config_path = temporary_directory / "reference.csv", temporary_directory / "trimtab.toml"
        service.write_reference(reference_path)
        config_path.write_text(
            _CONFIG_TEMPLATE.format(servers=json.dumps(kafka.servers), prefix=kafka.prefix, model=MODEL_NAME)
        )
        worker = stack.enter_context(start_demo_worker(config_path, metrics_port))
        wait_until("the first policy", service.has_policy, worker)
        first_policy = read_current_bundle(cluster, kafka.topics, MODEL_NAME, service.version)

        reader = stack.enter_context(cluster.open_reader([kafka.topics.alerts, kafka.topics.retrain]))
        DemoScenario(service, worker, reader, kafka.topics, view).run_phases()
        report_path = output_directory / "report.html"
        write_demo_report(report_path, kafka, reference_path, first_policy)
        view.print_message(f"The charts are in {report_path}.")


def _delete_topics(cluster: ClusterClient, kafka: KafkaConfig) -> None:
    with suppress(BrokerError), cluster.open_admin() as admin:
        admin.delete_topics(list(astuple(kafka.topics)), raise_errors=False)
