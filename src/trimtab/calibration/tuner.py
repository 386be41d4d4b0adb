"""Tune a threshold to reject `target_rejection`, or more if `max_risk` requires it, but at most `max_rejection`."""

import msgspec
import numpy as np
from msgspec.structs import replace
from scipy.optimize import isotonic_regression

from trimtab.calibration.class_limits import ClassTraffic, LimitedScores, limit_classes
from trimtab.columnar.table import Array
from trimtab.protocol.policy import MIDDLE_LEVEL_INDEX, ClassLimits
from trimtab.scoring.rejection import get_tie_bounds
from trimtab.settings import Settings
from trimtab.status import ThresholdConstraint

# The quantile is taken over a window of recent requests that is expected to hold this many rejections,
_WINDOW_REJECTION_COUNT = 40
_MIN_WINDOW_ROWS, _MAX_WINDOW_ROWS = 400, 4_000
_MIN_WINDOW_TUNINGS = 8  # and that spans at least this many tunings.
_SCALED_WINDOW_FACTOR = 1.5  # With `score_scales`, the window must span both calm periods and bursts.
# The rejection rate of each threshold level, as a multiple of the tuned rate.
_LEVEL_RATE_FACTORS = (8, 5, 3, 2, 1.45, 1.15, 1, 0.87, 0.68, 0.45, 0.25, 0.1, 0)
_MAX_LEVEL_RATE = 0.95
_OUTER_LEVEL_COUNT = 3  # At each end.
_LAST_LEVEL_MARGIN_FACTOR = 3  # Times the distance from the median score to the largest.
_RISK_SAFETY_FACTOR = 0.9  # The tuner aims below `max_risk`, because the risk estimate is noisy.
_MAX_ACCEPTED_BAD_PROBABILITY = 0.8
_RISK_BIN_COUNT = 20
# A guard's token bucket is small, so it passes `max_rejection` only if this many times as many requests are flagged.
_BUCKET_SATURATION_FACTOR = 1.4
_MIN_COVERED_ROWS = 30
MAX_CLASS_LIMIT_COUNT = 4_000  # In all rules of a policy together, which bounds its size.


class RiskModel(msgspec.Struct, frozen=True):
    """Labeled rows from which to estimate the risk: each one's current score, outcome and weight."""

    max_risk: float
    scores: Array
    is_bad: Array
    weights: Array

    def predict_bad_probability(self, scores: Array) -> Array:
        """Return the probability of a bad prediction at each of `scores`, by isotonic regression on quantile bins."""
        order = self.scores.argsort()
        sorted_scores = self.scores[order]
        bin_edges = sorted_scores[np.arange(1, _RISK_BIN_COUNT) * len(order) // _RISK_BIN_COUNT]
        bins, weights = bin_edges.searchsorted(sorted_scores), self.weights[order]
        bin_weights = np.bincount(bins, weights)
        is_filled = bin_weights > 0
        bad_shares, mean_scores = (
            np.bincount(bins, weights * values)[is_filled] / bin_weights[is_filled]
            for values in (self.is_bad[order], sorted_scores)
        )
        probabilities = isotonic_regression(bad_shares, weights=bin_weights[is_filled]).x
        return np.asarray(np.interp(scores, mean_scores, probabilities))


class Tuning(msgspec.Struct, frozen=True):
    """The tuner's result for one segment. `Rule` describes the fields that it shares."""

    threshold: float
    tie_share: float
    constraint: ThresholdConstraint  # What determined the threshold.
    uncapped_rejection: float  # The share that would be rejected without `max_rejection`.
    uncovered_share: float
    threshold_levels: list[tuple[float, float]] = []
    class_limits: ClassLimits | None = None
    # The share that is rejected, if `class_limits` keep it below what the risk requires and `max_rejection` permits.
    class_limited_rejection: float | None = None


def tune_threshold(
    settings: Settings,
    scores: Array,
    is_uncovered: Array,
    new_request_count: int,
    risk_model: RiskModel | None,
    fixed_threshold: float | None,
    class_traffic: ClassTraffic | None = None,
    max_limit_count: int = MAX_CLASS_LIMIT_COUNT,
    has_token_bucket: bool = False,
    score_scales: Array | None = None,
) -> Tuning:
    """Tune on recent traffic: `scores` and `is_uncovered`, oldest first. At least one score must not be NaN.

    `new_request_count` of these requests arrived since the last tuning. A `fixed_threshold` replaces the target rate.
    With `class_traffic`, which ends with the same requests, up to `max_limit_count` classes get a limit.
    `has_token_bucket` says that the threshold is for guards, which enforce `max_rejection` themselves. While the
    target determines the threshold, each score is multiplied by its entry of `score_scales`. That moves rejections
    from the periods with small errors to those with large ones.
    """
    target, max_rejection = settings.target_rejection, settings.effective_max_rejection
    window_rows = min(_WINDOW_REJECTION_COUNT / max(target, 1e-9), _MAX_WINDOW_ROWS)
    window = slice(-int(max(window_rows, _MIN_WINDOW_ROWS, _MIN_WINDOW_TUNINGS * new_request_count)), None)
    has_score = ~np.isnan(scores)
    scores, is_uncovered = scores[has_score], is_uncovered[has_score] & (not settings.is_rate_only)
    uncovered_share = float(is_uncovered[window].mean())
    covered_scores = scores[~is_uncovered][window]
    if len(covered_scores) < _MIN_COVERED_ROWS and risk_model:
        covered_scores = risk_model.scores[window]
    covered_scores = np.sort(covered_scores if len(covered_scores) else scores)

    def convert_to_covered_rate(overall_rate: float) -> float:
        """Uncovered requests count toward `overall_rate`, but the most uncertain covered ones are always rejected."""
        return min(max((overall_rate - uncovered_share) / max(1 - uncovered_share, 1e-9), target / 2), 1.0)

    # `base_rate`, `risk_rate` and `rate` are shares of the covered requests.
    if fixed_threshold is None:
        base_rate = convert_to_covered_rate(target)
    else:
        base_rate = float((covered_scores > fixed_threshold).mean())
    risk_rate = _compute_rate_for_risk(risk_model, covered_scores, base_rate) if risk_model else 0.0
    rate = max(base_rate, risk_rate)
    uncapped_rejection = uncovered_share + (1 - uncovered_share) * rate

    constraint: ThresholdConstraint = "target" if fixed_threshold is None else "fixed"
    if risk_rate > base_rate:
        constraint = "risk"
    elif uncovered_share > target / 2 and uncapped_rejection > 1.25 * target:
        constraint = "uncovered"
    capped_rate = rate
    if uncapped_rejection > max_rejection + 1e-9 and constraint != "target":
        max_flagged_share = max_rejection * (_BUCKET_SATURATION_FACTOR if has_token_bucket else 1)
        capped_rate = min(rate, convert_to_covered_rate(max_rejection))
        rate, constraint = min(rate, convert_to_covered_rate(max_flagged_share)), "cap"

    if fixed_threshold is not None and rate == base_rate:
        threshold, tie_share = fixed_threshold, 0.0
    else:
        threshold, tie_share = _find_threshold(covered_scores, rate)
    level_rates = _compute_level_rates(settings, rate, risk_rate) if constraint == "target" else []
    tuning = Tuning(
        threshold=threshold,
        tie_share=tie_share,
        constraint=constraint,
        uncapped_rejection=uncapped_rejection,
        uncovered_share=uncovered_share,
        threshold_levels=_build_levels(settings, covered_scores, level_rates) if level_rates else [],
    )

    if score_scales is not None and level_rates and (~is_uncovered).sum() >= _MIN_COVERED_ROWS:
        scaled_scores = (scores * score_scales[has_score])[~is_uncovered][int(_SCALED_WINDOW_FACTOR * window.start) :]
        tuning = _apply_scaled_scores(settings, tuning, np.sort(scaled_scores), level_rates)

    required_rate = 0.0 if settings.max_risk is None else risk_rate  # Only a configured `max_risk` overrides a limit.
    if class_traffic is None or required_rate >= rate:
        return tuning
    limited = limit_classes(
        class_traffic,
        window_row_count=len(scores[window]),
        overall_rate=uncovered_share + (1 - uncovered_share) * rate,
        target_rejection=target,
        max_class_rejection=settings.effective_max_class_rejection,
        max_threshold=_find_threshold(covered_scores, required_rate) if required_rate else None,
        max_limit_count=max_limit_count,
    )
    if limited is None:
        return tuning
    # Other classes make up the target rate, but no more: rejecting their good predictions would not lower the risk.
    min_rate = 0.0 if fixed_threshold is not None else (target - uncovered_share) / max(1 - uncovered_share, 1e-9)
    return _apply_class_limits(tuning, limited, capped_rate, rate if level_rates else min(min_rate, rate), level_rates)


def _apply_scaled_scores(settings: Settings, tuning: Tuning, sorted_scores: Array, level_rates: list[float]) -> Tuning:
    """Take the thresholds from `sorted_scores`, the scaled ones.

    The outer levels stay at least as far out as in `tuning`, so that a guard can hold the rate at any scale.
    """
    levels, unscaled_levels = _build_levels(settings, sorted_scores, level_rates), tuning.threshold_levels
    for index in range(_OUTER_LEVEL_COUNT):
        levels[index] = min(levels[index], unscaled_levels[index], key=_get_leniency)
        levels[-1 - index] = max(levels[-1 - index], unscaled_levels[-1 - index], key=_get_leniency)
    threshold, tie_share = levels[MIDDLE_LEVEL_INDEX]
    return replace(tuning, threshold=threshold, tie_share=tie_share, threshold_levels=levels)


def _get_leniency(level: tuple[float, float]) -> tuple[float, float]:
    """The sort key of a threshold and its tie share. A level with a lower key rejects more."""
    return level[0], -level[1]


def _apply_class_limits(
    tuning: Tuning, limited: LimitedScores, rate: float, min_rate: float, level_rates: list[float]
) -> Tuning:
    """Add thresholds that reject at least `min_rate` with the limits. Without them, `tuning` rejects `rate`."""

    def select_stricter(unlimited: tuple[float, float], limited_rate: float) -> tuple[float, float]:
        return min(unlimited, limited.find_threshold(limited_rate), key=_get_leniency)

    threshold, tie_share = tuning.threshold, tuning.tie_share
    if min_rate > 0:
        threshold, tie_share = select_stricter((threshold, tie_share), min_rate)
    levels = [
        select_stricter(level, level_rate) if level_rate else level
        for level, level_rate in zip(tuning.threshold_levels, level_rates, strict=True)
    ]
    class_limits = ClassLimits(
        by_class_index=limited.limits,
        threshold=threshold,
        tie_share=tie_share,
        threshold_levels=levels,
        max_rejection=limited.class_rate,
        risk_threshold=limited.risk_threshold,
    )
    tuning = replace(tuning, class_limits=class_limits)
    limited_rate = limited.compute_rate(threshold, tie_share)
    if tuning.constraint in ("risk", "cap") and limited_rate < _RISK_SAFETY_FACTOR * rate:
        rejection = tuning.uncovered_share + (1 - tuning.uncovered_share) * limited_rate
        return replace(tuning, class_limited_rejection=rejection)
    return tuning


def _compute_level_rates(settings: Settings, rate: float, risk_rate: float) -> list[float]:
    """Return the rejection rate of each level among which a guard's rate controller selects, strictest first."""
    # A guard cannot distinguish a burst of high scores from an incident, so the levels have a minimum rate.
    min_rate = 0.0 if settings.is_rate_only else max(risk_rate, rate / 2)
    return [min(max(rate * factor, min_rate), _MAX_LEVEL_RATE) for factor in _LEVEL_RATE_FACTORS]


def _build_levels(settings: Settings, sorted_scores: Array, rates: list[float]) -> list[tuple[float, float]]:
    """Return the threshold and tie share for each of `rates`."""
    levels = [_find_threshold(sorted_scores, level_rate) for level_rate in rates]
    if settings.is_rate_only and settings.target_rejection:
        # Scores may rise above all recent ones. The margin is finite, so that an extreme outlier is still rejected.
        margin = _LAST_LEVEL_MARGIN_FACTOR * float(sorted_scores[-1] - sorted_scores[len(sorted_scores) // 2])
        levels[-1] = (levels[-1][0] + margin, 0.0)
    return levels


def _compute_rate_for_risk(risk_model: RiskModel, sorted_scores: Array, base_rate: float) -> float:
    """Return the smallest share of the highest scores to reject so that the others meet `max_risk`."""
    probabilities = risk_model.predict_bad_probability(sorted_scores)
    risks = probabilities.cumsum() / np.arange(1, len(sorted_scores) + 1)
    rate = float((risks > _RISK_SAFETY_FACTOR * risk_model.max_risk).mean())
    if rate <= base_rate:
        return rate
    # During an incident, predictions that are almost certainly bad are rejected even if `max_risk` would allow some.
    return max(rate, float((probabilities > max(_MAX_ACCEPTED_BAD_PROBABILITY, risk_model.max_risk)).mean()))


def _find_threshold(sorted_scores: Array, rate: float) -> tuple[float, float]:
    """Return the threshold, and the share of the scores equal to it, that together reject the share `rate`."""
    if rate <= 0:
        return float(sorted_scores[-1]), 0.0
    count = len(sorted_scores)
    threshold = float(sorted_scores[min(int((1 - rate) * (count + 1)), count - 1)])
    low, high = get_tie_bounds(threshold)
    tie_start, tie_end = sorted_scores.searchsorted(low), sorted_scores.searchsorted(high, "right")
    tie_share = (rate * count - (count - tie_end)) / (tie_end - tie_start)
    return threshold, float(min(max(tie_share, 0), 1))
