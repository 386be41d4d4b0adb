"""The interface of the additive statistics from which metrics are computed."""

from typing import Self

import msgspec
import numpy as np

from trimtab.columnar.table import Array
from trimtab.quality.metrics.samples import Samples


class BaseStatistics(msgspec.Struct):
    """Weighted sums over labeled rows. The first axis of each array is the group, such as a segment.

    Their size does not depend on the row count, and the statistics of two sets of rows merge into those of the union.
    """

    label_counts: Array  # Not weighted.

    @classmethod
    def create_empty(cls, group_count: int, bin_budget: int) -> Self:
        """`bin_budget` is the number of histogram bins that one group may use, over all classes."""
        raise NotImplementedError

    @classmethod
    def estimate_group_bytes(cls, class_count: int, bin_budget: int) -> int:
        """Return the size of one group, once it has labels."""
        raise NotImplementedError

    def add_samples(self, groups: Array, samples: Samples, class_count: int) -> None:
        """Add encoded `samples`, whose predictions and labels are all valid. `groups` has each row's group index."""
        raise NotImplementedError

    def add_statistics(self, groups: Array, other: Self) -> None:
        """Add group `i` of `other` to group `groups[i]`."""
        raise NotImplementedError


def divide_or_nan(numerator: Array, denominator: Array) -> Array:
    """Return the quotient, with NaN wherever `denominator` is not positive."""
    return np.asarray(numerator / np.where(denominator > 0, denominator, np.nan))
