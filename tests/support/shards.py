"""A shard without Kafka, on a simulated clock."""

import json

from msgspec.structs import astuple
from producers.messages import Message

from trimtab.agents.checkpoint import CheckpointWriter, restore_partition
from trimtab.agents.setup import WorkerSetup
from trimtab.agents.shard import Shard
from trimtab.columnar.table import encode_msgpack
from trimtab.config import parse_config


class ShardHarness:
    """A shard with an in-memory block topic and checkpoint topic. Each keyword is a model and its settings."""

    def __init__(self, **models):
        config = parse_config({"models": models, "kafka": {"partitions": 1}}, None)
        self.setup = WorkerSetup(config, {}, {}, dict.fromkeys(astuple(config.kafka.topics), 1))
        self.block_records, self.checkpoint_records, self.now = [], {}, 0.0
        self.restart_shard()

    def restart_shard(self):
        epoch, manifest, checkpoints = restore_partition(self.checkpoint_records)
        self.shard = Shard(self.setup, 0, epoch + 1, manifest, checkpoints, self.now)
        self.writer = CheckpointWriter(epoch + 1, list(self.checkpoint_records))
        self.write_checkpoint()

    def send_block(self, block):
        self.block_records.append(Message("blocks", 0, encode_msgpack(block), offset=len(self.block_records)))

    def run_step(self, elapsed_seconds, active_model_count, is_caught_up=True):
        self.now += elapsed_seconds
        self.shard.apply_records(self.block_records[self.shard.offset :], self.now, active_model_count, is_caught_up)
        self.shard.collect_messages(self.now, self.now)

    def write_checkpoint(self, extra_models=()):
        records = []
        for model, checkpoint in self.shard.collect_checkpoints(self.now, extra_models).items():
            records += self.writer.build_chunk_records(model, checkpoint)
            self.shard.runtimes[model].checkpoint_due_at = float("inf")
        records.append(self.writer.build_manifest_record(self.shard.get_checkpointed_offset(), []))
        for key, value in [*records, *self.writer.build_tombstones()]:
            if value is None:
                self.checkpoint_records.pop(key, None)
            else:
                self.checkpoint_records[key] = value

    def get_totals(self, model):
        return self.shard.runtimes[model].monitor.state.totals

    def get_alert_kinds(self, model):
        alerts = [json.loads(message.value) for message in self.shard.unsent_alerts]
        return [alert["kind"] for alert in alerts if alert["model"] == model]
