"""`trimtab serve` as a process, with a broker and a worker."""

import signal
import socket

import pytest
from support import traffic
from support.deployment import wait_until
from support.servers import EVENT, TOKEN, build_prediction_events, start_server_process


def test_http_verdicts_equal_a_guards_and_a_worker_joins_their_labels(deployment):
    settings = deployment.write_reference(traffic.make_reference()) + 'exclude_features = ["email"]\nquantiles = [0.9]'
    deployment.write_config(with_source_topics=False, eta=settings)
    frame = traffic.make_regression_log(400)
    events = build_prediction_events(frame)
    for event in events:
        event["features"]["email"] = "private@example.com"
    worker = deployment.start_worker()
    deployment.wait_for_status("eta", lambda status: status["policy_version"])
    deployment.stop_worker(worker)  # The policy is now constant.
    with deployment.create_guard("eta") as guard:
        wait_until(lambda: guard.stats().connected and guard.stats().policy_version)
    # A closed guard keeps its policy and reports nothing.
    expected = [guard.check(event["id"], event["features"], event["prediction"]).to_dict() for event in events]
    assert {"trusted", "uncertain"} <= {verdict["reason"] for verdict in expected}
    assert list(expected[0]["quantiles"]) == ["0.9"]

    with start_server_process(deployment.directory, token=TOKEN) as server:
        wait_until(lambda: server.scrape_metrics()["trimtab_server_kafka_connected",])
        assert not server.scrape_metrics()["trimtab_server_guards",]  # The first request creates the guard.
        assert [server.check_events(event, "eta") for event in events[:100]] == expected[:100]
        verdicts = server.check_events(events[100:], "eta")
        for field in ("reason", "uncertainty", "lower", "upper", "policy_version"):
            assert [row[field] for row in verdicts] == pytest.approx([row[field] for row in expected[100:]])

        deployment.start_worker()
        first_version = guard.stats().policy_version
        wait_until(lambda: server.scrape_metrics()["trimtab_server_policy_version", "eta", ""] > first_version)
        assert server.post_events("label", frame[["id", "label"]].to_dict("records"), "eta")[0] == 204
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
    status = deployment.wait_for_status("eta", lambda status: status["labels_joined"] == len(events))
    rejection_count = sum(not verdict["accepted"] for verdict in expected)
    assert (status["predictions"], status["rejections"], status["guard_drops"]) == (len(events), rejection_count, 0)
    assert not any(b"private@" in record.value for record in deployment.read_records("blocks"))
    assert TOKEN not in server.log_path.read_text()


def test_a_server_without_kafka_is_ready_and_reports_what_it_could_not_send(tmp_path):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        with start_server_process(
            tmp_path, "--bootstrap-servers", f"127.0.0.1:{closed_port.getsockname()[1]}"
        ) as server:
            assert server.send_request("GET", "/readyz")[0] == 200
            assert server.check_events(EVENT)["reason"] == "no_policy"
            assert server.scrape_metrics()["trimtab_server_kafka_connected",] == 0
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(60) == 0
    assert "closed with 1 events not sent" in server.log_path.read_text()
