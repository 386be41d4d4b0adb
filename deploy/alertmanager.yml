route:
  receiver: default
  group_by: [model]
  group_wait: 15s

receivers:
  - name: default  # Sends nothing: alerts appear only in Alertmanager's web UI. Configure your pager here.

inhibit_rules:
  - source_matchers: ['alertname="TrimtabNoWorker"']
    target_matchers: ['alertname=~"Trimtab(WorkerDown|WorkerNotReady|ModelUnwatched)"']
