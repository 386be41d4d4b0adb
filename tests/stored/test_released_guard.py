"""Services upgrade on their own schedule, so a released guard must work with the current worker."""

from typing import get_args

import pytest
from stored.fixtures import RestoredWorker, assert_same_verdicts, subscribe_guard
from support import traffic
from support.hourly_traffic import make_nightly_log
from support.rare_classes import make_rare_class_log, remove_class_fields
from support.release import Release, extract_release

from trimtab.config import parse_config
from trimtab.protocol.blocks import Block
from trimtab.settings import EstimatorName

GENERATORS = {"regression": traffic.make_regression_log, "classification": traffic.make_classification_log}
CASES = [
    *[(task, {"estimator": estimator}) for task in GENERATORS for estimator in get_args(EstimatorName)],
    *[(task, {"segments": "zone", "audit": 0.1, "exclude_features": ["idle"]}) for task in GENERATORS],
    ("regression", {"max_width": 12.0}),
    ("regression", {"max_relative_width": 0.12}),
    ("regression", {"distance_percentile": 95}),
    ("regression", {"quantiles": [0.1, 0.5, 0.99]}),
    ("classification", {"observe": True}),
    ("rare_class", {}),
]


@pytest.fixture(scope="module")
def release(tmp_path_factory) -> Release:
    return extract_release(tmp_path_factory.mktemp("release"))


def generate_rows(task, row_count, first=0):
    frame = (GENERATORS | {"rare_class": make_rare_class_log})[task](row_count, first_index=first)
    return frame.assign(uncertainty=1 + 5 * frame.load**2) if task == "regression" else frame


def build_request(row):
    probabilities = {name[2:]: value for name, value in row.items() if name.startswith("p_")}
    return {
        "request_id": row["id"],
        "features": traffic.extract_features(row),
        "prediction": row["prediction"],
        "probabilities": probabilities or None,
        "uncertainty": row.get("uncertainty"),
    }


def train_worker(task, settings) -> RestoredWorker:
    worker = RestoredWorker(parse_config({"models": {"m": settings}, "kafka": {"partitions": 1}}, None), {})
    for first in range(0, 1_200, 300):
        rows = generate_rows(task, 300, first)
        worker.feed_block(Block(1, "m", traffic.build_predictions(rows), traffic.build_labels(rows, delay=0.01)))
    return worker


@pytest.mark.parametrize(
    ("task", "settings"),
    CASES,
    ids=lambda value: value if isinstance(value, str) else ",".join(f"{k}={v}" for k, v in value.items()),
)
def test_released_guard_gives_the_current_verdicts_and_its_blocks_are_counted(release: Release, task, settings):
    worker, rows = train_worker(task, settings), generate_rows(task, 300, first=1_200).to_dict("records")
    rows[0]["size"], rows[1]["zone"], rows[2]["load"] = 1e4, "unseen", None
    records, before = worker.get_published("policies"), worker.get_status("m")
    current_guard, verdicts = subscribe_guard("m", "", records), []
    current_guard.set_policy(remove_class_fields(current_guard._policy.bundle))
    with release.start_guard("m") as released_guard:
        for record in records:  # One at a time, so that the guard compiles every policy and not only the last.
            released_guard.call("read_records", [record])
        stats = released_guard.call("stats")
        assert (stats["policy_version"], stats["refused_policies"]) == (before["policy_version"], 0)
        assert [alert["id"] for alert in released_guard.call("alerts")] == [alert["id"] for alert in before["alerts"]]
        for row in rows:
            released_guard.call("set_time", row["timestamp"])
            verdicts.append(verdict := released_guard.call("check", **build_request(row)))
            assert_same_verdicts(current_guard, [{"request": build_request(row), "verdict": verdict}])
            released_guard.call("fallback", row["id"], answer=row["label"], cost=0.5)
            released_guard.call("label", row["id"], row["label"])
        released_guard.call("failure", "failed", traffic.extract_features(rows[-1]), TimeoutError())
        released_guard.call("note", "failed", {"attempt": 2})
        for value in released_guard.call("drain_blocks"):
            worker.feed_record(value)
    assert len({verdict["reason"] for verdict in verdicts}) > 1

    after = worker.get_status("m")
    expected_increments = {
        "predictions": len(rows) + 1,
        "labels_joined": len(rows),
        "model_failures": 1,
        "rejections": sum(not verdict["accepted"] for verdict in verdicts) + 1,
    }
    assert {name: after[name] - before[name] for name in expected_increments} == expected_increments
    assert after["versions"][""]["guard_policy_version"] == before["policy_version"]
    assert not worker.get_published("dead-letters")


def test_released_guard_gets_the_weekly_profile_for_the_hour_of_its_policy(release: Release):
    settings = {"max_risk": 1, "max_rejection": 1}  # The released guard's token bucket is larger.
    worker = RestoredWorker(parse_config({"models": {"m": settings}, "kafka": {"partitions": 1}}, None), {})
    frame = make_nightly_log(1_230)  # It ends at night.
    worker.feed_block(Block(1, "m", traffic.build_predictions(frame), traffic.build_labels(frame, delay=0.01)))
    records = worker.get_published("policies")
    current_guard = subscribe_guard("m", "", records)
    bundle = current_guard._policy.bundle
    assert abs(bundle.estimator.weekly_profile.get_adjustment(bundle.policy.time).error_factor - 1) > 0.2
    current_guard._clock, accepted_values = lambda: bundle.policy.time, set()
    with release.start_guard("m") as released_guard:
        released_guard.call("read_records", records)
        for row in make_nightly_log(100, first_index=1_230).to_dict("records"):
            expected, actual = (
                current_guard.check(**build_request(row)),
                released_guard.call("check", **build_request(row)),
            )
            assert (actual["reason"], actual["policy_version"]) == (expected.reason, expected.policy_version)
            assert (actual["lower"], actual["upper"]) == pytest.approx((expected.lower, expected.upper))
            accepted_values.add(expected.accepted)
    assert accepted_values == {True, False}
