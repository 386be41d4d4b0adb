"""Older rows of rare classes, retained after a rolling set has evicted them, so that each class has a quantile."""

import msgspec
import numpy as np

from trimtab.calibration.rolling_set import RollingSet
from trimtab.columnar.table import Array

MIN_ROWS_PER_CLASS = 100
MAX_RETAINED_ROW_COUNT = 1_000


class ClassHistory(msgspec.Struct, frozen=True):
    """What calibration by class needs besides the two rolling sets."""

    traffic: RollingSet  # Requests that are older than the rolling set's.
    labeled: RollingSet  # Likewise for labeled rows.
    label_weights: Array  # Those of `labeled`.
    degraded_classes: list[str]


def rank_from_latest(classes: Array) -> Array:
    """Return, for each row, the number of later rows that have the same value in `classes`."""
    order = classes.argsort(kind="stable")
    sorted_classes, ranks = classes[order], np.empty(len(classes), int)
    ranks[order] = sorted_classes.searchsorted(sorted_classes, "right") - 1 - np.arange(len(classes))
    return ranks


def retain_rare_rows(retained: RollingSet, evicted: RollingSet, current: RollingSet, *, by_label: bool) -> RollingSet:
    """Return the rows of `retained` and `evicted` that bring each class in `current` up to MIN_ROWS_PER_CLASS.

    A row's class is its label if `by_label`, and otherwise its prediction. If that takes more than
    MAX_RETAINED_ROW_COUNT rows, the classes with the fewest rows have priority.
    """
    if not len(evicted):
        return retained
    classes = np.concatenate(
        [part.rows.label if by_label else part.rows.prediction for part in (retained, evicted, current)]
    )
    ranks = np.where(np.isnan(classes), MIN_ROWS_PER_CLASS, rank_from_latest(classes))[: len(retained) + len(evicted)]
    indices = np.sort(ranks.argsort(kind="stable")[: min((ranks < MIN_ROWS_PER_CLASS).sum(), MAX_RETAINED_ROW_COUNT)])
    is_evicted = indices >= len(retained)
    return RollingSet.concat([retained[indices[~is_evicted]], evicted[indices[is_evicted] - len(retained)]])
