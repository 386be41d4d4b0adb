"""The limits on guards and queues, and the policy that a new guard starts with."""

import json

import msgspec
import pytest
from support import traffic
from support.servers import EVENT, PARTITION_COUNT, PoolHarness, fit_bundle

from trimtab.connection.client import get_model_partition
from trimtab.guard.telemetry import ROWS_PER_BLOCK, TelemetryQueue
from trimtab.protocol.naming import hash_feature_names
from trimtab.protocol.policy import FeatureNaming
from trimtab.protocol.topics import READY_KEY, build_record_key
from trimtab.server import guard_pool
from trimtab.server.endpoints import ENDPOINTS
from trimtab.server.errors import RequestError
from trimtab.server.queue_budget import QueueBudget


def check_event(harness, model, version=None, **fields):
    """Return the verdict's policy version, or the status of a refusal."""
    try:
        harness.pool.validate_model(model)
        body = json.dumps(EVENT | {"model_version": version} | fields).encode()
        return ENDPOINTS["check"].process_body(harness.pool, model, body).policy_version
    except RequestError as error:
        return error.status


def count_predictions(blocks):
    return sum(len(block.predictions or ()) for block in blocks)


def test_unknown_names_neither_displace_known_models_nor_lose_events(harness):
    harness.publish_record("configured", "naming", FeatureNaming(1))
    assert [check_event(harness, f"unknown-{index}") for index in range(70)] == [0] * 64 + [429] * 6
    assert [check_event(harness, "m", f"v{index}") for index in range(10)] == [0] * 8 + [429] * 2
    assert (check_event(harness, "m"), check_event(harness, "configured", "1")) == (1, 0)
    assert count_predictions(harness.drain_blocks()) == 64 + 8 + 2

    # Guards that have sent their events are replaced.
    assert {check_event(harness, f"other-{index}") for index in range(64)} == {0}
    assert check_event(harness, "m", "new") == 0
    assert (len(harness.pool.list_guards()), harness.pool.count_dropped_events()) == (64 + 8 + 2, 0)


def test_a_full_pool_admits_a_model_with_a_policy_while_kafka_is_down(tmp_path):
    harness = PoolHarness(tmp_path, max_guard_count=2)
    for model in "abc":
        harness.publish_policy(model, fit_bundle())
    assert [check_event(harness, model) for model in ("x", "y", "z", "a", "b", "c", "x")] == [0, 0, 429, 1, 1, 429, 429]
    assert harness.pool.count_dropped_events() == 2
    assert {block.model for block in harness.drain_blocks()} == {"a", "b"}
    assert [check_event(harness, model) for model in "cx"] == [1, 429]
    assert {guard.model for guard in harness.pool.list_guards()} == {"b", "c"}


def test_unconfigured_models_with_policies_do_not_lock_out_a_configured_one(tmp_path, caplog):
    harness = PoolHarness(tmp_path, max_guard_count=1)
    for model in ("x", "configured"):
        harness.publish_policy(model, fit_bundle())
    harness.publish_record("configured", "naming", FeatureNaming(1))
    assert [check_event(harness, model) for model in ("x", "configured")] == [1, 1]
    assert "1 queued events of model x were dropped" in caplog.text
    harness.drain_blocks()
    assert check_event(harness, "x") == 429


def test_partial_blocks_are_paced_unless_the_queues_are_filling(harness, monkeypatch):
    def list_due_models():
        return [channel.telemetry.model for channel in harness.pool.select_due_channels(harness.pool.list_channels())]

    models = [f"m{index}" for index in range(15)]
    for model in models:
        check_event(harness, model)
    harness.pool.acquire_any_guard("m14").channel.telemetry.labels.extend([("r1", 0.0, 1)] * ROWS_PER_BLOCK)
    monkeypatch.setattr(guard_pool, "_MIN_BLOCK_INTERVAL_SECONDS", 3_600)
    assert list_due_models() == ["m14"]
    monkeypatch.setattr(guard_pool, "_MIN_BLOCK_INTERVAL_SECONDS", 0)
    assert list_due_models() == [*models[: guard_pool.MAX_PARTIAL_BLOCK_COUNT], "m14"]
    for _ in range(3):
        check_event(harness, "m0", features={"text": "x" * 3 * 2**20})
    assert list_due_models() == models


def test_labels_and_fallbacks_stay_in_one_queue_while_versions_alternate(harness):
    for version in "abab":
        check_event(harness, "m", version)
        ENDPOINTS["label"].process_body(harness.pool, "m", b'{"id": 1, "label": 1}')
    assert [len(block.labels) for block in harness.drain_blocks() if block.labels] == [4]


def test_nested_arrays_are_not_kept_in_the_queue(harness):
    check_event(harness, "m", features={"load": 1, "rider": {"trips": [[]] * 100}}, attributions={"load": [[]] * 100})
    ((_, _, features, *_, (_, attributions, _)),) = harness.pool.acquire_any_guard("m").channel.telemetry.checks
    assert (features, attributions) == ({"load": 1, "rider.trips": None}, {"load": None})


def test_an_idle_version_is_replaced_by_a_new_one_but_not_within_its_list(tmp_path, monkeypatch):
    harness = PoolHarness(tmp_path, max_guard_count=1)
    harness.publish_policy("m", fit_bundle(), "old")
    check_event(harness, "m", "old")
    harness.drain_blocks()
    monkeypatch.setattr(guard_pool, "_IDLE_SECONDS", -1)
    with pytest.raises(RequestError, match="--max-guards"):
        harness.pool.acquire_guards("m", ["old", "new"])
    assert check_event(harness, "m", "new") == 0


def test_the_model_flag_restricts_the_models_and_the_partitions(tmp_path):
    harness = PoolHarness(tmp_path, models=["m"])
    assert harness.partitions == {get_model_partition("m", PARTITION_COUNT)}
    assert [check_event(harness, model) for model in ("m", "other", "-")] == [0, 404, 404]


def test_a_guard_ignores_a_former_owners_policy_and_follows_later_ones(harness):
    harness.publish_policy("m", fit_bundle(), policy_version=20)
    harness.publish_policy("m", fit_bundle(traffic.make_classification_log), policy_version=10)
    assert check_event(harness, "m") == 20
    harness.publish_policy("m", fit_bundle(), policy_version=21)
    harness.drain_blocks()
    assert check_event(harness, "m") == 21


def test_a_removed_version_has_no_policy(harness):
    harness.publish_record("m", "policy", None)
    assert check_event(harness, "m") == 0


def test_nothing_is_sent_before_the_models_own_partition_has_named_its_excluded_features(tmp_path):
    harness, own_index = PoolHarness(tmp_path, is_ready=False), get_model_partition("m", PARTITION_COUNT)
    other_index = (own_index + 1) % PARTITION_COUNT
    check_event(harness, "m", "before")
    harness.pool.read_records(other_index, [(READY_KEY, b"{}")])
    check_event(harness, "m", "between")
    assert not harness.drain_blocks()

    harness.publish_record("m", "naming", FeatureNaming(1, excluded=hash_feature_names(["zone"])))
    outdated_naming = build_record_key("m", "naming"), msgspec.json.encode(FeatureNaming(1))
    harness.pool.read_records(other_index, [outdated_naming, (None, b""), (b"\xff", None)])
    harness.pool.read_records(own_index, [(READY_KEY, b"{}")])
    check_event(harness, "m", "after")
    assert [list(block.predictions.features) for block in harness.drain_blocks()] == [["load", "size", "idle"]] * 3


def test_a_restarted_pool_uses_the_cached_policy_and_its_naming(tmp_path, harness):
    harness.publish_record("m", "naming", FeatureNaming(1, features=list(EVENT["features"])))
    body = json.dumps(EVENT | {"features": list(EVENT["features"].values())}).encode()
    verdict = ENDPOINTS["check"].process_body(harness.pool, "m", body)
    assert verdict.reason == "trusted"
    assert ENDPOINTS["check"].process_body(PoolHarness(tmp_path, is_ready=False).pool, "m", body) == verdict


def test_large_events_beyond_the_budget_get_verdicts_and_are_counted_as_dropped(harness):
    large_features = EVENT["features"] | {"text": "x" * 3 * 2**20}
    assert {check_event(harness, "m", features=large_features) for _ in range(12)} == {1}
    check_event(harness, "other", features=large_features)
    blocks = harness.drain_blocks()
    assert [(len(block.predictions), block.dropped) for block in blocks] == [(10, 2), (1, 0)]
    check_event(harness, "m", features=large_features)
    assert count_predictions(harness.drain_blocks()) == 1


def test_many_queues_hold_at_most_twice_the_budget():
    budget = QueueBudget(1_000)
    sizes = [(TelemetryQueue("m", ""), 1_000 // count) for count in range(1, 200)]
    assert 1_000 < sum(size for queue, size in sizes if budget.reserve_bytes(queue, size)) <= 2_000
