from threading import Event

import numpy as np
import pytest
from support import traffic

from trimtab import Guard, Loop
from trimtab.errors import ConfigError, InputError

FEATURE_NAMES = ["load", "size", "idle", "zone"]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    path = tmp_path_factory.mktemp("loop") / "reference.csv"
    traffic.make_reference(row_count=1_000).to_csv(path, index=False)
    return path


class Simulation:
    """A loop whose clock follows the timestamps of the requests."""

    def __init__(self, **options):
        self.now = traffic.START_TIMESTAMP
        self.loop = Loop("eta", clock=lambda: self.now, **options)

    def serve_requests(self, guard, frame):
        """Check and label each row, step the loop every 20 rows, and return the verdicts."""
        verdicts = []
        for row_index, row in enumerate(frame.to_dict("records")):
            self.now = row["timestamp"]
            verdicts.append(guard.check(row["id"], traffic.extract_features(row), row["prediction"]))
            guard.label(row["id"], row["label"])
            if row_index % 20 == 19:
                self.loop.step()
        return verdicts


def test_a_decision_may_depend_on_the_verdict_and_notes_are_not_counted_as_predictions():
    simulation, verdicts = Simulation(), []
    guard = simulation.loop.guard()
    simulation.serve_requests(guard, traffic.make_regression_log(600))
    for row in traffic.make_regression_log(600, first_index=600).to_dict("records"):
        features = traffic.extract_features(row)
        verdicts.append(guard.check(row["id"], features, row["prediction"], decision=lambda verdict: verdict.reason))
        guard.note(f"no-prediction-{row['id']}", {"why": "no candidate"})
    simulation.loop.step()
    status = simulation.loop.status()
    assert (status.predictions, guard.stats().queued) == (1_200, 0)
    assert set(status.versions[""].decisions) - {"(other)"} == {verdict.reason for verdict in verdicts}


def test_a_simulation_calibrates_without_a_reference_and_is_deterministic():
    frame, simulations = traffic.make_regression_log(2_000), [Simulation(), Simulation()]
    verdicts, repeated_verdicts = (
        simulation.serve_requests(simulation.loop.guard(), frame) for simulation in simulations
    )
    assert verdicts == repeated_verdicts
    assert verdicts[0].reason == "no_policy"
    is_rejected = np.array([not verdict.accepted for verdict in verdicts])
    assert is_rejected[1_000:].mean() == pytest.approx(0.1, abs=0.03)
    assert frame.load[1_000:][is_rejected[1_000:]].mean() > 0.75
    status = simulations[0].loop.status()
    assert (status.predictions, status.labels_joined, status.rejections) == (2_000, 2_000, is_rejected.sum())


def test_degradation_triggers_retraining_and_a_new_version_gets_a_separate_policy(reference):
    alerts, retrains = [], []
    simulation = Simulation(reference=reference, on_alert=alerts.append, on_retrain=retrains.append)
    frame = traffic.make_regression_log(2_000)
    simulation.serve_requests(simulation.loop.guard("1"), frame[:1_200].assign(label=frame.label + 30))
    assert [event.data.model_version for event in retrains] == ["1"]
    assert "retrain" in {alert.kind for alert in alerts} & {alert.kind for alert in simulation.loop.status().alerts}
    last_verdict = simulation.serve_requests(simulation.loop.guard("2"), frame[1_200:])[-1]
    assert last_verdict.lower < frame.prediction.iloc[-1] < last_verdict.upper


def test_a_simulation_delays_policy_delivery(reference):
    simulation = Simulation(reference=reference)
    guard = simulation.loop.guard()
    initial_version = guard.stats().policy_version
    simulation.serve_requests(guard, traffic.make_regression_log(400, rate=10_000))
    assert simulation.loop.status().policy_version > guard.stats().policy_version == initial_version > 0
    simulation.now += 0.25
    simulation.loop.step()
    assert guard.stats().policy_version == simulation.loop.status().policy_version


def test_no_traffic_alert_fires_and_reaches_the_guards(reference):
    simulation = Simulation(reference=reference, max_silence="1m")
    simulation.serve_requests(guard := simulation.loop.guard(), traffic.make_regression_log(100))
    assert guard.alerts() == ()
    for _ in range(10):
        simulation.now += 60
        simulation.loop.step()
    (alert,) = simulation.loop.status().alerts
    assert [(open_alert.id, open_alert.kind) for open_alert in guard.alerts()] == [(alert.id, "no_traffic")]
    assert simulation.loop.guard("later").alerts()[0].id == alert.id


def test_the_background_thread_survives_a_callback_error_and_close_processes_queued_events(reference):
    alert_received, frame = Event(), traffic.make_regression_log(1_000)

    def raise_on_alert(alert):
        alert_received.set()
        raise RuntimeError

    with Loop("eta", reference=reference, on_alert=raise_on_alert, max_silence="1s") as loop:
        guard = loop.guard()
        guard.check("first", frame[FEATURE_NAMES].iloc[0], 100.0)
        assert alert_received.wait(60)
        guard.check_many(frame.id, frame[FEATURE_NAMES], frame.prediction)
    assert loop.status().predictions == 1_001


def test_a_saved_policy_gives_the_same_verdict_and_omits_excluded_features(reference, tmp_path):
    loop = Simulation(reference=reference, exclude_features=["zone"]).loop
    loop.save_policy(tmp_path / "policy.json")
    arguments = (1, [0.1, 100, 0, "north"], 100.0)
    assert Guard.from_file(tmp_path / "policy.json").check(*arguments) == loop.guard().check(*arguments)
    assert "zone" not in (tmp_path / "policy.json").read_text()


def test_a_full_queue_counts_dropped_events():
    loop = Simulation(task="regression").loop
    guard = loop.guard(queue_size=10)
    guard.check_many(range(25), [{"x": 1}] * 25, [1.5] * 25)
    loop.close()
    assert (loop.status().predictions, loop.status().guard_drops) == (10, 15)


def test_errors_name_an_unknown_setting_and_a_missing_policy(tmp_path):
    with pytest.raises(ConfigError, match="Did you mean target_rejection"):
        Loop("eta", target_rejections=0.1)
    with pytest.raises(InputError, match="no policy yet"):
        Simulation().loop.save_policy(tmp_path / "policy.json")
