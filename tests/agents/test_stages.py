import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

from trimtab.agents.decoding import FetchDecoder
from trimtab.agents.driver import Consumer
from trimtab.agents.fetch import Fetch
from trimtab.agents.setup import WorkerSetup
from trimtab.agents.stages import DecodeStage
from trimtab.config import parse_config


def test_decode_stage_pauses_the_decoders_partitions_until_a_rebalance(monkeypatch):
    monkeypatch.setattr(FetchDecoder, "get_paused_partitions", lambda _: frozenset([("p", 0)]))
    config = parse_config({"models": {"m": {"predictions": {"topic": "p"}}}}, None)
    setup = WorkerSetup(config, {}, {"m": config.models["m"].build_naming([])}, {})
    consumer = Mock(spec_set=Consumer, generation=1)
    stage = DecodeStage(setup, SimpleNamespace(consumer=consumer, producer=None))

    async def run_scenario():
        await stage.handle_fetch(Fetch(1, 0, {("p", 0): []}, {("p", 0): 0}))
        assert consumer.paused_partitions == {("p", 0)}
        await stage.release_partitions()
        assert consumer.paused_partitions == set()

    asyncio.run(run_scenario())
