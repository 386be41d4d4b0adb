"""Models that are set aside, reset, dropped, evicted and removed, through a partition's owner and in-memory topics."""

import asyncio
import json
from collections import defaultdict
from compression import zstd
from itertools import count
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import msgspec
import pytest
from msgspec.structs import astuple, replace
from producers.messages import Message
from support import traffic

from trimtab.agents import model_registry, partition_owner, shard
from trimtab.agents.driver import Consumer
from trimtab.agents.partition_owner import PartitionOwner
from trimtab.agents.references import LoadedReference
from trimtab.agents.setup import WorkerSetup
from trimtab.columnar.table import encode_msgpack
from trimtab.config import parse_config
from trimtab.monitor import Monitor, active_versions
from trimtab.protocol.blocks import Block, Command
from trimtab.protocol.problems import Fault

FRAME = traffic.make_regression_log(3_000, rate=1)


class OwnerHarness:
    """One partition. `records` has every record of each topic, and `values` the last value of each live key."""

    def __init__(self):
        self.records, self.values = defaultdict(list), defaultdict(dict)
        self.now, self._row_counts, self._command_ids = 0.0, defaultdict(int), count()

    async def deliver_messages(self, _, messages):
        for message in messages:
            topic = message.topic.removeprefix("trimtab.")
            self.records[topic].append(message)
            self.values[topic][message.key] = message.value
            if message.value is None:
                del self.values[topic][message.key]

    def start_owner(self, references=(), **models):
        """Take over as after a crash. Each keyword is a configured model and its settings."""
        config = parse_config({"models": models, "kafka": {"partitions": 1}}, None)
        setup = WorkerSetup(config, dict(references), {}, dict.fromkeys(astuple(config.kafka.topics), 1))
        consumer = Mock(spec_set=Consumer, topics={})
        consumer.commit_offsets = lambda _: asyncio.ensure_future(asyncio.sleep(0, True))
        consumer.fetch_offset_range = AsyncMock(return_value=range(len(self.records["blocks"])))
        clients = SimpleNamespace(producer=None, consumer=consumer)
        records = dict(self.values["checkpoints"])
        self.owner = asyncio.run(PartitionOwner.from_checkpoint(setup, clients, 0, records, 100.0))
        self.run_step()

    def run_step(self):
        """Process the unread blocks, and save every model."""

        async def process_and_save():
            await self.owner.process_records(self.records["blocks"][self.owner.shard.offset :], True, 1)
            await self.owner.write_checkpoint(save_all_changes=True)

        for _ in range(2):  # What a failure in one step raises is published in the next.
            self.now += 2
            asyncio.run(process_and_save())

    def send_block(self, block):
        self.records["blocks"].append(Message("blocks", 0, encode_msgpack(block), offset=len(self.records["blocks"])))

    def send_rows(self, model, row_count, **columns):
        rows = FRAME[self._row_counts[model] :][:row_count].assign(**columns)
        self._row_counts[model] += row_count
        self.send_block(Block(1, model, traffic.build_predictions(rows)))

    def run_command(self, model, action):
        """Return the worker's answer, or None if the model has no status."""
        command = Command(action, str(next(self._command_ids)))
        self.send_block(Block(1, model, command=command))
        self.run_step()
        return self.get_status(model)["commands"][command.id] if model.encode() in self.values["status"] else None

    def get_status(self, model):
        return json.loads(self.values["status"][model.encode()])

    def get_causes(self, model):
        return [problem["cause"] for problem in self.get_status(model)["problems"]]

    def list_alert_states(self, model):
        alerts = [json.loads(message.value) for message in self.records["alerts"]]
        return [alert["state"] for alert in alerts if (alert["model"], alert["kind"]) == (model, "telemetry")]

    def get_root_key(self, model):
        key = max(key for key in self.values["checkpoints"] if key.endswith(b"/manifest"))
        root_name = msgspec.msgpack.decode(self.values["checkpoints"][key])["models"][model][0]
        return key.replace(b"manifest", root_name.encode())


@pytest.fixture
def harness(monkeypatch):
    harness = OwnerHarness()
    monkeypatch.setattr(partition_owner, "deliver_messages", harness.deliver_messages)
    monkeypatch.setattr(partition_owner, "monotonic", lambda: harness.now)
    monkeypatch.setattr(partition_owner, "find_unused_keys", lambda *_: [])  # It reads Kafka: see tests/live.
    harness.start_owner()
    return harness


def send_to_both_models(harness, row_count):
    for model in ("broken", "healthy"):
        harness.send_rows(model, row_count)
    harness.run_step()


@pytest.mark.parametrize(
    "damage_chunk",
    [
        pytest.param(lambda chunk: chunk[: len(chunk) // 2], id="truncated"),
        pytest.param(lambda chunk: chunk[:-20] + bytes([chunk[-20] ^ 1]) + chunk[-19:], id="flipped bit"),
        pytest.param(lambda chunk: zstd.compress(msgspec.msgpack.encode([1])), id="wrong type"),
        pytest.param(lambda chunk: None, id="missing"),
    ],
)
def test_damaged_checkpoint_sets_only_its_model_aside_and_is_kept_until_it_is_repaired(harness, damage_chunk):
    send_to_both_models(harness, 50)
    chunks, key = harness.values["checkpoints"], harness.get_root_key("broken")
    intact_chunk = chunks.pop(key)
    if damaged_chunk := damage_chunk(intact_chunk):
        chunks[key] = damaged_chunk
    for _ in range(2):
        harness.start_owner()
        send_to_both_models(harness, 10)
    assert (harness.get_status("healthy")["predictions"], harness.get_causes("healthy")) == (70, [])
    assert (harness.get_status("broken")["condition"], harness.get_causes("broken")) == (
        "warning",
        ["damaged_checkpoint"],
    )
    assert "`trimtab model reset broken --yes`" in harness.get_status("broken")["state"]
    assert chunks.get(key) == damaged_chunk

    chunks[key] = intact_chunk
    harness.start_owner()
    send_to_both_models(harness, 10)
    status = harness.get_status("broken")
    assert (status["predictions"], status["losses"], status["condition"]) == (60, 1, "warning")
    assert harness.list_alert_states("broken") == ["firing"]
    assert len({key.partition(b"/")[0] for key in chunks}) == 1


def test_reset_discards_only_a_checkpoint_that_is_set_aside(harness):
    send_to_both_models(harness, 50)
    key = harness.get_root_key("broken")
    harness.values["checkpoints"][key] = b"\0"
    harness.start_owner()
    assert "is not set aside" in harness.run_command("healthy", "reset")
    harness.send_rows("broken", 10)
    assert harness.run_command("broken", "reset") == "done"
    send_to_both_models(harness, 5)
    harness.start_owner()
    assert [harness.get_status(model)["predictions"] for model in ("broken", "healthy")] == [5, 55]
    assert harness.list_alert_states("broken") == ["firing", "resolved"]
    assert key not in harness.values["checkpoints"]


@pytest.mark.parametrize("failing_step", ["claim_epoch", "process_block", "get_status", "status size", "encoding"])
def test_model_that_raises_is_set_aside_and_resumes_from_its_last_checkpoint(harness, failing_step, monkeypatch):
    send_to_both_models(harness, 50)
    method_name = {"status size": "get_status", "encoding": "process_block"}.get(failing_step, failing_step)
    method = getattr(Monitor, method_name)

    def call_and_fail(monitor, *arguments, **options):
        result = method(monitor, *arguments, **options)
        if monitor.state.model != "broken" or not monitor.state.totals.predictions:
            return result
        if failing_step == "status size":
            return replace(result, notes=["x" * 1_000_000])
        if failing_step == "encoding":
            monitor.state.created_version_count = 2**64
            return result
        raise ZeroDivisionError("private@example.com")

    with monkeypatch.context() as patch:
        patch.setattr(Monitor, method_name, call_and_fail)
        if failing_step == "claim_epoch":
            harness.start_owner()
        for _ in range(2):
            send_to_both_models(harness, 10)
    assert (harness.get_causes("broken"), harness.get_status("healthy")["predictions"]) == (["model_failure"], 70)
    assert "private@" not in json.dumps(harness.get_status("broken"))
    harness.start_owner()
    send_to_both_models(harness, 10)
    assert [harness.get_status(model)["predictions"] for model in ("broken", "healthy")] == [60, 80]


def test_unusable_reference_sets_its_model_aside_until_the_configuration_is_fixed(harness):
    reference = LoadedReference(traffic.build_predictions(FRAME[:50].assign(prediction=float("nan"))), None, "hash")
    harness.start_owner({"broken": reference}, broken={}, healthy={})
    send_to_both_models(harness, 10)
    assert "the reference of broken" in harness.get_status("broken")["state"]
    assert "set aside again" in harness.run_command("broken", "reset")
    harness.start_owner(broken={"target_rejection": 0.2}, healthy={})
    send_to_both_models(harness, 10)
    assert [harness.get_status(model)["predictions"] for model in ("broken", "healthy")] == [10, 20]
    assert harness.get_status("broken")["target_rejection"] == 0.2


def test_dropped_model_keeps_its_state_and_settings_until_it_is_removed(harness):
    harness.start_owner(m={"observe": True})
    harness.send_rows("m", 300)
    harness.send_block(Block(1, "m", problems=[Fault(cause="destination", summary="It is down.")]))
    assert "is in the configuration" in harness.run_command("m", "remove")
    harness.start_owner()
    status = harness.get_status("m")
    assert (status["predictions"], status["configured"], status["incident"]["kind"]) == (300, False, "telemetry")
    assert harness.owner.shard.runtimes["m"].monitor.state.settings.observe

    assert harness.run_command("m", "remove") is None
    assert json.loads(harness.records["incidents"][-1].value)["state"] == "resolved"
    assert (harness.owner.shard.snapshots, len(harness.values["checkpoints"])) == ({}, 1)
    assert harness.run_command("m", "unpin") is None
    harness.send_rows("m", 300)  # Running guards ignore a policy unless its version is higher than theirs.
    harness.run_step()
    assert harness.get_status("m")["predictions"] == 300
    assert json.loads(harness.values["policies"][b"m/policy/"])["version"] > status["policy_version"]


def test_forgotten_versions_get_tombstones(harness, monkeypatch):
    monkeypatch.setattr(active_versions, "MAX_VERSION_COUNT", 2)
    harness.send_rows("m", 300, model_version="v0")
    harness.run_step()
    harness.start_owner()
    for index in range(1, 4):
        harness.send_rows("m", 250, model_version=f"v{index}")
        harness.run_step()
    versions = set(harness.get_status("m")["versions"])
    assert "v0" not in versions
    assert b"m/policy/v0" in {message.key for message in harness.records["policies"] if message.value}
    expected_keys = {f"m/{kind}/{version}" for kind in ("policy", "estimator") for version in versions}
    assert {key.decode() for key in harness.values["policies"]} == {"m/alerts/", *expected_keys}
    assert {key.decode() for key in harness.values["thresholds"]} == {f"m/{version}" for version in versions}


@pytest.mark.parametrize("crashes_before_publishing", [False, True])
def test_new_exclusion_deletes_the_published_estimators_at_once(harness, crashes_before_publishing, monkeypatch):
    harness.send_rows("m", 300, model_version="v1")
    harness.run_step()
    assert b'"idle"' in harness.values["policies"][b"m/estimator/v1"]
    harness.send_rows("m", 10, model_version="v1")  # Too few for a new estimator.
    if crashes_before_publishing:
        with monkeypatch.context() as patch:
            patch.setattr(partition_owner, "_wait_for_commit", AsyncMock(return_value=False))
            harness.start_owner(m={"exclude_features": ["idle"]})
    harness.start_owner(m={"exclude_features": ["idle"]})
    assert list(harness.values["policies"]) == [b"m/alerts/"]
    harness.send_rows("m", 300, model_version="v1")
    harness.run_step()
    assert b'"idle"' not in harness.values["policies"][b"m/estimator/v1"]


def test_flood_of_model_names_locks_out_no_new_model_and_evicts_no_established_one(harness, monkeypatch):
    for module in (shard, model_registry):
        monkeypatch.setattr(module, "MAX_MODEL_COUNT", 20)
    harness.start_owner(dropped={"observe": True})
    harness.start_owner(configured={})
    harness.send_rows("established", 200)
    for step in range(8):
        for index in range(10):
            harness.send_rows(f"request-{step}-{index}", 2)
        if step >= 3:
            harness.send_rows("new", 1)
        harness.run_step()
    assert [harness.get_status(model)["predictions"] for model in ("new", "established")] == [5, 200]
    assert (harness.owner.shard.registry.eviction_count, harness.records["dead-letters"]) == (84 - 20, [])
    harness.start_owner(configured={})
    models = {model.encode() for model in harness.owner.shard.runtimes}
    assert {b"configured", b"dropped"} < models == set(harness.values["status"])
    assert len(models) == len(harness.values["policies"].keys() - {b"established/policy/", b"established/estimator/"})


def test_slow_model_outlasts_a_flood_that_replaces_every_other_name_between_its_events(harness, monkeypatch):
    for module in (shard, model_registry):
        monkeypatch.setattr(module, "MAX_MODEL_COUNT", 3)
    for step in range(15):
        harness.send_rows("slow", 1)
        for index in range(4):
            harness.send_rows(f"request-{step}-{index}", 2)
    harness.run_step()
    assert harness.get_status("slow")["predictions"] == 15 - 9
