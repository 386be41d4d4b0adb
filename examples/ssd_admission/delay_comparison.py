"""Compare the delay from the calibrated median with a fixed delay that hedges the same share of the reads."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd
import simpy

from examples.common.trial import Trial
from examples.ssd_admission.delayed_hedging import SETTINGS, DeadlineDelay, simulate_delayed_hedging
from examples.ssd_admission.devices import FEATURES
from examples.ssd_admission.metrics import TAIL_CHANGE_METRIC
from trimtab import Guard, Reason, Verdict

DELAY_TABLE, GAP_METRIC = "Hedging after a delay", "gap in p99.9 to the fixed delay"
_FIXED_DELAY_ITERATION_COUNT = 3


class UncalibratedGuard(Guard):
    """Accepts every prediction, and gives it as the median."""

    def __init__(self) -> None:
        super().__init__("uncalibrated", None)

    def check(self, request_id: Any, features: Any, prediction: Any, **options: Any) -> Verdict:
        return Verdict(True, Reason.TRUSTED, quantiles=frozendict({0.5: prediction}))


def compare_delays(
    trial: Trial,
    reference_reads: pd.DataFrame,
    reads: pd.DataFrame,
    background_reads: pd.DataFrame,
    compute_metrics: Callable[[pd.DataFrame], dict[str, float]],
) -> None:
    """Record each delay's metrics, with and without the classifier's routing. Reads include `predicted_latency`."""
    reference = reference_reads[FEATURES].assign(
        prediction=reference_reads.predicted_latency, label=reference_reads.latency
    )

    def simulate_deadline(simulate: Callable[..., pd.DataFrame], env: simpy.Environment, guard: Guard) -> pd.DataFrame:
        delay = DeadlineDelay(reference)
        return simulate(env, guard, compute_delay=delay.compute_seconds, record_hedge=delay.record_hedge)

    for routing, is_redirected in {"primary first": False, "classifier": reads.prediction == "slow"}.items():
        inputs = {"reads": reads.assign(is_redirected=is_redirected), "background_reads": background_reads}
        simulate = partial(simulate_delayed_hedging, **inputs)
        with trial.deploy(reference, reads.time.iloc[-1], 0.1, **SETTINGS) as deployment:
            decisions = simulate_deadline(simulate, deployment.env, deployment.create_guard())
        metrics, fixed_metrics = compute_metrics(decisions), compute_metrics(simulate_fixed_delay(simulate, decisions))
        gap = metrics[TAIL_CHANGE_METRIC] - fixed_metrics[TAIL_CHANGE_METRIC]
        uncalibrated_metrics = compute_metrics(simulate_deadline(simulate, simpy.Environment(), UncalibratedGuard()))
        trial.record(DELAY_TABLE, f"{routing}, fixed delay", fixed_metrics)
        trial.record(DELAY_TABLE, f"{routing}, calibrated median", metrics | {GAP_METRIC: gap})
        trial.record(DELAY_TABLE, f"{routing}, uncalibrated prediction", uncalibrated_metrics)


def simulate_fixed_delay(simulate: Callable[..., pd.DataFrame], decisions: pd.DataFrame) -> pd.DataFrame:
    """Return the decisions of the fixed delay, chosen in hindsight, that hedges as many reads as `decisions`.

    Hedges queue with redirected reads and so change their latency. The delay is then found by fixed-point iteration.
    """
    level = 1 - decisions.hedged.mean()
    for _ in range(_FIXED_DELAY_ITERATION_COUNT):
        first_latencies = decisions.first_latency
        delay_seconds = first_latencies.quantile(level)
        decisions = simulate(
            simpy.Environment(), UncalibratedGuard(), compute_delay=lambda _, seconds=delay_seconds: seconds
        )
        if decisions.first_latency.equals(first_latencies):
            break
    return decisions
