"""The estimator `auto`: select one candidate, or a weighted pair, by its loss on held-out labels."""

from itertools import combinations

import msgspec

from trimtab.calibration.fitting.training_set import TrainingSet
from trimtab.columnar.table import Array

type Ensemble = dict[str, float]  # The weight of each candidate, by name.

_LOSS_HALF_LIFE_LABELS = 2_000
_LOSS_PENALTY_PER_COMPONENT = 0.002  # A second component must lower the loss by this share.
_PAIR_WEIGHTS = (0.75, 0.5, 0.25)


def format_ensemble(ensemble: Ensemble) -> str:
    return " + ".join(name if weight == 1 else f"{weight:.0%} {name}" for name, weight in ensemble.items())


def list_ensembles_within_budget(latencies: dict[str, float], budget_microseconds: float) -> list[Ensemble]:
    """Return at least one ensemble of the candidates in `latencies`, whose values are microseconds per request.

    If `learned` fits the budget, it has at least half of the weight in each. Losses from normal traffic do not show
    which candidate would detect a new region of bad predictions, and trees do detect one.
    """
    ensembles: list[Ensemble] = [{name: 1.0} for name in latencies]
    for first, second in combinations(latencies, 2):
        ensembles += [{first: weight, second: 1 - weight} for weight in _PAIR_WEIGHTS]
    ensembles = [ensemble for ensemble in ensembles if sum(latencies[name] for name in ensemble) <= budget_microseconds]
    return [ensemble for ensemble in ensembles if ensemble.get("learned", 0) >= 0.5] or ensembles or [{"plain": 1.0}]


class ModelSelection(msgspec.Struct):
    """Exponentially decayed sums of held-out losses."""

    losses: dict[str, float] = {}  # Keyed by `format_ensemble`.
    label_count: float = 0.0  # Decayed in the same way.

    def update_losses(self, estimates: dict[str, Array], ensembles: list[Ensemble], held_out: TrainingSet) -> None:
        """Add each ensemble's loss on `held_out`, from each candidate's `estimates` for those rows.

        If the set of ensembles has changed, earlier losses are not comparable and are discarded.
        """
        new_losses = {
            format_ensemble(ensemble): held_out.task.compute_loss(
                sum(weight * estimates[name] for name, weight in ensemble.items()),
                held_out.residuals,
                held_out.weights,
                held_out.tail_probability,
            )
            for ensemble in ensembles
            if ensemble.keys() <= estimates.keys()
        }
        row_count = len(held_out.residuals)
        decay = 0.5 ** (row_count / _LOSS_HALF_LIFE_LABELS) if new_losses.keys() == self.losses.keys() else 0.0
        self.losses = {name: decay * self.losses.get(name, 0) + loss for name, loss in new_losses.items()}
        self.label_count = decay * self.label_count + row_count

    def select_ensemble(self, ensembles: list[Ensemble]) -> tuple[Ensemble, str]:
        """Return the ensemble with the lowest penalized loss, and its description for `status`."""
        ranked = sorted(
            (ensemble for ensemble in ensembles if format_ensemble(ensemble) in self.losses),
            key=lambda ensemble: (
                self.losses[format_ensemble(ensemble)] * (1 + _LOSS_PENALTY_PER_COMPONENT * len(ensemble))
            ),
        )
        if len(ranked) < 2:
            explanation = "the default for this latency_budget; no other candidate has been compared with it"
            return ensembles[0], f"{format_ensemble(ensembles[0])}: {explanation}"
        best_name, worst_name = format_ensemble(ranked[0]), format_ensemble(ranked[-1])
        improvement = 1 - self.losses[best_name] / (self.losses[worst_name] or 1)
        return ranked[0], (
            f"{best_name}: the best of {len(ranked)} candidates within latency_budget, on about {self.label_count:.0f} "
            f"held-out labels. Its loss is {improvement:.0%} lower than that of the worst ({worst_name})"
        )
