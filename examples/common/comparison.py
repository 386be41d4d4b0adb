"""Run one system under each policy: the model alone, the fallback alone, a frozen threshold, and trimtab's loop."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import Any

import numpy as np
import pandas as pd
import simpy

from examples.common.frozen_threshold import FrozenThresholdGuard
from examples.common.trial import Trial
from trimtab import Guard

POLICIES_TABLE = "Policies"
_SWEEP_REJECTION_RATES = (0.03, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8)


@dataclass(kw_only=True)
class Comparison:
    """Simulates a system under several policies, and records the metrics of each in `trial`.

    A `scorer` argument is the guard whose uncertainty a frozen threshold is applied to. None selects the
    uncertainty that the model reports.
    """

    trial: Trial
    # Returns one row per decision. Its columns include `rejected` and `uncertainty`.
    simulate: Callable[[simpy.Environment, Guard], pd.DataFrame]
    compute_metrics: Callable[[pd.DataFrame], dict[str, float]]  # Takes the result of `simulate`.
    cost_metrics: list[str]  # The metrics that the fallback increases.
    loss_metrics: list[str]  # The metrics that the fallback should reduce.
    _decision_cache: dict[tuple[float, Guard | None], pd.DataFrame] = field(default_factory=dict)

    def run_baselines(self) -> None:
        """Run the policies that accept every prediction and reject every prediction."""
        self.run_frozen_threshold("model alone", inf)
        self.run_frozen_threshold("fallback alone", -inf)

    def run_frozen_threshold(self, policy_name: str, threshold: float, scorer: Guard | None = None) -> None:
        self._record_policy(policy_name, self._simulate_frozen_threshold(threshold, scorer))

    def run_loop(self, policy_name: str, scorer: Guard | None, reference: pd.DataFrame, **options: Any) -> None:
        """Run the loop, and record its losses minus those of the frozen threshold that has the same cost.

        `reference` and `options` are passed to `Trial.deploy`.
        """
        with self.trial.deploy(reference, **options) as deployment:
            decisions = self.simulate(deployment.env, deployment.create_guard())
        metrics = self._record_policy(policy_name, decisions)
        sweep = self.trial.plot_data["sweep"] = self._sweep_thresholds(scorer, decisions.rejected.mean())
        for cost in self.cost_metrics:
            curve = sweep.sort_values(cost)
            gaps = {
                loss: metrics[loss] - np.interp(metrics[cost], curve[cost], curve[loss]) for loss in self.loss_metrics
            }
            table = f"The loop minus the frozen threshold with the same {cost} (lower is better)"
            self.trial.record(table, policy_name, gaps)

    def _sweep_thresholds(self, scorer: Guard | None, loop_rejection_rate: float) -> pd.DataFrame:
        """Return one row of metrics per frozen threshold, in order of rejection rate.

        The thresholds are set in hindsight, as quantiles of the uncertainties of the whole simulation.
        """
        all_accepted = self._simulate_frozen_threshold(inf, scorer)
        rejection_rates = sorted([loop_rejection_rate, *(() if self.trial.is_quick else _SWEEP_REJECTION_RATES)])
        thresholds = np.quantile(all_accepted.uncertainty, 1 - np.array(rejection_rates))
        runs = [
            all_accepted,
            *[self._simulate_frozen_threshold(threshold, scorer) for threshold in thresholds],
            self._simulate_frozen_threshold(-inf, None),
        ]
        return pd.DataFrame(map(self.compute_metrics, runs))

    def _simulate_frozen_threshold(self, threshold: float, scorer: Guard | None) -> pd.DataFrame:
        if (threshold, scorer) not in self._decision_cache:
            guard = FrozenThresholdGuard(threshold, scorer)
            self._decision_cache[threshold, scorer] = self.simulate(simpy.Environment(), guard)
        return self._decision_cache[threshold, scorer]

    def _record_policy(self, policy_name: str, decisions: pd.DataFrame) -> dict[str, float]:
        self.trial.plot_data[policy_name] = decisions
        metrics = self.compute_metrics(decisions)
        self.trial.record(POLICIES_TABLE, policy_name, metrics)
        return metrics
