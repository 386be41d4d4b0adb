# The warning and critical alerts of each model. Load this file only if you do not use [notify].
# `make dashboards` generates this file. In your copy, replace http://localhost:3000 with your Grafana's URL.
groups:
- name: trimtab-models
  rules:
  - alert: TrimtabRetrain
    expr: (max by (job, model, version, kind, severity) (max_over_time(trimtab_alert_firing{kind="retrain",severity!="info"}[2m])))
      unless on (job, model) max_over_time(trimtab_silenced{kind="retrain"}[2m])
    annotations:
      summary: '{{ $labels.model }}: The model needs retraining.{{ range printf "topk(1, trimtab_alert_cause_ratio{kind=''retrain'',job=%q,model=%q,version=%q})"
        $labels.job $labels.model $labels.version | query }} Strongest cause: {{ .Labels.feature }}.{{ end }}'
      description: Labels show far more errors than the reference predicts for these inputs, overall or for a class.
        Find out what changed for the inputs that have the errors. If a feature or the labels are faulty, fix their
        source and do not retrain. Check that the fallback can handle its load. If the risk is above `max_risk`
        and the fallback has spare capacity, raise `max_rejection`. Retrain on data from after the degradation began,
        and serve the result as a new version. The alert then resolves automatically.
      runbook_url: http://localhost:3000/d/trimtab-runbook?viewPanel=1
      dashboard_url: http://localhost:3000/d/trimtab-model?var-model={{ $labels.model }}
  - alert: TrimtabPerformance
    expr: (max by (job, model, version, kind, severity) (max_over_time(trimtab_alert_firing{kind="performance",severity!="info"}[2m])))
      unless on (job, model) max_over_time(trimtab_silenced{kind="performance"}[2m])
    annotations:
      summary: '{{ $labels.model }}: Too many predictions are bad.{{ range printf "topk(1, trimtab_alert_cause_ratio{kind=''performance'',job=%q,model=%q,version=%q})"
        $labels.job $labels.model $labels.version | query }} Strongest cause: {{ .Labels.feature }}.{{ end }}'
      description: There are too many errors in a new version, in one slice, for an objective, or because a feature
        is broken. At `info`, the inputs have become harder, or labels have not confirmed an estimate yet. If the
        version has had too many bad predictions since its release, roll it back. If the previous version also has
        too many, retrain again. If a feature is broken, fix its source. If only one slice is affected, check its
        inputs. Then retrain with more rows from that slice. If an objective is not met, check whether the inputs
        have changed. Retrain, or agree on another limit.
      runbook_url: http://localhost:3000/d/trimtab-runbook?viewPanel=2
      dashboard_url: http://localhost:3000/d/trimtab-model?var-model={{ $labels.model }}
  - alert: TrimtabDataQuality
    expr: (max by (job, model, version, kind, severity) (max_over_time(trimtab_alert_firing{kind="data_quality",severity!="info"}[2m])))
      unless on (job, model) max_over_time(trimtab_silenced{kind="data_quality"}[2m])
    annotations:
      summary: '{{ $labels.model }}: A feature is broken.{{ range printf "topk(1, trimtab_alert_cause_ratio{kind=''data_quality'',job=%q,model=%q,version=%q})"
        $labels.job $labels.model $labels.version | query }} Strongest cause: {{ .Labels.feature }}.{{ end }}'
      description: A feature is missing, has a different type, has become constant, is far outside its range, or
        is new. Find the release or job that changed this feature when the alert began. Fix it or roll it back.
        Check the share of bad predictions. If it has not risen, the model depends little on this feature, and the
        fix is less urgent. If the change is intended, run `trimtab reference accept {{ $labels.model }}`.
      runbook_url: http://localhost:3000/d/trimtab-runbook?viewPanel=3
      dashboard_url: http://localhost:3000/d/trimtab-model?var-model={{ $labels.model }}
  - alert: TrimtabImportanceDrift
    expr: (max by (job, model, version, kind, severity) (max_over_time(trimtab_alert_firing{kind="importance_drift",severity!="info"}[2m])))
      unless on (job, model) max_over_time(trimtab_silenced{kind="importance_drift"}[2m])
    annotations:
      summary: '{{ $labels.model }}: Feature importance has changed.{{ range printf "topk(1, trimtab_alert_cause_ratio{kind=''importance_drift'',job=%q,model=%q,version=%q})"
        $labels.job $labels.model $labels.version | query }} Strongest cause: {{ .Labels.feature }}.{{ end }}'
      description: The predictions depend on different features than before. Check whether a new model was released
        without a new `model_version`. Check whether the columns of the features in the alert were swapped. If the
        change is intended, run `trimtab reference accept {{ $labels.model }}`.
      runbook_url: http://localhost:3000/d/trimtab-runbook?viewPanel=4
      dashboard_url: http://localhost:3000/d/trimtab-model?var-model={{ $labels.model }}
  - alert: TrimtabDecisionRate
    expr: (max by (job, model, version, kind, severity) (max_over_time(trimtab_alert_firing{kind="decision_rate",severity!="info"}[2m])))
      unless on (job, model) max_over_time(trimtab_silenced{kind="decision_rate"}[2m])
    annotations:
      summary: '{{ $labels.model }}: The model''s decisions have changed.{{ range printf "topk(1, trimtab_alert_cause_ratio{kind=''decision_rate'',job=%q,model=%q,version=%q})"
        $labels.job $labels.model $labels.version | query }} Strongest cause: {{ .Labels.feature }}.{{ end }}'
      description: The shares of the model's decisions have changed sharply, the model often returns no answer,
        or the fallback is almost never used. At `info`, the rejection rate is far from its target. Check that the
        systems that act on the decisions can handle the new shares. Look for a release at the same time, a feature
        that drifted, or errors in the model's server. If the change is intended, run `trimtab reference accept
        {{ $labels.model }}`.
      runbook_url: http://localhost:3000/d/trimtab-runbook?viewPanel=5
      dashboard_url: http://localhost:3000/d/trimtab-model?var-model={{ $labels.model }}
  - alert: TrimtabTargetConflict
    expr: (max by (job, model, version, kind, severity) (max_over_time(trimtab_alert_firing{kind="target_conflict",severity!="info"}[2m])))
      unless on (job, model) max_over_time(trimtab_silenced{kind="target_conflict"}[2m])
    annotations:
      summary: '{{ $labels.model }}: The rejection and risk settings conflict.{{ range printf "topk(1, trimtab_alert_cause_ratio{kind=''target_conflict'',job=%q,model=%q,version=%q})"
        $labels.job $labels.model $labels.version | query }} Strongest cause: {{ .Labels.feature }}.{{ end }}'
      description: '`target_rejection`, `max_risk` and `max_rejection` cannot all be met. At `warning`, the rejection
        rate has reached `max_rejection`, so predictions that should be rejected are being served. If the fallback
        has spare capacity, raise `max_rejection` and run `trimtab config apply`. If the inputs are new and you
        know that the model handles them well, run `trimtab reference accept {{ $labels.model }}`. Otherwise retrain
        the model, or roll it back.'
      runbook_url: http://localhost:3000/d/trimtab-runbook?viewPanel=6
      dashboard_url: http://localhost:3000/d/trimtab-model?var-model={{ $labels.model }}
  - alert: TrimtabCoverage
    expr: (max by (job, model, version, kind, severity) (max_over_time(trimtab_alert_firing{kind="coverage",severity!="info"}[2m])))
      unless on (job, model) max_over_time(trimtab_silenced{kind="coverage"}[2m])
    annotations:
      summary: '{{ $labels.model }}: Coverage is too low.{{ range printf "topk(1, trimtab_alert_cause_ratio{kind=''coverage'',job=%q,model=%q,version=%q})"
        $labels.job $labels.model $labels.version | query }} Strongest cause: {{ .Labels.feature }}.{{ end }}'
      description: Labels keep falling outside their intervals or class sets about twice as often as they should.
        Inform the people who use the intervals or class sets. If the policy is pinned, run `trimtab policy unpin
        {{ $labels.model }}`. Otherwise the intervals or class sets grow automatically as labels arrive.
      runbook_url: http://localhost:3000/d/trimtab-runbook?viewPanel=7
      dashboard_url: http://localhost:3000/d/trimtab-model?var-model={{ $labels.model }}
  - alert: TrimtabLabelsMissing
    expr: (max by (job, model, version, kind, severity) (max_over_time(trimtab_alert_firing{kind="labels_missing",severity!="info"}[2m])))
      unless on (job, model) max_over_time(trimtab_silenced{kind="labels_missing"}[2m])
    annotations:
      summary: '{{ $labels.model }}: Labels are missing.{{ range printf "topk(1, trimtab_alert_cause_ratio{kind=''labels_missing'',job=%q,model=%q,version=%q})"
        $labels.job $labels.model $labels.version | query }} Strongest cause: {{ .Labels.feature }}.{{ end }}'
      description: Predictions arrive, but no labels are joined to them. Degradation cannot be detected, and the
        policy is becoming out of date. If labels have stopped or have never arrived, check the job that produces
        them. If labels arrive but do not match, compare the shapes of the two ids in the alert. If they are only
        late, raise `label_window`.
      runbook_url: http://localhost:3000/d/trimtab-runbook?viewPanel=8
      dashboard_url: http://localhost:3000/d/trimtab-model?var-model={{ $labels.model }}
  - alert: TrimtabNoTraffic
    expr: (max by (job, model, version, kind, severity) (max_over_time(trimtab_alert_firing{kind="no_traffic",severity!="info"}[2m])))
      unless on (job, model) max_over_time(trimtab_silenced{kind="no_traffic"}[2m])
    annotations:
      summary: '{{ $labels.model }}: Predictions have stopped.{{ range printf "topk(1, trimtab_alert_cause_ratio{kind=''no_traffic'',job=%q,model=%q,version=%q})"
        $labels.job $labels.model $labels.version | query }} Strongest cause: {{ .Labels.feature }}.{{ end }}'
      description: The time since the last prediction is longer than this model's usual gaps in traffic. Check that
        the service is running and receives requests. If it does, check its connection to Kafka with `guard.stats()`,
        and look for dead letters. If gaps of this length are normal, set `max_silence`.
      runbook_url: http://localhost:3000/d/trimtab-runbook?viewPanel=9
      dashboard_url: http://localhost:3000/d/trimtab-model?var-model={{ $labels.model }}
  - alert: TrimtabTelemetry
    expr: (max by (job, model, version, kind, severity) (max_over_time(trimtab_alert_firing{kind="telemetry",severity!="info"}[2m])))
      unless on (job, model) max_over_time(trimtab_silenced{kind="telemetry"}[2m])
    annotations:
      summary: '{{ $labels.model }}: Monitoring is incomplete.{{ range printf "trimtab_open_problems{job=%q,model=%q}"
        $labels.job $labels.model | query }} Cause: {{ .Labels.cause }}.{{ end }}'
      description: trimtab has lost or discarded data, or cannot see or protect part of the model's traffic. Its
        figures may miss a degradation. A one-off loss resolves after an hour. Run `trimtab status {{ $labels.model
        }}`, which lists each open problem. If Kafka deleted unread records, raise that topic's retention above
        the longest outage of the workers. For dead letters, read their `cause` in the dead-letter topic, and fix
        the producer or the mapping. For guard drops or a stale policy, read `guard.stats()` and the service's log.
        Check that the service can reach Kafka, and upgrade a guard that refuses policies. For any other cause,
        follow the alert's summary and read the workers' log.
      runbook_url: http://localhost:3000/d/trimtab-runbook?viewPanel=10
      dashboard_url: http://localhost:3000/d/trimtab-model?var-model={{ $labels.model }}
