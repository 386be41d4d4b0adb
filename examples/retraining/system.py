"""A service that answers with the registry's champion, and sends every request to its shadow version too."""

from collections.abc import Callable

import mlflow
import pandas as pd
from sklearn.base import BaseEstimator

from examples.retraining.registry import get_serving_versions
from trimtab import Guard


class Service:
    """`create_guard` takes a version. trimtab's version names are those of the registry."""

    def __init__(self, model_name: str, create_guard: Callable[[str], Guard]) -> None:
        self._model_name, self._create_guard = model_name, create_guard
        self._models: dict[str, BaseEstimator] = {}
        self._guards: dict[str, Guard] = {}
        self.load_versions()

    def load_versions(self) -> None:
        """Apply the registry's changes. Call this periodically."""
        champion, shadow = get_serving_versions(self._model_name)
        for version in {champion, shadow} - {None, *self._models}:
            self._models[version] = mlflow.sklearn.load_model(f"models:/{self._model_name}/{version}")
            self._guards[version] = self._create_guard(version)
        self.champion, self.shadow = champion, shadow
        for version in self._models.keys() - {champion, shadow}:
            del self._models[version]
            self._guards.pop(version).close()

    def answer_requests(self, features: pd.DataFrame) -> pd.DataFrame:
        """Return the champion's `prediction` for each row, and whether it is `accepted`. The index has the ids."""
        answers = self._predict_rows(self.champion, features)
        if self.shadow:
            try:
                self._predict_rows(self.shadow, features)
            except Exception as error:  # This must not fail the request, but `compare` must know of it.
                for request_id, row in features.iterrows():
                    self._guards[self.shadow].failure(request_id, row.to_dict(), error)
        return answers

    def record_label(self, request_id: str, label: float) -> None:
        self._guards[self.champion].label(request_id, label)  # It joins the shadow's prediction too.

    def close(self) -> None:
        for guard in self._guards.values():
            guard.close()

    def _predict_rows(self, version: str, features: pd.DataFrame) -> pd.DataFrame:
        predictions = self._models[version].predict(features)
        verdicts = self._guards[version].check_many(features.index.tolist(), features, predictions)
        is_accepted = [verdict.accepted for verdict in verdicts]
        return pd.DataFrame({"prediction": predictions, "accepted": is_accepted}, features.index)
