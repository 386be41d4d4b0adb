import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from msgspec.structs import astuple
from producers.messages import Message
from support import traffic

from trimtab.agents import partition_owner
from trimtab.agents.driver import Consumer
from trimtab.agents.partition_owner import PartitionOwner
from trimtab.agents.setup import LoadedReference, WorkerSetup
from trimtab.columnar.table import encode_msgpack
from trimtab.config import parse_config
from trimtab.protocol.blocks import Block

CONFIG = parse_config({"models": {"m": {}}, "kafka": {"partitions": 1}}, None)
TOPICS = CONFIG.kafka.topics


@pytest.fixture
def sent_messages(monkeypatch):
    messages = []

    async def record_messages(_, new_messages):
        messages.extend(new_messages)

    monkeypatch.setattr(partition_owner, "deliver_messages", record_messages)
    monkeypatch.setattr(partition_owner, "TICK_INTERVAL_SECONDS", 0)
    return messages


def create_future(result):
    return asyncio.ensure_future(asyncio.sleep(0, result))


async def create_owner(consumer, references):
    consumer.topics, consumer.fetch_offset_range = {}, lambda _: create_future(range(3))
    setup = WorkerSetup(CONFIG, references, {}, dict.fromkeys(astuple(TOPICS), 1))
    return await PartitionOwner.from_checkpoint(setup, SimpleNamespace(producer=None, consumer=consumer), 0, {}, 100.0)


def test_no_policy_is_published_until_a_commit_confirms_the_owner(sent_messages):
    frame, consumer = traffic.make_reference(row_count=300), Mock(spec_set=Consumer)
    reference = LoadedReference(traffic.build_predictions(frame), traffic.build_column(frame.label), "hash")

    async def collect_topics(owner, commit_succeeds):
        consumer.commit_offsets = lambda _: create_future(commit_succeeds)
        await owner.process_records([], is_caught_up=True, active_model_count=1)
        return {message.topic for message in sent_messages if b"/policy/" in message.key or b"manifest" in message.key}

    async def run_scenario():
        owner = await create_owner(consumer, {"m": reference})
        assert await collect_topics(owner, commit_succeeds=False) == {TOPICS.checkpoints}
        assert TOPICS.policies in await collect_topics(owner, commit_succeeds=True)

    asyncio.run(run_scenario())


@pytest.mark.usefixtures("sent_messages")
def test_owner_seeks_back_once_when_a_fetch_starts_after_its_checkpoint():
    consumer = Mock(spec_set=Consumer)
    consumer.commit_offsets = lambda _: create_future(True)
    consumer.seek_to_offset.side_effect = lambda _, offset: create_future(offset)
    records = [Message(TOPICS.blocks, 0, encode_msgpack(Block(1, "m")), offset=offset) for offset in range(3)]

    async def run_scenario():
        owner = await create_owner(consumer, {})
        for fetched_records, expected_block_count in [(records[1:2], 0), (records[2:], 0), (records, 3)]:
            await owner.process_records(fetched_records, is_caught_up=True, active_model_count=1)
            assert owner.shard.block_count == expected_block_count

    asyncio.run(run_scenario())
    consumer.seek_to_offset.assert_called_once_with((TOPICS.blocks, 0), 0)


@pytest.mark.usefixtures("sent_messages")
def test_outage_and_stall_do_not_count_as_idle_time(monkeypatch):
    consumer, clock = Mock(spec_set=Consumer), SimpleNamespace(now=100.0)
    consumer.commit_offsets = lambda _: create_future(True)
    monkeypatch.setattr(partition_owner, "monotonic", lambda: clock.now)

    async def run_scenario():
        owner = await create_owner(consumer, {})
        for elapsed_seconds, consumer.is_connected in [(1, True), (2, True), (70, True), (5, False), (4, True)]:
            clock.now += elapsed_seconds
            await owner.process_records([], is_caught_up=True, active_model_count=1)
        return owner.shard.runtimes["m"].monitor.state.request_join.elapsed_seconds

    assert asyncio.run(run_scenario()) == 2 + 4
