"""Pinned policies and readers of the thresholds topic reject `target_rejection` of steady traffic."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import jsonschema
import msgspec
import numpy as np
import pytest
from support.traffic import (
    MonitorHarness,
    compute_rejection_rate,
    make_classification_log,
    make_reference,
    make_regression_log,
)

from trimtab.outputs.text import format_status
from trimtab.protocol.blocks import Block, Command

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def make_whole_score_log(row_count, **options):
    """The scores are 0 to 5. 1% are 5, and 20% are 4."""
    frame = make_regression_log(row_count, **options)
    return frame.assign(uncertainty=np.floor(frame.load * 5.05))


def make_rounded_probability_log(row_count, **options):
    frame = make_classification_log(row_count, classes=2, **options)
    return frame.assign(p_c0=frame.p_c0.round(1), p_c1=frame.p_c1.round(1))


def run_documented_reader(record, frame):
    """Return the share of `frame` that the JavaScript in docs/guard.md rejects."""
    if not shutil.which("node"):
        pytest.skip("needs Node.js")
    (source,) = re.findall(r"```js\n(.*?)```", (DOCS_DIRECTORY / "guard.md").read_text(), re.DOTALL)
    probabilities = frame.filter(like="p_").rename(columns=lambda name: name[2:]).to_dict("records") or [None] * len(
        frame
    )
    requests = list(zip(frame.prediction, frame.get("uncertainty", [None] * len(frame)), probabilities, strict=True))
    script = f"""
        let drawCount = 0;
        Math.random = () => (++drawCount * 0.6180339887) % 1;
        {source}
        onRecord("eta", {json.dumps(json.dumps(record))});
        onRecord("eta", null);
        console.log({json.dumps(requests)}.filter((request) => shouldFallBack(...request)).length);
    """
    return int(subprocess.run(["node", "-"], input=script, text=True, capture_output=True, check=True).stdout) / len(
        frame
    )


def get_thresholds_record(harness):
    record = json.loads(msgspec.json.encode(harness.monitor.get_thresholds("")))
    jsonschema.validate(record, json.loads((DOCS_DIRECTORY / "thresholds.schema.json").read_text()))
    return record


@pytest.mark.parametrize("seed", range(3))
def test_a_pinned_policy_holds_the_target(seed):
    harness = MonitorHarness.from_reference(make_reference(row_count=1_000, seed=seed))
    harness.monitor.process_block(Block(1, "m", command=Command("pin", "1")))
    pinned_rule = harness.monitor.get_policy().policy.rule
    served = harness.run_traffic(make_regression_log(5_000, seed), label_delay_seconds=None)
    assert harness.monitor.get_policy().policy.rule == pinned_rule
    assert compute_rejection_rate(served) == pytest.approx(0.1, abs=0.005)


@pytest.mark.parametrize(
    ("make_log", "expected_score"),
    [(make_whole_score_log, "uncertainty"), (make_rounded_probability_log, "one_minus_probability")],
)
def test_the_documented_reader_holds_the_target_with_tied_scores(make_log, expected_score):
    harness, frame = MonitorHarness.from_reference(make_reference(make_log), max_risk=1), make_log(10_000)
    record = get_thresholds_record(harness)
    assert record["score"] == expected_score
    assert run_documented_reader(record, frame) == pytest.approx(0.1, abs=0.02)
    harness.monitor.process_block(Block(1, "m", command=Command("pin", "1")))
    assert run_documented_reader(get_thresholds_record(harness), frame) == pytest.approx(0.1, abs=0.012)


def test_the_documented_reader_ignores_a_threshold_for_another_score():
    harness = MonitorHarness.from_reference(make_reference(row_count=500))
    record = get_thresholds_record(harness)
    assert record["score"] == "trimtab"
    assert run_documented_reader(record, make_regression_log(10).assign(uncertainty=1e9)) == 0
    assert "trimtab.thresholds" not in format_status(harness.monitor.get_status())


def test_the_status_shows_the_threshold_of_the_topic_with_its_score():
    harness = MonitorHarness.from_reference(
        make_reference(row_count=500).assign(uncertainty=lambda rows: 900 * rows.load)
    )
    record, version = get_thresholds_record(harness), harness.get_version_status()
    assert (version.service_score, version.service_threshold) == ("uncertainty", record["threshold"])
    assert version.threshold < 10 < version.service_threshold
    expected_text = f"trimtab.thresholds has {record['threshold']:.4g}, for its own uncertainty"
    assert expected_text in format_status(harness.monitor.get_status())
