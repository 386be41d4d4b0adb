"""The third scheduling layer: a regression tree that predicts a task's slowdown on each node."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeRegressor

from examples.gpu_scheduler.resources import MILLI_PER_GPU, Node, Task

type Features = dict[str, float | str | None]


def extract_features(task: Task, node: Node) -> Features:
    min_free_milli = min((node.free_gpus[gpu_index] for gpu_index in node.select_gpus(task)), default=MILLI_PER_GPU)
    return {
        "task_gpus": task.gpus * task.gpu_share / MILLI_PER_GPU,
        "task_cpu_share": task.cpu / node.cpu,
        "pool": node.pool,
        "gpu_neighbours": 1 - min_free_milli / MILLI_PER_GPU,  # The fraction of the task's GPU that other tasks use.
        "cpu_load": node.cpu_load,
        "temperature": node.temperature,
    }


class SlowdownModel:
    """A regression tree that is fitted on construction. A slowdown is run time divided by the ideal run time."""

    def __init__(self, features: pd.DataFrame, slowdowns: Sequence[float]) -> None:
        self.feature_names = list(features)
        self._pool_codes = {pool: code for code, pool in enumerate(sorted(features.pool.unique()))}
        self._regressor = DecisionTreeRegressor(max_depth=10, min_samples_leaf=15, random_state=0)
        tree = self._regressor.fit(self._encode_rows(features.to_dict("records")), slowdowns).tree_
        # Saabas attribution: each split's change to the estimate is attributed to the split's feature.
        self._values = tree.value.ravel()
        self._attributions = np.zeros((tree.node_count, len(self.feature_names)))
        for parent in np.flatnonzero(tree.children_left >= 0):  # A parent's index is lower than its children's.
            for child in (tree.children_left[parent], tree.children_right[parent]):
                self._attributions[child] = self._attributions[parent]
                self._attributions[child, tree.feature[parent]] += self._values[child] - self._values[parent]

    def __call__(self, rows: Sequence[Features]) -> tuple[np.ndarray, np.ndarray]:
        """Return the slowdowns (rows,) and the attributions (rows, features), relative to the mean slowdown.

        Raises KeyError for a pool that was not in the training data.
        """
        leaf_indices = self._regressor.tree_.apply(self._encode_rows(rows))
        return self._values[leaf_indices], self._attributions[leaf_indices]

    def _encode_rows(self, rows: Sequence[Features]) -> np.ndarray:
        values = [
            [self._pool_codes[row[name]] if name == "pool" else row[name] for name in self.feature_names]
            for row in rows
        ]
        return np.array(values, np.float32)
