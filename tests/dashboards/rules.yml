# promtool test rules tests/dashboards/rules.yml
rule_files: [../../deploy/prometheus/pipeline.rules.yml, ../../deploy/prometheus/models.rules.yml]
evaluation_interval: 1m

tests:
  - name: no alert fires for one restart, shrinking lag and an idle partition (the cases below fire each rule)
    interval: 1m
    input_series:
      - {series: 'up{job="t",instance="a"}', values: 1x10 0 0 1x30}
      - {series: 'up{job="another",instance="z"}', values: 0x45}
      - {series: 'process_start_time_seconds{job="another",instance="z"}', values: 0+60x45}
      - {series: 'trimtab_worker_ready{job="t",instance="a"}', values: 1x10 stale _ 1x30}
      - {series: 'trimtab_condition{job="t",instance="a",model="m"}', values: 0x10 stale _ 0x30}
      - {series: 'trimtab_consumer_lag_records{job="t",instance="a",topic="p"}', values: 0x12 90000-2900x30}
      - {series: 'trimtab_blocks_total{job="t",instance="a",partition="0"}', values: 7x45}
      - {series: 'trimtab_last_checkpoint_timestamp_seconds{job="t",instance="a",partition="0"}', values: 0x45}
      - {series: 'trimtab_predictions_total{job="t",instance="a",model="m"}', values: 0+1000x45}
      - {series: 'trimtab_labels_total{job="t",instance="a",model="m"}', values: 0x45}
      - {series: 'trimtab_dead_letters_total{job="t",instance="a",model="m"}', values: 0+1x45}
      - {series: 'trimtab_guard_drops_total{job="t",instance="a",model="m"}', values: 0x5 50x40}
      - {series: 'trimtab_policy_version{job="t",instance="a",model="m"}', values: 5+240x45}
      - {series: 'trimtab_guard_policy_version{job="t",instance="a",model="m"}', values: 4+240x45}
      - {series: 'trimtab_destination_retrying{job="t",instance="a",destination="slack"}', values: 0x5 1x2 0x35}
      - {series: 'trimtab_notifications_dropped_total{job="t",instance="a",destination="slack"}', values: 0x45}
      - {series: 'trimtab_alert_firing{job="t",instance="a",model="m",kind="performance",severity="info"}', values: 1x45}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 42m, exp_samples: []}

  - name: three alerts fire when the only worker stops
    interval: 1m
    input_series:
      - {series: 'up{job="t",instance="a"}', values: 1x5 0x20}
      - {series: 'trimtab_worker_ready{job="t",instance="a"}', values: 1x5 stale}
      - {series: 'trimtab_condition{job="t",instance="a",model="m"}', values: 0x5 stale}
    promql_expr_test:
      - expr: &firing count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="TrimtabNoWorker",severity="critical"}', value: 1}
          - {labels: '{alertname="TrimtabWorkerDown",severity="warning"}', value: 1}
          - {labels: '{alertname="TrimtabModelUnwatched",severity="warning"}', value: 1}

  - name: every other pipeline alert fires when one of two workers has its fault
    interval: 1m
    input_series:
      - {series: 'trimtab_worker_ready{job="t",instance="a"}', values: 0x30}
      - {series: 'trimtab_worker_ready{job="t",instance="b"}', values: 1x30}
      - {series: 'process_start_time_seconds{job="t",instance="a"}', values: 0+60x30}
      - {series: 'trimtab_consumer_lag_records{job="t",instance="a",topic="p"}', values: 0+500x30}
      - {series: 'trimtab_blocks_total{job="t",instance="a",partition="0"}', values: 0+9x30}
      - {series: 'trimtab_last_checkpoint_timestamp_seconds{job="t",instance="a",partition="0"}', values: 0x30}
      - {series: 'trimtab_predictions_total{job="t",instance="a",model="m"}', values: 0+1000x30}
      - {series: 'trimtab_labels_total{job="t",instance="a",model="m"}', values: 0x30}
      - {series: 'trimtab_dead_letters_total{job="t",instance="a",model="m"}', values: 0+50x30}
      - {series: 'trimtab_guard_drops_total{job="t",instance="a",model="m"}', values: 0+5x30}
      - {series: 'trimtab_policy_version{job="t",instance="a",model="m"}', values: 5+240x30}
      - {series: 'trimtab_guard_policy_version{job="t",instance="a",model="m"}', values: 5x30}
      - {series: 'trimtab_destination_retrying{job="t",instance="a",destination="webhook"}', values: 1x30}
      - {series: 'trimtab_notifications_dropped_total{job="t",instance="a",destination="slack"}', values: 0x5 1x25}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="TrimtabWorkerNotReady",severity="warning"}', value: 1}
          - {labels: '{alertname="TrimtabWorkerRestarting",severity="warning"}', value: 1}
          - {labels: '{alertname="TrimtabFallingBehind",severity="warning"}', value: 1}
          - {labels: '{alertname="TrimtabCheckpointOld",severity="warning"}', value: 1}
          - {labels: '{alertname="TrimtabDeadLetters",severity="warning"}', value: 1}
          - {labels: '{alertname="TrimtabGuardDrops",severity="warning"}', value: 1}
          - {labels: '{alertname="TrimtabGuardsBehind",severity="warning"}', value: 1}
          - {labels: '{alertname="TrimtabDestinationFailing",severity="warning"}', value: 2}

  - name: a model alert names its cause, keeps firing during a rebalance and resolves
    interval: 1m
    input_series:
      - {series: 'trimtab_worker_ready{job="t",instance="b"}', values: 1x20}
      - {series: 'trimtab_alert_firing{job="t",instance="a",model="m",kind="coverage",severity="warning"}', values: 1x3 stale}
      - {series: 'trimtab_alert_firing{job="t",instance="b",model="m",kind="coverage",severity="warning"}', values: _x5 1x5 stale}
      - {series: 'trimtab_alert_cause_ratio{job="t",instance="a",model="m",kind="coverage",feature="zone"}', values: 0.7x3}
      - {series: 'trimtab_alert_cause_ratio{job="t",instance="a",model="m",kind="coverage",feature="km"}', values: 0.3x3}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: [{labels: '{alertname="TrimtabCoverage",severity="warning"}', value: 1}]}
      - {expr: *firing, eval_time: 14m, exp_samples: []}
    alert_rule_test:
      - alertname: TrimtabCoverage
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: t, model: m, kind: coverage, severity: warning}
            exp_annotations:
              summary: "m: Coverage is too low. Strongest cause: zone."
              description: >-
                Labels keep falling outside their intervals or class sets about twice as often as they should. Inform
                the people who use the intervals or class sets. If the policy is pinned, run `trimtab policy unpin m`.
                Otherwise the intervals or class sets grow automatically as labels arrive.
              runbook_url: http://localhost:3000/d/trimtab-runbook?viewPanel=7
              dashboard_url: http://localhost:3000/d/trimtab-model?var-model=m

  - name: a telemetry alert names the cause of each open problem
    interval: 1m
    input_series:
      - {series: 'trimtab_alert_firing{job="t",instance="a",model="m",kind="telemetry",severity="warning"}', values: 1x3}
      - {series: 'trimtab_open_problems{job="t",instance="a",model="m",cause="records_deleted"}', values: 1x3}
      - {series: 'trimtab_open_problems{job="t",instance="a",model="other",cause="guard_drops"}', values: 1x3}
    alert_rule_test:
      - alertname: TrimtabTelemetry
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: t, model: m, kind: telemetry, severity: warning}
            exp_annotations:
              summary: "m: Monitoring is incomplete. Cause: records_deleted."
              description: >-
                trimtab has lost or discarded data, or cannot see or protect part of the model's traffic. Its figures
                may miss a degradation. A one-off loss resolves after an hour. Run `trimtab status m`, which lists each
                open problem. If Kafka deleted unread records, raise that topic's retention above the longest outage of
                the workers. For dead letters, read their `cause` in the dead-letter topic, and fix the producer or the
                mapping. For guard drops or a stale policy, read `guard.stats()` and the service's log. Check that the
                service can reach Kafka, and upgrade a guard that refuses policies. For any other cause, follow the
                alert's summary and read the workers' log.
              runbook_url: http://localhost:3000/d/trimtab-runbook?viewPanel=10
              dashboard_url: http://localhost:3000/d/trimtab-model?var-model=m

  - name: a silence applies to its model and kind, also during a rebalance, until it ends
    interval: 1m
    input_series:
      - {series: 'trimtab_worker_ready{job="t",instance="a"}', values: 1x40}
      - {series: 'trimtab_silenced{job="t",instance="a",model="m",kind="telemetry"}', values: 1x14 stale}
      - {series: 'trimtab_silenced{job="t",instance="b",model="m",kind="telemetry"}', values: _x16 1x4 stale}
      - {series: 'trimtab_alert_firing{job="t",instance="a",model="m",kind="telemetry",severity="warning"}', values: 1x40}
      - {series: 'trimtab_alert_firing{job="t",instance="a",model="m",kind="coverage",severity="warning"}', values: 1x40}
      - {series: 'trimtab_alert_firing{job="t",instance="a",model="n",kind="telemetry",severity="warning"}', values: 1x40}
      - {series: 'trimtab_guard_drops_total{job="t",instance="a",model="m"}', values: 0+5x40}
    promql_expr_test:
      - expr: count by (alertname, model) (count_over_time(ALERTS{alertstate="firing"}[1h]))
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="TrimtabCoverage",model="m"}', value: 1}
          - {labels: '{alertname="TrimtabTelemetry",model="n"}', value: 1}
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="TrimtabCoverage",severity="warning"}', value: 1}
          - {labels: '{alertname="TrimtabTelemetry",severity="warning"}', value: 2}
          - {labels: '{alertname="TrimtabGuardDrops",severity="warning"}', value: 1}
