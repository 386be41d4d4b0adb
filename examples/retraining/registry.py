"""The state of a rollout, which MLflow holds. Each function is safe to call again after a crash."""

from collections.abc import Callable
from uuid import UUID

import mlflow
from mlflow.entities.model_registry import ModelVersion
from sklearn.base import BaseEstimator


def log_model(model: BaseEstimator, tags: dict[str, str]) -> str:
    """Store `model` without registering it, and return its URI."""
    with mlflow.start_run(tags=tags):
        return mlflow.sklearn.log_model(
            model,
            name="model",
            tags=tags,
            pip_requirements=["scikit-learn", "skops"],
            skops_trusted_types=["sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor"],
        ).model_uri


def register_once(model_name: str, trigger_id: UUID, train_model: Callable[[], BaseEstimator]) -> ModelVersion:
    """Return the version for `trigger_id`. A step is skipped if MLflow already has its result."""
    tags, tag_filter = {"trigger_id": str(trigger_id)}, f"tags.trigger_id = '{trigger_id}'"
    if versions := mlflow.search_model_versions(filter_string=f"name = '{model_name}' AND {tag_filter}"):
        return versions[0]
    logged_models = mlflow.search_logged_models(filter_string=tag_filter, output_format="list")
    # A model that a crash left partly written does not have the status READY.
    model_uris = [model.model_uri for model in logged_models if model.status == "READY"]
    model_uri = model_uris[0] if model_uris else log_model(train_model(), tags)
    return mlflow.register_model(model_uri, model_name, tags=tags | {"stage": "shadow"})


def get_serving_versions(model_name: str) -> tuple[str, str | None]:
    """Return the version with the alias `champion`, and the newest version if it is still a shadow."""
    champion = mlflow.MlflowClient().get_model_version_by_alias(model_name, "champion")
    (newest,) = mlflow.search_model_versions(1, f"name = '{model_name}'", ["version_number DESC"])
    is_shadow = newest.tags.get("stage") == "shadow" and newest.version != champion.version
    return str(champion.version), str(newest.version) if is_shadow else None


def promote_version(model_name: str, version: str) -> None:
    """Make `version` the champion. Its tag keeps it from being promoted again after a rollback."""
    client = mlflow.MlflowClient()
    client.set_registered_model_alias(model_name, "champion", version)
    client.set_model_version_tag(model_name, version, "stage", "promoted")
