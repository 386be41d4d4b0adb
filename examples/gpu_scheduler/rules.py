"""The first two scheduling layers: hard constraints, then weighted policies."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec

from examples.gpu_scheduler.resources import Node, Task
from trimtab.errors import InputError

DEFAULT_CONFIG_PATH = Path(__file__).with_name("policies.toml")
SCORE_FUNCTIONS = {
    "packing": lambda task, node: node.compute_gpu_utilization(task.gpus * task.gpu_share),
    "affinity": lambda task, node: float(task.data_pool in (None, node.pool)),
    "spread": lambda task, node: 1 / (1 + node.service_classes.count(task.service_class)),
}


class Policy(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One scoring policy. Unless it is `overridable` it is binding: only its highest-scoring nodes stay eligible."""

    weight: Annotated[float, msgspec.Meta(ge=0, le=1e6)]
    overridable: bool


class Candidate(msgspec.Struct):
    """A node, evaluated for one task. It has scores only if it satisfies the hard constraints."""

    node: Node
    scores: dict[str, float] = {}  # By policy name.
    total_score: float | None = None  # The weighted sum of `scores`.
    ruled_out: str | None = None  # The constraint or binding policy that excludes the node. None if it is eligible.


class Rules(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The contents of policies.toml."""

    max_temperature: float  # °C.
    policies: dict[Literal["packing", "affinity", "spread"], Policy]

    @classmethod
    def from_file(cls, path: Path = DEFAULT_CONFIG_PATH) -> Self:
        try:
            return msgspec.toml.decode(path.read_bytes(), type=cls)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InputError(f"{path}: {error}") from error

    def find_violated_constraint(self, task: Task, node: Node) -> str | None:
        """Return the name of the first hard constraint that prevents `task` from running on `node`, or None."""
        if not node.is_healthy:
            return "health"
        if node.temperature is None or not node.temperature <= self.max_temperature:  # NaN also fails.
            return "temperature"
        if task.gpu_types and node.pool not in task.gpu_types:
            return "GPU type"
        if task.cpu > node.free_cpu:
            return "free CPU"
        if task.memory > node.free_memory:
            return "free memory"
        if task.gpus and sorted(node.free_gpus, reverse=True)[task.gpus - 1 : task.gpus] < [task.gpu_share]:
            return "free GPU"
        return None

    def evaluate_nodes(self, task: Task, nodes: Sequence[Node]) -> list[Candidate]:
        """Return one candidate per node: the eligible ones first, by descending total score.

        Ties are broken by node name, so the order of `nodes` does not affect the result.
        """
        candidates = [Candidate(node, ruled_out=self.find_violated_constraint(task, node)) for node in nodes]
        eligible = [candidate for candidate in candidates if not candidate.ruled_out]
        for candidate in eligible:
            # Round before comparing, so that the record shows the exact scores that determined the decision.
            candidate.scores = {name: round(SCORE_FUNCTIONS[name](task, candidate.node), 3) for name in self.policies}
            weighted_scores = (self.policies[name].weight * score for name, score in candidate.scores.items())
            candidate.total_score = round(sum(weighted_scores), 4)
        for name, policy in sorted(self.policies.items(), key=lambda item: -item[1].weight):
            if eligible and not policy.overridable:
                best_score = max(candidate.scores[name] for candidate in eligible)
                for candidate in eligible:
                    candidate.ruled_out = f"binding {name}" if candidate.scores[name] < best_score else None
                eligible = [candidate for candidate in eligible if not candidate.ruled_out]
        return sorted(
            candidates,
            key=lambda candidate: (bool(candidate.ruled_out), -(candidate.total_score or 0), candidate.node.name),
        )
