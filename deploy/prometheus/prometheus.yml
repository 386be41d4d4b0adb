global:
  scrape_interval: 5s  # Must equal timeInterval in Grafana's data source.
  evaluation_interval: 5s

rule_files:
  - pipeline.rules.yml
  # Add models.rules.yml only if the workers do not send incidents to Alertmanager. In this stack, they do.

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  - job_name: trimtab
    static_configs:
      - targets: ["worker:9464"]
