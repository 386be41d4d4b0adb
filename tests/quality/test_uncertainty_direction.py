import msgspec
import numpy as np
import pytest
from support.decoding import RECORD_TIMESTAMP
from support.topics import InMemoryTopics
from support.traffic import MonitorHarness, build_predictions, extract_features, make_reference, make_regression_log

from trimtab import Guard
from trimtab.protocol.blocks import Block
from trimtab.quality.uncertainty_direction import describe_reversed_uncertainty
from trimtab.settings import Settings


def add_confidence(frame):
    """Errors grow with `load`, which only the confidence reveals."""
    return frame.assign(uncertainty=1 - frame.load).drop(columns="load")


@pytest.mark.parametrize(
    ("is_confidence", "is_inverted", "expected_text"),
    [
        (True, False, "Set invert_uncertainty = true."),
        (False, True, "Remove invert_uncertainty."),
        (True, True, None),
        (False, False, None),
    ],
)
def test_status_and_check_name_the_setting_only_if_it_is_wrong(is_confidence, is_inverted, expected_text):
    frame = make_regression_log(400)
    frame["uncertainty"] = 1 - frame.load if is_confidence else frame.load
    harness = MonitorHarness.from_reference(invert_uncertainty=is_inverted, estimator="reported")
    harness.run_traffic(frame, label_delay_seconds=0)
    topics = InMemoryTopics(
        p=frame[["id", "prediction", "uncertainty"]].assign(timestamp=RECORD_TIMESTAMP).to_dict("records"),
        l=frame[["id", "label"]].assign(timestamp=RECORD_TIMESTAMP).to_dict("records"),
    )
    table = {"predictions": {"topic": "p"}, "labels": {"topic": "l"}, "invert_uncertainty": is_inverted}
    for text in (" ".join(harness.monitor.get_status().notes), str(topics.run_check(table))):
        assert expected_text in text if expected_text else "invert_uncertainty" not in text


def test_check_finds_the_confidence_of_a_classifier():
    confidences = np.random.default_rng(0).random((2, 300))
    predictions = [
        {"id": i, "prediction": "Yes", "uncertainty": value} for i, value in enumerate(confidences[0].tolist())
    ]
    labels = [{"id": i, "label": "yes" if is_right else "no"} for i, is_right in enumerate(np.greater(*confidences))]
    result = InMemoryTopics(p=predictions, l=labels).run_check(
        {"predictions": {"topic": "p"}, "labels": {"topic": "l"}}
    )
    assert "Set invert_uncertainty = true." in str(result)


def test_uninformative_or_constant_uncertainty_gives_no_message():
    rng = np.random.default_rng(0)
    for row_count in (0, 1, 2, *rng.integers(10, 3_000, 200)):
        for uncertainties in (rng.random(row_count), np.ones(row_count)):
            assert not describe_reversed_uncertainty(Settings(), uncertainties, rng.standard_t(2, row_count))


@pytest.mark.parametrize("has_labels", [True, False])
def test_inverted_uncertainty_rejects_the_least_confident_in_a_guard_and_in_the_monitor(has_labels, tmp_path):
    reference, frame = add_confidence(make_reference(row_count=1_500)), add_confidence(make_regression_log(300))
    reference = reference if has_labels else reference.drop(columns="label")
    harness = MonitorHarness.from_reference(reference, invert_uncertainty=True, estimator="reported", max_risk=1)
    bundle, thresholds = harness.monitor.get_policy(), harness.monitor.get_thresholds("")
    assert bundle.policy.measure == ("error" if has_labels else "own")
    assert bundle.policy.hide_rules().measure != "own"  # A guard of an earlier release would not invert it.
    assert (thresholds.invert_uncertainty, thresholds.threshold) == (True, pytest.approx(0.9, abs=0.05))
    (tmp_path / "policy.json").write_bytes(msgspec.json.encode(bundle))
    guard = Guard.from_file(tmp_path / "policy.json")
    verdicts = [
        guard.check(row["id"], extract_features(row), row["prediction"], uncertainty=row["uncertainty"])
        for row in frame.to_dict("records")
    ]
    scores = np.array([verdict.uncertainty for verdict in verdicts])
    assert frame.uncertainty.corr(frame.assign(score=scores).score, method="spearman") < -0.95
    assert frame.uncertainty[[not verdict.accepted for verdict in verdicts]].median() < 0.1
    output = harness.monitor.process_block(Block(1, "m", build_predictions(frame[:40])), single_update_seconds=60)
    assert harness.build_verdict_frame(output).score.tolist() == pytest.approx(scores[:40])
