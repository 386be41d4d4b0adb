"""A model's own topics on a real broker, written by a monitor in this process as a worker would write them."""

import json
from math import inf
from uuid import uuid4

import msgspec
from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from support import traffic
from trimtab.agents.checkpoint import CheckpointWriter, ModelCheckpoint
from trimtab.agents.publishing import Publisher
from trimtab.cli.main import main
from trimtab.protocol.blocks import Block, encode_block
from trimtab.protocol.topics import Topics, build_record_key
from trimtab.streams.applied_offsets import AppliedOffsets


class RecordedModel(traffic.MonitorHarness):
    """The model `m`. `connect_broker` must be called before any traffic."""

    def connect_broker(self, broker):
        self.broker, self.prefix = broker, f"t{uuid4().hex[:8]}"
        self.topics, options = Topics.from_prefix(self.prefix), {"bootstrap.servers": broker.address, "log_level": 0}
        self.admin, self.producer = AdminClient(options), Producer(options)
        names = msgspec.structs.astuple(self.topics)
        for future in self.admin.create_topics([NewTopic(name, 1, 1) for name in names]).values():
            future.result()
        self.publisher, self.writer = Publisher(self.topics, dict.fromkeys(names, 1)), CheckpointWriter(1, [])
        self.send_messages(self.publisher.build_policy_messages(self.monitor, self.policies, 0))
        return self

    def send_messages(self, messages):
        for message in messages:
            self.producer.produce(message.topic, message.value, message.key)

    def send_block(self, block):
        for value in encode_block(block):
            self.producer.produce(self.topics.blocks, value, "m")

    def record_block(self, block):
        """The block and the alerts are written twice, as they are after a crash. There is one update."""
        output = self.record_output(self.monitor.process_block(block, single_update_seconds=inf))
        for _ in range(2):
            self.send_block(block)
            self.send_messages(self.publisher.build_alert_messages(output))
        self.send_messages(self.publisher.build_policy_messages(self.monitor, output.policies, 0))
        self.send_messages(self.publisher.build_verdict_messages("m", output))
        return output

    def record_log(self, frame, served=None, block_size=1_000):
        """Send `frame` with its labels and any `served` verdicts, then the state. Returns the shadow verdicts."""
        outputs = []
        for start in range(0, len(frame), block_size):
            rows = frame[start : start + block_size]
            labels = traffic.build_labels(rows.drop_duplicates(["id", "load"]).dropna(subset="label"), 0.01)
            predictions = traffic.build_predictions(rows)
            predictions.served = served and served[start : start + block_size]
            outputs.append(self.record_block(Block(1, "m", predictions, labels)))
        self.publish_state()
        return [decisions for output in outputs for decisions in output.decisions]

    def publish_state(self):
        """Send the naming, the checkpoint and the status."""
        naming = msgspec.json.encode(self.monitor.get_naming())
        self.producer.produce(self.topics.policies, naming, build_record_key("m", "naming"))
        records = self.writer.build_chunk_records("m", ModelCheckpoint(self.monitor.state, AppliedOffsets()))
        for key, value in [*records, self.writer.build_manifest_record(0, []), *self.writer.build_tombstones()]:
            self.producer.produce(self.topics.checkpoints, value, key)
        self.send_messages([self.publisher.build_status_message(self.monitor.get_status())])
        assert self.producer.flush(60) == 0

    def delete_records(self, topic, offset):
        for future in self.admin.delete_records([TopicPartition(topic, 0, offset)]).values():
            future.result()

    def run_command(self, capsys, command, *arguments):
        """Return the exit code, and the output or else the error. JSON is parsed."""
        capsys.readouterr()
        exit_code = 0
        try:
            main([command, "m", f"--bootstrap-servers={self.broker.address}", f"--prefix={self.prefix}", *arguments])
        except SystemExit as error:
            exit_code = error.code
        output, error_output = capsys.readouterr()
        return exit_code, json.loads(output) if output and "--json" in arguments else output or error_output
