"""Limit the columns of a model whose rows each have a few of many feature names.

The monitor stores every row with every column, so its memory and its CPU time would otherwise grow with the names.
"""

from collections import Counter
from collections.abc import Set

import msgspec
import numpy as np

from trimtab.protocol.blocks import MAX_FEATURE_COUNT, Predictions
from trimtab.protocol.sparse_features import expand_features

_MIN_FEATURE_LIMIT = 256
_FEATURES_PER_ROW_VALUE = 16  # A model may have this many times the features of its mean row.
_FREQUENT_LIMIT_RATIO = 2  # Frequent features may exceed the limit by this factor.
_MIN_FREQUENT_SHARE, _MIN_FREQUENT_COUNT = 0.1, 20
_DECAY_ROW_COUNT = 1_000


class FeatureBudget(msgspec.Struct):
    """Counts are decayed by a factor of e for every _DECAY_ROW_COUNT rows of the blocks that have ignored features."""

    ignored_counts: dict[str, float] = {}  # The number of values, for at most MAX_FEATURE_COUNT ignored features.
    row_count: float = 0.0

    def select_features[T: Predictions](self, predictions: T, stored_names: Set[str]) -> T:
        """Return `predictions` with only `stored_names` and the new features that fit, most frequent first."""
        if not predictions:
            return predictions
        if predictions.sparse_features is None:
            new_names = predictions.features.keys() - stored_names
            if not new_names or len(stored_names) + len(new_names) <= _MIN_FEATURE_LIMIT:
                return predictions
        counts = Counter(predictions.sparse_features.count_values() if predictions.sparse_features else ())
        counts.update({name: int(column.get_present_mask().sum()) for name, column in predictions.features.items()})
        limit = max(_MIN_FEATURE_LIMIT, _FEATURES_PER_ROW_VALUE * counts.total() / len(predictions))
        decay = float(np.exp(-len(predictions) / _DECAY_ROW_COUNT))
        self.row_count = self.row_count * decay + len(predictions)
        candidates = {name: count * decay for name, count in self.ignored_counts.items()}
        candidates |= {name: candidates.get(name, 0) + count for name, count in counts.items()}
        min_frequent_count = max(_MIN_FREQUENT_COUNT, _MIN_FREQUENT_SHARE * self.row_count)
        selected_names, self.ignored_counts = set(stored_names), {}
        for name in sorted(candidates.keys() - stored_names, key=lambda name: (-candidates[name], name)):
            name_limit = limit * (_FREQUENT_LIMIT_RATIO if candidates[name] >= min_frequent_count else 1)
            if name in counts and len(selected_names) < min(name_limit, MAX_FEATURE_COUNT):
                selected_names.add(name)
            elif len(self.ignored_counts) < MAX_FEATURE_COUNT:
                self.ignored_counts[name] = candidates[name]
        return expand_features(predictions, selected_names)

    def list_notes(self, stored_count: int) -> list[str]:
        if not (count := len(self.ignored_counts)):
            return []
        return [
            f"{count:,}{' or more' * (count == MAX_FEATURE_COUNT)} features are ignored, because {stored_count:,} are "
            "monitored, which is the limit for requests with so few values."
        ]
