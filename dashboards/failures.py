"""The failures of trimtab itself, each with the Prometheus rule that detects it and its runbook entry."""

from typing import NamedTuple

from trimtab.alerts.runbook import RunbookEntry

# The right side of an `and`. It selects trimtab's workers, because other targets also have `up` and `process_` metrics.
_IS_WORKER = "on (job, instance) max_over_time(trimtab_worker_ready[1d])"
_LAG = "sum by (job, topic) (trimtab_consumer_lag_records)"
_EARLIER_LAG = "sum by (job, topic) (trimtab_consumer_lag_records offset 10m)"


class Failure(NamedTuple):
    query: str
    min_duration: str  # The rule's `for` clause.
    subject_label: str | None  # The label that identifies the affected worker, model or topic.
    entry: RunbookEntry
    severity: str = "warning"
    alert_kind: str | None = None  # The kind of model alert that reports the same failure. Its silence applies.


def _build_model_rate(counter):
    return f"sum by (job, model) (rate(trimtab_{counter}_total[5m]))"


FAILURES = frozendict(
    TrimtabNoWorker=Failure(
        query="absent(trimtab_worker_ready == 1)",
        min_duration="3m",
        subject_label=None,
        entry=RunbookEntry(
            "No worker is ready",
            "Guards keep their last policy, so services continue to work. Policies are not updated, and no model "
            "alert can fire.",
            (
                "Read the last lines of a worker's log. A worker that exits logs the cause.",
                "Check that Kafka is running, and start `trimtab run`. It resumes from its checkpoint.",
                "If workers are running, check that Prometheus can reach the host and port in their `[metrics]`.",
            ),
        ),
        severity="critical",
    ),
    TrimtabWorkerDown=Failure(
        query=f"up == 0 and {_IS_WORKER}",
        min_duration="3m",
        subject_label="instance",
        entry=RunbookEntry(
            "A worker is down",
            "Prometheus cannot scrape this worker. If it has stopped, any other workers now monitor its models.",
            ("Read its log, and restart it. If you removed it on purpose, remove it from Prometheus's targets.",),
        ),
    ),
    TrimtabWorkerNotReady=Failure(
        query="trimtab_worker_ready == 0",
        min_duration="5m",
        subject_label="instance",
        entry=RunbookEntry(
            "A worker is not ready",
            "The worker is running, but its readiness check fails.",
            (
                "Request its `/readyz` endpoint. The response says what the worker is waiting for.",
                "Check Kafka. Also check whether another worker repeatedly joins and leaves the consumer group.",
            ),
        ),
    ),
    TrimtabWorkerRestarting=Failure(
        query=f"changes(process_start_time_seconds[30m]) > 3 and {_IS_WORKER}",
        min_duration="0m",
        subject_label="instance",
        entry=RunbookEntry(
            "A worker restarts repeatedly",
            "The worker has restarted more than 3 times in 30 minutes. Each restart pauses all workers for a "
            "rebalance.",
            (
                "Read its log from just before a restart. If it ran out of memory, lower `max_pending` or give it "
                "more memory.",
            ),
        ),
    ),
    TrimtabModelUnwatched=Failure(
        query="max by (job, model) (max_over_time(trimtab_condition[1d])) unless on (job, model) trimtab_condition",
        min_duration="5m",
        subject_label="model",
        entry=RunbookEntry(
            "No worker monitors this model",
            "A worker monitored this model within the last day. Now its policy is not updated, and its alerts cannot "
            "fire.",
            (
                "Run `trimtab status MODEL`. If the status is not stale, a worker monitors the model, but Prometheus "
                "does not scrape that worker.",
                "Otherwise look for a worker that is down or not ready.",
            ),
        ),
    ),
    TrimtabFallingBehind=Failure(
        query=f"{_LAG} > 1000 and {_LAG} > {_EARLIER_LAG}",
        min_duration="10m",
        subject_label="topic",
        entry=RunbookEntry(
            "Consumer lag is growing",
            "Records arrive faster than workers process them, so policies and alerts are delayed.",
            (
                "Check the CPU panel of the Pipeline dashboard. If a worker uses almost one core, add a worker.",
                "A model cannot be split between workers. If one model uses all of a worker's core, give that worker "
                "a faster CPU.",
            ),
        ),
    ),
    TrimtabCheckpointOld=Failure(
        query="time() - trimtab_last_checkpoint_timestamp_seconds > 600 "
        "and on (job, instance, partition) rate(trimtab_blocks_total[5m] offset 5m) > 0",
        min_duration="1m",
        subject_label="instance",
        entry=RunbookEntry(
            "Checkpoints are not being written",
            "A partition has had traffic, but no checkpoint for 10 minutes. After a crash, a worker would have to "
            "process all of that traffic again.",
            ("Read the worker's log, and check that Kafka accepts writes to the checkpoint topic.",),
        ),
    ),
    TrimtabDeadLetters=Failure(
        query=f"{_build_model_rate('dead_letters')} > "
        f"0.01 * ({_build_model_rate('predictions')} + {_build_model_rate('labels')})",
        min_duration="10m",
        subject_label="model",
        entry=RunbookEntry(
            "Records cannot be decoded",
            "More than 1% of this model's records are going to the dead-letter topic.",
            (
                "Read the dead-letter topic. It gives each record's topic, partition and offset, and the cause.",
                "Fix the producer or the mapping.",
            ),
        ),
        alert_kind="telemetry",
    ),
    TrimtabGuardDrops=Failure(
        query=f"{_build_model_rate('guard_drops')} > 0",
        min_duration="10m",
        subject_label="model",
        entry=RunbookEntry(
            "Guards are dropping telemetry",
            "Verdicts are not affected, but trimtab receives only part of the traffic.",
            (
                "Check the service's connection to Kafka. If events are dropped only during bursts of traffic, raise "
                "the guard's `queue_size`.",
            ),
        ),
        alert_kind="telemetry",
    ),
    TrimtabGuardsBehind=Failure(
        query="max by (job, model) (trimtab_guard_policy_version) < "
        f"max by (job, model) (trimtab_policy_version offset 10m) and {_build_model_rate('predictions')} > 0",
        min_duration="5m",
        subject_label="model",
        entry=RunbookEntry(
            "Guards use an old policy",
            "Guards compute verdicts with a policy that was replaced more than 10 minutes ago.",
            (
                "Check `guard.stats()` in the service. If `refused_policies` is above 0, upgrade its trimtab.",
                "Otherwise check that the service has permission to read the policy topic.",
            ),
        ),
        alert_kind="telemetry",
    ),
    TrimtabDestinationFailing=Failure(
        query="max by (job, destination) (trimtab_destination_retrying) == 1 or "
        "sum by (job, destination) (increase(trimtab_notifications_dropped_total[1h])) > 0",
        min_duration="5m",
        subject_label="destination",
        entry=RunbookEntry(
            "Notifications are not delivered",
            "This destination cannot be reached or refuses messages, so nobody is told about incidents there.",
            (
                "Run `trimtab status`. It shows the destination's answer, and the incidents that are open.",
                "Check the destination and its URL. A Slack webhook stops working when it is revoked, or when its "
                "channel is archived.",
                "A refused notification is not sent again. Read `trimtab.incidents` for those that you missed.",
            ),
        ),
    ),
)
