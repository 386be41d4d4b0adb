"""The clients in docs/serve.md and the handlers in docs/guard.md, extracted and run."""

import json
import re
import shutil
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer
from threading import Thread

import pytest
from fastapi.testclient import TestClient
from support import traffic
from support.brokers import has_java
from support.servers import EVENT, TOKEN, fit_bundle, start_server_thread

from trimtab.guard.local import LocalGuard
from trimtab.protocol.policy import FeatureNaming

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
# Each driver takes four arguments for each case, and prints the answer. USAGE is the page's second code block.
NODE_DRIVER = """
import { createGuard } from "./guard.mjs";
const fallback = () => -1;
for (let index = 2; index < process.argv.length; index += 4) {
  const [url, token, timeoutMs, eventJson] = process.argv.slice(index);
  const checkPrediction = createGuard({ url, token, timeoutMs: Number(timeoutMs) });
  const { id, features, prediction } = JSON.parse(eventJson);
  USAGE
  console.log(answer);
}
"""
JAVA_DRIVER = """
int fallback(String eventJson) { return -1; }
void main(String[] arguments) throws InterruptedException {
    for (int index = 0; index < arguments.length; index += 4) {
        var timeout = Duration.ofMillis(Long.parseLong(arguments[index + 2]));
        var guard = new GuardClient(arguments[index], arguments[index + 1], timeout);
        var eventJson = arguments[index + 3];
        var prediction = 100;
        USAGE
        IO.println(answer);
    }
}
"""


def extract_code_blocks(page_name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS_DIRECTORY / page_name).read_text(), re.DOTALL | re.MULTILINE)


def start_stalled_server(stack, response_prefix):
    """Return the URL of a server that sends `response_prefix` and then nothing."""

    class StalledHandler(StreamRequestHandler):
        def handle(self):
            self.rfile.readline()
            self.wfile.write(response_prefix)
            self.rfile.read()

    server = stack.enter_context(ThreadingTCPServer(("127.0.0.1", 0), StalledHandler))
    Thread(target=server.serve_forever).start()
    stack.callback(server.shutdown)
    return f"http://127.0.0.1:{server.server_address[1]}"


@pytest.mark.parametrize(
    ("language", "command", "driver", "refusal_text"),
    [
        pytest.param(
            "js",
            ["node", "main.mjs"],
            NODE_DRIVER,
            "ECONNREFUSED",
            id="node",
            marks=pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js 26"),
        ),
        pytest.param(
            "java",
            ["java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "Main.java"],
            JAVA_DRIVER,
            "ConnectException",
            id="java",
            marks=pytest.mark.skipif(not has_java(), reason="needs Java 25"),
        ),
    ],
)
def test_a_client_follows_the_verdict_and_falls_back_without_one(
    harness, tmp_path, language, command, driver, refusal_text
):
    client_code, usage_code = extract_code_blocks("serve.md", language)
    (tmp_path / client_code.split()[1]).write_text(client_code)  # The first line is a comment with the file's name.
    (tmp_path / command[-1]).write_text(driver.replace("USAGE", usage_code))
    harness.publish_policy("eta", fit_bundle())
    with ExitStack() as stack:
        server = stack.enter_context(start_server_thread(harness.pool, TOKEN))
        closed_port = stack.enter_context(socket.socket())
        closed_port.bind(("127.0.0.1", 0))
        partial_response = b'HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{"accepted":true'
        cases = [  # The URL, the token, the timeout in ms, the event, the answer, and a part of the warning.
            (server.url, TOKEN, 60_000, EVENT, 100, None),
            (server.url, TOKEN, 60_000, EVENT | {"features": [], "prediction": "text"}, -1, None),
            (server.url, "another-token", 60_000, EVENT, -1, "401"),
            (f"http://127.0.0.1:{closed_port.getsockname()[1]}", TOKEN, 60_000, EVENT, -1, refusal_text),
            (start_stalled_server(stack, b""), TOKEN, 300, EVENT, -1, "Timeout"),
            (start_stalled_server(stack, partial_response), TOKEN, 300, EVENT, -1, "Timeout"),
            (server.url, TOKEN, 60_000, EVENT, 100, None),
        ]
        arguments = [value if isinstance(value, str) else json.dumps(value) for case in cases for value in case[:4]]
        result = subprocess.run(
            [*command, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=200, check=False
        )
    assert (result.returncode, result.stdout.split()) == (0, [str(case[4]) for case in cases]), result.stderr
    warnings = re.findall("The guard gave no verdict: (.*)", result.stderr)
    for warning, expected_text in zip(warnings, [case[5] for case in cases if case[5]], strict=True):
        assert expected_text in warning
    assert sum(len(block.predictions) for block in harness.drain_blocks()) == 3


@pytest.mark.parametrize("framework", ["fastapi", "flask"])
@pytest.mark.parametrize(
    ("make_log", "settings", "prediction"),
    [(traffic.make_regression_log, {"quantiles": (0.5, 0.9)}, 100.0), (traffic.make_classification_log, {}, "c1")],
)
def test_a_python_handler_returns_the_same_json_as_the_server(
    harness, server, framework, make_log, settings, prediction
):
    bundle, guard = fit_bundle(make_log, **settings), LocalGuard("eta", FeatureNaming(1))
    guard.set_policy(bundle)
    harness.publish_policy("eta", bundle, policy_version=bundle.policy.version)
    expected = server.check_events(EVENT | {"prediction": prediction}, "eta")
    assert expected["classes"] or list(expected["quantiles"]) == ["0.5", "0.9"]

    (code,) = (code for code in extract_code_blocks("guard.md", "python") if f"from {framework} import" in code)
    namespace = {"__name__": "service", "guard": guard, "predict": lambda _: prediction}
    exec(code, namespace)
    client = TestClient(namespace["app"]) if framework == "fastapi" else namespace["app"].test_client()
    response = client.post(f"/eta/{EVENT['id']}", json=EVENT["features"])
    assert json.loads(response.text) == {"prediction": prediction, "verdict": expected}
