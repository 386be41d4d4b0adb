import json
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import numpy as np
import pandas as pd
import pytest
import simpy
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.tree import DecisionTreeRegressor

from examples.__main__ import main
from examples.gpu_scheduler import hold, traces
from examples.gpu_scheduler.cluster import Cluster
from examples.gpu_scheduler.model import SlowdownModel
from examples.gpu_scheduler.resources import Node, Task
from examples.gpu_scheduler.rules import Policy, Rules
from examples.gpu_scheduler.system import Scheduler
from trimtab import Guard, Reason, Verdict
from trimtab.errors import InputError
from trimtab.protocol.blocks import MAX_CONTEXT_BYTES
from trimtab.protocol.open_alerts import OpenAlert

RULES = Rules.from_file()
TASK = Task(name="t", cpu=4, memory=4, gpus=1, gpu_share=1_000, service_class="LS")


class RecordingGuard(Guard):
    """A fake guard that gives a fixed verdict, and records the notes, decisions and labels that it receives."""

    def __init__(self, is_accepted=True):
        super().__init__("m", None)
        self.is_accepted, self.open_alerts, self.notes, self.decisions, self.labels = is_accepted, [], [], [], []

    def check(self, *_, decision, **__):
        verdict = Verdict(self.is_accepted, Reason.TRUSTED if self.is_accepted else Reason.UNCERTAIN)
        self.decisions.append(decision(verdict))

    def alerts(self):
        return self.open_alerts

    def note(self, request_id, context):
        self.notes.append(msgspec.json.encode(context))

    def label(self, request_id, outcome):
        self.labels.append(outcome)


class FakeModel:
    """Returns `predict_slowdowns(rows)` with constant attributions. By default it prefers the coolest node."""

    feature_names = ("temperature",)

    def __init__(self, predict_slowdowns=lambda rows: [row["temperature"] / 40 for row in rows]):
        self.predict_slowdowns = predict_slowdowns

    def __call__(self, rows):
        return self.predict_slowdowns(rows), np.full((len(rows), 1), 0.25)


def make_node(name, **overrides):
    defaults = {"pool": "a", "cpu": 8, "free_cpu": 8, "free_memory": 8, "free_gpus": [1_000, 1_000]}
    return Node(name=name, **defaults | overrides)


def make_node_pair(**second_node_overrides):
    """Return two nodes. The rules prefer the first, which is fuller, and the model the second, which is cooler."""
    return [make_node("full", free_gpus=[0, 1_000], temperature=60), make_node("cool", **second_node_overrides)]


def make_alert(alert_id, severity):
    return OpenAlert(
        id=alert_id, kind="retrain", severity=severity, model_version=None, since="", summary="Error rate is high."
    )


def sample_with_bias(common_value, *rare_values):
    """Return a strategy in which `common_value` has three quarters of the weight."""
    return st.sampled_from([common_value] * 3 * len(rare_values) + [*rare_values])


POOLS, FREE_GPU_SHARES = st.sampled_from("ab"), sample_with_bias(1_000, 0, 300, 500)
NODE_STATES = st.fixed_dictionaries(
    {
        "pool": POOLS,
        "free_cpu": sample_with_bias(8, 4, 3),
        "free_memory": sample_with_bias(8, 4, 3),
        "free_gpus": st.lists(FREE_GPU_SHARES, max_size=4),
        "service_classes": st.lists(st.sampled_from(["LS", "BE"]), max_size=3),
        "is_healthy": sample_with_bias(True, False),
        "temperature": sample_with_bias(40.0, 85.0, 85.1, None, np.nan),
        "cpu_load": sample_with_bias(0.5, 0.0, 0.2, 0.9, None),
    }
)
NODE_LISTS = st.lists(NODE_STATES, min_size=4, max_size=10).map(
    lambda states: [make_node(f"n{index}", **state) for index, state in enumerate(states)]
)
TASKS = st.builds(
    Task,
    name=st.just("t"),
    cpu=st.just(4),
    memory=st.just(4),
    gpus=st.integers(0, 2),
    gpu_share=st.sampled_from([500, 1_000]),
    gpu_types=st.lists(POOLS, max_size=1).map(tuple),
    data_pool=st.none() | POOLS,
    service_class=st.just("LS"),
)
POLICIES = st.builds(Policy, st.sampled_from([0, 0.2, 0.5]), st.booleans())
POLICY_CONFIGS = st.fixed_dictionaries(dict.fromkeys(RULES.policies, POLICIES))
FINITE_OUTPUTS = st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=10, max_size=10)
ARBITRARY_OUTPUTS = st.lists(st.floats() | st.none() | st.just("n0"), max_size=11) | st.none()
MODELS = st.one_of(
    FINITE_OUTPUTS.map(lambda output: FakeModel(lambda rows: output[: len(rows)])),
    ARBITRARY_OUTPUTS.map(lambda output: FakeModel(lambda _: output)),
)


@settings(max_examples=150)
@given(TASKS, NODE_LISTS, POLICY_CONFIGS, st.lists(MODELS, min_size=1, max_size=4))
def test_no_model_output_violates_a_constraint_or_a_binding_policy(task, nodes, policies, models):
    eligible_nodes = [
        node
        for node in nodes
        if node.is_healthy
        and node.temperature in (40, 85)
        and node.pool in (task.gpu_types or "ab")
        and min(node.free_cpu, node.free_memory) >= 4
        and sum(free_milli >= task.gpu_share for free_milli in node.free_gpus) >= task.gpus
    ]
    score_functions = {
        "packing": lambda node: -(sum(node.free_gpus) - task.gpus * task.gpu_share) / max(len(node.free_gpus), 1),
        "affinity": lambda node: node.pool == task.data_pool,
        "spread": lambda node: -node.service_classes.count("LS"),
    }
    for name in sorted(policies, key=lambda name: -policies[name].weight):
        if not policies[name].overridable:
            best_score = max(map(score_functions[name], eligible_nodes), default=None)
            eligible_nodes = [node for node in eligible_nodes if score_functions[name](node) == best_score]
    # One model prefers each index, so together they select every node that any model could select.
    index_models = [FakeModel(lambda rows, index=index: np.arange(len(rows)) != index) for index in range(len(nodes))]
    selected_names = set()
    for model in [*models, *index_models]:
        scheduler = Scheduler(Rules(85, policies), RecordingGuard(), model)
        decision = scheduler.schedule_task(task, nodes, 0)
        assert decision.selected.node in eligible_nodes if eligible_nodes else decision.type == "failed"
        assert scheduler.schedule_task(task, nodes[::-1], 0).selected == decision.selected
        assert all(policies[name].overridable for name in decision.overridden_policies)
        selected_names |= {decision.selected.node.name} if eligible_nodes else set()
    if all(node.cpu_load is not None for node in eligible_nodes):
        assert selected_names == {node.name for node in eligible_nodes}


def test_record_lists_scores_and_overridden_policies():
    nodes = [*make_node_pair(), make_node("far", pool="b"), make_node("hot", temperature=90)]
    scheduler = Scheduler(RULES, guard := RecordingGuard(), FakeModel())
    scheduler.schedule_task(msgspec.structs.replace(TASK, data_pool="a"), nodes, 60)
    record, common_fields = json.loads(*guard.notes), {"pool": "a", "affinity": 1, "spread": 1}
    assert (guard.decisions, record.pop("task")["name"]) == (["ai_optimized/a"], "t")
    assert record == {
        "time": "1970-01-01T00:01:00Z",
        "node": "cool",
        "type": "ai_optimized",
        "reason": "The model gave cool the lowest slowdown, 1.00, of 2 eligible nodes. "
        "The rules would choose full, with slowdown 1.50.",
        "rules_overridden": ["packing"],
        "importances": {"temperature": 0.25},
        "candidates": [
            common_fields | {"node": "full", "packing": 1, "total": 1, "slowdown": 1.5},
            common_fields | {"node": "cool", "packing": 0.5, "total": 0.75, "slowdown": 1},
            {
                "node": "far",
                "pool": "b",
                "packing": 0.5,
                "affinity": 0,
                "spread": 1,
                "total": 0.45,
                "ruled_out": "binding affinity",
            },
            {"node": "hot", "pool": "a", "ruled_out": "temperature"},
        ],
    }


@pytest.mark.parametrize(
    ("model", "is_accepted", "node_overrides", "expected_reason"),
    [
        (FakeModel(lambda _: 1 / 0), True, {}, "failed: ZeroDivisionError"),
        (FakeModel(lambda _: [2, np.nan]), True, {}, "failed: ValueError"),
        (FakeModel(), True, {"cpu_load": None}, "cpu_load is missing"),
        (FakeModel(), True, {"cpu_load": np.nan}, "cpu_load is missing"),
        (FakeModel(), False, {}, "rejected the model's choice as uncertain"),
    ],
)
def test_rules_decide_when_the_model_fails_or_is_rejected(model, is_accepted, node_overrides, expected_reason):
    scheduler = Scheduler(RULES, guard := RecordingGuard(is_accepted), model)
    decision = scheduler.schedule_task(TASK, make_node_pair(**node_overrides), 0)
    scheduler.report_slowdown(decision, 1.2)
    assert (decision.selected.node.name, decision.type, decision.overridden_policies) == ("full", "rule_based", [])
    assert expected_reason in decision.reason
    assert not guard.labels


def test_slowdown_is_sent_as_label_when_the_model_decides():
    scheduler = Scheduler(RULES, guard := RecordingGuard(), FakeModel())
    scheduler.report_slowdown(scheduler.schedule_task(TASK, make_node_pair(), 0), 1.2)
    assert guard.labels == [1.2]


def test_failed_decision_counts_the_violated_constraints():
    nodes = [make_node("a", is_healthy=False), make_node("b", free_cpu=1), make_node("c", free_cpu=1)]
    decision = Scheduler(RULES, RecordingGuard(), FakeModel()).schedule_task(TASK, nodes, 0)
    assert decision.request_id == "t:failed"
    assert decision.reason == "No node is eligible. Ruled out by: free CPU (2), health (1)."


def test_record_of_a_large_cluster_is_split_into_notes_within_the_size_limit():
    nodes = [make_node(f"{index:0253}") for index in range(1_213)]
    Scheduler(RULES, guard := RecordingGuard(), FakeModel()).schedule_task(TASK, nodes, 0)
    assert max(map(len, guard.notes)) < MAX_CONTEXT_BYTES
    recorded_names = [row["node"] for note in guard.notes for row in json.loads(note)["candidates"]]
    assert recorded_names == [node.name for node in nodes]


def test_hold_persists_after_alert_resolves_and_after_restart_until_cleared(tmp_path, capsys):
    def get_decision_type(*open_alerts):
        guard.open_alerts = list(open_alerts)
        return scheduler.schedule_task(TASK, make_node_pair(), 0).type

    scheduler = Scheduler(RULES, guard := RecordingGuard(), FakeModel(), hold.HoldStore(tmp_path))
    assert get_decision_type(make_alert("1", "warning")) == "ai_optimized"
    assert get_decision_type(make_alert("1", "critical")) == "rule_based"
    assert get_decision_type() == "rule_based"
    scheduler = replace(scheduler, holds=hold.HoldStore(tmp_path))
    hold.main([str(tmp_path)])
    assert get_decision_type() == "rule_based"
    assert "Error rate is high." in capsys.readouterr().out
    hold.main([str(tmp_path), "--clear", "rolled back"])
    assert "rolled back" in (tmp_path / "1.cleared").read_text()
    assert get_decision_type(make_alert("1", "critical")) == "ai_optimized"
    assert get_decision_type(make_alert("2", "critical")) == "rule_based"


def test_hold_is_saved_later_after_a_write_error(tmp_path):
    holds = hold.HoldStore(directory := tmp_path / "holds")
    directory.rmdir()
    assert holds.update_holds([make_alert("../1", "critical")])
    directory.mkdir()
    assert "Error rate is high." in holds.update_holds([])


def test_unknown_policy_error_names_the_policy(tmp_path):
    (path := tmp_path / "p.toml").write_text(
        "max_temperature = 85\npolicies.pakcing = {weight = 1, overridable = true}"
    )
    with pytest.raises(InputError, match="pakcing"):
        Rules.from_file(path)


def test_attributions_sum_to_the_scikit_learn_prediction():
    rng = np.random.default_rng(0)
    features = pd.DataFrame({"pool": rng.integers(0, 2, 500), "temperature": rng.random(500), "constant": 0})
    slowdowns = 1 + features.pool + features.temperature
    predictions, attributions = SlowdownModel(features, slowdowns)(features.to_dict("records"))
    expected = DecisionTreeRegressor(max_depth=10, min_samples_leaf=15).fit(features, slowdowns).predict(features)
    assert predictions == pytest.approx(expected)
    assert attributions.sum(axis=1) + slowdowns.mean() == pytest.approx(expected)
    assert np.abs(attributions).mean(axis=0) == pytest.approx([0.5, 0.25, 0], abs=0.03)


def test_simulator_is_deterministic_and_never_overcommits_a_node():
    nodes = traces.sample_nodes(traces.generate_node_trace(), rng := np.random.default_rng(0))
    jobs = traces.sample_jobs(traces.generate_pod_trace(), nodes, 300, rng)
    scheduler = Scheduler(RULES, RecordingGuard(), FakeModel())

    def schedule_task(task, nodes, unix_seconds):
        assert min(min(node.free_cpu, node.free_memory, *node.free_gpus) for node in nodes) >= 0
        return scheduler.schedule_task(task, nodes, unix_seconds)

    def run_simulation():
        spy = SimpleNamespace(schedule_task=schedule_task, rules=RULES, report_slowdown=scheduler.report_slowdown)
        cluster = Cluster(simpy.Environment(), nodes, np.random.default_rng(1))
        outcomes = cluster.run_jobs(jobs.assign(arrival_time=jobs.arrival_time / 4), lambda: spy)
        assert all(node.free_cpu == node.cpu and set(node.free_gpus) == {1_000} for node in cluster.nodes)
        return outcomes

    pd.testing.assert_frame_equal(outcomes := run_simulation(), run_simulation())
    assert (outcomes.wait_seconds > 1).mean() > 0.2


def test_trimtab_detects_all_three_faults_with_no_false_alerts(tmp_path, capsys):
    main(["gpu_scheduler", "--quick", "--seeds", "1", "--first-seed", "100", "--out", str(tmp_path)])
    assert "SYNTHETIC" in capsys.readouterr().out
    assert (tmp_path / "gpu_scheduler.png").read_bytes().startswith(b"\x89PNG")
    results = pd.read_csv(tmp_path / "results.csv").set_index(["measure", "row"]).value.sort_index()
    assert (list(results["false pages"]), list(results["caught, %"])) == ([0] * 4, [100] * 3)
    share = results["by the model, %"]
    assert share["bad model, guarded"] < 50 < 80 < share["healthy model, guarded"] < 95 < share["bad model alone"]
    assert hold.list_hold_files(tmp_path / "holds" / "bad-version-100")
