"""The policy for a service without a guard: one threshold on its own score, and constant interval offsets."""

from collections.abc import Callable
from operator import attrgetter
from typing import Literal

import msgspec
import numpy as np
from msgspec.structs import replace

from trimtab.calibration.calibrator import Calibrator
from trimtab.calibration.conformal import AdaptiveConformal
from trimtab.calibration.context import ModelContext
from trimtab.calibration.policy_reason import describe_tuning
from trimtab.calibration.rolling_set import RollingSet
from trimtab.calibration.segments import POOLED_SEGMENT, Segments
from trimtab.columnar.table import Array
from trimtab.protocol.policy import Policy, Rule
from trimtab.streams.clock import format_timestamp
from trimtab.streams.rows import Rows

# Such a service has no rate controller, so this widens the window of requests from which the quantile is taken.
_NEW_REQUEST_COUNT = 125
_PINNED_NEW_REQUEST_COUNT = 500  # A pinned threshold keeps its sampling error, so its window is all recent requests.
# The scores that a service can compute itself, in order of preference.
_SERVICE_SCORES: frozendict[str, Callable[[Rows], Array]] = frozendict(
    uncertainty=attrgetter("reported_uncertainty"),
    one_minus_probability=attrgetter("model_uncertainty"),
)


class ClassThresholds(msgspec.Struct, frozen=True):
    """One class's replacements for the fields of `Thresholds` that have the same names."""

    threshold: float  # For a prediction of this class.
    min_class_probability: float | None
    tie_share: float = 0.0


class Thresholds(msgspec.Struct, frozen=True):
    """The record that docs/thresholds.schema.json describes."""

    format: Literal[1]
    model: str
    version: str
    policy_version: int
    time: str
    score: Literal["uncertainty", "one_minus_probability", "trimtab"]
    threshold: float
    lower_offset: float | None
    upper_offset: float | None
    min_class_probability: float | None
    reason: str
    classes: dict[str, ClassThresholds] = {}
    tie_share: float = 0.0  # The share to reject of the requests whose score equals the threshold.
    invert_uncertainty: bool = False  # The score is one minus the events' `uncertainty`.


def find_service_score(calibrator: Calibrator) -> str | None:
    """Return the name of the score that the service logs, or None if it logs none."""
    rows = calibrator.traffic.rows if len(calibrator.traffic) else calibrator.labeled.rows
    return next((name for name, get_scores in _SERVICE_SCORES.items() if not np.isnan(get_scores(rows)).all()), None)


def compute_thresholds(
    context: ModelContext, calibrator: Calibrator, policy: Policy, *, is_pinned: bool = False
) -> Thresholds:
    """Tune a threshold on the service's own score. If it logs none, the threshold is that of `policy`."""
    labeled_rows, traffic_rows = calibrator.labeled.rows, calibrator.traffic.rows
    weights = calibrator.compute_weights(labeled_rows)
    latest = slice(-3 * context.conformal_row_count // 2, None)  # This runs for every policy, so it reads few rows.
    rule = AdaptiveConformal().calibrate_rule(
        context, labeled_rows[latest], weights[latest], Rule(0.0), use_estimates=False
    )
    segments, history = Segments(), calibrator.get_class_history()
    rules = segments.add_class_floors(
        context, {POOLED_SEGMENT: rule}, labeled_rows, weights, history, use_estimates=False
    )
    floors: list[float | None] = [*rules[POOLED_SEGMENT].class_floors]
    floors = floors or [rule.min_class_probability] * len(context.schema.classes)
    thresholds = Thresholds(
        format=1,
        model=policy.model,
        version=policy.model_version,
        policy_version=policy.version,
        time=format_timestamp(policy.time),
        score="trimtab",
        threshold=policy.rule.threshold,
        lower_offset=None if rule.lower_margin is None else -rule.lower_margin,
        upper_offset=rule.upper_margin,
        min_class_probability=rule.min_class_probability,
        reason=policy.reason,
        classes={
            name: ClassThresholds(policy.rule.threshold, floor)
            for name, floor in zip(context.schema.classes, floors, strict=True)
        },
    )
    if score_name := find_service_score(calibrator):
        is_inverted = context.settings.invert_uncertainty and score_name == "uncertainty"

        def build_scored_set(rows: Rows) -> RollingSet:
            scores = _SERVICE_SCORES[score_name](rows).astype(float)
            return RollingSet(1 - scores if is_inverted else scores, np.zeros(len(rows)), rows)

        traffic, labeled, rare_traffic = map(build_scored_set, (traffic_rows, labeled_rows, history.traffic.rows))
        history = replace(history, traffic=rare_traffic)
        new_request_count = _PINNED_NEW_REQUEST_COUNT if is_pinned else _NEW_REQUEST_COUNT
        segments.tune_thresholds(context, traffic, labeled, weights, new_request_count, None, history)
        if tuning := segments.by_name[POOLED_SEGMENT].tuning:
            reason = describe_tuning(context, POOLED_SEGMENT, tuning)
            tuned_rule = Rule(tuning.threshold, tuning.tie_share, class_limits=tuning.class_limits)
            thresholds = replace(thresholds, score=score_name, reason=reason, invert_uncertainty=is_inverted)
            return copy_rule_thresholds(thresholds, tuned_rule, context.schema.classes)
    return copy_rule_thresholds(thresholds, policy.rule, policy.classes)


def copy_rule_thresholds(thresholds: Thresholds, rule: Rule, rule_classes: list[str]) -> Thresholds:
    """Return `thresholds` with the rejection thresholds of `rule`, whose class indices refer to `rule_classes`."""
    class_indices = {name: index for index, name in enumerate(rule_classes)}
    classes = {}
    for name, entry in thresholds.classes.items():
        threshold, tie_share = rule.get_class_threshold(class_indices.get(name, -1))
        classes[name] = replace(entry, threshold=threshold, tie_share=tie_share)
    return replace(thresholds, threshold=rule.threshold, tie_share=rule.tie_share, classes=classes)
