"""Read the fixtures that record_fixtures.py writes, and restore a worker's state from them."""

import gzip
import json
from compression import zstd
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import msgspec
import pytest
from msgspec.structs import astuple

from trimtab import Guard
from trimtab.agents.checkpoint import restore_partition
from trimtab.agents.delivery import Message
from trimtab.agents.migrations import migrate_checkpoint
from trimtab.agents.setup import WorkerSetup
from trimtab.agents.shard import Shard
from trimtab.columnar.table import encode_msgpack
from trimtab.config import Config, load_config
from trimtab.guard.local import LocalGuard
from trimtab.guard.subscription import PolicySubscription
from trimtab.monitor import Monitor
from trimtab.protocol.blocks import Block
from trimtab.protocol.policy import FeatureNaming
from trimtab.scoring import token_bucket

FIXTURE_DIRECTORIES = sorted(Path(__file__).parent.glob("format-*"))


class StoredDeployment:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.config: Config = load_config(directory / "trimtab.toml")
        self.expected = json.loads((directory / "expected.json").read_text())
        self.checkpoint = msgspec.msgpack.decode((directory / "checkpoint.msgpack").read_bytes())
        self.topics = msgspec.msgpack.decode(gzip.decompress((directory / "topics.msgpack.gz").read_bytes()))

    def get_records(self, topic_suffix):
        return [SimpleNamespace(key=key, value=value) for key, value in self.topics[f"stored.{topic_suffix}"]]


def decode_checkpoint(records):
    """The manifest and each model's record as plain data, with arrays inline. It uses none of trimtab's types."""
    (manifest_key,) = [key for key in records if key.endswith(b"/manifest")]
    manifest, key_prefix = msgspec.msgpack.decode(records[manifest_key]), manifest_key.removesuffix(b"manifest")

    def join_chunks(names):
        return b"".join(zstd.decompress(records[key_prefix + name.encode()]) for name in names)

    def inline_arrays(value):
        match value:
            case [str(dtype), list(shape), [str(), *_] as names]:
                return [dtype, shape, join_chunks(names)]
            case list():
                return [inline_arrays(item) for item in value]
            case dict():
                return {key: inline_arrays(item) for key, item in value.items()}
        return value

    models = {model: msgspec.msgpack.decode(join_chunks(names)) for model, names in manifest["models"].items()}
    return manifest, inline_arrays(models)


def encode_checkpoint(manifest, models):
    """The inverse of `decode_checkpoint`, with one chunk for each model."""
    records = {f"1/{model}".encode(): zstd.compress(msgspec.msgpack.encode(plain)) for model, plain in models.items()}
    return records | {b"1/manifest": msgspec.msgpack.encode(manifest | {"models": {name: [name] for name in models}})}


class RestoredWorker:
    """One partition of a worker, restored from checkpoint records, with no broker."""

    def __init__(self, config: Config, records) -> None:
        plan = WorkerSetup(config, {}, {}, dict.fromkeys(astuple(config.kafka.topics), 1))
        epoch, manifest, saved = restore_partition(records)
        self.shard: Shard = Shard(plan, 0, epoch + 1, manifest, saved, 0.0)
        self.messages: list[Message] = []
        self._now = 0.0
        self._collect_messages()

    def _collect_messages(self):
        self.messages += [*self.shard.collect_messages(self._now, self._now), *self.shard.unsent_alerts]
        self.shard.unsent_alerts = []

    def feed_block(self, block: Block):
        self.feed_record(encode_msgpack(block))

    def feed_record(self, value: bytes):
        self._now += 1
        record = SimpleNamespace(key=None, value=value, partition=0, offset=self.shard.offset)
        self.shard.apply_records([record], self._now, 1, True)
        self._collect_messages()

    def get_monitor(self, model) -> Monitor:
        return self.shard.runtimes[model].monitor

    def get_status(self, model):
        return json.loads(msgspec.json.encode(self.get_monitor(model).get_status()))

    def get_published(self, topic_suffix):
        return [(message.key, message.value) for message in self.messages if message.topic.endswith(f".{topic_suffix}")]

    def get_published_json(self, topic_suffix):
        return [json.loads(value) for _, value in self.get_published(topic_suffix)]


def subscribe_guard(model, version, records) -> LocalGuard:
    """A current guard that has read these (key, value) records of the policy topic, and refused none."""
    subscription = PolicySubscription(model, version)
    subscription.read_records(records)
    bundle = subscription.take_bundle()
    assert bundle, f"the records hold no usable policy for {model!r}, version {version!r}"
    assert subscription.refused_count == 0
    guard = LocalGuard(model, FeatureNaming(1), version=version)
    guard.set_policy(bundle)
    return guard


RELEASED_BURST_SIZE = 25.0  # The token bucket of a released guard has this capacity, and starts full.


def assert_same_verdicts(guard: Guard, checks, ignored_fields=()):
    """Each check has the keyword arguments of a `request`, and the `verdict` that a release gave."""
    capacity = RELEASED_BURST_SIZE - guard._policy.bundle.policy.max_rejection
    for check in checks:
        with patch.multiple(
            token_bucket, BUCKET_CAPACITY=capacity, hash_to_unit_interval=lambda *_: RELEASED_BURST_SIZE
        ):
            verdict = json.loads(msgspec.json.encode(guard.check(**check["request"])))
        for name, expected in check["verdict"].items():
            if name not in ignored_fields:
                assert verdict[name] == pytest.approx(expected), f"{name} is {verdict[name]}, not {expected}: {check}"


def flatten_leaves(value, path="$"):
    """Each leaf by its path. An empty container is a leaf, and floats are their `repr`, so that NaN equals NaN."""
    if isinstance(value, dict | list) and value:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: leaf for name, item in items for key, leaf in flatten_leaves(item, f"{path}.{name}").items()}
    return {path: repr(float(value)) if type(value) in (int, float) and abs(value) < 2**53 else repr(value)}


def assert_no_value_is_lost(stored_plain, current_plain):
    expected, actual = flatten_leaves(stored_plain), flatten_leaves(current_plain)
    lost_paths = [path for path, leaf in expected.items() if actual.get(path) != leaf]
    assert not lost_paths, f"{len(lost_paths)} values are missing or changed, such as {lost_paths[:10]}"


def assert_restore_is_lossless(records, model):
    manifest, models = decode_checkpoint(records)
    restored = msgspec.msgpack.decode(encode_msgpack(restore_partition(records)[2][model]))
    assert_no_value_is_lost(migrate_checkpoint(models[model], manifest["format"]), restored)
