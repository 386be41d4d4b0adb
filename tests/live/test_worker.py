import json
from base64 import b64decode
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from confluent_kafka import Consumer, TopicPartition
from support import traffic
from support.deployment import build_events, run_trimtab, wait_until

THRESHOLDS_SCHEMA = json.loads((Path(__file__).parents[2] / "docs" / "thresholds.schema.json").read_text())


def test_shadow_mode_joins_across_record_keys_and_dead_letters_malformed_records(deployment):
    deployment.write_config(kafka_toml="dead_letter_content = true", eta='exclude_features = ["email"]')
    events = build_events(traffic.make_regression_log(3_000).assign(email="private@example.com"))
    malformed_values = [b"{broken", b'{"id": "x"}', b"\xff\xfe", b"[" * 100_000, b'{"id": {}, "prediction": 1}']
    deployment.send_events("eta", events[:2_000], with_keys=True)
    deployment.send_events(
        "eta", [("predictions", value) for value in (*malformed_values, None)] + events[2_000:] + events[:10]
    )
    worker = deployment.start_worker()

    status = deployment.wait_for_status(
        "eta", lambda status: status["labels_joined"] == 3_000 and status["duplicate_predictions"] == 10
    )
    assert (status["predictions"], status["dead_letters"], status["tombstones"]) == (3_000, 5, 1)
    assert (status["task"], status["reference"]) == ("regression", "provisional")
    assert status["versions"][""]["recent"]["rejection_rate"] == pytest.approx(0.1, abs=0.03)
    dead_letters = deployment.read_json_values("dead-letters")
    assert sorted(b64decode(dead_letter["content_base64"]) for dead_letter in dead_letters) == sorted(malformed_values)
    assert all(
        dead_letter["topic"] == deployment.get_topic_name("eta", "predictions") and dead_letter["cause"]
        for dead_letter in dead_letters
    )
    metrics = deployment.scrape_metrics(worker)
    assert metrics["trimtab_predictions_total", "eta"] == 3_000
    assert metrics["trimtab_rejections_total", "eta"] == status["rejections"]
    assert all(np.isfinite(value) for value in metrics.values())
    for topic in ("blocks", "policies", "status", "history"):
        assert not any(
            b"private@" in record.value or b"email" in record.value for record in deployment.read_records(topic)
        )
    assert "3,000 predictions" in deployment.run_command("status")

    deployment.stop_worker(worker)
    worker = deployment.start_worker()
    deployment.send_events("eta", build_events(traffic.make_regression_log(7, first_index=3_000)))
    assert deployment.wait_for_status("eta", lambda status: status["labels_joined"] == 3_007)["predictions"] == 3_007
    assert deployment.scrape_metrics(worker)["trimtab_predictions_total", "eta"] == 7


def test_degradation_raises_one_retrain_event_across_a_kill(deployment):
    deployment.write_config(eta=deployment.write_reference(traffic.make_reference()))
    frame = traffic.make_regression_log(6_000)
    frame.loc[(frame.index >= 1_000) & (frame.zone == "south"), "label"] += 30
    events = build_events(frame)
    worker = deployment.start_worker()
    deployment.send_events("eta", events[:7_000])
    wait_until(lambda: deployment.read_records("retrain"))
    worker.kill()
    deployment.start_worker()
    deployment.send_events("eta", events[7_000:])
    status = deployment.wait_for_status("eta", lambda status: status["labels_joined"] == 6_000)

    records = deployment.read_records("retrain")
    assert dict(records[0].headers)["content-type"] == b"application/cloudevents+json"
    (trigger_id,) = {json.loads(record.value)["id"] for record in records}
    event = json.loads(records[0].value)
    assert (records[0].key, event["specversion"], event["data"]["causes"][0]["feature"]) == (b"eta", "1.0", "zone")
    assert {alert["id"] for alert in deployment.read_json_values("alerts") if alert["kind"] == "retrain"} == {
        trigger_id
    }
    assert trigger_id in [alert["id"] for alert in status["alerts"]]


def test_published_threshold_meets_the_target_on_a_services_own_uncertainty(deployment):
    def add_uncertainty(frame):
        return frame.assign(uncertainty=1_000 * frame.load)

    deployment.write_config(eta="")
    deployment.start_worker()
    deployment.send_events("eta", build_events(add_uncertainty(traffic.make_regression_log(4_000))))
    deployment.wait_for_status("eta", lambda status: status["labels_joined"] == 4_000)
    threshold_messages = deployment.read_json_values("thresholds")
    for message in threshold_messages:
        jsonschema.validate(message, THRESHOLDS_SCHEMA)

    thresholds, holdout = threshold_messages[-1], add_uncertainty(traffic.make_regression_log(20_000, seed=1))
    assert (thresholds["model"], thresholds["score"]) == ("eta", "uncertainty")
    assert (holdout.uncertainty > thresholds["threshold"]).mean() == pytest.approx(0.1, abs=0.03)
    errors = holdout.label - holdout.prediction
    assert errors.between(thresholds["lower_offset"], thresholds["upper_offset"]).mean() == pytest.approx(0.9, abs=0.04)


def test_commands_reach_a_running_worker_and_survive_its_restart(deployment):
    deployment.write_config(eta=deployment.write_reference(traffic.make_reference()))
    worker, guard = deployment.start_worker(), deployment.create_guard("eta")
    deployment.send_events("eta", build_events(traffic.make_regression_log(1_500)))
    deployment.wait_for_status("eta", lambda status: status["labels_joined"] == 1_500)
    old_policy = json.loads(deployment.run_command("policy", "history", "eta", "--json"))[0]
    assert str(old_policy["version"]) in deployment.run_command("policy", "history", "eta")
    assert "certified" in deployment.run_command("curve", "eta")

    deployment.run_command("policy", "pin", "eta", old_policy["version"])
    deployment.stop_worker(worker)
    deployment.start_worker()
    shifted_frame = traffic.make_regression_log(1_500, first_index=1_500).drop(columns="label")
    deployment.send_events("eta", build_events(shifted_frame.assign(idle=shifted_frame.idle + 20)))
    status = deployment.wait_for_status("eta", lambda status: status["predictions"] == 3_000)
    version = status["versions"][""]
    assert (version["limit"], version["threshold"]) == ("pinned", old_policy["rule"]["threshold"])
    assert "feature_drift" in [alert["kind"] for alert in status["alerts"]]

    def is_probe_uncovered():
        """`max_rejection` permits one rejection in any four requests."""
        features = {"load": 0.1, "size": 100, "idle": 20, "zone": "north"}
        return any(guard.check("probe", features, 100.0).reason == "uncovered" for _ in range(4))

    assert wait_until(lambda: guard.stats().policy_version >= status["policy_version"])
    assert is_probe_uncovered()
    deployment.run_command("policy", "unpin", "eta")
    deployment.run_command("reference", "accept", "eta")
    status = deployment.wait_for_status("eta", lambda status: status["versions"][""]["limit"] == "target")
    assert "feature_drift" not in [alert["kind"] for alert in status["alerts"]]
    assert wait_until(lambda: guard.stats().policy_version >= status["policy_version"])
    assert not is_probe_uncovered()
    assert "Known models: eta" in run_trimtab("policy", "pin", "etta", cwd=deployment.directory).stderr
    assert "does not hold policy 5" in run_trimtab("policy", "pin", "eta", 5, cwd=deployment.directory).stderr


@pytest.mark.real_kafka
def test_worker_resumes_from_the_checkpoint_when_the_group_offset_is_ahead(deployment):
    deployment.write_config(with_source_topics=False, eta="")
    worker = deployment.start_worker()
    deployment.wait_for_status("eta", lambda status: True)
    deployment.stop_worker(worker)

    def send_prediction(request_id):
        with deployment.create_guard("eta") as guard:
            guard.check(request_id, {"km": 1}, 1.5)

    send_prediction("skipped")
    (record,) = deployment.read_records("blocks")
    consumer = Consumer({"bootstrap.servers": deployment.broker.address, "group.id": deployment.prefix, "log_level": 0})
    consumer.commit(offsets=[TopicPartition(record.topic, record.partition, record.offset + 1)], asynchronous=False)
    consumer.close()
    send_prediction("next")
    deployment.start_worker()
    assert deployment.wait_for_status("eta", lambda status: status["predictions"])["predictions"] == 2


def test_missing_topic_gives_one_line_that_names_the_setting(deployment):
    deployment.write_config(eta="")
    deployment.config_path.write_text(deployment.config_path.read_text().replace("eta.labels", "eta.lables"))
    result = run_trimtab("run", cwd=deployment.directory)
    assert result.returncode == 1
    (message,) = result.stderr.splitlines()
    assert "models.eta.labels.topic" in message
    assert f"Did you mean {deployment.get_topic_name('eta', 'labels')}?" in message
