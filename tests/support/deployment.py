"""Workers, topics and commands as a user runs them, under a prefix of their own."""

import json
import re
import signal
import subprocess
import sys
import time
from urllib.request import ProxyHandler, build_opener

import msgspec
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic
from prometheus_client.parser import text_string_to_metric_families

from trimtab import Guard
from trimtab.broker.cluster import ClusterClient
from trimtab.broker.statuses import StatusTable

TRIMTAB_COMMAND = [sys.executable, "-m", "trimtab"]
PYTHON_WARNING = re.compile(r"^.*:\d+: \w*Warning: .*", re.MULTILINE)  # The first line of `warnings.formatwarning`.


def assert_no_warnings(output):
    """pytest's `filterwarnings` does not apply to a subprocess, so its output is checked instead."""
    warning_lines = sorted(set(PYTHON_WARNING.findall(output)))
    assert not warning_lines, "a subprocess printed warnings:\n" + "\n".join(warning_lines)


def run_trimtab(*arguments, **options):
    result = subprocess.run(
        [*TRIMTAB_COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=150, check=False, **options
    )
    assert_no_warnings(result.stderr)
    return result


def wait_until(condition, timeout_seconds=60.0):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within {timeout_seconds} s"
        time.sleep(0.1)
    return result


def build_events(frame, label_delay_seconds=5.0, labels=None):
    """Return a log as (role, JSON event) pairs, in time order."""
    events = []
    for row in frame.to_dict("records"):
        event = {
            key: row.pop(key) for key in ("id", "timestamp", "prediction", "model_version", "uncertainty") if key in row
        }
        if "label" in row:
            events.append(
                (
                    "labels",
                    {
                        "id": event["id"],
                        "timestamp": event["timestamp"] + label_delay_seconds,
                        "label": row.pop("label"),
                    },
                )
            )
        if probabilities := {key[2:]: row.pop(key) for key in list(row) if key.startswith("p_")}:
            event["probabilities"] = probabilities
        events.append(("predictions", event | {"features": row}))
    if labels is not None:
        events += [("labels", row) for row in labels.to_dict("records")]
    return sorted(events, key=lambda item: item[1]["timestamp"])


class Deployment:
    def __init__(self, broker, prefix, directory):
        self.broker, self.prefix, self.directory = broker, prefix, directory
        self.config_path = directory / "trimtab.toml"
        self.cluster = ClusterClient([broker.address])
        self.producer = Producer(
            {
                "bootstrap.servers": broker.address,
                "log_level": 0,
                "enable.idempotence": broker.is_real,
                "sticky.partitioning.linger.ms": 0,
            }
        )
        self.workers, self.guards = [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for guard in self.guards:
            guard.close(1)
        for worker in self.workers:
            worker.kill()
            worker.wait()
            print(worker.log.read_text())
        for worker in self.workers:
            assert_no_warnings(worker.log.read_text())

    def get_topic_name(self, model, role):
        return f"{self.prefix}-{model}.{role}"

    def create_topic(self, topic):
        if self.broker.is_real:
            admin = AdminClient({"bootstrap.servers": self.broker.address, "log_level": 0})
            admin.create_topics([NewTopic(topic, 3, 1)])[topic].result()
        wait_until(lambda: self.producer.list_topics(topic, 5).topics[topic].partitions)

    def write_config(self, kafka_toml="", with_source_topics=True, partition_count=3, session_timeout=None, **models):
        """Each other keyword is a model, with its settings as TOML."""
        is_first_config, session_timeout = (
            not self.config_path.exists(),
            session_timeout or (3 if self.broker.is_real else 6),
        )
        text = f'[kafka]\nbootstrap_servers = "{self.broker.address}"\nprefix = "{self.prefix}"\n'
        text += (
            f"partitions = {partition_count}\nsession_timeout = {session_timeout}\n{kafka_toml}\n[metrics]\nport = 0\n"
        )
        for model, settings in models.items():
            text += f"[models.{model}]\n{settings}\n"
            for role in ("predictions", "labels") if with_source_topics else ():
                text += f'{role}.topic = "{self.get_topic_name(model, role)}"\n'
                if is_first_config:
                    self.create_topic(self.get_topic_name(model, role))
        self.config_path.write_text(text)

    def edit_config(self, old_text, new_text):
        text = self.config_path.read_text()
        assert old_text in text
        self.config_path.write_text(text.replace(old_text, new_text))

    def write_reference(self, frame):
        frame.to_csv(self.directory / "reference.csv", index=False)
        return 'reference = "reference.csv"\n'

    def start_worker(self, *arguments, timeout_seconds=60):
        log = self.directory / f"worker-{len([*self.directory.glob('worker-*.log')])}.log"
        with log.open("wb") as output:
            worker = subprocess.Popen(
                [*TRIMTAB_COMMAND, "run", *arguments], cwd=self.directory, stdout=output, stderr=output
            )
        worker.log = log
        self.workers.append(worker)
        wait_until(lambda: "Metrics are at" in log.read_text() or worker.poll() is not None, timeout_seconds)
        assert worker.poll() is None, log.read_text()
        return worker

    def stop_worker(self, worker):
        worker.send_signal(signal.SIGTERM)
        assert worker.wait(30) == 0

    def create_guard(self, model, **options):
        self.guards.append(Guard(model, self.broker.address, prefix=self.prefix, **options))
        return self.guards[-1]

    def send_events(self, model, events, with_keys=False):
        for role, event in events:
            value = json.dumps(event).encode() if isinstance(event, dict) else event
            key = str(hash(event["id"]) % 7) if with_keys else None
            while True:
                try:
                    self.producer.produce(self.get_topic_name(model, role), value, key)
                    break
                except BufferError:
                    self.producer.poll(0.1)
        assert self.producer.flush(60) == 0

    def publish_messages(self, messages):
        """Send messages that name their own topics, and create those that are missing."""
        for topic in {message.topic for message in messages} - set(self.cluster.list_topics()):
            self.create_topic(topic)
        for message in messages:
            self.producer.produce(
                message.topic, message.value, message.key, timestamp=message.timestamp, headers=message.headers
            )
        assert self.producer.flush(60) == 0

    def read_records(self, name):
        return self.read_topic(f"{self.prefix}.{name}")

    def read_topic(self, topic):
        with self.cluster.open_reader([topic]) as reader:
            return list(reader.read_to_end())

    def read_json_values(self, name):
        return [json.loads(record.value) for record in self.read_records(name) if record.value]

    def wait_for_status(self, model, condition, timeout_seconds=120.0):
        """Return the first status that meets `condition`, as plain data."""
        statuses, latest_status = StatusTable(), {}

        def check_status():
            assert any(worker.poll() is None for worker in self.workers), "every worker has stopped"
            latest_status.update(msgspec.to_builtins(statuses.apply_records(reader.poll_records(0.1)).get(model, {})))
            return latest_status and condition(latest_status)

        with self.cluster.open_reader([f"{self.prefix}.status"]) as reader:
            statuses.apply_records(reader.read_to_end())
            try:
                wait_until(check_status, timeout_seconds)
            except AssertionError as error:
                raise AssertionError(f"{error}: {latest_status}") from None
        return latest_status

    def run_command(self, *arguments):
        result = run_trimtab(*arguments, cwd=self.directory)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def scrape_metrics(self, worker):
        url = re.search(r"Metrics are at (\S+)", worker.log.read_text())[1]
        with build_opener(ProxyHandler({})).open(url) as response:
            families = text_string_to_metric_families(response.read().decode())
        return {
            (sample.name, *sorted(sample.labels.values())): sample.value
            for family in families
            for sample in family.samples
        }
