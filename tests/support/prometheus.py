"""Helpers that run a real Prometheus and send it the dashboards' queries."""

import json
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

REPOSITORY_ROOT = Path(__file__).parents[2]
DASHBOARDS = {
    path.stem: json.loads(path.read_text()) for path in sorted((REPOSITORY_ROOT / "dashboards").glob("*.json"))
}


@contextmanager
def run_process(command, log_path, **options):
    """Yield the running process. On exit, kill it and print the end of its log."""
    with log_path.open("wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print(log_path.read_text()[-1_500:])


def fetch_json(port, path, **parameters):
    """Return the decoded response, or None if the server is not listening or not ready."""
    try:
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}{path}?{urlencode(parameters)}") as response:
            return json.load(response)
    except URLError as error:
        if isinstance(error, HTTPError):
            with error:
                assert error.code == 503, f"{parameters}: {error.read()}"
        return None


def get_dashboard_queries(dashboard):
    """Return {(panel title, legend): query}, including the queries of annotations."""
    annotations = dashboard["annotations"]["list"]
    queries = {(annotation["name"], "annotation"): annotation["expr"] for annotation in annotations}
    for panel in dashboard["panels"]:
        for target in panel.get("targets", []):
            queries[panel["title"], target.get("legendFormat", target["refId"])] = target["expr"]
    return queries


def query_range(port, query, model, start, end):
    """Return {series name: {timestamp: value}}, with one value per second from `start` to `end` (Unix seconds)."""
    variables = {"$job": ".+", "$instance": ".+", "$model": model, "$__rate_interval": "4s", "$__range": "30m"}
    for name, value in variables.items():
        query = query.replace(name, value)
    response = fetch_json(port, "/api/v1/query_range", query=query, start=start, end=end, step=1)
    return {
        "/".join(series["metric"].values()): {timestamp: float(value) for timestamp, value in series["values"]}
        for series in response["data"]["result"]
    }
