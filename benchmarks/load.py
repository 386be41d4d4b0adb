"""A load generator that uses less CPU time per event than a worker does."""

import time

import msgspec
import numpy as np
from msgspec.structs import replace
from support import traffic

from benchmarks.common import START_TIMESTAMP, generate_workload, get_feature_names
from trimtab.connection.client import get_model_partition
from trimtab.guard.local import LocalGuard
from trimtab.protocol.blocks import Block, encode_block
from trimtab.protocol.policy import FeatureNaming

_DISTINCT_ROW_COUNT = 100_000


class LoadGenerator:
    """Sends numbered events for any model. Their values and verdicts cycle through one log that a guard has checked.

    The event with index `i` has the id `i`, and is predicted `i / rate` seconds after START_TIMESTAMP.
    """

    def __init__(self, deployment, feature_count=12):
        self.deployment, self.partition_count = deployment, None
        log = generate_workload(_DISTINCT_ROW_COUNT, feature_count, seed=1)
        features = log[get_feature_names(log)]
        monitor = traffic.MonitorHarness.from_reference(generate_workload(4_000, feature_count)).monitor
        guard = LocalGuard("any", FeatureNaming(1))
        guard.set_policy(monitor.get_policy())
        guard.check_many(log.id, features, log.prediction)
        tables = [block.predictions for block in guard.drain_blocks()]
        self._predictions, self._labels = tables[0].concat(tables), traffic.build_labels(log)
        self._json_rows = list(zip(features.to_dict("records"), log.prediction, log.label, strict=True))

    def send_blocks(self, model, rate, prediction_indices=range(0), label_indices=range(0), label_delay_seconds=0.0):
        """Send two ranges of events to the blocks topic, as a guard does."""
        block = Block(1, model)
        if prediction_indices:
            block.predictions = _select_events(self._predictions, model, rate, prediction_indices, 0)
        if label_indices:
            block.labels = _select_events(self._labels, model, rate, label_indices, label_delay_seconds)
        topic = f"{self.deployment.prefix}.blocks"
        if not self.partition_count:
            self.partition_count = len(self.deployment.producer.list_topics(topic, 10).topics[topic].partitions)
        for message in encode_block(block):
            self._produce_record(topic, message, key=model, partition=get_model_partition(model, self.partition_count))

    def send_json(
        self, get_topic_name, model, rate, prediction_indices=range(0), label_indices=range(0), label_delay_seconds=0.0
    ):
        """Send two ranges of events as keyless JSON, to the topics that `get_topic_name(model, role)` returns."""
        for index in prediction_indices:
            features, prediction, _ = self._json_rows[_get_row_index(model, index)]
            event = {
                "id": index,
                "timestamp": START_TIMESTAMP + index / rate,
                "model": model,
                "features": features,
                "prediction": prediction,
            }
            self._produce_record(get_topic_name(model, "predictions"), msgspec.json.encode(event))
        for index in label_indices:
            _, _, label = self._json_rows[_get_row_index(model, index)]
            timestamp = START_TIMESTAMP + index / rate + label_delay_seconds
            event = {"id": index, "timestamp": timestamp, "model": model, "label": label}
            self._produce_record(get_topic_name(model, "labels"), msgspec.json.encode(event))

    def _produce_record(self, topic, value, **options):
        producer = self.deployment.producer
        while True:
            try:
                producer.produce(topic, value, **options)
            except BufferError:
                producer.poll(0.1)
            else:
                producer.poll(0)
                return


def _get_row_index(model, event_index):
    """Map an event index, or an array of them, to the log. Each model starts at a row given by its name's hash."""
    return (event_index + get_model_partition(model, _DISTINCT_ROW_COUNT)) % _DISTINCT_ROW_COUNT


def _select_events(table, model, rate, index_range, delay_seconds):
    """Return the rows of `table` for the events in `index_range`, with those events' ids and timestamps."""
    indices = np.arange(index_range.start, index_range.stop)
    rows = table[_get_row_index(model, indices)]
    return replace(rows, ids=indices.astype("S12"), time=START_TIMESTAMP + indices / rate + delay_seconds)


def iter_ticks(duration_seconds, ticks_per_second):
    """Yield 0, 1, 2 and so on at a fixed rate. A late tick is yielded without sleeping."""
    started_at = time.monotonic()
    for tick in range(int(duration_seconds * ticks_per_second)):
        time.sleep(max(started_at + tick / ticks_per_second - time.monotonic(), 0))
        yield tick
