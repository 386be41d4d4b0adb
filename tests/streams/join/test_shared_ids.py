"""Ids that several predictions share: those of a shadow version, and those that recur, such as a customer's."""

import json
from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from producers.messages import Message
from support.traffic import (
    START_TIMESTAMP,
    MonitorHarness,
    build_column,
    build_labels,
    build_predictions,
    make_reference,
    make_regression_log,
)

from trimtab.agents.checkpoint import ModelCheckpoint, decode_checkpoint, encode_checkpoint
from trimtab.columnar.column import Column
from trimtab.columnar.hashing import hash_ids
from trimtab.config import parse_config
from trimtab.monitor import Monitor
from trimtab.protocol.blocks import Block, Fallbacks, ServedVerdicts
from trimtab.protocol.events import encode_ids
from trimtab.protocol.verdict import REASON_CODES, Reason
from trimtab.settings import Settings
from trimtab.status import Totals
from trimtab.streams.applied_offsets import AppliedOffsets
from trimtab.streams.decoding.decoders import ModelDecoder
from trimtab.streams.decoding.documents import parse_documents
from trimtab.streams.join.fingerprints import hash_predictions
from trimtab.streams.join.join_tables import Outcomes
from trimtab.streams.join.label_join import LabelJoin
from trimtab.streams.join.matching import find_label_indices
from trimtab.streams.rows import Rows


class Prediction(NamedTuple):
    id: int
    timestamp: float
    model_version: str
    prediction: float  # It identifies the prediction.
    feature: float  # It identifies the request.


class Label(NamedTuple):
    id: int
    timestamp: float
    label: float


class PlainJoin:
    """The rule of docs/operating.md, with lists and no index."""

    def __init__(self):
        self.predictions, self.labels, self.label_by_prediction = [], [], {}
        self.waiting_labels = set()

    def add_predictions(self, predictions):
        self.predictions = list(dict.fromkeys([*self.predictions, *predictions]))
        ids = {prediction.id for prediction in predictions}
        self.join_labels([label for label in self.labels if label.id in ids])

    def add_labels(self, labels):
        for label in labels:
            if not any(earlier.id == label.id for earlier in [*self.predictions, *self.labels]):
                self.waiting_labels.add(label)
            self.labels.append(label)
        self.join_labels(labels, is_new=True)

    def join_labels(self, labels, is_new=False):
        for label in sorted(labels, key=lambda label: label.timestamp):
            for prediction in list(self.find_predictions(label, is_new)):
                versions = {other.model_version for other, own in self.label_by_prediction.items() if own == label}
                if is_new or prediction.model_version not in versions or label.timestamp - prediction.timestamp <= 60:
                    self.label_by_prediction.setdefault(prediction, label)

    def find_predictions(self, label, is_new):
        previous, following = {}, {}
        for prediction in sorted(prediction for prediction in self.predictions if prediction.id == label.id):
            if prediction.timestamp <= label.timestamp:
                previous[prediction.model_version] = prediction
            else:
                following.setdefault(prediction.model_version, prediction)
        if not (previous or label in self.waiting_labels or label in self.label_by_prediction.values() or is_new):
            return  # Only an id's first label waits for the next prediction.
        nearest = max(previous.values(), default=None) or min(following.values(), default=None)
        for version in previous | following:
            answers = [side[version] for side in (previous, following) if version in side]
            answers = [prediction for prediction in answers if prediction.feature == nearest.feature]
            if answers or version in previous:
                yield answers[0] if answers else previous[version]
            elif len({(row.id, row.model_version) for row in self.predictions}) == len(self.predictions):
                yield following[version]


def generate_events(rng, request_count=100):
    """Return predictions and labels in order of arrival, which is up to a few requests from their time order."""
    id_count, disorder_seconds = rng.choice([1, 5, 40, 10**9]), rng.choice([0, 3, 30])
    versions, label_share, events = ["a", "b", "c"][: rng.integers(1, 4)], rng.choice([0.3, 1]), []
    for request in range(request_count):
        request_id, time = int(rng.integers(id_count)), request * 10.0
        for version in versions:
            if rng.random() < 0.8:
                events.append(Prediction(request_id, time + rng.uniform(0, 4), version, rng.random(), request))
        for _ in range(int(rng.random() < label_share) + (rng.random() < 0.1)):
            events.append(Label(request_id, time + rng.uniform(0, 9), rng.random()))
    events += [events[index] for index in rng.integers(len(events), size=20)]
    return sorted(events, key=lambda event: event.timestamp + rng.uniform(0, disorder_seconds))


def add_batch(join, totals, batch):
    frame = pd.DataFrame(batch)
    if isinstance(batch[0], Label):
        labels = build_labels(frame)
        return join.add_labels(Outcomes(hash_ids(labels.ids), labels.time, *[labels.label.numbers] * 2), totals)
    predictions = join.remove_duplicates(hash_predictions(build_predictions(frame)))
    rows = Rows.create_empty(len(predictions))
    rows.key, rows.output_hash, rows.input_hash = predictions.key, predictions.output_hash, predictions.input_hash
    rows.time, rows.prediction = predictions.time, predictions.prediction.numbers
    rows.version = predictions.version.map_categories(ord).astype(np.int32)
    totals.predictions += len(rows)
    return join.add_predictions(rows, totals)


@pytest.mark.parametrize("seed", range(24))
def test_join_equals_the_plain_rule(seed, monkeypatch):
    monkeypatch.setattr("trimtab.streams.join.keyed_store._MIN_RUN_SIZE", 4)
    rng = np.random.default_rng(seed)
    events, join, totals, expected, pairs = generate_events(rng), LabelJoin(), Totals(), PlainJoin(), []
    for indices in np.split(np.arange(len(events)), np.sort(rng.integers(len(events), size=25))):
        for event_type in rng.permutation([Prediction, Label]):
            batch = [events[index] for index in indices if type(events[index]) is event_type]
            if batch := sorted(batch, key=lambda event: event.timestamp):
                (expected.add_labels if event_type is Label else expected.add_predictions)(batch)
                if rows := add_batch(join, totals, batch):
                    pairs += zip(rows.prediction.tolist(), rows.label.tolist(), strict=True)
    joined = expected.label_by_prediction
    assert len(pairs) > 10
    assert sorted(pairs) == sorted((prediction.prediction, label.label) for prediction, label in joined.items())
    assert (totals.predictions, totals.labels_joined) == (len(expected.predictions), len(set(joined.values())))
    assert len(join.pending_predictions) == len(expected.predictions) - len(joined)


@pytest.mark.parametrize("seed", range(6))
def test_join_of_complete_tables_equals_the_plain_rule(seed):
    events = sorted(set(generate_events(np.random.default_rng(seed))), key=lambda event: event.timestamp)
    predictions, labels = ([event for event in events if type(event) is kind] for kind in (Prediction, Label))
    expected = PlainJoin()
    expected.add_predictions(predictions)
    expected.add_labels(labels)
    table = build_labels(pd.DataFrame(labels))
    hashed = hash_predictions(build_predictions(pd.DataFrame(predictions)))
    indices = find_label_indices(hashed, hash_ids(table.ids), table.time)
    actual = {prediction: labels[index] for prediction, index in zip(predictions, indices, strict=True) if index >= 0}
    assert actual == expected.label_by_prediction


def restart_monitor(monitor):
    names = encode_checkpoint(ModelCheckpoint(monitor.state, AppliedOffsets()), chunks := {})
    return Monitor("m", monitor.state.settings, decode_checkpoint(names, chunks.__getitem__).state)


@pytest.mark.parametrize("order", ["ABL", "ALB", "LAB"])
def test_label_joins_a_live_and_a_shadow_version_once(order):
    monitor, frame = Monitor("m", Settings()), make_regression_log(500)
    blocks = {
        "A": Block(1, "m", build_predictions(frame.assign(model_version="a"))),
        "B": Block(1, "m", build_predictions(frame.assign(model_version="b", timestamp=frame.timestamp + 0.5))),
        "L": Block(1, "m", labels=build_labels(frame, 0.2)),
    }
    for name in order * 2:
        monitor.process_block(blocks[name])
        monitor = restart_monitor(monitor)
    monitor.process_tick(10)
    status = monitor.get_status()
    assert (status.predictions, status.labels, status.labels_joined, status.waiting_predictions) == (1_000, 500, 500, 0)
    assert (status.duplicate_predictions, status.duplicate_labels) == (1_000, 500)
    for version in monitor.state.versions.values():
        assert len(version.calibrator.labeled) == 500
        assert version.serving.published.policy.rule.lower_margin is not None
    assert len(status.versions) == 2


def test_recurring_ids_do_not_hide_a_broken_model():
    harness = MonitorHarness.from_reference(make_reference(row_count=1_000))
    frame = make_regression_log(2_000).assign(id=lambda frame: frame.index % 500)
    frame.loc[1_000:, "label"] += 30
    harness.record_output(
        harness.monitor.process_block(Block(1, "m", build_predictions(frame), build_labels(frame, 3)))
    )
    status = harness.monitor.get_status()
    assert (status.predictions, status.labels_joined, status.duplicate_predictions) == (2_000, 2_000, 0)
    assert harness.get_alerts("performance")


def collect_labeled_rows(monitor):
    return Rows.concat([version.calibrator.labeled.rows for version in monitor.state.versions.values()])


def send_in_time_order(monitor, predictions, labels, block_count=10):
    for indices in np.array_split(np.arange(len(predictions)), block_count):
        monitor.process_block(Block(1, "m", predictions[indices], labels[indices]))


def test_new_version_does_not_take_a_customers_earlier_label():
    frame = make_regression_log(600).assign(id=lambda frame: frame.index % 100, label=lambda frame: frame.prediction)
    frame["model_version"], monitor = np.where(frame.index < 300, "old", "new"), Monitor("m", Settings())
    send_in_time_order(monitor, build_predictions(frame), build_labels(frame, 0.01))
    rows = collect_labeled_rows(monitor)
    assert (len(rows), np.count_nonzero(rows.label != rows.prediction)) == (600, 0)


@pytest.mark.parametrize("skew_days", [30, -30])
def test_recurring_ids_join_across_a_skewed_host(skew_days):
    frame = make_regression_log(1_000).assign(id=lambda frame: frame.index % 100, label=lambda frame: frame.prediction)
    skews, monitor = (np.random.default_rng(0).random((2, 1_000)) < 0.25) * skew_days * 86_400, Monitor("m", Settings())
    predictions = build_predictions(frame.assign(timestamp=frame.timestamp + skews[0]))
    send_in_time_order(monitor, predictions, build_labels(frame, 1 + skews[1]))
    rows = collect_labeled_rows(monitor)
    assert (len(rows), np.count_nonzero(rows.label != rows.prediction)) == (1_000, 0)
    monitor.process_block(Block(1, "m", predictions))
    assert monitor.get_status().predictions == 1_000


def test_label_from_the_future_joins_one_prediction_of_its_id():
    frame, monitor = make_regression_log(10, rate=0.01).assign(id="customer"), Monitor("m", Settings())
    monitor.process_block(Block(1, "m", build_predictions(frame[:1]), build_labels(frame[:1], 86_400)))
    monitor.process_block(Block(1, "m", build_predictions(frame[1:])))
    assert monitor.get_status().waiting_predictions == 9


def test_label_of_a_prediction_that_was_sampled_out_joins_no_other():
    frame = make_regression_log(1_000, rate=1).assign(id=lambda frame: frame.index % 100)
    frame["label"], monitor = frame.prediction, Monitor("m", Settings(max_pending=300))
    monitor.process_block(Block(1, "m", build_predictions(frame)))
    waiting_count = monitor.get_status().waiting_predictions
    monitor.process_block(Block(1, "m", labels=build_labels(frame, 1)))
    rows = collect_labeled_rows(monitor)
    assert (len(rows), np.count_nonzero(rows.label != rows.prediction)) == (waiting_count, 0)
    assert 200 < waiting_count <= 300


def test_default_label_applies_to_each_prediction_of_a_recurring_id():
    frame = make_regression_log(900, rate=1).assign(id=lambda frame: frame.index % 50, label=1.0)
    monitor = Monitor("m", Settings(task="regression", default_label=0, label_window="100s"))
    is_labeled = frame.index % 3 == 0
    monitor.process_block(Block(1, "m", build_predictions(frame), build_labels(frame[is_labeled], 5)))
    rows = collect_labeled_rows(monitor)
    np.testing.assert_array_equal(rows.label, is_labeled[(rows.time - START_TIMESTAMP).astype(int)])
    assert len(rows) > 700
    monitor.process_block(Block(1, "m", labels=build_labels(frame[700:701], 5)))
    assert (monitor.get_status().labels_late, monitor.get_status().labels_joined) == (1, 300)


def decode_events(events, kafka_timestamp):
    model = parse_config({"models": {"m": {"predictions": {"topic": "p"}}}}, None).models["m"]
    records = [Message("p", kafka_timestamp, json.dumps(event).encode()) for event in events]
    decoder = ModelDecoder("m", model.build_bindings(), model.build_naming([]))
    return decoder.decode_documents(*parse_documents("p", records, "json", None)).block


def test_duplicate_ignores_kafkas_timestamp_and_the_order_of_features():
    event, monitor = {"id": 1, "prediction": 0.5, "features": {"a": 1, "b": "x"}}, Monitor("m", Settings())
    changes = [{"prediction": 1.5}, {"model_version": "2"}, {"timestamp": START_TIMESTAMP}]
    changes += [{"features": features} for features in ({"a": -1, "b": "x"}, {"a": 1, "b": "y"}, {"a": 1, "c": "x"})]
    events = [event, *[event | change for change in changes]]
    monitor.process_block(decode_events(events, int(START_TIMESTAMP * 1e3)))
    for redelivered in [*events, event | {"features": {"b": "x", "c": None, "a": 1.0}}]:
        monitor.process_block(decode_events([redelivered], int(START_TIMESTAMP * 1e3) + 5_000))
    assert (monitor.get_status().predictions, monitor.get_status().duplicate_predictions) == (7, 8)


@pytest.mark.parametrize("has_times", [True, False], ids=["topic", "guard"])
def test_each_rejection_of_a_recurring_id_gets_its_own_fallback(has_times):
    frame, monitor = make_regression_log(300).assign(id=lambda frame: frame.index % 7), Monitor("m", Settings())
    predictions, is_rejected = build_predictions(frame), frame.index % 3 == 0
    predictions.served = ServedVerdicts.create_empty(300)
    reasons = np.where(is_rejected, REASON_CODES[Reason.UNCERTAIN], REASON_CODES[Reason.TRUSTED])
    predictions.served.reason, rejected = reasons.astype(np.uint8), frame[is_rejected]
    fallbacks = Fallbacks(encode_ids(rejected.id.tolist()), build_column(rejected.label), np.zeros(100))
    fallbacks.time = Column(rejected.timestamp.to_numpy()) if has_times else None
    monitor.process_block(Block(1, "m", predictions, build_labels(frame[frame.index % 2 == 0], 0.1), fallbacks))
    rows = collect_labeled_rows(monitor)
    assert Counter(np.sign(rows.fallback_answer - rows.label).astype(str)) == {"0.0": 50, "nan": 100}
