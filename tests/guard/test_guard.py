import socket

import msgspec
import numpy as np
import pandas as pd
import pytest
from support import traffic

from trimtab import Guard
from trimtab.guard.local import LocalGuard
from trimtab.protocol.policy import FeatureNaming
from trimtab.scoring.compiled_policy import PolicyError

TYPICAL_FEATURES = {"load": 0.1, "size": 100.0, "idle": 0.0, "zone": "north"}


def create_guard(reference, directory, **settings):
    """Return a guard with the fixed policy that a monitor derives from `reference`."""
    bundle = traffic.MonitorHarness.from_reference(reference, **settings).monitor.get_policy()
    path = directory / "policy.json"
    path.write_bytes(msgspec.json.encode(bundle))
    return Guard.from_file(path)


@pytest.fixture
def guard(tmp_path):
    return create_guard(traffic.make_reference(), tmp_path)


def test_the_most_uncertain_requests_are_rejected_at_the_target_rate(guard):
    frame = traffic.make_regression_log(5_000)
    verdicts = guard.check_many(frame.id, frame[list(TYPICAL_FEATURES)], frame.prediction)
    is_rejected = np.array([not verdict.accepted for verdict in verdicts])
    assert is_rejected.mean() == pytest.approx(0.1, abs=0.04)
    assert frame.load[is_rejected].mean() > 0.85
    is_covered = [verdict.lower <= label <= verdict.upper for verdict, label in zip(verdicts, frame.label, strict=True)]
    assert np.mean(is_covered) == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize(
    "features",
    [
        list(TYPICAL_FEATURES.values()),
        tuple(TYPICAL_FEATURES.values()),
        np.array(list(TYPICAL_FEATURES.values()), object),
        pd.Series(TYPICAL_FEATURES),
        dict(reversed(TYPICAL_FEATURES.items())),
        TYPICAL_FEATURES | {"size": "100", "unknown": 1},
    ],
)
def test_the_verdict_does_not_depend_on_the_container_of_the_features(guard, features):
    assert guard.check(1, features, np.array([100.0])) == guard.check(1, TYPICAL_FEATURES, 100)


@pytest.mark.parametrize(
    ("features", "prediction", "reason"),
    [
        (TYPICAL_FEATURES | {"idle": None}, 100, "trusted"),
        ({"load": 0.1}, 100, "trusted"),
        (TYPICAL_FEATURES | {"size": 1e6}, 100, "uncovered"),
        (TYPICAL_FEATURES | {"zone": "west"}, 100, "uncovered"),
        (TYPICAL_FEATURES, float("nan"), "unscorable"),
        (TYPICAL_FEATURES, "many", "unscorable"),
        (None, 100, "unscorable"),
        ([0.1, 100.0], 100, "unscorable"),
        ({"Load": 0.1}, 100, "uncovered"),
    ],
)
def test_an_unusual_request_gets_a_reason_and_raises_no_error(guard, features, prediction, reason):
    verdict = guard.check("r", features, prediction)
    assert (verdict.reason, verdict.accepted) == (reason, reason == "trusted")


def test_feature_names_may_be_integers(tmp_path):
    guard = create_guard(traffic.make_reference().rename(columns={"load": "0"}), tmp_path)
    assert [guard.check(1, {0: load, "zone": "north"}, 100).accepted for load in (0.1, 0.999)] == [True, False]


def test_the_guard_enforces_max_rejection_without_a_worker(guard):
    uncovered_features = TYPICAL_FEATURES | {"idle": 50}
    is_rejected = [not guard.check(request_id, uncovered_features, 100).accepted for request_id in range(3_000)]
    rejection_rates = pd.Series(is_rejected).rolling(1_000).mean()
    assert 0.29 <= rejection_rates.min() <= rejection_rates.max() <= 0.325


def test_observe_accepts_a_request_that_would_be_rejected(tmp_path):
    verdict = create_guard(traffic.make_reference(), tmp_path, observe=True).check(
        1, TYPICAL_FEATURES | {"idle": 50}, 100
    )
    assert (verdict.accepted, verdict.reason) == (True, "observed")


def test_class_set_members_have_the_type_of_the_prediction(tmp_path):
    reference = traffic.make_reference(traffic.make_classification_log).replace({"c0": 0, "c1": "1", "c2": 2.0})
    guard = create_guard(reference.rename(columns=lambda name: name.replace("p_c", "p_")), tmp_path)
    assert guard.check(1, TYPICAL_FEATURES, np.int64(2), probabilities=np.array([0.0, 0.01, 0.99])).classes == (2,)
    assert guard.check(1, TYPICAL_FEATURES, "2", probabilities={"2.0": 0.5, 1: 0.5, 0: 0.0}).classes == ("2", "1")


def test_the_guard_serves_and_counts_dropped_events_while_kafka_is_down():
    with socket.socket() as reserved_socket:  # Bound but not listening, so connections fail.
        reserved_socket.bind(("127.0.0.1", 0))
        guard = Guard("eta", f"127.0.0.1:{reserved_socket.getsockname()[1]}", queue_size=100)
        assert {guard.check(request_id, TYPICAL_FEATURES, 1.0).reason for request_id in range(250)} == {"no_policy"}
        assert (guard.stats().queued, guard.stats().dropped, guard.stats().policy_age) == (100, 150, None)
        guard.close(timeout=0.1)
    assert guard.stats().dropped == 250


@pytest.mark.parametrize(
    ("original", "replacement"), [(b'"format":1', b'"format":2'), (b'"radii":[', b'"radii":[1,'), (b"}", b"")]
)
def test_a_corrupt_or_newer_policy_is_refused(guard, tmp_path, original, replacement):
    path = tmp_path / "policy.json"
    path.write_bytes(path.read_bytes().replace(original, replacement, 1))
    with pytest.raises(PolicyError):
        Guard.from_file(path)


@pytest.mark.parametrize("short_argument", ["features", "predictions", "uncertainty"])
def test_check_many_names_an_argument_of_the_wrong_length(short_argument):
    guard = LocalGuard("m", FeatureNaming(1))
    arguments = {"features": [TYPICAL_FEATURES] * 3, "predictions": [1.0] * 3, "uncertainty": [0.1] * 3}
    arguments[short_argument].pop()
    with pytest.raises(ValueError, match=f"{short_argument} must have the same length as request_ids, 3, got 2"):
        guard.check_many(range(3), **arguments)
    assert guard.stats().queued == 0


@pytest.mark.parametrize(
    ("feature_count", "context", "expected_queued_count"),
    [(12, None, 1_000), (320, None, 91), pytest.param(12, "x" * 50_000, 20, id="large_context")],
)
def test_large_events_fill_the_queue_sooner(feature_count, context, expected_queued_count):
    guard = LocalGuard("m", FeatureNaming(1), queue_size=1_000)
    for request_id in range(1_100):
        guard.check(request_id, [0.5] * feature_count, 1.5, context=context)
    assert (guard.stats().queued, guard.stats().dropped) == (expected_queued_count, 1_100 - expected_queued_count)
