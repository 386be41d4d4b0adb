"""A scheduling decision, and the audit record that is sent for it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec

from examples.gpu_scheduler.model import Features
from examples.gpu_scheduler.resources import Task
from examples.gpu_scheduler.rules import Candidate

_MAX_NODES_PER_NOTE = 150  # Fits the 64 kB limit of a note, even with Kubernetes's longest names (253 characters).


@dataclass
class Ranking:
    """The model's predictions for the eligible nodes."""

    best: Candidate  # The candidate with the lowest predicted slowdown.
    features: Features  # Of `best`.
    importances: dict[str, float]  # Each feature's contribution to the slowdown of `best`.
    slowdowns: dict[str, float]  # By node name.

    @property
    def best_slowdown(self) -> float:
        return self.slowdowns[self.best.node.name]


@dataclass(kw_only=True)
class Decision:
    """The result of one attempt to schedule a task."""

    unix_seconds: float
    task: Task
    candidates: list[Candidate]  # The rules' choice is first.
    selected: Candidate | None = None  # None if no node is eligible.
    ranking: Ranking | None = None  # None if the model made no prediction.
    fallback_reason: str | None = None  # Why the rules decided instead of the model.

    @property
    def request_id(self) -> str:
        return self.task.name if self.selected else f"{self.task.name}:failed"

    @property
    def type(self) -> str:
        return "failed" if not self.selected else "rule_based" if self.fallback_reason else "ai_optimized"

    @property
    def overridden_policies(self) -> list[str]:
        """The policies on which the rules' choice scores higher than the selected node."""
        selected_scores = self.selected.scores if self.selected else {}
        return [name for name, score in selected_scores.items() if score < self.candidates[0].scores[name]]

    @property
    def reason(self) -> str:
        if not self.selected:
            counts = Counter(candidate.ruled_out for candidate in self.candidates).most_common()
            causes = ", ".join(f"{cause} ({node_count})" for cause, node_count in counts)
            return f"No node is eligible. Ruled out by: {causes or 'no nodes'}."
        eligible_count = sum(not candidate.ruled_out for candidate in self.candidates)
        scope = f"of {eligible_count} eligible nodes" if eligible_count > 1 else "as the only eligible node"
        rules_choice = self.candidates[0].node.name
        if self.fallback_reason or not self.ranking:
            return f"The rules scored {rules_choice} highest {scope}. {self.fallback_reason}"
        comparison = (
            "The rules agree."
            if self.selected is self.candidates[0]
            else f"The rules would choose {rules_choice}, with slowdown {self.ranking.slowdowns[rules_choice]:.2f}."
        )
        node_name, slowdown = self.selected.node.name, self.ranking.best_slowdown
        return f"The model gave {node_name} the lowest slowdown, {slowdown:.2f}, {scope}. {comparison}"


def build_notes(decision: Decision) -> Iterator[dict[str, Any]]:
    """Yield the record as arguments for `Guard.note`. Candidates that do not fit in the first note follow in others."""
    ranking = decision.ranking
    slowdowns, importances = (ranking.slowdowns, ranking.importances) if ranking else ({}, {})
    rows = [_build_candidate_row(candidate, slowdowns.get(candidate.node.name)) for candidate in decision.candidates]
    yield {
        "time": datetime.fromtimestamp(decision.unix_seconds, UTC),
        "task": msgspec.structs.asdict(decision.task),
        "node": decision.selected.node.name if decision.selected else None,
        "type": decision.type,
        "reason": decision.reason,
        "rules_overridden": decision.overridden_policies,
        "importances": {name: round(importance, 3) for name, importance in importances.items()},
        "candidates": rows[:_MAX_NODES_PER_NOTE],
    }
    for start in range(_MAX_NODES_PER_NOTE, len(rows), _MAX_NODES_PER_NOTE):
        yield {"candidates": rows[start : start + _MAX_NODES_PER_NOTE]}


def _build_candidate_row(candidate: Candidate, slowdown: float | None) -> dict[str, Any]:
    row: dict[str, Any] = {"node": candidate.node.name, "pool": candidate.node.pool}
    if candidate.total_score is not None:
        row |= candidate.scores | {"total": candidate.total_score}
    return row | ({"ruled_out": candidate.ruled_out} if slowdown is None else {"slowdown": round(slowdown, 3)})
