import argparse
import time
from uuid import uuid4

import msgspec
import numpy as np
import pandas as pd
import pytest
from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic
from support import traffic

from trimtab.broker import joined_history
from trimtab.broker.cluster import ClusterClient
from trimtab.broker.joined_history import open_joined_history
from trimtab.cli.time_range import resolve_time_range
from trimtab.errors import ConfigError
from trimtab.protocol.blocks import Block, encode_block
from trimtab.protocol.topics import Topics, build_record_key
from trimtab.settings import Settings
from trimtab.streams.join.history_join import JoinedRows
from trimtab.streams.time_range import TimeRange


class BlockTopic:
    """A model's topics with one partition each, and no worker."""

    def __init__(self, broker):
        self.topics, self.cluster = Topics.from_prefix(f"t{uuid4().hex[:8]}"), ClusterClient([broker.address])
        self.admin = AdminClient({"bootstrap.servers": broker.address, "log_level": 0})
        self.producer = Producer({"bootstrap.servers": broker.address, "log_level": 0})
        new_topics = [NewTopic(name, 1, 1, config={"retention.ms": -1}) for name in self.topic_names]
        for future in self.admin.create_topics(new_topics).values():
            future.result()
        naming = Settings(exclude_features=["idle"]).build_naming([])
        self.producer.produce(self.topics.policies, msgspec.json.encode(naming), build_record_key("m", "naming"))

    @property
    def topic_names(self):
        return self.topics.blocks, self.topics.policies

    def send_log(self, frame, clock_lead_seconds=0.0):
        """Each block has 100 predictions, and the labels of the block before it."""
        for start in range(0, len(frame) + 100, 100):
            rows, labeled_rows = frame[start : start + 100], frame[max(start - 100, 0) : start]
            block = Block(
                1, "m", traffic.build_predictions(rows) or None, traffic.build_labels(labeled_rows, 1) or None
            )
            timestamp = frame.timestamp[: start + 100].max() - clock_lead_seconds
            self.producer.produce(self.topics.blocks, next(encode_block(block)), "m", timestamp=int(timestamp * 1e3))
        assert self.producer.flush(60) == 0

    def read_history(self, time_range):
        with open_joined_history(self.cluster, self.topics, "m", time_range) as history:
            chunks = list(history.read_chunks())
        return history, chunks


def assert_rows_equal(chunks, frame):
    rows = JoinedRows.concat(chunks)
    assert np.strings.decode(rows.predictions.ids).tolist() == frame.id.tolist()
    np.testing.assert_array_equal(rows.label.numbers, frame.label)
    np.testing.assert_array_equal(rows.predictions.features["load"].numbers, frame.load)
    assert set(rows.predictions.features) == {"load", "size", "zone"}


@pytest.mark.real_kafka
@pytest.mark.parametrize("clock_lead_seconds", [0, 86_400])
@pytest.mark.parametrize("id_count", [3_000, 150])
def test_range_has_each_prediction_once_in_time_order(broker, monkeypatch, id_count, clock_lead_seconds):
    monkeypatch.setattr(joined_history, "MAX_PARTITION_BYTES", 100_000)
    monkeypatch.setattr(joined_history, "MAX_CHUNK_BYTES", 50_000)
    frame, topic = traffic.make_regression_log(3_000, rate=0.1), BlockTopic(broker)
    frame["id"] = [f"q{index % id_count}" for index in range(len(frame))]
    frame.loc[::7, "label"] = np.nan
    topic.send_log(pd.concat([frame[:2_000], frame[1_500:]]), clock_lead_seconds)
    history, chunks = topic.read_history(TimeRange(frame.timestamp[1_234], frame.timestamp[2_750]))
    assert_rows_equal(chunks, frame[1_234:2_750])
    assert len(chunks) > 2
    assert (history.seek_time is None, history.describe_deletion()) == (bool(clock_lead_seconds), None)


@pytest.mark.real_kafka
def test_deleted_records_are_reported_only_if_the_range_includes_them(broker):
    frame, topic = traffic.make_regression_log(1_000), BlockTopic(broker)
    frame["id"] = [f"q{index % 100}" for index in range(len(frame))]
    frame["timestamp"] = traffic.START_TIMESTAMP + np.arange(len(frame))
    topic.send_log(frame)

    def delete_records(offset):
        for future in topic.admin.delete_records([TopicPartition(topic.topics.blocks, 0, offset)]).values():
            future.result()

    delete_records(4)
    history, chunks = topic.read_history(TimeRange())
    assert_rows_equal(chunks, frame[400:])  # The labels of rows 300 to 399 are retained, and join no later row.
    assert "before 2026-05-28T20:33:20Z" in history.describe_deletion()
    assert topic.read_history(TimeRange(frame.timestamp[400]))[0].describe_deletion() is None
    delete_records(11)
    history, chunks = topic.read_history(TimeRange())
    assert (chunks, history.row_count) == ([], 0)
    assert "all of the requested range" in history.describe_deletion()


def test_time_options_take_ages_and_dates():
    def parse_range(since, until=None):
        return resolve_time_range(argparse.Namespace(since=since, until=until))

    assert parse_range("earliest") == TimeRange()
    assert parse_range("2026-03-02", "2026-03-02T09:30:00+01:00") == TimeRange(1_772_409_600, 1_772_440_200)
    before, time_range, after = time.time(), parse_range("2h", "30m"), time.time()
    assert before <= time_range.since + 7_200 <= after
    assert time_range.until - time_range.since == pytest.approx(5_400)
    with pytest.raises(ConfigError, match="--until: 'soon' is not a time"):
        parse_range("1d", "soon")
    with pytest.raises(ConfigError, match="--until must be later than --since"):
        parse_range("1h", "2h")
