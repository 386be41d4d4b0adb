"""Records are delivered only after their topic's id has been confirmed."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
from aiokafka import TopicPartition
from aiokafka.errors import NodeNotReadyError

from trimtab.agents import generation_reader
from trimtab.agents.generation_reader import GenerationReader
from trimtab.broker.topic_identity import TopicIdentity
from trimtab.config import parse_config

PARTITION = TopicPartition("predictions", 0)
RECORDS = {PARTITION: [SimpleNamespace(offset=40), SimpleNamespace(offset=41)]}


@pytest.fixture
def consumer():
    consumer = Mock(getmany=AsyncMock(return_value=RECORDS), assignment=lambda: {PARTITION})
    consumer.end_offsets = consumer.beginning_offsets = AsyncMock(return_value={})
    consumer._subscription.reassignment_in_progress = False
    consumer._subscription._assigned_state.return_value.has_valid_position = False
    commit = SimpleNamespace(offset=40, metadata="old")
    consumer._coordinator.fetch_committed_offsets = AsyncMock(return_value={PARTITION: commit})
    return consumer


def poll_once(consumer, monkeypatch, second_response):
    """The topic's id is "old" at the assignment. `second_response` answers the request that follows the fetch."""
    responses = AsyncMock(side_effect=[{PARTITION.topic: TopicIdentity("old", 1)}, second_response])
    monkeypatch.setattr(generation_reader, "fetch_topic_identities", responses)
    reader = GenerationReader(consumer, 1, parse_config({}, None).kafka.topics, 0.0)
    return asyncio.run(reader.poll_records(frozenset()))


def test_records_of_an_unchanged_topic_are_delivered(consumer, monkeypatch):
    assert poll_once(consumer, monkeypatch, {PARTITION.topic: TopicIdentity("old", 1)}).records == RECORDS


def test_records_of_a_recreated_topic_are_not_delivered_under_the_old_id(consumer, monkeypatch):
    assert poll_once(consumer, monkeypatch, {PARTITION.topic: TopicIdentity("new", 1)}) is None
    consumer._coordinator.request_rejoin.assert_called_once()


def test_records_are_fetched_again_if_the_id_cannot_be_read(consumer, monkeypatch):
    assert poll_once(consumer, monkeypatch, NodeNotReadyError()).records == {}
    assert [call.args for call in consumer.seek.call_args_list] == [(PARTITION, 40)] * 2  # The first is the rewind.
