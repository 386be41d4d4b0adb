"""The scheduler. The rules determine the eligible nodes, and the model selects one if the guard accepts it."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite

from examples.gpu_scheduler.hold import HoldStore
from examples.gpu_scheduler.model import Features, SlowdownModel, extract_features
from examples.gpu_scheduler.record import Decision, Ranking, build_notes
from examples.gpu_scheduler.resources import Node, Task
from examples.gpu_scheduler.rules import Candidate, Rules
from trimtab import Guard, Verdict

SETTINGS = {
    "task": "regression",
    "model_decisions": ["ai_optimized/*"],  # A decision is reported as TYPE/POOL.
    "max_model_share": 0.95,
}


@dataclass
class Scheduler:
    """Assigns tasks to nodes, and reports each decision to `guard`."""

    rules: Rules
    guard: Guard
    model: SlowdownModel | None = None  # None uses only the rules.
    holds: HoldStore | None = None  # None ignores critical alerts.

    def schedule_task(self, task: Task, nodes: Sequence[Node], unix_seconds: float) -> Decision:
        """Select a node and send the audit record. The caller allocates the resources."""
        candidates = self.rules.evaluate_nodes(task, nodes)
        eligible = [candidate for candidate in candidates if not candidate.ruled_out]
        decision = Decision(unix_seconds=unix_seconds, task=task, candidates=candidates)
        if eligible:
            self._select_node(decision, eligible)
        for note in build_notes(decision):
            self.guard.note(decision.request_id, note)
        return decision

    def report_slowdown(self, decision: Decision, slowdown: float) -> None:
        """Send a finished task's slowdown as the label, if it ran on the node that the prediction was for."""
        if decision.ranking and decision.selected is decision.ranking.best:
            self.guard.label(decision.request_id, slowdown)

    def _select_node(self, decision: Decision, eligible: list[Candidate]) -> None:
        """Set `decision.selected` to the model's choice, or to the rules' choice with a `fallback_reason`."""
        decision.selected = eligible[0]
        if self.model is None:
            decision.fallback_reason = "No model is configured."
            return
        hold_reason = self.holds.update_holds(self.guard.alerts()) if self.holds else None
        rows = [extract_features(decision.task, candidate.node) for candidate in eligible]
        for row in rows:
            for name, value in row.items():
                if _is_missing(value):
                    self.guard.failure(decision.request_id, row, LookupError(name))
                    decision.fallback_reason = f"The model's input {name} is missing."
                    return
        try:
            ranking = decision.ranking = rank_candidates(self.model, eligible, rows)
        except Exception as error:
            self.guard.failure(decision.request_id, rows[0], error)
            decision.fallback_reason = f"The model failed: {type(error).__name__}."
            return

        def apply_verdict(verdict: Verdict) -> str:
            if hold_reason:
                decision.fallback_reason = f"A hold is active until an operator clears it. {hold_reason}"
            elif not verdict.accepted:
                decision.fallback_reason = f"The guard rejected the model's choice as {verdict.reason}."
            else:
                decision.selected = ranking.best
            return f"{decision.type}/{decision.selected.node.pool}"

        # The model is also checked during a hold, so that the operator can see whether it has recovered.
        self.guard.check(
            decision.request_id,
            ranking.features,
            ranking.best_slowdown,
            attributions=ranking.importances,
            decision=apply_verdict,
        )


def _is_missing(value: object) -> bool:
    return value is None or value != value  # Only NaN is unequal to itself.


def rank_candidates(model: SlowdownModel, eligible: list[Candidate], rows: list[Features]) -> Ranking:
    """Find the candidate with the lowest predicted slowdown. `rows` has the features of each of `eligible`.

    The model returns only numbers, so it cannot select an ineligible node. Ties keep the rules' order.
    """
    predictions, attributions = model(rows)
    slowdowns = {candidate.node.name: float(value) for candidate, value in zip(eligible, predictions, strict=True)}
    if not all(map(isfinite, slowdowns.values())):
        raise ValueError(f"predicted slowdowns must be finite, got {slowdowns}")
    best_index = min(range(len(rows)), key=lambda index: slowdowns[eligible[index].node.name])
    importances = dict(zip(model.feature_names, map(float, attributions[best_index]), strict=True))
    return Ranking(eligible[best_index], rows[best_index], importances, slowdowns)
