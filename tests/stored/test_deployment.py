"""What a release stored in a real deployment is read without loss. record_fixtures.py writes the fixtures."""

import json
from base64 import b64decode
from collections import defaultdict
from contextlib import contextmanager
from datetime import datetime
from types import SimpleNamespace

import msgspec
import pandas as pd
import pytest
from msgspec.structs import astuple
from stored.fixtures import (
    FIXTURE_DIRECTORIES,
    RestoredWorker,
    StoredDeployment,
    assert_no_value_is_lost,
    assert_restore_is_lossless,
    assert_same_verdicts,
    decode_checkpoint,
    flatten_leaves,
    subscribe_guard,
)
from stored.schema import build_documents
from support import traffic

from trimtab import Guard, Reason
from trimtab.agents.checkpoint import ModelCheckpoint
from trimtab.agents.dead_letters import DeadLetter
from trimtab.agents.migrations import migrate_checkpoint
from trimtab.alerts.retrain import RetrainEvent
from trimtab.broker.history import ShadowVerdicts, find_bundle, find_shadow_verdict, read_latest_policies
from trimtab.broker.samples import compute_trigger_mask, read_latest_trigger
from trimtab.broker.statuses import StatusTable
from trimtab.calibration.thresholds import Thresholds
from trimtab.columnar.table import decode_msgpack, encode_msgpack
from trimtab.guard.subscription import PolicySubscription
from trimtab.outputs.notifiers.alertmanager import build_alertmanager_payload
from trimtab.outputs.notifiers.slack import build_slack_payload
from trimtab.outputs.notifiers.webhook import build_webhook_payload
from trimtab.protocol.blocks import Block, Command, decode_block
from trimtab.status import Alert, Incident
from trimtab.streams.applied_offsets import AppliedOffsets

MODELS = ("eta", "churn", "price", "wide")


@pytest.fixture(scope="module", params=FIXTURE_DIRECTORIES, ids=lambda directory: directory.name)
def stored(request) -> StoredDeployment:
    return StoredDeployment(request.param)


@pytest.fixture
def worker(stored: StoredDeployment) -> RestoredWorker:
    return RestoredWorker(stored.config, stored.checkpoint)


class StoredCluster:
    """Serves the stored records to code that takes a `ClusterClient`."""

    def __init__(self, stored: StoredDeployment) -> None:
        self._stored = stored

    @contextmanager
    def open_reader(self, topics, model=None):
        records = self._stored.get_records(topics[0].removeprefix("stored."))
        yield SimpleNamespace(read_to_end=lambda: iter(records), seek_from_end=lambda record_count: True)


def generate_rows(model, row_count):
    """Rows that follow the stored ones in time."""
    if model == "churn":
        return traffic.make_classification_log(row_count, first_index=900)
    if model == "price":
        return traffic.make_regression_log(row_count, first_index=1_000, rate=4).assign(model_version="p1")
    return traffic.make_regression_log(row_count, first_index=1_800).assign(model_version="v2")


@pytest.mark.parametrize("model", MODELS)
def test_restore_loses_no_value(stored: StoredDeployment, model):
    assert_restore_is_lossless(stored.checkpoint, model)


@pytest.mark.parametrize("model", MODELS)
def test_restored_status_has_the_same_totals_alerts_and_thresholds(
    stored: StoredDeployment, worker: RestoredWorker, model
):
    expected, actual = flatten_leaves(stored.expected["status"][model]), flatten_leaves(worker.get_status(model))
    # A new owner republishes each policy with a higher version number. Prose may change between releases.
    ignored_suffixes = (".policy_version", "$.reported_at", "$.state", ".reason")
    for path, leaf in expected.items():
        if not path.endswith(ignored_suffixes):
            assert actual[path] == leaf or float(actual[path]) == pytest.approx(float(leaf)), path
    assert worker.get_status(model)["policy_version"] > stored.expected["status"][model]["policy_version"]
    assert not worker.get_published("alerts")


def test_restored_worker_publishes_the_same_policies(stored: StoredDeployment, worker: RestoredWorker):
    for expected in stored.expected["verdicts"]:
        guard = subscribe_guard(expected["model"], expected["version"], worker.get_published("policies"))
        assert_same_verdicts(guard, expected["checks"], ignored_fields=["policy_version"])


@pytest.mark.parametrize("model", ["eta", "churn"])
def test_late_labels_join_stored_predictions(stored: StoredDeployment, worker: RestoredWorker, model):
    request_ids, before = stored.expected["pending_prediction_ids"][model], stored.expected["status"][model]
    worker.feed_block(Block(1, model, labels=traffic.build_labels(generate_rows(model, 20).assign(id=request_ids))))
    after = worker.get_status(model)
    assert after["labels_joined"] - before["labels_joined"] == 20
    assert before["waiting_predictions"] - after["waiting_predictions"] == 20
    assert after["intervals_judged"] - before["intervals_judged"] == 20


@pytest.mark.parametrize("model", ["eta", "churn"])
def test_stored_labels_join_late_predictions(stored: StoredDeployment, worker: RestoredWorker, model):
    request_ids, before = stored.expected["pending_label_ids"], stored.expected["status"][model]
    worker.feed_block(Block(1, model, traffic.build_predictions(generate_rows(model, 20).assign(id=request_ids))))
    after = worker.get_status(model)
    assert after["labels_joined"] - before["labels_joined"] == 20
    assert before["waiting_labels"] - after["waiting_labels"] == 20


def test_stored_requests_and_responses_pair_with_late_ones(stored: StoredDeployment, worker: RestoredWorker):
    row, before = generate_rows("price", 1), stored.expected["status"]["price"]["predictions"]
    response = traffic.build_predictions(row.assign(id=stored.expected["unpaired_request_id"]))
    worker.feed_block(Block(1, "price", responses=response))
    assert worker.get_status("price")["predictions"] == before + 1
    request = traffic.build_predictions(row.assign(id=stored.expected["unpaired_response_id"]))
    worker.feed_block(Block(1, "price", requests=request))
    assert worker.get_status("price")["predictions"] == before + 2


def test_redelivered_blocks_are_not_counted_again(stored: StoredDeployment, worker: RestoredWorker):
    for record in stored.get_records("blocks"):
        worker.feed_record(record.value)
    assert not worker.get_published("dead-letters")
    for model in MODELS:
        before, after = stored.expected["status"][model], worker.get_status(model)
        for name in ("predictions", "labels", "labels_joined", "dead_letters", "tombstones"):
            assert after[name] == before[name], (model, name)


def test_open_incident_resolves_under_its_stored_id_and_the_pin_holds(stored: StoredDeployment, worker: RestoredWorker):
    before, rows = stored.expected["status"]["eta"], generate_rows("eta", 4_800)
    rows["model_version"] = ["v1", "v1", "v1", "v2"] * 1_200
    (retrain_id,) = [
        alert["id"] for alert in before["alerts"] if alert["kind"] == "retrain" and alert["model_version"] == "v1"
    ]
    for start in range(0, len(rows), 200):
        batch = rows[start : start + 200]
        worker.feed_block(Block(1, "eta", traffic.build_predictions(batch), traffic.build_labels(batch, delay=0.01)))
    after = worker.get_status("eta")
    assert after["labels_joined"] - before["labels_joined"] == len(rows)
    (resolution,) = [alert for alert in worker.get_published_json("alerts") if alert["id"] == retrain_id]
    assert (resolution["state"], resolution["incident"]) == ("resolved", before["incident"]["id"])
    assert not worker.get_published("retrain")
    assert after["versions"]["v2"]["threshold"] != before["versions"]["v2"]["threshold"]
    assert after["versions"]["v1"]["threshold"] == before["versions"]["v1"]["threshold"]
    assert after["versions"]["v1"]["limit"] == "pinned"
    worker.feed_block(Block(1, "eta", command=Command("unpin", "unpin-1")))
    assert worker.get_status("eta")["versions"]["v1"]["limit"] != "pinned"


def collect_dtypes(value, schema, dtypes, path="$"):
    """Add the dtype of each non-empty array to `dtypes`, by its path in the schema document."""
    if value is None:
        return
    if isinstance(schema, str):
        if "ndarray" in schema and value[2]:
            dtypes[path].add("bytes" if value[0].startswith("|S") else value[0])
    elif isinstance(schema, list):
        for index, item in enumerate(value):
            collect_dtypes(item, schema[index % len(schema)], dtypes, f"{path}[{index % len(schema)}]")
    elif isinstance(value, dict):
        for key, item in value.items():
            if (schema_key := "*" if "*" in schema else key) in schema:
                collect_dtypes(item, schema[schema_key], dtypes, f"{path}.{schema_key}")


def test_new_state_has_the_stored_array_dtypes(stored: StoredDeployment):
    schema, stored_dtypes, current_dtypes = build_documents()["checkpoint"], defaultdict(set), defaultdict(set)
    manifest, models = decode_checkpoint(stored.checkpoint)
    for plain in models.values():
        collect_dtypes(migrate_checkpoint(plain, manifest["format"]), schema, stored_dtypes)
    for generate in (traffic.make_regression_log, traffic.make_classification_log):
        loop = traffic.MonitorHarness.from_reference(traffic.make_reference(generate, 400), segments="zone")
        loop.run_traffic(generate(1_500), fallback=lambda rows: (rows.label, 0.5))
        collect_dtypes(
            msgspec.msgpack.decode(encode_msgpack(ModelCheckpoint(loop.monitor.state, AppliedOffsets()))),
            schema,
            current_dtypes,
        )
    common_paths = stored_dtypes.keys() & current_dtypes.keys()
    assert len(common_paths) > 200
    assert {path: current_dtypes[path] for path in common_paths if current_dtypes[path] - stored_dtypes[path]} == {}


def test_configuration_loads_and_names_the_stored_topics(stored: StoredDeployment):
    assert set(astuple(stored.config.kafka.topics)) == {*stored.topics, "stored.config"}
    assert set(stored.config.get_source_topics()) == {
        f"stored-{model}.{role}" for model in ("churn", "price", "wide") for role in ("predictions", "labels")
    }
    eta = stored.config.models["eta"]
    assert (eta.segments, eta.target_rejection, eta.harm_lasts) == ("zone", 0.15, "3s")


def test_blocks_are_read(stored: StoredDeployment):
    table_names = set()
    for record in stored.get_records("blocks"):
        plain = msgspec.msgpack.decode(record.value)
        assert_no_value_is_lost(plain, msgspec.msgpack.decode(encode_msgpack(decode_block(record.value))))
        table_names |= plain.keys()
    assert table_names >= {"predictions", "labels", "fallbacks", "notes", "requests", "responses", "skipped", "command"}


def test_unsent_alerts_of_a_manifest_are_published(stored: StoredDeployment):
    (record,) = stored.get_records("checkpoints")
    unsent = msgspec.msgpack.decode(record.value)["unsent"]
    manifest = msgspec.msgpack.decode(stored.checkpoint[record.key]) | {"unsent": unsent}
    worker = RestoredWorker(stored.config, stored.checkpoint | {record.key: msgspec.msgpack.encode(manifest)})
    expected = [(message["key"], message["value"]) for message in unsent if message["topic"] == "stored.alerts"]
    assert worker.get_published("alerts") == expected != []


def test_policy_records_give_the_same_verdicts_and_alerts(stored: StoredDeployment):
    records = stored.topics["stored.policies"]
    for expected in stored.expected["verdicts"]:
        assert_same_verdicts(subscribe_guard(expected["model"], expected["version"], records), expected["checks"])
    subscription = PolicySubscription("eta", "v1")
    subscription.read_records(records)
    assert subscription.is_ready
    assert len(subscription.naming.excluded) == 1
    expected_alerts = stored.expected["status"]["eta"]["alerts"]
    assert [alert.id for alert in subscription.alerts.alerts] == [alert["id"] for alert in expected_alerts]


def test_cached_policy_gives_the_same_intervals(stored: StoredDeployment):
    (expected,) = [verdicts for verdicts in stored.expected["verdicts"] if verdicts["version"] == "v2"]
    guard = Guard.from_file(stored.directory / "cached-policy.json")
    # A policy from a file has a fixed threshold, so its rejections may differ from a subscribed guard's.
    assert_same_verdicts(guard, expected["checks"], ignored_fields=["accepted", "reason"])


def test_history_is_read(stored: StoredDeployment):
    cluster, topics = StoredCluster(stored), stored.config.kafka.topics
    for version, status in stored.expected["status"]["eta"]["versions"].items():
        (policy,) = read_latest_policies(cluster, topics, "eta", version, 10, True)
        assert policy.version == status["policy_version"]
        assert find_bundle(cluster, topics, "eta", policy.version).policy == policy
    value = dict(stored.topics["stored.history"])[b"churn/verdicts"]
    assert_no_value_is_lost(
        msgspec.msgpack.decode(value), msgspec.msgpack.decode(encode_msgpack(decode_msgpack(value, ShadowVerdicts)))
    )
    request_id = stored.expected["pending_prediction_ids"]["churn"][-1]
    reason_code, policy_version = find_shadow_verdict(cluster, topics, "churn", request_id.encode())
    assert list(Reason)[reason_code] != Reason.NO_POLICY
    assert 0 < policy_version <= stored.expected["status"]["churn"]["policy_version"]


def test_statuses_are_read(stored: StoredDeployment):
    statuses = StatusTable().apply_records(stored.get_records("status"))
    assert_no_value_is_lost(stored.expected["status"], json.loads(msgspec.json.encode(statuses)))


def test_incidents_give_notifications(stored: StoredDeployment):
    incidents = [msgspec.json.decode(record.value, type=Incident) for record in stored.get_records("incidents")]
    assert stored.expected["status"]["eta"]["incident"]["id"] in [incident.id for incident in incidents]
    for incident in incidents:
        assert f"{incident.model}, {incident.kind}" in build_slack_payload(incident)["text"]
        assert (
            build_webhook_payload(incident)["id"]
            == build_alertmanager_payload(incident, 0, 1)["labels"]["incident"]
            == incident.id
        )


def test_retrain_trigger_gives_its_rows(stored: StoredDeployment):
    event = json.loads([record.value for record in stored.get_records("retrain") if record.key == b"eta"][-1])
    trigger = read_latest_trigger(StoredCluster(stored), stored.config.kafka.topics, "eta")
    assert trigger.rows == event["data"]["rows"] != []
    # It has no timestamps of its rows, so only its period and its version tell apart the predictions of one id.
    start, end = (datetime.fromisoformat(time).timestamp() for time in (trigger.data_from, trigger.data_to))
    frame = pd.DataFrame({"id": trigger.rows[0], "timestamp": [start - 1, start, start, end + 1], "prediction": 1.0})
    versions = [trigger.model_version, trigger.model_version, "other", trigger.model_version]
    rows = SimpleNamespace(predictions=traffic.build_predictions(frame.assign(model_version=versions)))
    assert compute_trigger_mask(trigger, rows).tolist() == [False, True, False, False]


def test_dead_letter_holds_the_invalid_record(stored: StoredDeployment):
    letters = [msgspec.json.decode(record.value, type=DeadLetter) for record in stored.get_records("dead-letters")]
    assert ("churn", b"{") in [(letter.model, b64decode(letter.content_base64)) for letter in letters]


@pytest.mark.parametrize(
    ("topic_suffix", "record_type"),
    [
        ("alerts", Alert),
        ("incidents", Incident),
        ("retrain", RetrainEvent),
        ("thresholds", Thresholds),
        ("dead-letters", DeadLetter),
    ],
)
def test_records_that_users_consume_keep_every_field(stored: StoredDeployment, topic_suffix, record_type):
    values = [record.value for record in stored.get_records(topic_suffix)]
    decoded = [msgspec.json.decode(value, type=record_type) for value in values]
    assert values
    assert_no_value_is_lost([json.loads(value) for value in values], json.loads(msgspec.json.encode(decoded)))
