"""A request's numeric features as an array of doubles, which both the estimator and the telemetry read.

With hundreds of features, most of a request's cost is reading each value from its Python object. This does so once.
"""

from collections.abc import Sequence
from operator import itemgetter
from struct import Struct
from typing import Any, final

import msgspec
import numpy as np

from trimtab.columnar.values import to_feature_name

_NUMBER_TYPES = frozenset({float, int, np.float64, np.float32, np.int64, np.int32})
_ZERO_BYTES = bytes(6)  # The doubles 0 and 1 both contain them.


@final
class PackedFeatures(msgspec.Struct, gc=False):
    """A copy of one request's features."""

    packer: FeaturePacker
    numbers: bytes  # A native double for each of `packer.names`.
    other_features: dict[str, Any]

    def get(self, name: Any) -> Any:
        """Return the feature's value or None, as `dict.get` does."""
        index = self.packer.index_by_name.get(name)
        return self.other_features.get(name) if index is None else memoryview(self.numbers).cast("d")[index]


type Features = dict[Any, Any] | PackedFeatures


class FeaturePacker:
    """Packs the features `names`, of which there must be at least two. It is safe under threads."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.index_by_name = {name: index for index, name in enumerate(names)}
        self._get_values, self._pack_values = itemgetter(*names), Struct(f"{len(names)}d").pack
        # These two describe a recent request, since most have the same keys.
        self.key_order: tuple[str, ...] = ()
        self._other_names: list[str] = []

    def copy_features(self, features: dict[Any, Any]) -> Features:
        """Return a dict unless each of `names` has a real number, and every other key is a valid feature name."""
        try:
            values = self._get_values(features)
            numbers = self._pack_values(*values)
        except Exception:  # The special methods of a value may raise any error.
            return features.copy()
        # A boolean is packed as 0 or 1, but is also a category.
        if _ZERO_BYTES in numbers and not _NUMBER_TYPES.issuperset(map(type, values)):
            return features.copy()
        other_features = {name: features[name] for name in self._other_names if name in features}
        if len(values) + len(other_features) != len(features) or not self.key_order:
            other_features = {key: value for key, value in features.items() if key not in self.index_by_name}
            if not all(type(key) is str and to_feature_name(key) == key for key in other_features):
                return features.copy()
            if not self.key_order:  # A lookup is faster with the very string that is the dict's key.
                keys = {key: key for key in features}
                self._get_values = itemgetter(*[keys[name] for name in self.names])
            self.key_order, self._other_names = tuple(features), list(other_features)
        return PackedFeatures(self, numbers, other_features)
