"""Tune the thresholds that enforce `max_class_rejection`, and move the remaining rejections to other classes."""

from typing import Self

import msgspec
import numpy as np

from trimtab.calibration.class_history import MIN_ROWS_PER_CLASS, rank_from_latest
from trimtab.calibration.context import ModelContext
from trimtab.calibration.rolling_set import RollingSet
from trimtab.columnar.table import Array, Table
from trimtab.scoring.rejection import get_tie_bounds

_SAFETY_FACTOR = 0.95  # The tuner aims below `max_class_rejection`, because a token bucket permits bursts.

type Threshold = tuple[float, float]  # An uncertainty, and the share of the ties with it to reject.


class ClassTraffic(Table):
    """Scored requests with their predicted classes, oldest first."""

    class_index: Array  # -1 if the class is unknown or has degraded, so that it gets no limit.
    score: Array
    is_uncovered: Array  # Whether the request is rejected as uncovered, whatever its score.

    @classmethod
    def from_requests(cls, context: ModelContext, requests: RollingSet, degraded_classes: list[str]) -> Self:
        class_indices, degraded_names = (
            context.schema.get_class_indices(requests.rows.prediction),
            set(degraded_classes),
        )
        if degraded_names:
            is_degraded = np.array([*[name in degraded_names for name in context.schema.classes], True])
            class_indices = np.where(is_degraded[class_indices], -1, class_indices)
        return cls(class_indices, requests.score, (requests.distance > 1) & (not context.settings.is_rate_only))


class LimitedScores(msgspec.Struct, frozen=True):
    """Each limited class's lowest threshold, and the covered requests of a window under those limits."""

    limits: dict[int, Threshold]
    class_rate: float  # The share of its class that each limit rejects.
    risk_threshold: float | None  # See `ClassLimits`.
    sorted_scores: Array
    rejectable_shares: Array  # For each score, the probability that its class's limit permits a rejection.

    def find_threshold(self, rate: float) -> Threshold:
        """Return the threshold that rejects the share `rate` of the requests, or all that the limits permit."""
        cumulative_counts, count = self.rejectable_shares[::-1].cumsum(), rate * len(self.sorted_scores)
        if count <= 0:
            return float(self.sorted_scores[-1]), 0.0
        if count >= cumulative_counts[-1]:
            return min(float(self.sorted_scores[0]), *[threshold for threshold, _ in self.limits.values()]), 1.0
        threshold = float(self.sorted_scores[-1 - cumulative_counts.searchsorted(count)])
        above_count, tied_count = self._count_rejectable(threshold)
        return threshold, min(max((count - above_count) / tied_count, 0.0), 1.0)

    def compute_rate(self, threshold: float, tie_share: float) -> float:
        """Return the share of the requests that `threshold` rejects."""
        above_count, tied_count = self._count_rejectable(threshold)
        return (above_count + tie_share * tied_count) / len(self.sorted_scores)

    def _count_rejectable(self, threshold: float) -> tuple[float, float]:
        """Return the expected counts of the rejectable requests above `threshold`, and of those tied with it."""
        low, high = get_tie_bounds(threshold)
        start, end = self.sorted_scores.searchsorted(low), self.sorted_scores.searchsorted(high, "right")
        return float(self.rejectable_shares[end:].sum()), float(self.rejectable_shares[start:end].sum())


def limit_classes(
    traffic: ClassTraffic,
    *,
    window_row_count: int,
    overall_rate: float,
    target_rejection: float,
    max_class_rejection: float,
    max_threshold: Threshold | None,
    max_limit_count: int,
) -> LimitedScores | None:
    """Return the limits for a policy that rejects `overall_rate` of the last `window_row_count` rows of `traffic`.

    Returns None if no class needs one. No limit is above `max_threshold`. The highest `max_limit_count` are kept.
    """
    class_rate = max(_SAFETY_FACTOR * max_class_rejection, target_rejection)
    traffic = traffic[~np.isnan(traffic.score)]
    window, class_count = traffic[-window_row_count:], traffic.class_index.max() + 1
    # A class with a larger share of the traffic stays below `class_rate` even if it gets every rejection.
    window_counts = np.bincount(window.class_index + 1, minlength=class_count + 1)[1:]
    can_exceed = np.append(window_counts * class_rate < overall_rate * len(window), False)  # The last is for index -1.
    is_candidate = can_exceed[traffic.class_index]
    window = window[~window.is_uncovered]
    if not len(window) or not (is_candidate & ~traffic.is_uncovered).any():
        return None
    candidates = traffic[is_candidate]
    max_row_counts = np.maximum(window_counts, MIN_ROWS_PER_CLASS)[candidates.class_index]
    candidates = candidates[rank_from_latest(candidates.class_index) < max_row_counts]
    thresholds, tie_shares = _find_class_thresholds(candidates, class_rate, class_count + 1)
    if max_threshold:
        is_overridden = (thresholds > max_threshold[0]) | (
            (thresholds == max_threshold[0]) & (tie_shares < max_threshold[1])
        )
        thresholds[is_overridden], tie_shares[is_overridden] = max_threshold
    thresholds[(-thresholds).argsort(kind="stable")[max_limit_count:]] = np.nan
    limited_indices = np.flatnonzero(~np.isnan(thresholds)).tolist()
    if not limited_indices:
        return None
    window = window[window.score.argsort()]
    is_above, is_tied = _compare_scores(window.score, thresholds[window.class_index])
    return LimitedScores(
        limits={index: (float(thresholds[index]), float(tie_shares[index])) for index in limited_indices},
        class_rate=class_rate,
        risk_threshold=get_tie_bounds(max_threshold[0])[0] if max_threshold else None,
        sorted_scores=window.score,
        rejectable_shares=np.where(is_tied, tie_shares[window.class_index], is_above),
    )


def _find_class_thresholds(traffic: ClassTraffic, class_rate: float, class_count: int) -> tuple[Array, Array]:
    """Return the threshold and tie share that reject `class_rate` of each class, counting its uncovered requests.

    The threshold of a class without covered requests is NaN.
    """
    row_counts = np.bincount(traffic.class_index, minlength=class_count)
    covered = traffic[~traffic.is_uncovered]
    covered = covered[np.lexsort((covered.score, covered.class_index))]
    counts = np.bincount(covered.class_index, minlength=class_count)
    rejection_counts = np.maximum(class_rate * row_counts - (row_counts - counts), 0)
    thresholds, has_rows = np.full(class_count, np.nan), counts > 0
    if len(covered):
        # The next score exceeds the k-th smallest of n with probability 1 - k / (n + 1).
        ranks = ((1 - rejection_counts / np.maximum(counts, 1)) * (counts + 1)).clip(1, np.maximum(counts, 1))
        positions = (counts.cumsum() - counts + ranks - 1)[has_rows]
        thresholds[has_rows] = np.interp(positions, np.arange(len(covered)), covered.score)
    above_counts, tied_counts = (
        np.bincount(covered.class_index, mask, class_count)
        for mask in _compare_scores(covered.score, thresholds[covered.class_index])
    )
    return thresholds, ((rejection_counts - above_counts) / np.maximum(tied_counts, 1)).clip(0, 1)


def _compare_scores(scores: Array, thresholds: Array) -> tuple[Array, Array]:
    """Return masks of the scores that are above their threshold, and tied with it. Every score is above NaN."""
    low, high = get_tie_bounds(thresholds)
    return ~(scores <= high), (low <= scores) & (scores <= high)
