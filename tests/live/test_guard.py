import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import traffic
from support.deployment import wait_until

from trimtab import Guard
from trimtab.protocol.topics import build_record_key

FORKING_SERVICE_SCRIPT = """
import os, sys, time
from trimtab import Guard

guard = Guard("eta", sys.argv[1], prefix=sys.argv[2])
while not guard.stats().policy_version:
    time.sleep(0.05)
guard.check("parent", {"load": 0.5}, 100.0)
child_pids = []
for child_index in range(2):
    if not (pid := os.fork()):
        for request_index in range(100):
            assert guard.check(f"{child_index}-{request_index}", {"load": 0.5}, 100.0).policy_version
        guard.close()
        os._exit(0)
    child_pids.append(pid)
assert [os.waitpid(pid, 0)[1] for pid in child_pids] == [0, 0]
guard.check("sent by the exit handler", {"load": 0.5}, 100.0)
"""
BATCH_ROW_COUNT = 1_000


def configure_model(deployment, extra_settings=""):
    """Configure the model `eta` with a reference and no source topics. `extra_settings` is TOML."""
    settings = deployment.write_reference(traffic.make_reference()) + extra_settings
    deployment.write_config(with_source_topics=False, eta=settings)


def count_rejections(verdicts):
    return sum(not verdict.accepted for verdict in verdicts)


def test_a_worker_tunes_a_guard_to_the_target_rate_and_counts_its_verdicts(deployment):
    configure_model(deployment, 'exclude_features = ["email"]')
    guard, frame = deployment.create_guard("eta", version="7"), traffic.make_regression_log(4 * BATCH_ROW_COUNT)
    excluded_feature = {"email": "private@example.com"}
    assert guard.check("before any worker", excluded_feature, 100.0).reason == "no_policy"
    deployment.start_worker()
    first_policy_version = wait_until(lambda: guard.stats().policy_version)
    rows, verdicts = frame.to_dict("records"), []

    def serve_request(row):
        features = traffic.extract_features(row) | excluded_feature
        verdict = guard.check(row["id"], features, row["prediction"], context={"a": 1})
        if not verdict.accepted:
            guard.fallback(row["id"], answer=row["label"], cost=0.5)
        guard.label(row["id"], row["label"])
        return verdict

    def serve_next_batch():
        """Return the worker's status once it has processed the batch, and the guard has the resulting policy."""
        with ThreadPoolExecutor(4) as executor:
            verdicts.extend(executor.map(serve_request, rows[len(verdicts) : len(verdicts) + BATCH_ROW_COUNT]))
        status = deployment.wait_for_status("eta", lambda status: status["labels_joined"] == len(verdicts))
        wait_until(lambda: guard.stats().policy_version >= status["versions"]["7"]["policy_version"])
        return status

    # The first policies are tuned on however few requests have arrived, so the first batch's rate depends on timing.
    tuned_policy_version = serve_next_batch()["versions"]["7"]["policy_version"]
    while len(verdicts) < len(rows):
        status = serve_next_batch()
    tuned_verdicts = verdicts[BATCH_ROW_COUNT:]
    assert min(verdict.policy_version for verdict in tuned_verdicts) >= tuned_policy_version > first_policy_version
    assert count_rejections(tuned_verdicts) == pytest.approx(300, abs=30)

    covered_count = sum(
        verdict.lower <= label <= verdict.upper for verdict, label in zip(verdicts, frame.label, strict=True)
    )
    assert (status["predictions"], status["guard_drops"]) == (len(rows) + 1, 0)
    assert (status["rejections"], status["intervals_covered"]) == (count_rejections(verdicts), covered_count)
    assert status["versions"]["7"]["guard_policy_version"] >= tuned_policy_version
    assert status["versions"]["7"]["fallback"]["total_gain"] > 0
    assert not any(b"private@" in record.value for record in deployment.read_records("blocks"))


def test_coverage_is_computed_from_the_class_sets_that_the_guard_served(deployment):
    reference = traffic.make_reference(traffic.make_classification_log)
    deployment.write_config(with_source_topics=False, kind=deployment.write_reference(reference))
    deployment.start_worker()
    guard, covered_count = deployment.create_guard("kind"), 0
    wait_until(lambda: guard.stats().policy_version)
    for row in traffic.make_classification_log(1_000).to_dict("records"):
        probabilities = {name: row[f"p_{name}"] for name in ("c0", "c1", "c2")}
        verdict = guard.check(row["id"], traffic.extract_features(row), row["prediction"], probabilities=probabilities)
        covered_count += row["label"] in verdict.classes
        guard.label(row["id"], row["label"])
    status = deployment.wait_for_status("kind", lambda status: status["labels_joined"] == 1_000)
    assert status["intervals_covered"] == covered_count
    assert covered_count == pytest.approx(900, abs=45)


def test_a_guard_receives_an_alert_and_its_resolution(deployment):
    configure_model(deployment, 'max_silence = "2s"')
    deployment.start_worker()
    guard, rows = deployment.create_guard("eta"), iter(traffic.make_regression_log(2_000).to_dict("records"))

    def serve_request():
        row = next(rows)
        guard.check(row["id"], traffic.extract_features(row), row["prediction"])

    serve_request()
    (alert,) = wait_until(guard.alerts)
    assert (alert.kind, alert.severity, alert.model_version) == ("no_traffic", "warning", None)
    wait_until(lambda: serve_request() or not guard.alerts())


def test_a_guard_keeps_its_last_valid_policy_across_a_restart(deployment):
    configure_model(deployment)
    worker, guard = deployment.start_worker(), deployment.create_guard("eta")
    wait_until(lambda: guard.stats().policy_version)
    deployment.stop_worker(worker)
    key = build_record_key("eta", "policy")
    invalid_records = [("eta", key, b"{oops"), ("eta", key, b'{"format": 2}')]
    deployment.cluster.send_records(f"{deployment.prefix}.policies", invalid_records)
    wait_until(lambda: guard.stats().refused_policies == 2)
    guard.close()
    policies = [json.loads(record.value) for record in deployment.read_records("history") if record.key == key]
    expected_version = max(policy["version"] for policy in policies)

    # The same service restarts and cannot reach Kafka. The socket is bound but not listening, so connections fail.
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        kafka_options = {"bootstrap_servers": f"127.0.0.1:{reserved_socket.getsockname()[1]}"}
        with Guard("eta", deployment.broker.address, prefix=deployment.prefix, kafka=kafka_options) as restarted_guard:
            assert restarted_guard.check("r", {"load": 0.1}, 100.0).policy_version == expected_version
            assert not restarted_guard.stats().connected
            assert 0 < restarted_guard.stats().policy_age < 60


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_children_report_their_events_without_duplicates(deployment):
    configure_model(deployment)
    deployment.start_worker()
    command = [sys.executable, "-c", FORKING_SERVICE_SCRIPT, deployment.broker.address, deployment.prefix]
    subprocess.run(command, check=True, timeout=60)
    status = deployment.wait_for_status("eta", lambda status: status["predictions"] == 202)
    assert status["duplicate_predictions"] == 0
