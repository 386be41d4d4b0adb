# Failures of trimtab, which it cannot report itself.
# `make dashboards` generates this file. In your copy, replace http://localhost:3000 with your Grafana's URL.
groups:
- name: trimtab-pipeline
  rules:
  - alert: TrimtabNoWorker
    expr: absent(trimtab_worker_ready == 1)
    for: 3m
    labels:
      severity: critical
    annotations:
      summary: 'trimtab: No worker is ready.'
      description: Guards keep their last policy, so services continue to work. Policies are not updated, and no
        model alert can fire. Read the last lines of a worker's log. A worker that exits logs the cause. Check that
        Kafka is running, and start `trimtab run`. It resumes from its checkpoint. If workers are running, check
        that Prometheus can reach the host and port in their `[metrics]`.
      runbook_url: http://localhost:3000/d/trimtab-runbook?viewPanel=13
      dashboard_url: http://localhost:3000/d/trimtab-pipeline
  - alert: TrimtabWorkerDown
    expr: up == 0 and on (job, instance) max_over_time(trimtab_worker_ready[1d])
    for: 3m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.instance }}: A worker is down.'
      description: Prometheus cannot scrape this worker. If it has stopped, any other workers now monitor its models.
        Read its log, and restart it. If you removed it on purpose, remove it from Prometheus's targets.
      runbook_url: http://localhost:3000/d/trimtab-runbook?viewPanel=14
      dashboard_url: http://localhost:3000/d/trimtab-pipeline
  - alert: TrimtabWorkerNotReady
    expr: trimtab_worker_ready == 0
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.instance }}: A worker is not ready.'
      description: The worker is running, but its readiness check fails. Request its `/readyz` endpoint. The response
        says what the worker is waiting for. Check Kafka. Also check whether another worker repeatedly joins and
        leaves the consumer group.
      runbook_url: http://localhost:3000/d/trimtab-runbook?viewPanel=15
      dashboard_url: http://localhost:3000/d/trimtab-pipeline
  - alert: TrimtabWorkerRestarting
    expr: changes(process_start_time_seconds[30m]) > 3 and on (job, instance) max_over_time(trimtab_worker_ready[1d])
    for: 0m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.instance }}: A worker restarts repeatedly.'
      description: The worker has restarted more than 3 times in 30 minutes. Each restart pauses all workers for
        a rebalance. Read its log from just before a restart. If it ran out of memory, lower `max_pending` or give
        it more memory.
      runbook_url: http://localhost:3000/d/trimtab-runbook?viewPanel=16
      dashboard_url: http://localhost:3000/d/trimtab-pipeline
  - alert: TrimtabModelUnwatched
    expr: max by (job, model) (max_over_time(trimtab_condition[1d])) unless on (job, model) trimtab_condition
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.model }}: No worker monitors this model.'
      description: A worker monitored this model within the last day. Now its policy is not updated, and its alerts
        cannot fire. Run `trimtab status {{ $labels.model }}`. If the status is not stale, a worker monitors the
        model, but Prometheus does not scrape that worker. Otherwise look for a worker that is down or not ready.
      runbook_url: http://localhost:3000/d/trimtab-runbook?viewPanel=17
      dashboard_url: http://localhost:3000/d/trimtab-pipeline
  - alert: TrimtabFallingBehind
    expr: sum by (job, topic) (trimtab_consumer_lag_records) > 1000 and sum by (job, topic) (trimtab_consumer_lag_records)
      > sum by (job, topic) (trimtab_consumer_lag_records offset 10m)
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.topic }}: Consumer lag is growing.'
      description: Records arrive faster than workers process them, so policies and alerts are delayed. Check the
        CPU panel of the Pipeline dashboard. If a worker uses almost one core, add a worker. A model cannot be split
        between workers. If one model uses all of a worker's core, give that worker a faster CPU.
      runbook_url: http://localhost:3000/d/trimtab-runbook?viewPanel=18
      dashboard_url: http://localhost:3000/d/trimtab-pipeline
  - alert: TrimtabCheckpointOld
    expr: time() - trimtab_last_checkpoint_timestamp_seconds > 600 and on (job, instance, partition) rate(trimtab_blocks_total[5m]
      offset 5m) > 0
    for: 1m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.instance }}: Checkpoints are not being written.'
      description: A partition has had traffic, but no checkpoint for 10 minutes. After a crash, a worker would
        have to process all of that traffic again. Read the worker's log, and check that Kafka accepts writes to
        the checkpoint topic.
      runbook_url: http://localhost:3000/d/trimtab-runbook?viewPanel=19
      dashboard_url: http://localhost:3000/d/trimtab-pipeline
  - alert: TrimtabDeadLetters
    expr: (sum by (job, model) (rate(trimtab_dead_letters_total[5m])) > 0.01 * (sum by (job, model) (rate(trimtab_predictions_total[5m]))
      + sum by (job, model) (rate(trimtab_labels_total[5m])))) unless on (job, model) max_over_time(trimtab_silenced{kind="telemetry"}[2m])
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.model }}: Records cannot be decoded.'
      description: More than 1% of this model's records are going to the dead-letter topic. Read the dead-letter
        topic. It gives each record's topic, partition and offset, and the cause. Fix the producer or the mapping.
      runbook_url: http://localhost:3000/d/trimtab-runbook?viewPanel=20
      dashboard_url: http://localhost:3000/d/trimtab-pipeline
  - alert: TrimtabGuardDrops
    expr: (sum by (job, model) (rate(trimtab_guard_drops_total[5m])) > 0) unless on (job, model) max_over_time(trimtab_silenced{kind="telemetry"}[2m])
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.model }}: Guards are dropping telemetry.'
      description: Verdicts are not affected, but trimtab receives only part of the traffic. Check the service's
        connection to Kafka. If events are dropped only during bursts of traffic, raise the guard's `queue_size`.
      runbook_url: http://localhost:3000/d/trimtab-runbook?viewPanel=21
      dashboard_url: http://localhost:3000/d/trimtab-pipeline
  - alert: TrimtabGuardsBehind
    expr: (max by (job, model) (trimtab_guard_policy_version) < max by (job, model) (trimtab_policy_version offset
      10m) and sum by (job, model) (rate(trimtab_predictions_total[5m])) > 0) unless on (job, model) max_over_time(trimtab_silenced{kind="telemetry"}[2m])
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.model }}: Guards use an old policy.'
      description: Guards compute verdicts with a policy that was replaced more than 10 minutes ago. Check `guard.stats()`
        in the service. If `refused_policies` is above 0, upgrade its trimtab. Otherwise check that the service
        has permission to read the policy topic.
      runbook_url: http://localhost:3000/d/trimtab-runbook?viewPanel=22
      dashboard_url: http://localhost:3000/d/trimtab-pipeline
  - alert: TrimtabDestinationFailing
    expr: max by (job, destination) (trimtab_destination_retrying) == 1 or sum by (job, destination) (increase(trimtab_notifications_dropped_total[1h]))
      > 0
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.destination }}: Notifications are not delivered.'
      description: This destination cannot be reached or refuses messages, so nobody is told about incidents there.
        Run `trimtab status`. It shows the destination's answer, and the incidents that are open. Check the destination
        and its URL. A Slack webhook stops working when it is revoked, or when its channel is archived. A refused
        notification is not sent again. Read `trimtab.incidents` for those that you missed.
      runbook_url: http://localhost:3000/d/trimtab-runbook?viewPanel=23
      dashboard_url: http://localhost:3000/d/trimtab-pipeline
