"""`max_class_rejection`: in the tuner, in a guard, and in the thresholds record."""

import json
from functools import cache
from pathlib import Path

import jsonschema
import msgspec
import numpy as np
import pytest
from support import traffic
from support.rare_classes import make_rare_class_log, remove_class_fields
from support.traffic import MonitorHarness, compute_coverage, compute_rejection_rate, make_reference

from trimtab.calibration.class_limits import ClassTraffic
from trimtab.calibration.policy_reason import describe_tuning
from trimtab.calibration.tuner import MAX_CLASS_LIMIT_COUNT, RiskModel, tune_threshold
from trimtab.explain.explanation import rescore_request
from trimtab.protocol.policy import PolicyBundle, Rule
from trimtab.protocol.verdict import IS_REJECTED
from trimtab.scoring.block_evaluator import build_requests, compute_verdicts
from trimtab.scoring.rejection import RejectionCounters
from trimtab.settings import Settings

THRESHOLDS_SCHEMA = json.loads((Path(__file__).parents[2] / "docs" / "thresholds.schema.json").read_text())


def tune_classes(settings, class_indices, scores, risk_model=None, is_uncovered=None, **options):
    is_uncovered = np.zeros(len(scores), bool) if is_uncovered is None else is_uncovered
    class_traffic = ClassTraffic(class_indices, scores, is_uncovered)
    return tune_threshold(settings, scores, is_uncovered, len(scores), risk_model, None, class_traffic, **options)


def compute_rejection_probabilities(tuning, class_indices, scores):
    """Apply the common threshold and each class's limit, whose ties are broken independently."""

    def apply_threshold(score, threshold, tie_share):
        return tie_share if score == threshold else float(score > threshold)

    limits = tuning.class_limits
    return np.array(
        [
            apply_threshold(score, limits.threshold, limits.tie_share)
            * apply_threshold(score, *limits.by_class_index.get(class_index, (-np.inf, 1.0)))
            for class_index, score in zip(class_indices, scores, strict=True)
        ]
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("decimals", [0, 1, 12], ids=["many ties", "some ties", "no ties"])
@pytest.mark.parametrize(("target", "limit"), [(0.1, 0.5), (0.1, 0.2), (0.6, 0.6)])
def test_thresholds_meet_the_target_and_the_limit_of_each_class(seed, decimals, target, limit):
    rng = np.random.default_rng(seed)
    class_indices = rng.choice(4, 4_000, p=[0.8, 0.12, 0.05, 0.03])
    scores = (rng.random(4_000) + rng.permutation([0, 0.5, 2, 3])[class_indices]).round(decimals)
    tuning = tune_classes(Settings(target_rejection=target, max_class_rejection=limit), class_indices, scores)
    probabilities = compute_rejection_probabilities(tuning, class_indices, scores)
    assert probabilities.mean() == pytest.approx(target, abs=0.003)
    assert (np.bincount(class_indices, probabilities) / np.bincount(class_indices)).max() <= limit + 0.01


def test_balanced_classes_get_no_limits():
    rng = np.random.default_rng(0)
    assert tune_classes(Settings(), rng.integers(2, size=1_000), rng.random(1_000)).class_limits is None


def test_uncovered_requests_count_toward_the_limit_of_their_class():
    class_indices = (np.arange(4_000) % 20 == 0).astype(int)
    scores, is_uncovered = np.random.default_rng(0).random(4_000) + class_indices, np.arange(4_000) % 80 == 0
    tuning = tune_classes(Settings(), class_indices, scores, is_uncovered=is_uncovered)
    probabilities = np.maximum(compute_rejection_probabilities(tuning, class_indices, scores), is_uncovered)
    assert probabilities[class_indices == 1].mean() == pytest.approx(0.475, abs=0.01)
    assert probabilities.mean() == pytest.approx(0.1, abs=0.003)


def tune_bad_dominant_class(**settings):
    """Class 0 has 80% of the requests and 70% of them are bad. Class 1 has no bad ones."""
    rng = np.random.default_rng(0)
    class_indices = (rng.random(4_000) < 0.2).astype(int)
    scores, is_bad = rng.random(4_000) + 2 * (class_indices == 0), (class_indices == 0) & (rng.random(4_000) < 0.7)
    risk_model = RiskModel(0.1, scores, is_bad, np.ones(4_000))
    return tune_classes(Settings(max_rejection=1, **settings), class_indices, scores, risk_model), class_indices, scores


def test_default_max_risk_neither_overrides_the_limit_nor_rejects_a_good_class():
    tuning, class_indices, scores = tune_bad_dominant_class()
    probabilities = compute_rejection_probabilities(tuning, class_indices, scores)
    assert probabilities[class_indices == 0].mean() == pytest.approx(0.475, abs=0.005)
    assert not probabilities[class_indices == 1].any()
    reason = describe_tuning(get_shared_harness().monitor.state.get_context(), "", tuning)
    assert reason.startswith("Rejecting 38%, because max_class_rejection permits 50% of each class.")


def test_configured_max_risk_overrides_the_limit():
    tuning, class_indices, scores = tune_bad_dominant_class(max_risk=0.1)
    assert tuning.class_limits is None
    assert (scores > tuning.threshold)[class_indices == 0].mean() > 0.9


def test_configured_max_risk_lowers_a_limit_while_the_target_sets_the_threshold():
    rng = np.random.default_rng(0)
    class_indices = (rng.random(4_000) < 0.08).astype(int)
    scores = rng.random(4_000) + 2 * class_indices
    risk_model = RiskModel(0.02, scores, class_indices == 1, np.ones(4_000))
    tuning = tune_classes(Settings(max_risk=0.02), class_indices, scores, risk_model)
    is_accepted = compute_rejection_probabilities(tuning, class_indices, scores) == 0
    assert tuning.constraint == "target"
    assert 0.01 < class_indices[is_accepted].mean() < 0.025


def test_rules_with_a_thousand_classes_in_each_segment_fit_in_one_message():
    rng, rule_count = np.random.default_rng(0), 17
    class_indices, scores = rng.integers(1_000, size=4_000), rng.random(4_000)
    tuning = tune_classes(Settings(), class_indices, scores, max_limit_count=MAX_CLASS_LIMIT_COUNT // rule_count)
    rule = Rule(1.0, class_floors=rng.random(1_000).round(8).tolist(), class_limits=tuning.class_limits)
    assert rule_count * len(msgspec.json.encode(rule)) < 500_000


def create_harness(**settings):
    return MonitorHarness.from_reference(make_reference(make_rare_class_log), **settings)


get_shared_harness = cache(create_harness)  # For tests that send no traffic.


def apply_policy(bundle, frame):
    """Return `frame` with the verdicts of a guard that holds only `bundle`."""
    requests = build_requests(traffic.build_predictions(frame), bundle.policy.classes)
    estimates = bundle.estimator.estimate_errors(requests.build_vectors(bundle.estimator))
    verdicts = compute_verdicts(bundle, requests, estimates, RejectionCounters(), first_sequence_number=1)
    class_sets = [set(np.array(bundle.policy.classes)[is_member]) for is_member in verdicts.class_set]
    return frame.assign(accepted=~IS_REJECTED[verdicts.reason], classes=class_sets)


def compute_fraud_rejection_rate(served):
    return compute_rejection_rate(served[served.prediction == "fraud"])


@pytest.mark.parametrize(
    "settings", [{}, {"segments": "zone"}, {"adapt": False}, {"max_class_rejection": 0.2}], ids=str
)
def test_rare_class_stays_within_its_limit_at_the_target_rate(settings):
    served = create_harness(**settings).run_traffic(make_rare_class_log(5_000))
    assert compute_rejection_rate(served) == pytest.approx(0.1, abs=0.015)
    limit = settings.get("max_class_rejection", 0.5)
    assert limit - 0.12 < compute_fraud_rejection_rate(served) < limit + 0.05


def test_limit_of_one_lets_a_whole_class_be_rejected():
    bundle = get_shared_harness(max_class_rejection=1).monitor.get_policy()
    assert compute_fraud_rejection_rate(apply_policy(bundle, make_rare_class_log(3_000))) > 0.9


def test_degraded_class_has_no_limit():
    harness = create_harness()
    (version,), context = harness.monitor.state.versions.values(), harness.monitor.state.get_context()
    version.calibrator.degraded_classes = ["fraud"]
    version.calibrator.update_draft(context, now=0.0)
    assert compute_fraud_rejection_rate(apply_policy(version.calibrator.draft, make_rare_class_log(3_000))) > 0.9


@pytest.mark.parametrize("stale_threshold", [0.0, 1e9])
def test_guard_holds_the_class_rate_with_a_stale_limit(stale_threshold):
    bundle = msgspec.json.decode(msgspec.json.encode(get_shared_harness().monitor.get_policy()), type=PolicyBundle)
    bundle.policy.rule.class_limits.by_class_index[bundle.policy.classes.index("fraud")] = (stale_threshold, 0.0)
    served = apply_policy(bundle, make_rare_class_log(20_000))
    assert compute_fraud_rejection_rate(served) == pytest.approx(0.475, abs=0.02)
    assert compute_rejection_rate(served) == pytest.approx(0.1, abs=0.005)


def test_pinned_policy_keeps_the_limit():
    bundle = get_shared_harness().monitor.get_policy().disable_rate_control()
    assert not bundle.policy.resolve_rules()[0].threshold_levels
    assert compute_fraud_rejection_rate(apply_policy(bundle, make_rare_class_log(10_000))) < 0.5


def test_policy_holds_the_overall_rate_and_coverage_without_the_class_fields():
    harness = create_harness()
    harness.run_traffic(make_rare_class_log(3_000))
    served = apply_policy(remove_class_fields(harness.monitor.get_policy()), make_rare_class_log(10_000, seed=1))
    assert compute_rejection_rate(served) == pytest.approx(0.1, abs=0.005)
    assert compute_coverage(served) == pytest.approx(0.9, abs=0.035)


def test_thresholds_record_limits_and_covers_each_class():
    record = json.loads(msgspec.json.encode(get_shared_harness().monitor.get_thresholds("")))
    jsonschema.validate(record, THRESHOLDS_SCHEMA)
    frame = make_rare_class_log(20_000)
    scores = np.where(frame.prediction == "fraud", frame.p_ok, frame.p_fraud)
    class_thresholds = frame.prediction.map({name: entry["threshold"] for name, entry in record["classes"].items()})
    served = frame.assign(accepted=scores <= class_thresholds)
    assert record["score"] == "one_minus_probability"
    assert (scores > record["threshold"]).mean() == pytest.approx(0.1, abs=0.025)
    assert compute_rejection_rate(served) == pytest.approx(0.1, abs=0.025)
    assert compute_fraud_rejection_rate(served) == pytest.approx(0.475, abs=0.1)
    is_in_set = frame.p_fraud >= record["classes"]["fraud"]["min_class_probability"]
    assert is_in_set[frame.label == "fraud"].mean() == pytest.approx(0.9, abs=0.06)


def test_explanation_has_the_threshold_of_the_predicted_class():
    bundle, frame = get_shared_harness().monitor.get_policy(), make_rare_class_log(200)
    limits = bundle.policy.rule.class_limits
    fraud, ok = (
        rescore_request(bundle, traffic.build_predictions(frame[frame.prediction == name][:1]))
        for name in ("fraud", "ok")
    )
    fraud_threshold, _ = limits.by_class_index[bundle.policy.classes.index("fraud")]
    assert (fraud.threshold, fraud.is_class_limited) == (fraud_threshold, True)
    assert (ok.threshold, ok.is_class_limited) == (limits.threshold, False)


def test_labels_that_show_a_degraded_class_remove_its_limit():
    harness = create_harness()
    assert compute_fraud_rejection_rate(harness.run_traffic(make_rare_class_log(2_000))) < 0.55
    frame = make_rare_class_log(9_000, first_index=2_000)
    served = harness.run_traffic(frame.assign(label=frame.label.where(frame.prediction == "ok", "ok")))
    assert compute_fraud_rejection_rate(served[-2_000:]) > 0.9
