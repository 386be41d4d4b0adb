"""Public logs through Kafka, with an upgrade, a SIGKILL and a released guard."""

import json
import re

import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, mean_absolute_error
from support.deployment import Deployment, build_events, wait_until
from support.release import extract_release

pytestmark = [pytest.mark.shared, pytest.mark.real_kafka]

BACKLOG_TIMEOUT_SECONDS = 400.0  # A backlog takes minutes when other tests share the CPU.


@pytest.mark.parametrize("log_name", ["bikes", "census"])
def test_every_event_counts_once_across_an_upgrade_and_a_crash(deployment: Deployment, shared, tmp_path, log_name):
    release, log_directory = extract_release(tmp_path / "release"), shared / "logs" / log_name
    predictions, labels = (pd.read_csv(log_directory / f"{role}.csv.gz") for role in ("predictions", "labels"))
    events, row_count = build_events(predictions, labels=labels), len(predictions)
    upgrade_index, crash_index = len(events) * 2 // 5, len(events) * 4 // 5
    settings = f'reference = "{log_directory / "reference.csv.gz"}"\nmax_risk = 1'
    deployment.write_config(**{log_name: settings})

    def wait_for_predictions(min_count):
        return deployment.wait_for_status(
            log_name, lambda status: status["predictions"] >= min_count, BACKLOG_TIMEOUT_SECONDS
        )

    with release.start_guard(log_name, deployment.broker.address, prefix=deployment.prefix) as released_guard:

        def wait_for_policy(min_version):
            wait_until(lambda: released_guard.call("stats")["policy_version"] >= min_version, BACKLOG_TIMEOUT_SECONDS)

        # The released worker starts on a backlog, which it must merge by time, and stops with joins pending.
        deployment.send_events(log_name, events[:upgrade_index])
        deployment.workers.append(released_worker := release.start_worker(deployment.config_path.parent))
        wait_for_policy(1)
        wait_for_predictions(row_count // 3)
        deployment.stop_worker(released_worker)
        upgrade_status = json.loads(deployment.run_command("status", "--json"))["models"][log_name]
        assert upgrade_status["waiting_predictions"] > 0

        deployment.write_config(**{log_name: f"{settings}\nmetrics_window = {row_count}"})  # It spans the crash.
        deployment.send_events(log_name, events[upgrade_index:crash_index])
        upgraded_worker = deployment.start_worker()
        crash_status = wait_for_predictions(row_count // 2)
        upgraded_worker.kill()
        assert crash_status["predictions"] < row_count
        # The released worker's last status can be older than its last checkpoint.
        restored_count = int(re.search(r"checkpoint of ([\d,]+)", upgraded_worker.log.read_text())[1].replace(",", ""))
        wait_for_policy(upgrade_status["policy_version"] + 1)

        deployment.start_worker()
        deployment.send_events(log_name, events[crash_index:])
        deployment.wait_for_status(
            log_name, lambda status: status["labels_joined"] >= row_count, BACKLOG_TIMEOUT_SECONDS
        )
        status = json.loads(deployment.run_command("status", "--json"))["models"][log_name]
        wait_for_policy(status["policy_version"])
        assert released_guard.call("stats")["refused_policies"] == 0

    print(
        {name: status[name] for name in ("predictions", "labels_joined", "coverage", "rejections")},
        f"upgraded at {upgrade_status['predictions']} with {upgrade_status['waiting_predictions']} pending,",
        f"killed at {crash_status['predictions']}",
    )
    assert (status["predictions"], status["labels"], status["labels_joined"]) == (row_count, row_count, row_count)
    assert status["duplicate_predictions"] == status["duplicate_labels"] == status["dead_letters"] == 0
    metrics = status["metrics"]["slices"][""]
    assert metrics["row_count"] == metrics["label_count"] == row_count - restored_count
    # Partitions advance separately, so the restored rows are only approximately the earliest ones.
    rows = predictions[restored_count:].merge(labels[["id", "label"]], on="id")
    name, compute_metric = ("mae", mean_absolute_error) if log_name == "bikes" else ("accuracy", accuracy_score)
    assert metrics["values"][name] == pytest.approx(compute_metric(rows.label, rows.prediction), rel=0.01)
    assert status["intervals_judged"] == row_count
    assert status["coverage"] == pytest.approx(0.9, abs=0.02)
    assert status["rejections"] / row_count == pytest.approx(0.1, abs=0.01)
    assert status["policy_version"] > crash_status["policy_version"] > upgrade_status["policy_version"]
