"""Access control, the limits on clients, and the shutdown."""

import json
import logging
from contextlib import ExitStack
from http.client import HTTPResponse

import pytest
from support.deployment import wait_until
from support.servers import EVENT, TOKEN, start_server_thread

from trimtab.cli.main import main
from trimtab.errors import ConfigError
from trimtab.server import bodies, listener
from trimtab.server.access import TOKEN_VARIABLE, create_access_control

BODY = json.dumps(EVENT).encode()


def build_request_head(*extra_headers, content_length=None):
    lines = ["POST /v1/models/m/check HTTP/1.1", "Host: localhost", "Content-Type: application/json"]
    return "\r\n".join([*lines, f"Content-Length: {content_length or len(BODY)}", *extra_headers, "", ""]).encode()


def read_response(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        response.read()
        return response


def test_a_token_is_required_for_everything_but_the_probes(harness, caplog):
    caplog.set_level(logging.DEBUG)
    with start_server_thread(harness.pool, TOKEN) as server:
        for header in (None, "", TOKEN, f"Basic {TOKEN}", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", "Bearer é"):
            assert server.post_events("check", EVENT, headers={"Authorization": header})[0] == 401
        for path in ("/metrics", "/openapi.json", "/unknown"):
            assert server.send_request("GET", path, headers={"Authorization": None})[0] == 401
        for path in ("/healthz", "/readyz"):
            assert server.send_request("GET", path, headers={"Authorization": None}) == (200, "ok\n")
        assert not harness.pool.list_guards()
        headers = {"Authorization": f"bearer {TOKEN}", "Host": "guard.example"}
        assert server.post_events("check", EVENT, headers=headers)[0] == 200
        with server.open_connection() as connection:
            connection.sendall(build_request_head(f"Authorization: Bearer {TOKEN}\0"))
            assert read_response(connection).status == 400
    assert TOKEN not in caplog.text


@pytest.mark.parametrize(
    ("address", "environment", "is_auth_disabled", "expected_error"),
    [
        ("0.0.0.0", {}, False, TOKEN_VARIABLE),
        ("::", {}, False, "--no-auth"),
        ("127.0.0.1", {TOKEN_VARIABLE: ""}, False, "at least 16"),
        ("0.0.0.0", {TOKEN_VARIABLE: "short"}, False, "at least 16"),
        ("0.0.0.0", {TOKEN_VARIABLE: TOKEN}, True, "conflicts"),
    ],
)
def test_an_unsafe_configuration_is_refused(address, environment, is_auth_disabled, expected_error):
    with pytest.raises(ConfigError, match=expected_error):
        create_access_control(address, environment, is_auth_disabled)


def test_a_safe_configuration_is_accepted():
    assert create_access_control("0.0.0.0", {TOKEN_VARIABLE: f"{TOKEN}\n"}, False).token == TOKEN.encode()
    assert create_access_control("0.0.0.0", {}, True).allows_any_host
    assert not create_access_control("::1", {}, False).allows_any_host


def test_the_command_names_an_invalid_flag(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ["serve", "--bootstrap-servers", f"127.0.0.1:{server.port}", "--port", str(server.port)]
    for flags, message in ([], "cannot listen"), (["--port", "70000"], "--port"), (["--model", "a/b"], "--model"):
        with pytest.raises(SystemExit, match=message):
            main([*command, *flags])


@pytest.mark.parametrize("allows_any_host", [False, True])
def test_a_web_page_cannot_post_events(harness, allows_any_host):
    with start_server_thread(harness.pool, allows_any_host=allows_any_host) as server:
        for content_type in (None, "text/plain", "text/plain; application/json", "application/x-www-form-urlencoded"):
            assert server.post_events("check", EVENT, headers={"Content-Type": content_type})[0] == 415
        for method in ("POST", "OPTIONS"):
            assert server.send_request(method, "/v1/models/m/check", EVENT, {"Origin": "null"})[0] == 403
        assert not harness.pool.list_guards()
        for host in ("page.example:8080", "localhost.page.example", "127.0.0.1.page.example"):
            assert server.send_request("GET", "/metrics", headers={"Host": host})[0] == (
                200 if allows_any_host else 403
            )
        for host in ("localhost:8080", "[::1]:8080", "127.0.0.1"):
            headers = {"Host": host, "Content-Type": "application/JSON; charset=utf-8"}
            assert server.post_events("check", EVENT, headers=headers)[0] == 200


def test_responses_are_counted_without_a_series_for_an_unknown_name(server):
    server.check_events([EVENT, EVENT])
    server.check_events(EVENT, "unknown")
    assert server.send_request("GET", "/v1/models/m/check")[0] == server.send_request("POST", "/healthz")[0] == 405
    for path in ("/", "/health", "/v1/models/m/unknown", "/v1/models//check", "/v1/models/unknown%0A/check"):
        assert server.send_request("POST", path, EVENT)[0] == 404
    metrics = server.scrape_metrics()
    assert [metrics["trimtab_server_requests_total", "check", status] for status in ("200", "404", "405")] == [2, 2, 1]
    assert [metrics["trimtab_server_verdicts_total", reason] for reason in ("trusted", "no_policy")] == [2, 1]
    assert (metrics["trimtab_server_policy_version", "m", ""], metrics["trimtab_server_queued_events",]) == (1, 3)
    assert "unknown" not in str(metrics)


def test_a_body_is_limited_whether_or_not_its_length_is_declared(server):
    padding = b" " * (bodies.MAX_BODY_BYTES - len(BODY))
    for chunks, expected_status in (([padding, BODY], 200), ([padding, BODY, b" "], 413)):
        assert server.post_events("check", b"".join(chunks))[0] == expected_status
        assert server.post_events("check", iter(chunks))[0] == expected_status
    assert server.post_events("check", BODY, headers={"Content-Encoding": "gzip"})[0] == 415


def test_incomplete_bodies_share_a_budget(server, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_BUFFERED_BYTES", 1_000)
    for _ in range(2):
        with server.open_connection() as connection:
            connection.sendall(build_request_head(content_length=5_000) + b" " * 2_000)
            assert read_response(connection).status == 503
        assert server.application._body_reader._buffered_bytes == 0


@pytest.mark.parametrize("header", ["Expect: 100-continue", "Connection: Upgrade\r\nUpgrade: h2c"])
def test_a_body_may_follow_its_headers(server, header):
    """curl sends the first header, and Java's default client sends the second."""
    with server.open_connection() as connection:
        for _ in range(2):
            connection.sendall(build_request_head(header))
            wait_until(lambda: server.application.active_request_count)
            if header.startswith("Expect"):
                assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
            connection.sendall(BODY)
            assert read_response(connection).status == 200


def test_a_slow_client_is_disconnected(harness, monkeypatch):
    monkeypatch.setattr(bodies, "BODY_TIMEOUT_SECONDS", 0.1)
    with start_server_thread(harness.pool) as server, server.open_connection() as connection:
        connection.sendall(build_request_head() + BODY[:10])
        assert read_response(connection).status == 408
    monkeypatch.setattr(listener, "IDLE_TIMEOUT_SECONDS", 0.5)
    with start_server_thread(harness.pool) as server, server.open_connection() as connection:
        connection.sendall(b"POST /v1/models/m/check HTTP/1.1\r\nHo")
        assert connection.recv(100) == b""


def test_stalled_connections_do_not_block_a_new_client(harness):
    with start_server_thread(harness.pool, max_connection_count=3) as server, ExitStack() as stack:
        connections = [stack.enter_context(server.open_connection()) for _ in range(5)]
        assert server.check_events(EVENT)["accepted"]
        assert [connection.recv(100) for connection in connections[:3]] == [b""] * 3


def test_connections_without_the_token_displace_only_the_least_active_half(harness):
    with start_server_thread(harness.pool, TOKEN, max_connection_count=4) as server, ExitStack() as stack:

        def send_event(connection):
            connection.sendall(build_request_head(f"Authorization: Bearer {TOKEN}") + BODY)
            return read_response(connection)

        connections = [stack.enter_context(server.open_connection()) for _ in range(4)]
        for connection in (*connections, connections[0]):
            assert send_event(connection).headers["Server"] == "trimtab"
        anonymous_connections = [stack.enter_context(server.open_connection()) for _ in range(10)]
        assert {connection.recv(100) for connection in (*anonymous_connections[:8], *connections[1:3])} == {b""}
        assert [send_event(connections[index]).status for index in (0, 3)] == [200, 200]


def test_a_stopping_server_fails_readiness_and_finishes_its_requests(server, monkeypatch):
    monkeypatch.setattr(listener, "_QUIET_SECONDS", 60)
    monkeypatch.setattr(listener, "_DRAIN_TIMEOUT_SECONDS", 60)
    monkeypatch.setattr(bodies, "BODY_TIMEOUT_SECONDS", 60)

    def is_refusing_connections():
        try:
            server.open_connection().close()
        except ConnectionError:
            return True

    with server.open_connection() as connection:
        connection.sendall(build_request_head() + BODY[:10])
        wait_until(lambda: server.application.active_request_count)
        server.stop_requested.set()
        wait_until(lambda: server.send_request("GET", "/readyz")[0] == 503)
        assert server.send_request("GET", "/healthz")[0] == 200
        assert server.check_events(EVENT)["accepted"]
        monkeypatch.setattr(listener, "_QUIET_SECONDS", 0)
        wait_until(is_refusing_connections)
        connection.sendall(BODY[10:])
        response = read_response(connection)
    assert (response.status, response.headers["Connection"]) == (200, "close")
    server.thread.join(60)
    assert not server.thread.is_alive()
