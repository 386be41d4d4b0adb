"""The life cycle of alerts and incidents, the retrain event, and the runbook."""
