"""The Faust transport, in this process and against a broker."""

import asyncio
from collections import defaultdict

import pytest
from support.deployment import wait_until

from trimtab.agents.driver import PassThroughSchema, create_app
from trimtab.agents.worker import run_event_loop
from trimtab.config import parse_config

RECORD_COUNT = 10


@pytest.mark.real_kafka
def test_overlapping_rebalances_do_not_rewind_a_generation(deployment, tmp_path):
    """The second rebalance begins during the first one's `perform_seek`, and its own `perform_seek` is slow."""
    topic, offsets_by_generation = f"{deployment.prefix}-events", defaultdict(list)
    deployment.create_topic(topic)
    kafka_table = {"bootstrap_servers": deployment.broker.address, "prefix": deployment.prefix}

    def send_records(record_count):
        for _ in range(record_count):
            deployment.producer.produce(topic, b"{}", partition=0)
        assert deployment.producer.flush(60) == 0

    async def wait_for(condition):
        await asyncio.to_thread(wait_until, condition)

    async def run_scenario():
        app = create_app(parse_config({"kafka": kafka_table}, None).kafka, str(tmp_path / "faust"))
        perform_seek, is_revoked, recoveries = app.consumer.perform_seek, asyncio.Event(), []

        async def record_offsets(fetches):
            async for fetch in fetches:
                offsets_by_generation[fetch.generation] += [record.offset for record in fetch.records[topic, 0]]

        async def perform_slow_seek():
            if app.rebalancing_count == 1:
                await app.consumer.commit_offsets({(topic, 0): 1})
                thread = app.consumer._thread
                thread.thread_loop.call_soon_threadsafe(thread._ensure_consumer()._coordinator.request_rejoin)
                await is_revoked.wait()
            else:
                await asyncio.sleep(2)
            await perform_seek()
            recoveries.append(app.rebalancing_count)

        async def release_partitions(*_, **__):
            if app.rebalancing_count == 2:
                is_revoked.set()
                await wait_for(lambda: not app.rebalancing)

        app.consumer.perform_seek = perform_slow_seek
        app.on_partitions_revoked.connect(release_partitions)
        app.agent(app.topic(topic, schema=PassThroughSchema(), acks=False), name="record_offsets")(record_offsets)
        app.consumer.agent_topics = [frozenset([topic])]
        send_records(RECORD_COUNT)
        await app.start()
        await wait_for(lambda: len(recoveries) == 2)
        send_records(1)
        await wait_for(lambda: RECORD_COUNT in offsets_by_generation[2])
        await app.stop()

    run_event_loop(run_scenario())
    assert offsets_by_generation == {2: list(range(1, RECORD_COUNT + 1))}
