"""Send numbered events through several workers and a real broker, while injecting a seeded sequence of faults."""

import json
import signal
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count, pairwise
from threading import Event, Lock, Thread

import numpy as np
from confluent_kafka import Producer

from support import traffic
from support.brokers import Broker, find_free_port, start_jvm_broker, wait_for_broker
from support.deployment import Deployment, build_events, wait_until
from support.topic_faults import TopicAdmin
from trimtab.connection.client import get_model_partition
from trimtab.protocol.policy import VERSIONS_PER_EPOCH

ROWS_PER_BATCH = 100
# The labels of the model "degraded" have added noise in DEGRADED_ROWS of every CYCLE_ROW_COUNT rows.
CYCLE_ROW_COUNT = 9_000
DEGRADED_ROWS = slice(2_000, 4_000)
# The model "split" sends requests and responses as separate events.
SPLIT_MAPPING_TOML = (
    'predictions.features = "x[*]"\npredictions.prediction = "y[*]"\nrequests = true\nlabels.label = "z[*]"'
)
ROWS_PER_SPLIT_REQUEST = 5
MALFORMED_RECORDS = (b"{", b"\xff\xfe", b"[" * 50_000, b'{"id": {}, "prediction": 1, "label": 1, "y": [1], "z": [1]}')
FAULT_NAMES = (
    *("kill", "join", "leave", "freeze", "restart_broker", "malformed_records", "late_labels", "backlog"),
    *("delete_unread_records", "delete_block_topic", "restore_source_topic", "recreate_policy_topic"),
    "change_mapping",
)
METRICS_TOML = "metrics_window = 10_000_000\n"  # One window holds the whole run, so the status covers every label.
DELETED_RECORDS_PER_PARTITION = 7
# Kafka saves each log's start offset once a minute by default. A kill before that would undo a deletion of records.
BROKER_PROPERTIES = {"log.flush.start.offset.checkpoint.interval.ms": 500, "log.initial.task.delay.ms": 0}


@dataclass
class FaultRunResult:
    fault_counts: Counter = field(default_factory=Counter)
    sent_row_counts: Counter = field(default_factory=Counter)  # By model.
    malformed_record_counts: Counter = field(default_factory=Counter)  # By model.
    lost_record_counts: Counter = field(default_factory=Counter)  # By model.
    # For each kill, the time until every model has counted a later event.
    recovery_seconds: list = field(default_factory=list)
    unexpected_exits: list = field(default_factory=list)  # The exit code and last log line of each.
    violations: list = field(default_factory=list)
    incident_count: int = 0


class FaultInjector:
    """Runs two or three workers under continuous traffic, injects faults, and then checks the guarantees."""

    def __init__(self, deployment, restart_broker, seed):
        self.deployment, self.seed, self.rng = deployment, seed, np.random.default_rng(seed)
        self.result = FaultRunResult()
        self._delivered_counts = Counter()  # By topic.
        self._delayed_labels, self._guard_policy_versions = [], []
        self._stop_event, self._lock, self._traffic_lock = Event(), Lock(), Lock()
        self._admin, self._producer = TopicAdmin(deployment.broker.address), self._create_producer()
        self._errors = defaultdict(list)  # By model: arrays of prediction minus label.
        self._started_at_ms, self._restored_topics = int(time.time() * 1e3), set()
        self._slow_label_field = "label"
        self._faults = {
            "kill": self._kill_worker,
            "join": deployment.start_worker,
            "leave": self._stop_worker,
            "freeze": self._freeze_worker,
            "restart_broker": partial(self._restart_broker, restart_broker),
            "malformed_records": self._send_malformed_records,
            "late_labels": lambda: self._delay_labels(500, label_delay_seconds=3 * 3_600),
            "backlog": lambda: self._delay_labels(1_440, label_delay_seconds=5),  # One day of the slow model's rows.
            "delete_unread_records": self._delete_unread_records,
            "delete_block_topic": self._delete_block_topic,
            "restore_source_topic": self._restore_source_topic,
            "recreate_policy_topic": self._recreate_policy_topic,
            "change_mapping": self._change_mapping,
        }

    def run_rounds(self, round_count):
        """Each round injects every fault once, in a random order. Returns a `FaultRunResult`."""
        deployment = self.deployment
        reference_toml = deployment.write_reference(traffic.make_reference()) + METRICS_TOML
        slow_toml = reference_toml + f'labels.label = "{self._slow_label_field}"'
        deployment.write_config(degraded=reference_toml, split=reference_toml + SPLIT_MAPPING_TOML, slow=slow_toml)
        self._supervise_workers()
        guard = self._guard = deployment.create_guard("degraded", cache_dir=deployment.directory)
        threads = [Thread(target=self._send_traffic), Thread(target=self._record_policy_versions, args=(guard,))]
        for thread in threads:
            thread.start()
        try:
            for _ in range(round_count):
                for fault_name in self.rng.permutation(FAULT_NAMES).tolist():
                    time.sleep(self.rng.uniform(0, 1.5))
                    self._faults[fault_name]()
                    self.result.fault_counts[fault_name] += 1
                    self._supervise_workers()
        finally:
            self._stop_event.set()
            for thread in threads:
                thread.join()
        while self.result.sent_row_counts["degraded"] % CYCLE_ROW_COUNT:
            self._send_events("degraded", self._generate_events("degraded", ROWS_PER_BATCH))
        self._send_delayed_labels()
        self._check_delivery()
        self._check_totals()
        self._check_metrics()
        self._check_policies()
        self._check_retrain_triggers()
        return self.result

    def _kill_worker(self):
        worker, killed_at = self._pop_random_worker(), time.time()
        worker.kill()
        worker.wait()
        for model, row_count in dict(self.result.sent_row_counts).items():
            self.deployment.wait_for_status(model, lambda status, sent=row_count: status["predictions"] > sent)
        self.result.recovery_seconds.append(time.time() - killed_at)

    def _stop_worker(self):
        self.deployment.stop_worker(self._pop_random_worker())

    def _freeze_worker(self):
        worker = self.deployment.workers[self.rng.integers(len(self.deployment.workers))]
        worker.send_signal(signal.SIGSTOP)
        time.sleep(self.rng.uniform(4, 7))  # The session timeout is 3 s.
        worker.send_signal(signal.SIGCONT)

    def _restart_broker(self, restart_process):
        """A worker that is still starting exits if Kafka is down, so first wait until each has joined the group."""
        for worker in self.deployment.workers:
            wait_until(lambda worker=worker: self.deployment.scrape_metrics(worker)["trimtab_worker_ready",])
        restart_process()

    def _send_malformed_records(self):
        events = [(role, value) for role in ("predictions", "labels") for value in MALFORMED_RECORDS]
        for model in self.result.sent_row_counts:
            self._send_events(model, events)
            self.result.malformed_record_counts[model] += len(events)

    def _delay_labels(self, row_count, label_delay_seconds):
        """Send the labels that were delayed before, then new predictions without their labels."""
        self._send_delayed_labels()
        events = self._generate_events("slow", row_count, label_delay_seconds)
        self._send_events("slow", [(role, event) for role, event in events if role == "predictions"])
        self._delayed_labels = [(role, event) for role, event in events if role == "labels"]

    def _send_delayed_labels(self):
        self._send_events("slow", self._delayed_labels)
        self._delayed_labels = []

    @contextmanager
    def _pause_traffic(self):
        """Wait until the workers have read everything. A record that is deleted after this is a known loss."""
        with self._traffic_lock:
            self._send_delayed_labels()
            assert self._producer.flush(120) == 0
            self._supervise_workers()
            self._check_totals()
            yield

    def _stop_all_workers(self):
        while self.deployment.workers:
            self._stop_worker()

    def _delete_unread_records(self):
        """Delete records of a source topic and of the block topic that arrived while every worker was stopped."""
        prefix = self.deployment.prefix
        source_topic, block_topic = self.deployment.get_topic_name("split", "labels"), f"{prefix}.blocks"
        with self._pause_traffic():
            for topic in (source_topic, block_topic):
                self._admin.wait_for_commits(prefix, topic)
            self._stop_all_workers()
            for topic in (source_topic, block_topic):
                for partition_index in range(partition_count := self._admin.count_partitions(topic)):
                    for _ in range(DELETED_RECORDS_PER_PARTITION):
                        self._producer.produce(topic, b"unread", partition=partition_index)
                assert self._producer.flush(120) == 0
                self._admin.delete_records(topic)
                self._delivered_counts.pop(topic, None)
                # A model reads every partition of its source topics, and one of the block topic.
                models = ["split"] * partition_count if topic == source_topic else self.result.sent_row_counts
                for model in models:
                    self.result.lost_record_counts[model] += DELETED_RECORDS_PER_PARTITION

    def _delete_block_topic(self):
        with self._pause_traffic():
            self._stop_all_workers()
            self._admin.delete_topic(f"{self.deployment.prefix}.blocks")
            self._producer = self._create_producer()

    def _restore_source_topic(self):
        """Recreate a topic under the running workers. Its later records have an old Kafka timestamp."""
        topic = self.deployment.get_topic_name("degraded", "predictions")
        with self._pause_traffic():
            self._admin.recreate_topic(topic)
            self._producer, self._delivered_counts[topic] = self._create_producer(), 0
            self._restored_topics.add(topic)

    def _recreate_policy_topic(self):
        """Recreate the topic under the running workers and guard, so that the guard's model changes partition."""
        topic, model_partition = f"{self.deployment.prefix}.policies", partial(get_model_partition, "degraded")
        old_count = self._admin.count_partitions(topic)
        new_count = next(size for size in count(old_count) if model_partition(size) != model_partition(old_count))
        self._admin.recreate_topic(topic, new_count, cleanup_policy="compact")
        min_version = (int(time.time()) - 1) * VERSIONS_PER_EPOCH  # An owner's epoch is the time of its assignment.
        wait_until(lambda: self._guard.stats().policy_version > min_version, timeout_seconds=120)

    def _change_mapping(self):
        """Rename a field, with no wait for the workers to read its last records. Each mapping rejects the other's."""
        deployment, new_field = self.deployment, f"{self._slow_label_field}_"
        deployment.edit_config(f'labels.label = "{self._slow_label_field}"', f'labels.label = "{new_field}"')
        with self._traffic_lock:
            assert self._producer.flush(120) == 0
            version = json.loads(deployment.run_command("config", "apply", "--json"))["version"]
            self._slow_label_field = new_field

        def has_switched(worker):
            metrics = deployment.scrape_metrics(worker)
            return metrics.get(("trimtab_config_version",)) == version and metrics["trimtab_worker_ready",]

        wait_until(lambda: all(map(has_switched, deployment.workers)), timeout_seconds=120)

    def _create_producer(self):
        """A producer's sequence numbers do not survive the deletion of a topic."""
        options = {"log_level": 0, "enable.idempotence": True, "sticky.partitioning.linger.ms": 0}
        return Producer({"bootstrap.servers": self.deployment.broker.address} | options)

    def _pop_random_worker(self):
        return self.deployment.workers.pop(self.rng.integers(len(self.deployment.workers)))

    def _supervise_workers(self):
        """Record the workers that have exited by themselves, and keep two or three running."""
        workers = self.deployment.workers
        for worker in [worker for worker in workers if worker.poll() is not None]:
            workers.remove(worker)
            self.result.unexpected_exits.append(f"Exit {worker.returncode}: {worker.log.read_text().splitlines()[-1]}")
        while len(workers) < 2:
            self.deployment.start_worker()
        while len(workers) > 3:
            self._stop_worker()

    def _generate_events(self, model, row_count, label_delay_seconds=5):
        """Return the (role, event) pairs of the model's next `row_count` rows."""
        with self._lock:
            first_index = self.result.sent_row_counts[model]
            self.result.sent_row_counts[model] += row_count
        frame = traffic.make_regression_log(row_count, self.seed, first_index, rate=1 / 60 if model == "slow" else 20)
        if model == "degraded" and DEGRADED_ROWS.start <= first_index % CYCLE_ROW_COUNT < DEGRADED_ROWS.stop:
            frame["label"] += np.random.default_rng([self.seed, first_index]).normal(0, 40, row_count)
        self._errors[model].append((frame.prediction - frame.label).to_numpy())
        return _build_split_events(frame) if model == "split" else build_events(frame, label_delay_seconds)

    def _send_events(self, model, events):
        producer = self._producer
        for role, event in events:
            if (model, role) == ("slow", "labels") and isinstance(event, dict):
                event[self._slow_label_field] = event.pop("label")
            value = event if isinstance(event, bytes) else json.dumps(event).encode()
            topic = self.deployment.get_topic_name(model, role)
            timestamp_ms = self._started_at_ms if topic in self._restored_topics else 0  # 0 is the current time.
            producer.produce(topic, value, on_delivery=self._record_delivery, timestamp=timestamp_ms)
        producer.poll(0)  # Delivery reports count against the producer's queue limit until they are polled.

    def _record_delivery(self, error, message):
        with self._lock:
            self._delivered_counts[message.topic()] += 1
        if error:
            self.result.violations.append(f"the harness itself lost an event: {error}")

    def _send_traffic(self):
        while True:
            with self._traffic_lock:
                for model, row_count in (("degraded", ROWS_PER_BATCH), ("split", ROWS_PER_BATCH), ("slow", 2)):
                    self._send_events(model, self._generate_events(model, row_count))
            if self._stop_event.wait(0.4):
                return

    def _record_policy_versions(self, guard):
        while not self._stop_event.wait(0.02):
            self._guard_policy_versions.append(guard.stats().policy_version)

    def _check_delivery(self):
        assert self._producer.flush(120) == 0
        for topic, expected_count in self._delivered_counts.items():
            if (record_count := len(self.deployment.read_topic(topic))) != expected_count:
                violation = f"the harness itself put {record_count} records in {topic}, not {expected_count}"
                self.result.violations.append(violation)

    def _check_totals(self):
        for model, row_count in self.result.sent_row_counts.items():
            expected_totals = {
                "predictions": row_count,
                "labels": row_count,
                "labels_joined": row_count,
                "dead_letters": self.result.malformed_record_counts[model],
                "records_lost": self.result.lost_record_counts[model],
                "duplicate_predictions": 0,
                "duplicate_labels": 0,
                "requests_unmatched": 0,
                "responses_unmatched": 0,
            }

            def has_reached_totals(status, totals=expected_totals):
                return all(status[name] >= expected for name, expected in totals.items())

            status = self.deployment.wait_for_status(model, has_reached_totals)
            self.result.violations += [
                f"{model}: {name} is {status[name]}, not {expected}"
                for name, expected in expected_totals.items()
                if status[name] != expected
            ]

    def _check_metrics(self):
        """Compare the realized metrics with numpy's, over every row that was sent. Workers store float32 values."""
        for model, error_arrays in self._errors.items():
            errors, status = np.concatenate(error_arrays), self.deployment.wait_for_status(model, lambda _: True)
            metrics = status["metrics"]["slices"][""]
            counts = metrics["row_count"], metrics["label_count"]
            if counts != (len(errors), len(errors)):
                self.result.violations.append(f"{model}: metrics count {counts} rows and labels, not {len(errors)}")
            self.result.violations += [
                f"{model}: {name} is {metrics['values'][name]}, not {expected}"
                for name, expected in (("mae", np.abs(errors).mean()), ("rmse", np.sqrt(np.mean(errors**2))))
                if not np.isclose(metrics["values"][name], expected, rtol=1e-6, atol=0)
            ]

    def _check_policies(self):
        versions = self._guard_policy_versions
        if any(later < earlier for earlier, later in pairwise(versions)) or not versions[-1]:
            self.result.violations.append("the guard's policy version decreased, or it never had a policy")
        values_by_policy = defaultdict(set)
        for record in self.deployment.read_records("history"):
            if b"/policy/" in record.key:
                values_by_policy[record.key, json.loads(record.value)["version"]].add(record.value)
        self.result.violations += [
            f"policy {policy} was published with {len(values)} different values"
            for policy, values in values_by_policy.items()
            if len(values) > 1
        ]

    def _check_retrain_triggers(self):
        incident_count = self.result.incident_count = self.result.sent_row_counts["degraded"] // CYCLE_ROW_COUNT

        def read_triggers():
            return {
                event["id"]: event["data"]["data_from"]
                for event in self.deployment.read_json_values("retrain")
                if event["subject"] == "degraded"
            }

        wait_until(lambda: len(read_triggers()) >= incident_count)
        if len(triggers := read_triggers()) != incident_count:
            self.result.violations.append(f"{incident_count} incidents gave the retrain ids {triggers}")


def _build_split_events(frame):
    """Return three events for each request: the request, the response and the labels."""
    events = []
    for start in range(0, len(frame), ROWS_PER_SPLIT_REQUEST):
        rows = frame[start : start + ROWS_PER_SPLIT_REQUEST]
        header = {"id": rows.id.iloc[0], "timestamp": rows.timestamp.iloc[0]}
        events += [
            ("predictions", header | {"x": rows[["load", "size", "idle", "zone"]].to_dict("records")}),
            ("predictions", header | {"y": rows.prediction.tolist()}),
            ("labels", header | {"timestamp": header["timestamp"] + 5, "z": rows.label.tolist()}),
        ]
    return events


def run_fault_injection(directory, round_count, seed):
    """Start a broker and workers, with their files in `directory`, and return the `FaultRunResult`."""
    with start_jvm_broker(find_free_port(), directory, lambda _: BROKER_PROPERTIES) as jvm_broker:
        wait_for_broker(jvm_broker.address)
        with Deployment(Broker(jvm_broker.address, "jvm"), "faults", directory) as deployment:
            return FaultInjector(deployment, jvm_broker.restart_process, seed).run_rounds(round_count)
