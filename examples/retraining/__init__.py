"""Retraining from the trigger to the promotion, with MLflow as the model registry. See docs/retraining.md."""

import os

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # This must be set before mlflow is imported.
