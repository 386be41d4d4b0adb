"""`report` and `compare` on what a worker and its guards have written."""

import json

import numpy as np
import pytest
from support import traffic
from support.deployment import build_events, wait_until
from support.report_page import ReportPage

from trimtab.history.model_state import read_model_state
from trimtab.protocol.topics import Topics


@pytest.mark.real_kafka
def test_report_and_compare_work_for_guards_and_for_topics(deployment, run_cli):
    settings = deployment.write_reference(traffic.make_reference()) + 'estimator = "euclidean"'
    deployment.write_config(guarded=settings, logged=settings)
    deployment.start_worker()
    frame = traffic.make_regression_log(1_200, rate=200)
    frame["model_version"] = np.where(frame.index % 2, "v2", "v1")
    frame["prediction"] += 20 * (frame.model_version == "v2")
    deployment.send_events("logged", build_events(frame, label_delay_seconds=0.1))
    guards = {name: deployment.create_guard("guarded", version=name) for name in ("v1", "v2")}
    for row in frame.to_dict("records"):
        guard = guards[row["model_version"]]
        guard.check(row["id"], traffic.extract_features(row), row["prediction"])
        guard.label(row["id"], row["label"])

    for model in ("guarded", "logged"):
        deployment.wait_for_status(model, lambda status: status["labels_joined"] == 1_200)
        arguments = deployment.cluster, Topics.from_prefix(deployment.prefix), model
        wait_until(lambda arguments=arguments: (state := read_model_state(*arguments)) and state.get_context())
        summary = json.loads(run_cli("report", model, "--since=earliest", f"--out={model}", "--json"))
        assert (summary["prediction_count"], summary["label_count"]) == (1_200, 1_200)
        assert summary["metrics"]["mae"] == pytest.approx((frame.label - frame.prediction).abs().mean())
        assert "1,200 predictions" in ReportPage(deployment.directory / model / "report.html").get_text("header")
        assert run_cli("compare", model, "v2", "v1").startswith(f"{model}: v1 is better than v2.")
