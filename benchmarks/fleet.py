"""500 models in one worker, each with one prediction a second and labels 60 s later; then with one busy model added."""

import time
from functools import partial

import msgspec
import numpy as np
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition
from support.deployment import wait_until

from benchmarks.cluster import (
    TOPIC_ROLES,
    create_topics,
    get_cpu_seconds,
    get_resident_mib,
    open_deployment,
    start_real_broker,
)
from benchmarks.common import generate_workload, print_header, print_row
from benchmarks.load import LoadGenerator, iter_ticks

SLOW_MODELS = tuple(f"m{index}" for index in range(500))
BUSY_MODEL = "busy"
BUSY_ROWS_PER_SECOND = 10_000
LABEL_DELAY_SECONDS = 60
TICKS_PER_SECOND = 10
WARMUP_SECONDS = 40
STEADY_SECONDS = 130  # Long enough to include a checkpoint of every model.
BUSY_SECONDS = 45
MAX_HISTORY_ROW_COUNT = 1_000  # Models start with random row counts, so that refits are staggered as after hours.
# Each value maps a model and a role to a source topic. None means that guards send blocks.
TOPIC_LAYOUTS = frozendict(
    {
        "Guards": None,
        "JSON, on two shared topics": lambda model, role: f"shared.{role}",
        "JSON, on 1,000 topics": lambda model, role: f"{model}.{role}",
    }
)


class StatusProgress(msgspec.Struct):
    """The fields of a status record that show a model's progress."""

    predictions: int
    reported_at: float


class Fleet:
    """Sends traffic for every model to one worker, and reads the worker's progress from the status topic."""

    def __init__(self, deployment):
        self.deployment, self.load = deployment, LoadGenerator(deployment)
        self.sent_counts = dict.fromkeys([BUSY_MODEL, *SLOW_MODELS], 0)  # Predictions, by model.
        self.statuses = {}
        self.consumer = Consumer({"bootstrap.servers": deployment.broker.address, "group.id": "fleet", "log_level": 0})
        for seed, model in enumerate(self.sent_counts, 2):
            generate_workload(4_000, seed=seed).to_csv(deployment.directory / f"{model}.csv", index=False)

    def start_worker(self, get_topic_name):
        """Start a worker for one of TOPIC_LAYOUTS. Return the seconds until it has counted every prediction sent."""
        deployment, settings = self.deployment, {}
        for model in self.sent_counts:
            settings[model] = f'reference = "{model}.csv"\n'
            for role in TOPIC_ROLES if get_topic_name else ():
                settings[model] += f'{role} = {{ topic = "{get_topic_name(model, role)}", model = "model" }}\n'
        if get_topic_name:
            topics = {get_topic_name(model, role) for model in self.sent_counts for role in TOPIC_ROLES}
            create_topics(deployment.broker, topics, partition_count=1 if len(topics) > 2 else 6)
        deployment.write_config(with_source_topics=False, partition_count=6, session_timeout=10, **settings)
        self.send_events = partial(self.load.send_json, get_topic_name) if get_topic_name else self.load.send_blocks
        self.worker = deployment.start_worker(timeout_seconds=300)
        started_at = time.time()
        self.consumer.assign([TopicPartition(f"{deployment.prefix}.status", 0, OFFSET_BEGINNING)])
        self.wait_for_counts(reported_after=started_at)
        return time.time() - started_at

    def poll_statuses(self):
        for message in self.consumer.consume(10_000, 0):
            self.statuses[message.key().decode()] = msgspec.json.decode(message.value(), type=StatusProgress)

    def wait_for_counts(self, reported_after=0.0):
        """Wait until each model has a status, later than `reported_after`, that counts every prediction sent."""

        def has_matching_counts():
            self.deployment.producer.poll(0)
            assert self.worker.poll() is None, "the worker has stopped"
            self.poll_statuses()
            return self.sent_counts == {
                model: status.predictions
                for model, status in self.statuses.items()
                if status.reported_at > reported_after
            }

        wait_until(has_matching_counts, 900)

    def send_rows(self, model, row_count, rate=1):
        """Send the model's next `row_count` predictions, and the labels that are then due."""
        start, delay_rows = self.sent_counts[model], LABEL_DELAY_SECONDS * rate
        end = self.sent_counts[model] = start + row_count
        label_indices = range(max(start - delay_rows, 0), max(end - delay_rows, 0))
        self.send_events(model, rate, prediction_indices=range(start, end))
        self.send_events(model, rate, label_indices=label_indices, label_delay_seconds=LABEL_DELAY_SECONDS)

    def send_history(self):
        row_counts = np.random.default_rng(0).integers(LABEL_DELAY_SECONDS, MAX_HISTORY_ROW_COUNT, len(SLOW_MODELS))
        for model, row_count in zip(SLOW_MODELS, row_counts.tolist(), strict=True):
            self.send_rows(model, row_count)
        self.wait_for_counts()

    def run_traffic(self, duration_seconds, with_busy_model=False):
        """Return the cores that the worker used, and the maximum lag of a slow model's status in seconds."""
        initial_cpu_seconds = get_cpu_seconds(self.deployment, self.worker)
        started_at, max_lag_seconds = time.monotonic(), 0
        for tick in iter_ticks(duration_seconds, TICKS_PER_SECOND):
            for model in SLOW_MODELS[tick % TICKS_PER_SECOND :: TICKS_PER_SECOND]:
                self.send_rows(model, 1)
            if with_busy_model:
                self.send_rows(BUSY_MODEL, BUSY_ROWS_PER_SECOND // TICKS_PER_SECOND, BUSY_ROWS_PER_SECOND)
            self.poll_statuses()
            lags = [self.sent_counts[model] - self.statuses[model].predictions for model in SLOW_MODELS]
            max_lag_seconds = max(max_lag_seconds, *lags)  # One prediction is one second.
        cpu_seconds = get_cpu_seconds(self.deployment, self.worker) - initial_cpu_seconds
        return cpu_seconds / (time.monotonic() - started_at), max_lag_seconds


def main():
    print_header(
        "Source",
        "Start, s",
        "Cores",
        "Lag, s",
        "Cores with the busy model",
        "Lag with the busy model, s",
        "Memory, MiB",
    )
    with start_real_broker() as broker, open_deployment(broker, "fleet") as deployment:
        fleet = Fleet(deployment)
        for layout_name, get_topic_name in TOPIC_LAYOUTS.items():
            startup_seconds = fleet.start_worker(get_topic_name)
            if not any(fleet.sent_counts.values()):
                fleet.send_history()
            fleet.run_traffic(WARMUP_SECONDS)
            steady_result = fleet.run_traffic(STEADY_SECONDS)
            busy_result = fleet.run_traffic(BUSY_SECONDS, with_busy_model=True)
            cells = [f"{value:.2g}" for value in (*steady_result, *busy_result)]
            memory_mib = get_resident_mib(deployment, fleet.worker)
            print_row(layout_name, f"{startup_seconds:.0f}", *cells, f"{memory_mib:,.0f}")
            fleet.wait_for_counts()  # The next layout reads other topics.
            deployment.workers.pop().kill()  # The next start recovers from a crash.
