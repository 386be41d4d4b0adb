"""After a rollback, or in a rolling upgrade, a worker reads what a later release has written."""

import json
from pathlib import Path

import msgspec
import numpy as np
import pytest
from stored.fixtures import RestoredWorker, StoredDeployment, decode_checkpoint, encode_checkpoint, subscribe_guard
from support import traffic

from trimtab.agents.migrations import CHECKPOINT_FORMAT
from trimtab.columnar.table import encode_msgpack
from trimtab.errors import TrimtabError
from trimtab.outputs.notifiers.alertmanager import build_alertmanager_payload
from trimtab.outputs.notifiers.slack import build_slack_payload
from trimtab.protocol.blocks import Block
from trimtab.status import Incident

UNKNOWN_REASON_CODE = 200
UNKNOWN_KIND = "future_kind"


@pytest.fixture(scope="module")
def stored() -> StoredDeployment:
    """The tests edit format 1 as plain data, so they do not depend on the current field names."""
    return StoredDeployment(Path(__file__).parent / "format-1")


def restore_edited(stored: StoredDeployment, edit_state) -> RestoredWorker:
    manifest, models = decode_checkpoint(stored.checkpoint)
    edit_state(models["eta"]["state"])
    return RestoredWorker(stored.config, encode_checkpoint(manifest, models))


def find_objects(value, key):
    """Every nested dict that has `key`."""
    if isinstance(value, dict):
        if key in value:
            yield value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from find_objects(item, key)


def encode_array(array):
    return [array.dtype.str, array.shape, array.tobytes()]


def generate_rows(row_count):
    return traffic.make_regression_log(row_count, first_index=1_800).assign(model_version="v2")


def test_unknown_reason_code_in_a_block_is_replaced_by_the_shadow_verdict(stored: StoredDeployment):
    row_count, before = 200, stored.expected["status"]["eta"]
    block = Block(1, "eta", traffic.build_predictions(generate_rows(row_count)))
    plain, missing = msgspec.msgpack.decode(encode_msgpack(block)), encode_array(np.full(row_count, np.nan))
    plain["predictions"]["served"] = {
        "reason": encode_array(np.full(row_count, UNKNOWN_REASON_CODE, np.uint8)),
        "lower": missing,
        "upper": missing,
        "classes": {"numbers": missing},
        "policy_version": encode_array(np.full(row_count, before["policy_version"])),
    }
    worker, shadow_worker = (RestoredWorker(stored.config, stored.checkpoint) for _ in range(2))
    worker.feed_record(msgspec.msgpack.encode(plain))
    shadow_worker.feed_block(block)
    status, shadow_status = worker.get_status("eta"), shadow_worker.get_status("eta")
    assert status["predictions"] == before["predictions"] + row_count
    assert status["rejections"] == shadow_status["rejections"] > before["rejections"]
    assert status["versions"]["v2"]["verdicts"] == shadow_status["versions"]["v2"]["verdicts"]
    assert not worker.get_published("dead-letters")


def test_unknown_command_action_is_reported_as_unsupported(stored: StoredDeployment):
    worker = RestoredWorker(stored.config, stored.checkpoint)
    command = {"action": "future_action", "id": "command-1", "future_argument": 1}
    worker.feed_record(msgspec.msgpack.encode({"format": 1, "model": "eta", "command": command}))
    status = worker.get_status("eta")
    assert "support" in status["commands"]["command-1"]
    assert "future_action" in status["commands"]["command-1"]
    assert {name: version["limit"] == "pinned" for name, version in status["versions"].items()} == {
        "v1": True,
        "v2": False,
    }


@pytest.mark.parametrize(
    "settings", [{"future_setting": 1}, {"estimator": "future_estimator"}, {"harm_lasts": "2 fortnights"}], ids=str
)
def test_unknown_setting_in_a_checkpoint_is_ignored(stored: StoredDeployment, settings):
    worker = restore_edited(stored, lambda state: state["settings"].update(settings))
    status, expected = worker.get_status("eta"), stored.expected["status"]["eta"]
    for name in ("predictions", "waiting_predictions", "waiting_labels", "target_rejection", "tolerance", "notes"):
        assert status[name] == expected[name]
    assert status["incident"]["id"] == expected["incident"]["id"]
    assert status["versions"]["v2"]["calibration_rows"] == expected["versions"]["v2"]["calibration_rows"]


@pytest.mark.parametrize("is_only_alert", [False, True])
def test_open_alert_of_an_unknown_kind_is_resolved_with_an_explanation(stored: StoredDeployment, is_only_alert):
    def add_alert(state):
        alerts = state["alerts"]
        episode = alerts["episodes"]["retrain/v1"]
        alert = episode["alert"] | {"id": "alert-1", "kind": UNKNOWN_KIND}
        if is_only_alert:
            alerts["episodes"].clear()
            alerts["incident"] |= {"kind": UNKNOWN_KIND, "alerts": []}
        alerts["episodes"][f"{UNKNOWN_KIND}/v1"] = episode | {"alert": alert}
        alerts["incident"]["alerts"].append(alert)

    worker, expected = restore_edited(stored, add_alert), stored.expected["status"]["eta"]
    (resolution,) = [alert for alert in worker.get_published_json("alerts") if alert["kind"] == UNKNOWN_KIND]
    assert (resolution["id"], resolution["state"]) == ("alert-1", "resolved")
    assert "release" in resolution["summary"]
    open_alert_ids = {alert["id"] for alert in worker.get_status("eta")["alerts"]}
    assert "alert-1" not in open_alert_ids
    assert is_only_alert or open_alert_ids == {alert["id"] for alert in expected["alerts"]}


def test_unknown_reason_code_in_checkpoint_rows_does_not_stop_learning(stored: StoredDeployment):
    def replace_reason_codes(state):
        columns = [rows["reason"] for rows in find_objects(state, "reason") if isinstance(rows["reason"], list)]
        assert sum(len(column[2]) for column in columns) > 1_000
        for column in columns:
            column[2] = bytes([UNKNOWN_REASON_CODE]) * len(column[2])

    worker, before = restore_edited(stored, replace_reason_codes), stored.expected["status"]["eta"]
    late_labels = traffic.build_labels(generate_rows(20).assign(id=stored.expected["pending_prediction_ids"]["eta"]))
    worker.feed_block(Block(1, "eta", labels=late_labels))
    assert worker.get_status("eta")["labels_joined"] == before["labels_joined"] + 20
    rows = generate_rows(1_000)
    worker.feed_block(Block(1, "eta", traffic.build_predictions(rows), traffic.build_labels(rows, delay=0.01)))
    after = worker.get_status("eta")
    assert after["labels_joined"] == before["labels_joined"] + 1_020
    assert after["versions"]["v2"]["threshold"] != before["versions"]["v2"]["threshold"]


@pytest.mark.parametrize("state", ["firing", "resolved"])
def test_incident_of_an_unknown_kind_gives_notifications(stored: StoredDeployment, state):
    plain = stored.expected["status"]["eta"]["incident"] | {"kind": UNKNOWN_KIND, "state": state, "summary": "Text."}
    incident = msgspec.json.decode(json.dumps(plain), type=Incident)
    slack_text, alert = build_slack_payload(incident)["text"], build_alertmanager_payload(incident, 0, 1)
    assert f"eta, {UNKNOWN_KIND}" in slack_text
    assert state == "resolved" or "Text." in slack_text
    assert (alert["labels"]["kind"], alert["annotations"]["summary"]) == (UNKNOWN_KIND, "Text.")


@pytest.mark.parametrize("version", ["v1", "v2"], ids=["pinned", "adaptive"])
def test_restored_policy_is_published_with_the_id_of_its_encoded_estimator(stored: StoredDeployment, version):
    def add_estimator_field(state):
        for bundle in find_objects(state, "policy"):
            bundle["estimator"]["future_field"] = 1
            bundle["policy"]["estimator_id"] = bundle["policy"]["estimator_id"][::-1]

    worker = restore_edited(stored, add_estimator_field)
    (checks,) = [verdicts["checks"] for verdicts in stored.expected["verdicts"] if verdicts["version"] == version]
    guard = subscribe_guard("eta", version, worker.get_published("policies"))
    assert guard.check(**checks[0]["request"]).uncertainty == pytest.approx(checks[0]["verdict"]["uncertainty"])
    worker.feed_block(Block(1, "eta", traffic.build_predictions(generate_rows(300))))
    guard = subscribe_guard("eta", version, worker.get_published("policies"))
    assert guard.stats().policy_version == worker.get_status("eta")["versions"][version]["policy_version"]


def test_checkpoint_of_a_later_format_raises_an_error_that_names_it(stored: StoredDeployment):
    manifest, models = decode_checkpoint(stored.checkpoint)
    later_format = CHECKPOINT_FORMAT + 1
    with pytest.raises(TrimtabError, match=rf"format {later_format}\b"):
        RestoredWorker(stored.config, encode_checkpoint(manifest | {"format": later_format}, models))
