"""A controller that sends a read to the other device if the first is late. The verdict's median sets the delay."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
import simpy

from examples.ssd_admission.devices import FEATURES, Replica
from trimtab import Guard, Verdict

# Only the delay starts a hedge, so no prediction is to be rejected.
SETTINGS = {"quantiles": [0.5], "target_rejection": 0, "max_risk": 1}
TARGET_HEDGED_SHARE = 0.05
_LEAD_FACTOR = 0.75  # The time that a hedge is expected to take, as a share of the read's median latency.
_STEP_SHARE = 0.001  # The increase of the deadline for each hedge, as a share of its initial value.


class DeadlineDelay:
    """Starts a hedge so that it finishes at a deadline. An integral controller moves the deadline.

    A read with a high median is part of a large burst, whose hedges queue at the other device. It is therefore hedged
    earlier than other reads. With `Hedged`, pass `delay=compute_seconds`, and call `record_hedge` in `second`.
    """

    def __init__(self, reference: pd.DataFrame) -> None:
        """Start at the deadline that hedges `TARGET_HEDGED_SHARE` of `reference`, whose columns are in seconds."""
        deadlines = reference.label + _LEAD_FACTOR * reference.prediction
        self._deadline_seconds = float(deadlines.quantile(1 - TARGET_HEDGED_SHARE))
        self._step_seconds = _STEP_SHARE * self._deadline_seconds

    def compute_seconds(self, verdict: Verdict) -> float:
        self._deadline_seconds -= TARGET_HEDGED_SHARE * self._step_seconds
        return self._deadline_seconds - _LEAD_FACTOR * verdict.quantiles.get(0.5, 0.0)

    def record_hedge(self) -> None:
        self._deadline_seconds += self._step_seconds


def simulate_delayed_hedging(
    env: simpy.Environment,
    guard: Guard,
    reads: pd.DataFrame,
    background_reads: pd.DataFrame,
    compute_delay: Callable[[Verdict], float],
    record_hedge: Callable[[], None] = lambda: None,
) -> pd.DataFrame:
    """Return one decision per read, with `latency`, `first_latency` and `background_delay` in seconds.

    `reads` includes `predicted_latency` on the primary, and `is_redirected`: whether the replica gets the read first.
    This is what `Hedged` does with a `delay`, but its threads cannot run in simulated time.
    """
    replica = Replica(background_reads, reads.time.iloc[-1])
    latencies, first_latencies, background_delays = np.zeros((3, len(reads)))
    is_hedged = np.zeros(len(reads), bool)

    def serve_read(index: int, read: tuple, features: dict[str, float]) -> Iterator[simpy.Event]:
        def submit_to_primary() -> float:
            # The label is the primary's own latency, also if the replica finishes earlier.
            env.timeout(read.latency).callbacks.append(lambda _: guard.label(index, read.latency))
            return read.latency

        def submit_to_replica() -> float:
            latency, background_delays[index] = replica.submit_read(env.now, read.bytes)
            return latency

        first, second = (submit_to_primary, submit_to_replica)[:: -1 if read.is_redirected else 1]
        verdict = guard.check(index, features, read.predicted_latency)
        delay_seconds = max(compute_delay(verdict), 0.0) if verdict.accepted else 0.0
        latencies[index] = first_latencies[index] = first()
        if first_latencies[index] > delay_seconds:
            yield env.timeout(delay_seconds)
            record_hedge()
            is_hedged[index], latencies[index] = True, min(first_latencies[index], delay_seconds + second())

    def admit_reads() -> Iterator[simpy.Event]:
        processes = []
        for read, features in zip(reads.itertuples(), reads[FEATURES].to_dict("records"), strict=True):
            yield env.timeout(max(read.time - env.now, 0))
            processes.append(env.process(serve_read(len(processes), read, features)))
        yield env.all_of(processes)

    env.run(env.process(admit_reads()))
    return pd.DataFrame(
        {
            "hedged": is_hedged,
            "sent_to_replica": is_hedged | reads.is_redirected.to_numpy(),
            "latency": latencies,
            "first_latency": first_latencies,
            "background_delay": background_delays,
        }
    )
