"""What every detector in the registry must satisfy. `run_scenario` must trigger a new detector too."""

from collections import defaultdict
from dataclasses import dataclass

import msgspec
import numpy as np
import pytest
from support.traffic import MonitorHarness, make_reference, make_regression_log

from trimtab.alerts.runbook import get_entry
from trimtab.alerts.tracker import HYSTERESIS_BY_KIND
from trimtab.columnar.table import decode_msgpack, encode_msgpack
from trimtab.detection.findings import Finding
from trimtab.monitor.detectors import ModelDetectors, VersionDetectors

DETECTOR_TYPES = [type(detector) for detector in (*ModelDetectors(), *VersionDetectors())]
CYCLE_ROW_COUNT = 9_000


@dataclass
class Evaluation:
    """One call of `evaluate_observation`, repeated on a copy that was restored from the detector's encoding."""

    cycle_index: int
    findings: dict
    restored_findings: dict
    state: bytes
    restored_state: bytes


def run_scenario(harness, first_index):
    """Normal traffic, followed by each kind of fault, including NaN in every column."""
    frame = make_regression_log(CYCLE_ROW_COUNT, first_index=first_index, rate=5)
    harness.run_traffic(frame[:1_000])
    hard = frame[1_000:2_000].assign(load=lambda rows: 0.95 + rows.load / 20)
    harness.run_traffic(hard, label_delay_seconds=None)
    harness.run_traffic(frame[2_000:2_800].assign(load=np.nan, size=np.nan, idle=np.nan, zone=None), None)
    harness.run_traffic(frame[2_800:3_400].assign(prediction=np.nan, label=np.nan), label_delay_seconds=None)
    harness.run_traffic(frame[3_400:3_800].assign(label=np.nan))
    # The errors keep growing, so that recalibration cannot restore the coverage.
    changed = frame[3_800:6_400].assign(prediction=lambda rows: 100 + 5 * rows.idle)
    harness.run_traffic(changed.assign(label=changed.prediction + 20 * 1.01 ** np.arange(len(changed))), 100)
    harness.run_traffic(frame[6_400:])
    harness.record_output(harness.monitor.process_tick(3_600))


@pytest.fixture(scope="module")
def evaluations():
    """Each detector type's evaluations over three cycles of the scenario."""
    by_type, cycle_index = defaultdict(list), 0

    def wrap_method(evaluate):
        def record_evaluation(detector, observation):
            restored = decode_msgpack(encode_msgpack(detector), type(detector))
            findings, restored_findings = evaluate(detector, observation), evaluate(restored, observation)
            evaluation = Evaluation(
                cycle_index=cycle_index,
                findings=findings,
                restored_findings=restored_findings,
                state=encode_msgpack(detector),
                restored_state=encode_msgpack(restored),
            )
            by_type[type(detector)].append(evaluation)
            return findings

        return record_evaluation

    with pytest.MonkeyPatch.context() as patch:
        for detector_type in DETECTOR_TYPES:
            patch.setattr(detector_type, "evaluate_observation", wrap_method(detector_type.evaluate_observation))
        harness = MonitorHarness.from_reference(make_reference(), segments="zone")
        for cycle_index in range(3):
            run_scenario(harness, cycle_index * CYCLE_ROW_COUNT)
    return by_type


@pytest.fixture(params=DETECTOR_TYPES, ids=lambda detector_type: detector_type.__name__)
def detector_type(request):
    return request.param


def list_findings(evaluations):
    results = [result for evaluation in evaluations for result in evaluation.findings.values()]
    return [result for result in results if isinstance(result, Finding)]


def test_detector_reports_both_normal_and_abnormal_windows(evaluations, detector_type):
    has_finding = {bool(list_findings([evaluation])) for evaluation in evaluations[detector_type]}
    assert has_finding == {False, True}


def test_restored_detector_continues_identically(evaluations, detector_type):
    for evaluation in evaluations[detector_type]:
        assert evaluation.restored_findings == evaluation.findings
        assert evaluation.restored_state == evaluation.state


def test_state_stops_growing(evaluations, detector_type):
    second_size, third_size = (
        max(len(evaluation.state) for evaluation in evaluations[detector_type] if evaluation.cycle_index == index)
        for index in (1, 2)
    )
    assert third_size <= 1.15 * second_size


def test_findings_hold_no_nan(evaluations, detector_type):
    for finding in list_findings(evaluations[detector_type]):
        assert msgspec.json.decode(msgspec.json.encode(finding), type=Finding) == finding
        assert "nan" not in finding.summary.replace("%", " ").split()
        assert all(0 <= cause.effect <= 1 for cause in finding.causes)


def test_each_alert_kind_is_declared_and_documented(evaluations, detector_type):
    assert {kind for evaluation in evaluations[detector_type] for kind in evaluation.findings} == set(
        detector_type.alert_kinds
    )
    for kind in detector_type.alert_kinds:
        assert kind in HYSTERESIS_BY_KIND
        assert get_entry(kind).title != kind  # The title of the generic entry.
