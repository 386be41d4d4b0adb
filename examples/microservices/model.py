"""A latency model that is trained once, and the search for the allocation with the fewest cores."""

from functools import cache

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor

from trimtab import Prediction

TARGET_LATENCY_MS = 500.0


class Allocator:
    """Chooses a core count with gradient-boosted trees, fitted to `users`, `cores` and `latency` in `samples`."""

    def __init__(self, samples: pd.DataFrame, seed: int) -> None:
        self._model = HistGradientBoostingRegressor(monotonic_cst=[1, -1], early_stopping=True, random_state=seed)
        inputs = samples[["users", "cores"]].to_numpy()
        self._model.fit(inputs, samples.latency)
        # As in Sinan, the safety margin is the standard deviation of the model's residuals.
        self._max_latency_ms = TARGET_LATENCY_MS - (self._model.predict(inputs) - samples.latency).std()
        self._core_counts = np.arange(np.ceil(samples.cores.min()), samples.cores.max() + 0.5)
        self._find_allocation_cached = cache(self._find_allocation)

    def __call__(self, state: dict[str, float]) -> Prediction:
        """Return the predicted p99 latency in ms for `state["users"]`. The allocation is in `features["cores"]`."""
        cores, latency_ms = self._find_allocation_cached(state["users"])
        return Prediction(latency_ms, features={"users": state["users"], "cores": cores})

    def _find_allocation(self, users: float) -> tuple[float, float]:
        """Return the fewest cores that meet the target (or else minimize latency), and the predicted latency in ms."""
        inputs = np.column_stack([np.full(len(self._core_counts), users), self._core_counts])
        latencies_ms = self._model.predict(inputs)
        best_index = np.argmax(latencies_ms <= max(self._max_latency_ms, latencies_ms.min()))
        return float(self._core_counts[best_index]), float(latencies_ms[best_index])
