"""The fault injection scenarios, and whether trimtab's alerts detected each fault."""

from collections.abc import Callable, Iterator
from math import inf
from typing import NamedTuple

import pandas as pd
import simpy

from examples.common.trial import Trial
from trimtab import Guard

ALERTS_TABLE = "What trimtab raised"
FAULT_TASK_INDEX = 3_000  # trimtab needs the first 2,400 predictions to learn the baseline feature importances.
HEALTHY_SCENARIO = "healthy"
OBSERVE_SCENARIO = "observe left on"
BAD_VERSION_SCENARIO = "bad version"
OVERHEAT_SCENARIO = "a pool overheats"
_POLL_INTERVAL_SECONDS = 300


class ExpectedAlert(NamedTuple):
    """The alert that a fault should raise."""

    kind: str
    severity: str
    # A predicate on the features that the alert names as causes. They distinguish the conditions of `decision_rate`.
    matches_features: Callable[[tuple[str, ...]], bool] = lambda _: True


EXPECTED_ALERTS = {
    # An alert for `max_model_share` alone names no feature.
    OBSERVE_SCENARIO: ExpectedAlert("decision_rate", "warning", lambda features: not features),
    BAD_VERSION_SCENARIO: ExpectedAlert("importance_drift", "critical"),
    OVERHEAT_SCENARIO: ExpectedAlert("decision_rate", "warning", lambda features: "decision" in features),
}


class AlertRecorder:
    """Polls `guard.alerts()`, and records each alert above `info` with the number of tasks that had arrived."""

    def __init__(self, env: simpy.Environment, guard: Guard, arrival_times: pd.Series) -> None:
        # By kind, severity, features and summary.
        self._first_task_indices: dict[tuple[str, str, tuple[str, ...], str], int] = {}
        env.process(self._poll_alerts(env, guard, arrival_times))

    def _poll_alerts(self, env: simpy.Environment, guard: Guard, arrival_times: pd.Series) -> Iterator[simpy.Event]:
        while env.now < arrival_times.iloc[-1]:  # The lack of traffic after the last task is not a fault.
            for alert in guard.alerts():
                if alert.severity != "info":
                    key = (alert.kind, alert.severity, alert.features, alert.summary)
                    self._first_task_indices.setdefault(key, arrival_times.searchsorted(env.now))
            yield env.timeout(_POLL_INTERVAL_SECONDS)

    def record_results(self, trial: Trial, scenario: str) -> None:
        """Print the first alert of each kind and severity. Record the false alerts and the delays, in tasks."""
        rows = [(*key, task_index) for key, task_index in self._first_task_indices.items()]
        alerts = pd.DataFrame(rows, columns=["kind", "severity", "features", "summary", "task_index"])
        first_alerts = trial.plot_data[f"{scenario}: alerts"] = alerts.drop_duplicates(["kind", "severity"])
        for alert in first_alerts.itertuples():
            print(
                f"  {scenario}, at task {alert.task_index}: {alert.severity} {alert.kind}. {alert.summary}", flush=True
            )
        fault_index = {HEALTHY_SCENARIO: inf, OBSERVE_SCENARIO: 0}.get(scenario, FAULT_TASK_INDEX)
        metrics = {"false pages": (first_alerts.task_index < fault_index).sum()}
        if expected := EXPECTED_ALERTS.get(scenario):
            alerts = alerts[alerts.task_index >= fault_index]
            matches = alerts[
                (alerts.kind == expected.kind)
                & (alerts.severity == expected.severity)
                & alerts.features.map(expected.matches_features).astype(bool)
            ]
            hold_index = alerts.task_index[alerts.severity == "critical"].min()  # NaN if there was no hold.
            if scenario == OVERHEAT_SCENARIO:  # A hold also shifts the decisions, so later alerts do not count.
                matches = matches[~(matches.task_index >= hold_index)]
            indices = pd.Series({"tasks until caught": matches.task_index.min(), "tasks until held": hold_index})
            metrics |= {"caught, %": 100 * (not matches.empty), "held, %": 100 * pd.notna(hold_index)}
            metrics |= dict((indices - fault_index).dropna())
        trial.record(ALERTS_TABLE, scenario, metrics)
