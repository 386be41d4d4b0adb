"""A plain FastAPI service that returns MAPIE's interval. Arguments: a reference CSV file and a port.

It is as fast as such a service gets: an async handler, httptools, uvloop and no access log. It runs no model, since
each request holds its prediction, and it reports nothing.
"""

import sys

import numpy as np
import pandas as pd
import uvicorn
from fastapi import FastAPI
from mapie.regression import SplitConformalRegressor
from pydantic import BaseModel
from sklearn.base import BaseEstimator, RegressorMixin

from benchmarks.common import get_feature_names


class StatedPrediction(RegressorMixin, BaseEstimator):
    """A model whose prediction is the last column of its input."""

    def fit(self, *_):
        self.n_features_in_ = 1
        return self

    def predict(self, matrix):
        return matrix[:, -1]


class PredictionEvent(BaseModel):
    id: str
    features: dict[str, float]
    prediction: float


class Interval(BaseModel):
    lower: float
    upper: float


def create_application(reference):
    names, application = get_feature_names(reference), FastAPI()
    regressor = SplitConformalRegressor(StatedPrediction().fit())
    regressor.conformalize(reference[[*names, "prediction"]].to_numpy(), reference.label.to_numpy())

    def predict_intervals(events):
        matrix = np.array([[*map(event.features.get, names), event.prediction] for event in events])
        _, bounds = regressor.predict_interval(matrix)
        return [Interval(lower=lower, upper=upper) for lower, upper in bounds[:, :, 0].tolist()]

    @application.post("/check")
    async def check_event(event: PredictionEvent) -> Interval:
        return predict_intervals([event])[0]

    @application.post("/check-list")
    async def check_events(events: list[PredictionEvent]) -> list[Interval]:
        return predict_intervals(events)

    return application


if __name__ == "__main__":
    application = create_application(pd.read_csv(sys.argv[1]))
    uvicorn.run(application, port=int(sys.argv[2]), loop="uvloop", http="httptools", log_level="warning")
