"""The admission controller. It routes each read by the classifier's prediction, or hedges it if that is rejected."""

from collections.abc import Iterator

import pandas as pd
import simpy

from examples.ssd_admission.devices import FEATURES, Replica
from trimtab import Guard

SETTINGS = {"distance_percentile": 90}


def simulate_controller(
    env: simpy.Environment, guard: Guard, reads: pd.DataFrame, background_reads: pd.DataFrame
) -> pd.DataFrame:
    """Return one decision per read, with `latency` and `background_delay` in seconds.

    `reads` includes the classifier's `prediction` and `p_slow`, computed in advance in one batch.
    `background_reads` is the replica's workload.
    """
    replica, decisions = Replica(background_reads, reads.time.iloc[-1]), []

    def admit_reads() -> Iterator[simpy.Event]:
        for read, features in zip(reads.itertuples(), reads[FEATURES].to_dict("records"), strict=True):
            yield env.timeout(max(read.time - env.now, 0))
            probabilities = {"slow": read.p_slow, "fast": 1 - read.p_slow}
            verdict = guard.check(read.Index, features, read.prediction, probabilities=probabilities)
            # A real service would use `Hedged`. Its threads cannot run in simulated time, so take the minimum latency.
            is_hedged, latencies, background_delay = not verdict.accepted, [], 0.0
            if is_hedged or read.prediction == "fast":
                latencies.append(read.latency)
                # Only a read that the primary serves has a label.
                env.timeout(read.latency).callbacks.append(lambda _, read=read: guard.label(read.Index, read.label))
            if sent_to_replica := is_hedged or read.prediction == "slow":
                replica_latency, background_delay = replica.submit_read(env.now, read.bytes)
                latencies.append(replica_latency)
            decisions.append((is_hedged, verdict.uncertainty, sent_to_replica, min(latencies), background_delay))

    env.run(env.process(admit_reads()))
    table = pd.DataFrame(decisions, columns=["hedged", "uncertainty", "sent_to_replica", "latency", "background_delay"])
    return table.assign(rejected=table.hedged)
