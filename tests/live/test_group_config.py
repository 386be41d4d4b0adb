"""One configuration for a group of workers, stored in Kafka."""

import json
import tomllib
from signal import SIGCONT, SIGSTOP
from threading import Event, Thread

import numpy as np
import pytest
from support import traffic
from support.deployment import build_events, run_trimtab, wait_until

from trimtab.agents.configuration.shared import SharedConfig
from trimtab.broker.config_log import read_config_log


def start_worker_without_file(deployment):
    directory = deployment.directory
    (empty_directory := directory / "empty").mkdir(exist_ok=True)
    deployment.directory = empty_directory
    try:
        address = f"--bootstrap-servers={deployment.broker.address}"
        return deployment.start_worker(address, f"--prefix={deployment.prefix}", "--metrics-port=0")
    finally:
        deployment.directory = directory


def wait_for_version(deployment, worker, number):
    def is_ready():
        metrics = deployment.scrape_metrics(worker)
        return metrics.get(("trimtab_config_version",)) == number and metrics["trimtab_worker_ready",]

    wait_until(is_ready, 120)


@pytest.mark.real_kafka
def test_apply_prints_the_difference_and_stores_a_large_reference_without_secrets(deployment, run_cli, monkeypatch):
    monkeypatch.setenv("HOOK", "https://example.com/secret-token")
    noise = {f"x{index}": column for index, column in enumerate(np.random.default_rng(0).random((60, 5_000)))}
    reference = traffic.make_reference(row_count=5_000).assign(email="private@example.com", **noise)
    settings = deployment.write_reference(reference) + 'exclude_features = ["email"]\ntarget_rejection = 0.1'
    deployment.write_config(kafka_toml='[notify]\nwebhook_url_env = "HOOK"', eta=settings)
    topic = f"{deployment.prefix}.config"

    assert '+ models.eta.exclude_features = ["email"]' in run_cli("config", "apply", "--dry-run")
    assert topic not in deployment.cluster.list_topics()
    with pytest.raises(SystemExit, match="has no configuration"):
        run_cli("config", "show")
    result = json.loads(run_cli("config", "apply", "--json"))
    assert (result["version"], result["published"], result["variables"]) == (1, True, ["HOOK"])
    sizes = [len(record.value) for record in deployment.read_topic(topic)]
    assert max(sizes) < 1_000_000 < sum(sizes)
    log = read_config_log(deployment.cluster, topic)
    assert not any(text in log.read_content(log.current_version) for text in (b"email", b"private@", b"secret-token"))
    features = SharedConfig.from_log(log, log.current_version).references["eta"].predictions.features
    np.testing.assert_allclose(features["x59"].numbers, reference.x59, rtol=1e-6)

    deployment.edit_config("[notify]", "# A comment.\n[notify]")
    assert run_cli("config", "apply") == "No change. The group has this configuration as version 1.\n"
    deployment.edit_config("target_rejection = 0.1", "target_rejection = 0.2")
    deployment.write_reference(reference[:500])
    lines = run_cli("config", "apply").splitlines()
    assert [line.partition(" rows")[0] for line in lines[:4]] == [
        '- models.eta.reference = "5,000',
        '+ models.eta.reference = "500',
        "- models.eta.target_rejection = 0.1",
        "+ models.eta.target_rejection = 0.2",
    ]
    assert lines[-1].startswith("Published version 2.")
    live_values = {record.key: record.value for record in deployment.read_topic(topic)}.values()
    assert sum(map(len, filter(None, live_values))) < 500_000
    shown = json.loads(run_cli("config", "show", "--json"))
    assert (shown["version"], shown["references"]["eta"]["rows"]) == (2, 500)
    assert tomllib.loads(run_cli("config", "show")) == shown["config"]
    assert shown["config"]["notify"] == {"webhook_url_env": "HOOK"}

    valid_text = deployment.config_path.read_text()
    for old, new, message in [
        ("eta.labels", "eta.lables", "has no topic"),
        ("target_rejection", "target_rejections", "unknown key"),
        ("[notify]", '[notify]\nalertmanager = ["http://user:password@127.0.0.1"]', "alertmanager_url_env"),
    ]:
        deployment.config_path.write_text(valid_text.replace(old, new))
        with pytest.raises(SystemExit, match=message):
            run_cli("config", "apply")
    assert len(read_config_log(deployment.cluster, topic).versions) == 2


@pytest.mark.real_kafka  # The embedded broker can refuse a second member of a group.
def test_workers_with_no_file_a_new_file_and_an_old_file_share_one_configuration(deployment, run_cli):
    settings = deployment.write_reference(traffic.make_reference(row_count=500)) + "observe = true\nmax_rejection = 1\n"
    deployment.write_config(with_source_topics=False, eta=settings + "target_rejection = 0.1")
    first_text = deployment.config_path.read_text()
    run_cli("config", "apply")
    follower = start_worker_without_file(deployment)
    guard = deployment.create_guard("eta")
    wait_until(lambda: guard.stats().policy_version)
    features = {"load": 0.5, "size": 1e6, "idle": 0.5, "zone": "north"}
    verdicts = [guard.check(f"uncovered-{index}", features, 100.0) for index in range(20)]
    assert all(verdict.accepted for verdict in verdicts)
    assert "observed" in {verdict.reason for verdict in verdicts}
    deployment.wait_for_status("eta", lambda status: status["predictions"] == 20)

    deployment.edit_config("target_rejection = 0.1", "target_rejection = 0.2")
    deployment.stop_worker(deployment.start_worker())
    wait_for_version(deployment, follower, 2)
    assert deployment.wait_for_status("eta", lambda status: status["target_rejection"] == 0.2)["predictions"] == 20

    deployment.config_path.write_text(first_text)
    worker_with_old_file = deployment.start_worker()
    assert "trimtab.toml is old: it was published as version 1" in worker_with_old_file.log.read_text()
    wait_for_version(deployment, worker_with_old_file, 2)
    deployment.stop_worker(worker_with_old_file)
    assert "Published version 3" in run_cli("config", "apply")
    deployment.wait_for_status("eta", lambda status: status["target_rejection"] == 0.1)


@pytest.mark.real_kafka
def test_changes_of_mapping_and_topics_under_traffic_lose_no_record(deployment, run_cli):
    """Each batch has the shape and the topic of the version that was current when it was sent."""
    deployment.write_config(kafka_toml='start = "latest"', eta='predictions.prediction = "prediction"')
    deployment.create_topic(deployment.get_topic_name("eta", "outcomes"))
    workers = [deployment.start_worker(), deployment.start_worker()]
    sent_count, stop_event = 0, Event()

    def send_batch(prediction_field="prediction", label_role="labels", row_count=1_000):
        nonlocal sent_count
        events = build_events(traffic.make_regression_log(row_count, first_index=sent_count))
        for _, event in events:
            if "prediction" in event:
                event[prediction_field] = event.pop("prediction")
        deployment.send_events("eta", [(label_role if role == "labels" else role, event) for role, event in events])
        sent_count += row_count

    def send_continuously():
        while not stop_event.wait(0.2):
            send_batch("output", "outcomes", row_count=10)

    send_batch()
    deployment.wait_for_status("eta", lambda status: status["labels_joined"] == sent_count)
    deployment.edit_config('= "prediction"', '= "output"')
    deployment.edit_config("eta.labels", "eta.outcomes")
    for worker in workers:  # So that the new version is published while records of the old one are unread.
        worker.send_signal(SIGSTOP)
    send_batch()
    run_cli("config", "apply")
    send_batch("output", "outcomes")
    for worker in workers:
        worker.send_signal(SIGCONT)
    (sender := Thread(target=send_continuously)).start()
    try:
        for worker in workers:
            wait_for_version(deployment, worker, 2)
    finally:
        stop_event.set()
        sender.join()
    status = deployment.wait_for_status(
        "eta", lambda status: status["labels_joined"] >= sent_count or status["dead_letters"]
    )
    assert (status["predictions"], status["labels"], status["labels_joined"]) == (sent_count,) * 3
    assert (status["duplicate_predictions"], status["duplicate_labels"], status["dead_letters"]) == (0, 0, 0)
    assert [worker.poll() for worker in workers] == [None, None]


@pytest.mark.real_kafka
def test_worker_that_lacks_a_secret_keeps_its_configuration_and_loses_no_record(deployment, run_cli):
    deployment.write_config(eta='predictions.prediction = "prediction"\ntarget_rejection = 0.1')
    worker = deployment.start_worker()
    deployment.edit_config('= "prediction"\ntarget_rejection = 0.1', '= "output"\ntarget_rejection = 0.2')
    deployment.edit_config("[metrics]", '[notify]\nslack_url_env = "NOT_SET_ANYWHERE"\n[metrics]')
    run_cli("config", "apply")
    deployment.send_events("eta", [("predictions", {"id": index, "output": 1.5}) for index in range(10)])

    status = deployment.wait_for_status("eta", lambda status: status["problems"])
    assert (status["condition"], status["target_rejection"]) == ("warning", 0.1)
    assert "version 2, and keeps its last one: notify.slack_url_env names NOT_SET_ANYWHERE" in status["state"]
    metrics = deployment.scrape_metrics(worker)
    assert (metrics["trimtab_config_version",], metrics["trimtab_config_refused",]) == (1, 1)
    assert "names NOT_SET_ANYWHERE" in run_trimtab("run", cwd=deployment.directory).stderr

    deployment.edit_config('slack_url_env = "NOT_SET_ANYWHERE"', "")
    run_cli("config", "apply")
    status = deployment.wait_for_status("eta", lambda status: status["predictions"] == 10 and not status["problems"])
    assert (status["dead_letters"], status["target_rejection"]) == (0, 0.2)
