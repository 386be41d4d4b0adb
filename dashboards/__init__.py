"""The source of the Grafana dashboards, the Prometheus rules and the runbook. `make dashboards` writes them."""
