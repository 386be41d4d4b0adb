"""Silences in the alert tracker, in a shard that restarts, and in the status, the metrics and the command line."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.scenarios import make_degraded_log
from support.shards import ShardHarness
from support.traffic import MonitorHarness, make_reference

from trimtab.agents import model_runtime
from trimtab.alerts.tracker import HYSTERESIS_BY_KIND, AlertTracker
from trimtab.cli.main import main
from trimtab.detection.findings import Finding
from trimtab.outputs.metrics import WorkerCollector
from trimtab.outputs.snapshots import WorkerSnapshot
from trimtab.outputs.text import format_status, format_statuses
from trimtab.protocol.blocks import Block, Command
from trimtab.protocol.problems import Fault, ProblemCause
from trimtab.protocol.silences import MAX_SILENCE_SECONDS, Silence

WALL_TIME = 1_800_000_000.0  # 2027-01-15 08:00:00 UTC.
SEVERITY_BY_KIND = {"retrain": "critical", "no_traffic": "warning", "coverage": "warning"}
KINDS = st.sampled_from(list(SEVERITY_BY_KIND))
STEPS = st.tuples(st.sampled_from(["fire", "resolve"]), KINDS) | st.tuples(
    st.sampled_from(["silence", "end"]), KINDS | st.none()
)


def apply_step(tracker, action, kind, now):
    """Return the notification that the step causes, or None."""
    match action:
        case "fire":
            tracker.apply_findings({kind: Finding(SEVERITY_BY_KIND[kind], "The summary.")}, None, now, now)
        case "resolve":
            tracker.resolve_alert(kind, None, now, "The explanation.")
        case "silence":
            tracker.add_silences([Silence(kind, WALL_TIME)])
        case "end":
            tracker.end_silences(lambda silence: silence.kind == kind)
    return tracker.take_changes(now)[1]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("silence, fire retrain, resolve retrain, end", {}),
        ("silence, fire retrain, end, resolve retrain", {2: "firing retrain", 3: "resolved retrain"}),
        ("fire retrain, silence, resolve retrain, end", {0: "firing retrain", 2: "resolved retrain"}),
        ("fire retrain, silence, end", {0: "firing retrain", 2: "firing retrain"}),
        ("fire coverage, silence, fire retrain, end", {0: "firing coverage", 3: "firing retrain"}),
        ("silence coverage, fire retrain, end coverage", {1: "firing retrain"}),
        ("fire retrain, silence retrain, fire no_traffic", {0: "firing retrain", 2: "firing no_traffic"}),
        ("fire retrain, fire coverage, silence retrain", {0: "firing retrain", 2: "firing coverage"}),
        ("silence, silence retrain, fire retrain, end, end retrain", {4: "firing retrain"}),
    ],
)
def test_notifications_by_step_index(steps, expected):
    tracker, notifications = AlertTracker("m"), {}
    for index, step in enumerate(steps.split(", ")):
        action, _, kind = step.partition(" ")
        if incident := apply_step(tracker, action, kind or None, float(index)):
            notifications[index] = f"{incident.state} {incident.kind}"
    assert notifications == expected


@given(st.lists(STEPS, min_size=20))
def test_destinations_know_of_every_unsilenced_alert_and_get_no_silenced_one(steps):
    tracker, open_kinds, silenced_kinds, open_notification = AlertTracker("m"), set(), set(), None
    for index, (action, kind) in enumerate(steps):
        kinds = open_kinds if action in ("fire", "resolve") else silenced_kinds
        (kinds.add if action in ("fire", "silence") else kinds.discard)(kind)
        unsilenced_kinds = set() if None in silenced_kinds else open_kinds - silenced_kinds
        if incident := apply_step(tracker, action, kind, float(index)):
            assert open_notification is None or incident.id == open_notification.id
            assert incident.kind in unsilenced_kinds if incident.state == "firing" else open_notification
            open_notification = incident if incident.state == "firing" else None
        assert tracker.take_changes(float(index)) == ([], None)
        assert bool(tracker.incident) == bool(open_kinds)
        assert not tracker.incident or tracker.incident.silenced == (not unsilenced_kinds)
        assert bool(unsilenced_kinds) <= bool(open_notification) <= bool(open_kinds)
        assert "retrain" not in unsilenced_kinds or open_notification.severity == "critical"


def test_silenced_degradation_is_critical_and_triggers_retraining():
    harness = MonitorHarness.from_reference(make_reference())
    command = Command("silence", "command-1", silences=[Silence(None, WALL_TIME + 3_600, "deploy \x1b[2J")])
    harness.monitor.process_block(Block(1, "m", command=command))
    healthy_status = harness.monitor.get_status()
    harness.run_traffic(make_degraded_log(2_000))
    status = harness.monitor.get_status()
    assert (status.condition, len(harness.retrains), harness.incidents) == ("critical", 1, [])
    assert harness.get_alerts("retrain")[0].incident == status.incident.id
    expected_text = r"silenced until 2027-01-15 09:00:00 UTC, for another 60 min. Comment: deploy \x1b[2J"
    assert expected_text in format_status(status, WALL_TIME)
    assert format_statuses([healthy_status] * 2, WALL_TIME).count(expected_text) == 2

    assert harness.monitor.expire_silences(WALL_TIME + 3_599) is None
    (incident,) = harness.monitor.expire_silences(WALL_TIME + 3_600).incidents
    assert (incident.id, incident.kind, incident.state) == (status.incident.id, "retrain", "firing")


def run_shard_step(harness, *silences):
    """Send `silences`, and return the status and the kinds that the metrics show as silenced."""
    if silences:
        harness.send_block(Block(1, "m", command=Command("silence", str(harness.now), silences=list(silences))))
    harness.run_step(20, active_model_count=1)
    snapshot = harness.shard.snapshots["m"]
    families = {family.name: family for family in WorkerCollector(lambda: WorkerSnapshot([snapshot])).collect()}
    return snapshot.status, {sample.labels["kind"] for sample in families["trimtab_silenced"].samples}


def list_notifications(harness):
    return [json.loads(message.value) for message in harness.shard.unsent_alerts if message.topic.endswith("incidents")]


@pytest.fixture
def harness(monkeypatch):
    harness = ShardHarness(m={})
    monkeypatch.setattr(model_runtime, "time", lambda: WALL_TIME + harness.now)
    return harness


@pytest.mark.parametrize("failure", ["before_checkpoint", "after_checkpoint", "set_aside"])
def test_silence_survives_a_failure_and_expires_in_wall_time(harness, failure):
    run_shard_step(harness, Silence(None, WALL_TIME + 70))
    if failure == "set_aside":
        with harness.shard.registry.isolate_failure("m", harness.now):
            raise RuntimeError
    else:
        harness.send_block(Block(1, "m", problems=[Fault(cause=ProblemCause.GUARD_DROPS, summary="The summary.")]))
    if failure != "before_checkpoint":
        harness.write_checkpoint()
    harness.restart_shard()
    for _ in range(2):
        status, silenced_kinds = run_shard_step(harness)
        assert (status.condition, silenced_kinds) == ("warning", set(HYSTERESIS_BY_KIND))
        assert not list_notifications(harness)
    status, silenced_kinds = run_shard_step(harness)
    assert (status.silences, silenced_kinds) == ([], set())
    assert [incident["kind"] for incident in list_notifications(harness)] == ["telemetry"]


def test_worker_limits_the_count_the_kinds_and_the_duration(harness):
    for minutes in (30, 20, 10):
        run_shard_step(harness, Silence("coverage", WALL_TIME + 60 * minutes))
    status, _ = run_shard_step(harness, Silence("typo", WALL_TIME + 600))
    assert "'typo' is not a kind of alert" in [*status.commands.values()][-1]
    run_shard_step(harness, Silence(None, WALL_TIME + 2 * MAX_SILENCE_SECONDS))
    status, silenced_kinds = run_shard_step(harness)
    assert (status.silences, silenced_kinds) == ([Silence("coverage", WALL_TIME + 600)], {"coverage"})


def test_ending_one_kind_fails_while_all_kinds_are_silenced(harness, tmp_path, monkeypatch, capsys):
    def send_command(_kafka, model, command):
        harness.send_block(Block(1, model, command=command))
        return run_shard_step(harness)[0]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("trimtab.cli.silence.send_worker_command", send_command)
    run_shard_step(harness, Silence(None, WALL_TIME + 600))
    with pytest.raises(SystemExit, match="m has a silence of all kinds, which still includes retrain"):
        main(["silence", "m", "--end", "--kind", "retrain"])
    main(["silence", "m", "--end"])
    assert (harness.shard.snapshots["m"].status.silences, capsys.readouterr().out) == ([], "m has no silence.\n")


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["m", "--for", "31d"], "--for must be at most 30d, got 31d"),
        (["m", "--for", "60"], "--for: '60' is not a duration"),
        (["m", "--for", "1h", "--kind", "drift"], "--kind: 'drift' is not a kind of alert; use one of coverage, "),
        (["m", "--for", "1h", "--comment", "x" * 201], "at most 200 characters, got 201"),
        (["m", "--end", "--comment", "x"], "--comment needs --for"),
        (["--end"], "need a MODEL"),
    ],
)
def test_invalid_option_is_named_before_any_connection(arguments, expected_error, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("trimtab.cli.silence.send_worker_command", pytest.fail)
    with pytest.raises(SystemExit, match=expected_error):
        main(["silence", *arguments])
