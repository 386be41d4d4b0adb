"""A running guard follows a recreated policy topic, and reports a policy that it refuses."""

import msgspec
import pytest
from msgspec.structs import replace
from support.deployment import wait_until
from support.topic_faults import TopicAdmin
from support.traffic import MonitorHarness, make_reference

from trimtab.connection.client import get_model_partition
from trimtab.guard import kafka_thread
from trimtab.protocol.blocks import decode_block
from trimtab.protocol.policy import hash_estimator
from trimtab.protocol.topics import READY_KEY, build_record_key


@pytest.mark.real_kafka
def test_guard_follows_a_recreated_policy_topic_and_reports_a_refusal(deployment, monkeypatch):
    monkeypatch.setattr(kafka_thread, "_METADATA_MAX_AGE_MS", 500, raising=False)
    admin, topic = TopicAdmin(deployment.broker.address), f"{deployment.prefix}.policies"
    bundle = MonitorHarness.from_reference(make_reference(row_count=300)).monitor.get_policy()
    estimator_json = msgspec.json.encode(bundle.estimator)

    def publish_policy(version, **fields):
        policy = replace(bundle.policy, version=version, estimator_id=hash_estimator(estimator_json), **fields)
        values = {
            build_record_key("m", "estimator"): estimator_json,
            build_record_key("m", "policy"): msgspec.json.encode(policy),
            READY_KEY: b"{}",
        }
        deployment.cluster.send_records(topic, [("m", key, value) for key, value in values.items()])

    deployment.create_topic(topic)
    deployment.create_topic(f"{deployment.prefix}.blocks")
    publish_policy(1)
    guard = deployment.create_guard("m")
    wait_until(lambda: guard.stats().policy_version == 1)

    moved_count = next(
        count for count in range(4, 20) if get_model_partition("m", count) != get_model_partition("m", 3)
    )
    admin.delete_topic(topic)
    wait_until(lambda: not guard.stats().connected)
    assert guard.stats().policy_version == 1
    deployment.create_topic(topic)
    publish_policy(2)  # The partition count is the same, and the new log ends exactly at the guard's offset.
    wait_until(lambda: guard.stats().policy_version == 2)
    for version, partition_count in ((3, moved_count), (4, 1)):
        admin.recreate_topic(topic, partition_count)
        publish_policy(version)
        wait_until(lambda expected=version: guard.stats().policy_version == expected)

    def list_reported_causes():
        guard.check("id", {"load": 0.5}, 1.0)
        blocks = [decode_block(record.value) for record in deployment.read_records("blocks")]
        return [report.cause for block in blocks for report in block.problems]

    assert not list_reported_causes()
    publish_policy(5, measure="of_a_later_release")
    assert wait_until(list_reported_causes) == ["policy_refused"]
    assert guard.stats().policy_version == 4
