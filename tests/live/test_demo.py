"""`trimtab demo` runs all of its phases and cleans up, and the dashboards agree with the guard's telemetry."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.brokers import find_free_port
from support.deployment import TRIMTAB_COMMAND, assert_no_warnings, wait_until
from support.prometheus import DASHBOARDS, get_dashboard_queries, query_range, run_process

from trimtab.broker.cluster import ClusterClient
from trimtab.protocol.blocks import Labels, Predictions, decode_block
from trimtab.protocol.verdict import IS_REJECTED

WINDOW_ROW_COUNT = 1_000  # The rolling window of the worker's rates.

requires_prometheus = pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Prometheus")


@dataclass(kw_only=True)
class DemoRun:
    directory: Path
    process: subprocess.Popen
    output: str
    ended_at: float
    prometheus_port: int | None
    requests: pd.DataFrame  # The requests of version 1, as its guard sent them.


def start_demo(directory, *options):
    """Start the demo as the leader of a new process group."""
    # A background job ignores SIGINT, and its child would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return subprocess.Popen(
        [*TRIMTAB_COMMAND, "demo", *options],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=directory,
        env=os.environ | {"TMPDIR": str(directory)},
        start_new_session=True,
    )


def has_running_process(group_id):
    """Zombie processes do not count."""
    listing = subprocess.run(["ps", "-A", "-o", "pgid=,stat="], capture_output=True, text=True, check=True).stdout
    return any(int(line.split()[0]) == group_id and "Z" not in line for line in listing.splitlines())


def read_first_version_requests(output, directory):
    """Return the verdict and the label of each request of version 1, from the topic that `output` names."""
    cluster = ClusterClient([re.search(r" at (\S+)\.\n", output)[1]])
    with cluster.open_reader([re.search(r"trigger from (\S+)retrain", output)[1] + "blocks"]) as reader:
        blocks = [decode_block(record.value) for record in reader.read_to_end()]
    predictions = Predictions.concat([block.predictions for block in blocks if block.predictions])
    labels = Labels.concat([block.labels for block in blocks if block.labels])
    columns = {
        "time": predictions.time,
        "rejected": IS_REJECTED[predictions.served.reason],
        "lower": predictions.served.lower,
        "upper": predictions.served.upper,
        "prediction": predictions.prediction.numbers,
    }
    label_frame = pd.DataFrame({"label_time": labels.time, "label": labels.label.numbers}, labels.ids.tolist())
    requests = pd.DataFrame(columns, predictions.ids.tolist()).join(label_frame)
    reference = pd.read_csv(next(directory.glob("*/reference.csv")))
    tolerance = (reference.label - reference.prediction).abs().quantile(0.9)
    requests["bad"] = (requests.label - requests.prediction).abs() > tolerance
    return requests[predictions.version.codes == predictions.version.categories.index("1")]


@contextmanager
def start_prometheus(directory, metrics_port):
    """Scrape `metrics_port` every second. Yields the port of Prometheus."""
    job = {"job_name": "t", "scrape_interval": "1s", "static_configs": [{"targets": [f"127.0.0.1:{metrics_port}"]}]}
    (directory / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    port = find_free_port()
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address=127.0.0.1:{port}"]
    with run_process(["prometheus", *options], directory / "log", cwd=directory):
        yield port


@pytest.fixture(scope="module")
def demo_run(broker, tmp_path_factory):
    """One complete demo. Prometheus scrapes it, if it is installed."""
    directory, metrics_port = tmp_path_factory.mktemp("demo"), find_free_port()
    with ExitStack() as stack:
        prometheus_port = None
        if shutil.which("prometheus"):
            prometheus_port = stack.enter_context(start_prometheus(tmp_path_factory.mktemp("prometheus"), metrics_port))
        broker_options = ["--bootstrap-servers", broker.address] if broker.is_real else []
        process = start_demo(directory, f"--metrics-port={metrics_port}", *broker_options)
        stack.callback(process.kill)
        output, requests = "", None
        for line in process.stdout:
            output += line
            if "trigger from" in line:  # Read the topics now, because the demo deletes them when it ends.
                requests = read_first_version_requests(output, directory)
        exit_code = process.wait(30)
        process.stdout.close()
        assert exit_code == 0, output
        yield DemoRun(
            directory=directory,
            process=process,
            output=output,
            ended_at=time.time(),
            prometheus_port=prometheus_port,
            requests=requests,
        )


def query_series(demo_run, query):
    """Return {series name: {timestamp: value}} for the duration of the demo."""
    return query_range(demo_run.prometheus_port, query, "eta", int(demo_run.requests.time.iloc[0]), demo_run.ended_at)


def test_demo_runs_every_phase_and_cleans_up(demo_run, deployment):
    output = demo_run.output
    expected_in_order = (
        "1. Steady",
        "2. Drift without degradation",
        "feature_drift. Feature drift: basket_value",
        "Retrain triggers: 0",
        "3. Drift with degradation",
        "critical: retrain",
        "distance_km",
        "4. Retraining",
        "resolved: retrain.\n",
        "Version 2 has recovered",
    )
    assert re.search(".*".join(map(re.escape, expected_in_order)), output, re.DOTALL), output
    assert "\x1b" not in output
    assert_no_warnings(output)
    assert not has_running_process(demo_run.process.pid)
    assert [path.name for path in demo_run.directory.iterdir()] == ["out"]
    report = (demo_run.directory / "out" / "demo" / "report.html").read_text()
    for expected in ("<h1>One incident, now over", "distance_km before and after", "version 2"):
        assert expected in report
    assert wait_until(lambda: not any("demo" in topic for topic in deployment.producer.list_topics(timeout=5).topics))


@requires_prometheus
@pytest.mark.parametrize("dashboard_name", DASHBOARDS)
def test_every_dashboard_query_returns_data(demo_run, dashboard_name):
    empty_panels = [
        panel
        for panel, query in get_dashboard_queries(DASHBOARDS[dashboard_name]).items()
        if not any(np.isfinite(list(series.values())).any() for series in query_series(demo_run, query).values())
    ]
    assert not empty_panels


@requires_prometheus
def test_panels_match_the_guard_telemetry(demo_run):
    queries, requests = get_dashboard_queries(DASHBOARDS["model"]), demo_run.requests

    def query_panel(title, legend):
        return query_series(demo_run, queries[title, legend])

    def sum_window(flags):
        return flags.rolling(WINDOW_ROW_COUNT).sum()

    labeled = requests.dropna(subset="label").set_index("label_time")
    is_covered = labeled.label.between(labeled.lower, labeled.upper)
    expected_by_panel = {
        ("Rejection", "rejected {{version}}"): sum_window(requests.set_index("time").rejected) / WINDOW_ROW_COUNT,
        ("Risk", "risk {{version}}"): sum_window(labeled.bad & ~labeled.rejected) / sum_window(~labeled.rejected),
        ("Risk", "with no guard {{version}}"): sum_window(labeled.bad) / WINDOW_ROW_COUNT,
        ("Coverage", "coverage {{version}}"): sum_window(is_covered) / WINDOW_ROW_COUNT,
    }
    for panel, expected in expected_by_panel.items():
        # A panel lags the guard by one fetch, one status update and one scrape. Compare with the previous 5 seconds.
        deviations = [
            (expected[(expected.index > timestamp - 5) & (expected.index <= timestamp)] - value).abs().min()
            for timestamp, value in query_panel(*panel)["1"].items()
            if expected.index[WINDOW_ROW_COUNT] + 4 < timestamp < expected.index[-1]
        ]
        assert len(deviations) >= 15
        assert np.quantile(deviations, 0.8) < 0.002, panel
    requests_per_second = np.median(list(query_panel("Traffic", "predictions")["eta"].values()))
    assert requests_per_second == pytest.approx(len(requests) / np.ptp(requests.time), rel=0.2)
    delay_seconds = np.median(list(query_panel("Label delay", "delay")[""].values()))
    assert delay_seconds == pytest.approx((requests.label_time - requests.time).median(), abs=0.1)
    assert any("distance_km/retrain" in series_name for series_name in query_panel("Open alerts", "A"))
    assert max(query_panel("Drift", "{{feature}}")["basket_value"].values()) == 1
    assert max(query_series(demo_run, "trimtab_retrain_triggers_total").popitem()[1].values()) == 1


@pytest.mark.parametrize("stop_method", ["ctrl-c", "kill"])
def test_stopped_demo_leaves_no_process(tmp_path, stop_method):
    process = start_demo(tmp_path)
    assert any("1. Steady" in line for line in process.stdout)
    assert has_running_process(process.pid)
    if stop_method == "ctrl-c":
        os.killpg(process.pid, signal.SIGINT)
    else:
        process.kill()
    assert "Traceback" not in process.communicate(timeout=20)[0]
    assert process.returncode == (130 if stop_method == "ctrl-c" else -signal.SIGKILL)
    assert wait_until(lambda: not has_running_process(process.pid), 10)
