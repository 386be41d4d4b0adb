"""Excluded features, hidden values and request ids do not leave the process."""

import json
import re
from types import MappingProxyType

import msgspec
import numpy as np
import pandas as pd
import pytest
from support import traffic

from trimtab.columnar.table import encode_msgpack
from trimtab.guard.local import LocalGuard
from trimtab.monitor import Monitor
from trimtab.protocol.blocks import Block, Command
from trimtab.protocol.naming import hash_feature_name, is_excluded
from trimtab.quality.metrics.records import build_records
from trimtab.settings import Objective, Settings


@pytest.mark.parametrize(
    ("entry", "excluded_names", "kept_names"),
    [
        ("email", ["email", "Email", " EMAIL", "rider.email", "a.Email.host"], ["emails", "email_host", "rider"]),
        ("Car.Plate", ["Car.Plate", "car.plate", "owner.CAR.plate.state"], ["plate", "car", "car.model.plate"]),
    ],
)
def test_an_entry_matches_consecutive_parts_of_a_name_in_any_case(entry, excluded_names, kept_names):
    hashes = Settings(exclude_features=[entry]).build_naming([]).excluded
    assert [name for name in excluded_names + kept_names if is_excluded(name, hashes)] == excluded_names
    # Earlier releases publish and compare only the hash of the name as it is written.
    assert hash_feature_name(entry) in hashes
    assert is_excluded(f"{entry}.part", [hash_feature_name(entry)])


def test_the_segment_feature_must_not_be_excluded():
    with pytest.raises(ValueError, match="exclude_features removes that feature"):
        Settings(segments="rider.Zone", exclude_features=["zone"])


def test_a_guard_removes_excluded_keys_from_features_context_and_notes():
    guard = LocalGuard("m", Settings(exclude_features=["email", "car.plate"]).build_naming([]))
    context = {
        "Email": "secret",
        "riders": [{"age": 30, "email": {"host": "secret"}}],
        "car": MappingProxyType({"plate": "secret", "seats": 4}),
        "row": pd.Series({"email": "secret", "plate": 2**70}),
    }
    features = {"Email": "secret", "rider.email": "secret", "load": 0.5}
    guard.check(1, features, 1.0, context=context, attributions=[1, 2, 3])
    guard.note(1, context)
    (block,) = guard.drain_blocks()
    assert b"secret" not in encode_msgpack(block)
    assert list(block.predictions.features) == list(block.predictions.attributions) == ["load"]
    expected_context = {"riders": [{"age": 30}], "car": {"seats": 4}, "row": {"plate": 2**70}}
    for column in (block.predictions.context, block.notes.text):
        assert json.loads(column.categories[0]) == expected_context


def test_a_nested_feature_of_the_reference_is_excluded_by_position():
    reference = traffic.make_reference(row_count=300).rename(columns={"zone": "rider.zone"})
    monitor = traffic.MonitorHarness.from_reference(reference, exclude_features=["rider"]).monitor
    guard = LocalGuard("m", monitor.get_naming())
    guard.check(1, [0.5, 100.0, 0.0, "secret"], 1.0)
    (block,) = guard.drain_blocks()
    assert list(block.predictions.features) == ["load", "size", "idle"]


def test_a_policy_with_a_feature_that_is_now_excluded_cannot_be_pinned():
    reference = traffic.make_reference(row_count=300)
    old_bundle = traffic.MonitorHarness.from_reference(reference).monitor.get_policy()
    monitor = traffic.MonitorHarness.from_reference(reference, exclude_features=["Zone"]).monitor
    monitor.process_block(Block(1, "m", command=Command("pin", "1", rollback=old_bundle)))
    assert "exclude_features" in monitor.get_status().commands["1"]
    assert b"north" in msgspec.json.encode(old_bundle)
    assert b"north" not in msgspec.json.encode(monitor.get_policy())


def run_incident(zone_names, **settings):
    """One zone degrades and grows, and then a new one appears. Returns the monitor and all that it reported."""

    def make_log(row_count, **options):
        frame = traffic.make_regression_log(row_count, **options)
        return frame.assign(zone=frame.zone.map(dict(zip(["north", "south", "east"], zone_names, strict=False))))

    objective = Objective("mae", max=5.0, slice=f"zone={zone_names[1]}")
    reference = make_log(2_000, first_index=10**7)
    harness = traffic.MonitorHarness.from_reference(reference, segments="zone", objectives=[objective], **settings)
    frame, reports = make_log(3_000), []
    frame["id"] = "rider@example.com/" + frame.id
    frame.loc[frame.index % 2 == 0, "zone"] = zone_names[1]
    frame["label"] += 60 * (frame.zone == zone_names[1]) * np.random.default_rng(0).normal(size=len(frame))
    frame.loc[(frame.index > 2_000) & (frame.index % 4 == 1), "zone"] = zone_names[3]
    monitor = harness.monitor
    for start in range(0, len(frame), 600):
        harness.run_traffic(frame[start : start + 600])
        reports += [monitor.get_status(), monitor.get_open_alerts(), monitor.get_thresholds("")]
    context = monitor.state.get_context()
    reports += [list(build_records(context, window)) for window in monitor.release_metric_windows()]
    reports += [
        harness.alerts,
        harness.incidents,
        [msgspec.structs.replace(event.data, rows=[]) for event in harness.retrains],
    ]
    return harness, msgspec.json.encode(reports).decode()


@pytest.mark.parametrize(
    "zone_names", [("secret-a", "secret-b", "secret-c", "SECRET-A"), (765.4321, 765.4322, 765.4323, 76543.21)], ids=str
)
def test_hidden_values_are_in_no_alert_status_or_metric(zone_names):
    harness, reported_text = run_incident(zone_names, hide_values=["Zone"])
    assert not re.search(r"(?i)secret|\b765\.4|\b7\.654|\b76543", reported_text)
    assert "example.com" not in reported_text
    assert any(cause.feature == "zone" for alert in harness.alerts for cause in alert.causes)
    version = harness.get_version_status()
    assert sum("(hidden" in name for name in version.segments) >= 2
    assert sum("zone=(hidden" in name for name in version.metrics.slices) >= 3


def test_hiding_or_excluding_a_feature_redacts_the_open_alerts():
    harness, reported_text = run_incident(("secret-a", "secret-b", "secret-c", "secret-d"))
    assert "zone = secret-b" in reported_text
    state = harness.monitor.state
    monitor = Monitor("m", msgspec.structs.replace(state.settings, hide_values=["zone"]), state)
    output = monitor.claim_epoch(1)
    assert monitor.get_status().incident
    assert b"secret" not in msgspec.json.encode([monitor.get_status(), output.alerts, output.incidents])
    output = Monitor("m", Settings(exclude_features=["zone"]), monitor.state).claim_epoch(2)
    assert output.incidents
    assert b"zone" not in msgspec.json.encode([output.alerts, output.incidents])
