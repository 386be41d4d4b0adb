"""Predictions whose outcome one of `unobserved_decisions` hides. The metrics that need them are undefined."""

from collections.abc import Iterable
from typing import Self

import msgspec
import numpy as np

from trimtab.columnar.table import Array
from trimtab.quality.metrics.class_statistics import pad_zeros


def _create_empty_counts() -> Array:
    return np.zeros(0)


class UnobservedCounts(msgspec.Struct, frozen=True):
    """Counts of such predictions that have no label. An array may lack trailing zeros."""

    by_verdict: Array = msgspec.field(default_factory=_create_empty_counts)
    by_segment: Array = msgspec.field(default_factory=_create_empty_counts)
    by_predicted_class: Array = msgspec.field(default_factory=_create_empty_counts)

    def add_rows(self, verdicts: Array, segments: Array, predicted_classes: Array, sign: int) -> Self:
        """The arrays hold each row's indices. `sign` is 1 for new predictions, and -1 for those that got a label."""
        counts = (np.bincount(indices[indices >= 0]) for indices in (verdicts, segments, predicted_classes))
        return type(self)(
            *(add_counts(old, sign * new) for old, new in zip(msgspec.structs.astuple(self), counts, strict=True))
        )


def add_counts(first: Array, second: Array) -> Array:
    """Add two vectors of counts, the shorter of which lacks the newer classes or segments."""
    return np.asarray(pad_zeros(first, len(second)) + pad_zeros(second, len(first)))


def find_affected_indices(counts: Iterable[Array], length: int) -> Array:
    """Return, for each index below `length`, whether any of `counts` is positive there."""
    is_affected = np.zeros(length, bool)
    for vector in counts:
        is_affected |= pad_zeros(vector, length)[:length] > 0
    return is_affected
