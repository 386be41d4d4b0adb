"""Retention and recreated topics: a worker reads every record that still exists, and reports the others."""

import json
import time

import pytest
from confluent_kafka import Producer
from support import traffic
from support.deployment import wait_until
from support.topic_faults import TopicAdmin

pytestmark = pytest.mark.real_kafka
KAFKA_TIMESTAMP_MS = int(time.time() * 1e3)


@pytest.fixture
def admin(broker):
    return TopicAdmin(broker.address)


def send_predictions(deployment, model, ids, is_transactional=False, timestamp_ms=KAFKA_TIMESTAMP_MS):
    """Send to partition 0, always with the same key."""
    options = {"transactional.id": deployment.prefix} if is_transactional else {}
    producer = Producer({"bootstrap.servers": deployment.broker.address, "log_level": 0} | options)
    if is_transactional:
        producer.init_transactions()
        producer.begin_transaction()
    for request_id in ids:
        value = json.dumps({"id": request_id, "timestamp": traffic.START_TIMESTAMP, "prediction": 1.5})
        topic = deployment.get_topic_name(model, "predictions")
        producer.produce(topic, value, b"key", partition=0, timestamp=timestamp_ms)
    if is_transactional:
        producer.commit_transaction()
    assert producer.flush(60) == 0


def wait_for_problems(deployment, model, prediction_count, loss_count):
    """Return the cause, subject and record count of each problem, once the model has reached both counts."""
    status = deployment.wait_for_status(
        model, lambda status: status["predictions"] >= prediction_count and status.get("losses", 0) >= loss_count
    )
    assert (status["predictions"], status["duplicate_predictions"]) == (prediction_count, 0)
    assert status["losses"] == loss_count
    assert (status["condition"] == "warning") == bool(loss_count)
    return [(problem["cause"], problem["subject"], problem["record_count"]) for problem in status["problems"]]


def test_source_topics_that_are_trimmed_or_recreated(deployment, admin):
    models = ("trimmed", "restored", "transactional", "compacted", "expired")
    topics = {model: deployment.get_topic_name(model, "predictions") for model in models}
    deployment.write_config(partition_count=1, **dict.fromkeys(models, ""))
    admin.recreate_topic(topics["compacted"], cleanup_policy="compact", config={"segment.ms": "100"})
    for model in models:
        send_predictions(deployment, model, range(30), is_transactional=model == "transactional")
    worker = deployment.start_worker()
    for model in models:
        assert wait_for_problems(deployment, model, 30, loss_count=0) == []
    assert "No label has arrived yet" in deployment.wait_for_status("trimmed", lambda _: True)["notes"][0]
    deployment.stop_worker(worker)

    send_predictions(deployment, "compacted", range(30, 40))
    # A timestamp that is `segment.ms` later begins a new segment, so that the cleaner can compact the first.
    send_predictions(deployment, "compacted", [40], timestamp_ms=KAFKA_TIMESTAMP_MS + 1_000)
    wait_until(lambda: [record.offset for record in deployment.read_topic(topics["compacted"])] == [39, 40])
    send_predictions(deployment, "trimmed", range(30, 47))
    admin.delete_records(topics["trimmed"])
    admin.delete_records(topics["transactional"])  # Only its commit marker is unread.
    send_predictions(deployment, "transactional", range(30, 35), is_transactional=True)
    admin.recreate_topic(topics["restored"])
    send_predictions(deployment, "restored", range(30, 70))
    worker = deployment.start_worker()
    assert wait_for_problems(deployment, "trimmed", 30, 1) == [("records_deleted", topics["trimmed"], 17)]
    assert wait_for_problems(deployment, "restored", 70, 1) == [("topic_recreated", topics["restored"], 0)]
    assert wait_for_problems(deployment, "transactional", 35, loss_count=0) == []
    assert wait_for_problems(deployment, "compacted", 32, loss_count=0) == []

    admin.recreate_topic(topics["restored"])  # Now under a running worker.
    send_predictions(deployment, "restored", range(70, 170))
    wait_for_problems(deployment, "restored", 170, 2)
    deployment.stop_worker(worker)

    send_predictions(deployment, "expired", range(30, 39))
    admin.delete_records(topics["expired"])
    admin.delete_group(deployment.prefix)
    for model in ("trimmed", "restored"):
        send_predictions(deployment, model, ["last"])
    deployment.start_worker()
    assert wait_for_problems(deployment, "expired", 30, 1) == [("records_deleted", topics["expired"], 9)]
    assert wait_for_problems(deployment, "trimmed", 31, 1) == [("records_deleted", topics["trimmed"], 17)]
    wait_for_problems(deployment, "restored", 171, 2)


def test_block_topic_that_is_trimmed_or_recreated(deployment, admin):
    topic = f"{deployment.prefix}.blocks"
    deployment.write_config(with_source_topics=False, partition_count=1, eta="")

    def send_blocks(ids):
        guard = deployment.create_guard("eta")
        for sent_count, request_id in enumerate(ids, len(deployment.read_topic(topic)) + 1):
            guard.check(request_id, {"km": 1}, 1.5)
            wait_until(lambda count=sent_count: len(deployment.read_topic(topic)) == count)
        guard.close()

    worker = deployment.start_worker()
    send_blocks(range(2))
    assert wait_for_problems(deployment, "eta", 2, loss_count=0) == []
    deployment.stop_worker(worker)

    send_blocks(range(2, 5))
    admin.delete_records(topic)
    worker = deployment.start_worker()
    assert wait_for_problems(deployment, "eta", 2, 1) == [("records_deleted", topic, 3)]
    deployment.stop_worker(worker)

    admin.recreate_topic(topic)
    send_blocks(range(5, 11))  # The new log is then longer than the old one.
    deployment.start_worker()
    assert ("topic_recreated", topic, 0) in wait_for_problems(deployment, "eta", 8, 2)
