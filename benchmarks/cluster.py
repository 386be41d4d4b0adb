"""Apache Kafka and worker processes, for the benchmarks that need them."""

import sys
import tempfile
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path

from confluent_kafka.admin import AdminClient, NewTopic
from support.brokers import detect_broker_kind, start_broker
from support.deployment import Deployment

TOPIC_ROLES = ("predictions", "labels")


@contextmanager
def start_real_broker():
    if (kind := detect_broker_kind()) == "embedded":
        sys.exit("This benchmark needs Apache Kafka. Install Docker, or Java 25 and Maven.")
    with tempfile.TemporaryDirectory() as directory, start_broker(kind, Path(directory)) as broker:
        yield broker


@contextmanager
def open_deployment(broker, prefix):
    """Yield a `Deployment` in a temporary directory. The workers' logs are printed only after an exception."""
    with tempfile.TemporaryDirectory() as directory:
        deployment = Deployment(broker, prefix, Path(directory))
        try:
            yield deployment
        except BaseException:
            deployment.__exit__()
            raise
        with redirect_stdout(StringIO()):
            deployment.__exit__()


def create_topics(broker, topics, partition_count):
    admin = AdminClient({"bootstrap.servers": broker.address, "log_level": 0})
    for future in admin.create_topics([NewTopic(topic, partition_count, 1) for topic in topics]).values():
        future.result()


def get_cpu_seconds(deployment, worker):
    return deployment.scrape_metrics(worker)["process_cpu_seconds_total",]


def get_resident_mib(deployment, worker):
    return deployment.scrape_metrics(worker)["process_resident_memory_bytes",] / 2**20
