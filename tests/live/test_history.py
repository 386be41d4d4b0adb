"""Read topics that other clients have written, and read them from a start time."""

import json
import os
import pty
import subprocess
import time

import pandas as pd
import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions
from producers.messages import Message
from support import traffic
from support.deployment import TRIMTAB_COMMAND, build_events, wait_until

from trimtab.cli.main import main
from trimtab.streams.clock import format_timestamp

pytestmark = pytest.mark.real_kafka
HOUR_SECONDS = 3_600


def test_every_codec_is_read_and_aborted_records_are_not(deployment, capsys):
    deployment.write_config(eta="")
    topic = deployment.get_topic_name("eta", "predictions")
    options = {"bootstrap.servers": deployment.broker.address, "log_level": 0}
    for codec in ("gzip", "snappy", "lz4", "zstd"):
        producer = Producer(options | {"compression.type": codec, "transactional.id": f"{topic}-{codec}"})
        producer.init_transactions()
        for end_transaction in (producer.commit_transaction, producer.abort_transaction):
            producer.begin_transaction()
            for index in range(100):
                event = {"id": f"{codec}{end_transaction.__name__}{index}", "prediction": 0.5, "pad": "x" * 99}
                producer.produce(topic, json.dumps(event))
            producer.flush()
            end_transaction()
    other_consumer = Consumer(options | {"group.id": f"{topic}-other"})
    other_consumer.commit(offsets=[TopicPartition(topic, 0, 3)], asynchronous=False)
    end_offsets = [other_consumer.get_watermark_offsets(TopicPartition(topic, index))[1] for index in range(3)]

    main(["check", f"--config={deployment.config_path}"])
    assert "predictions 400 from" in capsys.readouterr().out
    worker = deployment.start_worker()
    deployment.wait_for_status("eta", lambda status: status["predictions"] >= 400)
    deployment.stop_worker(worker)
    assert json.loads(deployment.run_command("status", "--json"))["models"]["eta"]["predictions"] == 400
    assert other_consumer.committed([TopicPartition(topic, 0)])[0].offset == 3
    assert end_offsets == [other_consumer.get_watermark_offsets(TopicPartition(topic, index))[1] for index in range(3)]
    other_consumer.close()


def publish_recent_events(deployment, now):
    """Publish 300 labeled predictions for each of the three hours before `now`, and return them."""
    frame = traffic.make_regression_log(900).assign(
        timestamp=[now - 3 * HOUR_SECONDS + 12 * index + 6 for index in range(900)]
    )
    deployment.publish_messages(
        [
            Message(deployment.get_topic_name("eta", role), int(event["timestamp"] * 1e3), json.dumps(event).encode())
            for role, event in build_events(frame, 1)
        ]
    )
    return frame


def test_start_time_applies_only_to_partitions_without_a_committed_offset(deployment):
    deployment.write_config(eta="")
    publish_recent_events(deployment, now := time.time())
    worker = deployment.start_worker("--start", format_timestamp(now - HOUR_SECONDS))
    assert deployment.wait_for_status("eta", lambda status: status["labels_joined"] >= 300)["predictions"] == 300
    deployment.stop_worker(worker)
    deployment.send_events("eta", build_events(traffic.make_regression_log(5, first_index=900)))
    deployment.start_worker("--start", "latest")
    assert deployment.wait_for_status("eta", lambda status: status["labels_joined"] >= 305)["predictions"] == 305

    topic = deployment.get_topic_name("eta", "predictions")
    admin = AdminClient({"bootstrap.servers": deployment.broker.address, "log_level": 0})
    admin.create_partitions([NewPartitions(topic, 4)])[topic].result()
    wait_until(lambda: len(deployment.producer.list_topics(topic, 5).topics[topic].partitions) == 4)
    deployment.producer.produce(topic, b'{"id": "on a new partition", "prediction": 1.5}', partition=3)
    # With aiokafka's default metadata age, this would take 5 minutes.
    deployment.wait_for_status("eta", lambda status: status["predictions"] == 306)


def test_replay_of_a_time_range_equals_replay_of_the_same_rows_from_files(deployment, monkeypatch):
    deployment.write_config(eta="")
    monkeypatch.chdir(deployment.directory)
    frame = publish_recent_events(deployment, now := int(time.time()))[:600]
    main(["replay", "--since=4h", f"--until={format_timestamp(now - HOUR_SECONDS)}", "--out=kafka"])
    frame.drop(columns="label").to_csv("p.csv", index=False)
    frame[["id", "label"]].assign(timestamp=frame.timestamp + 1).to_csv("l.csv", index=False)
    main(["replay", "--predictions=p.csv", "--labels=l.csv", "--model=eta", "--out=file"])
    pd.testing.assert_frame_equal(pd.read_csv("kafka/decisions.csv"), pd.read_csv("file/decisions.csv"))
    with pytest.raises(SystemExit, match="no prediction of eta in that time"):
        main(["replay", "--since=latest"])


def test_init_prompts_at_a_terminal_and_otherwise_names_the_flag(deployment, monkeypatch):
    monkeypatch.chdir(deployment.directory)
    deployment.create_topic(topic := deployment.get_topic_name("eta", "predictions"))
    deployment.send_events(
        "eta", [("predictions", {"id": f"q{index}", "prediction": index % 3}) for index in range(50)]
    )
    arguments = ["init", f"--bootstrap-servers={deployment.broker.address}", f"--predictions={topic}", "--no-labels"]
    with pytest.raises(SystemExit, match="Say with --task"):
        main(arguments)
    master_fd, terminal_fd = pty.openpty()
    os.write(master_fd, b"2\n")
    subprocess.run([*TRIMTAB_COMMAND, *arguments], stdin=terminal_fd, check=True, timeout=60)
    assert 'task = "regression"' in deployment.config_path.read_text()
    with pytest.raises(SystemExit, match="--force"):
        main([*arguments, "--yes"])
    main([*arguments, "--yes", "--force"])
    assert 'task = "classification"' in deployment.config_path.read_text()
