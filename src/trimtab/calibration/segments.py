"""Mondrian conformal prediction: each segment has its own threshold and coverage.

Small segments share the pooled segment, which holds all traffic if the setting `segments` names no feature.
"""

from collections.abc import Iterator

import msgspec
import numpy as np
from msgspec.structs import replace

from trimtab.calibration.class_floors import LabelScores, compute_class_floors, encode_class_floors
from trimtab.calibration.class_history import ClassHistory
from trimtab.calibration.class_limits import ClassTraffic
from trimtab.calibration.conformal import AdaptiveConformal, calibrate_split_conformal
from trimtab.calibration.context import ModelContext
from trimtab.calibration.error_level import compute_score_scales
from trimtab.calibration.interval_forecast import IntervalForecast
from trimtab.calibration.quantiles import compute_decay_weights
from trimtab.calibration.residual_forecast import LATEST_ROW_COUNT
from trimtab.calibration.rolling_set import RollingSet
from trimtab.calibration.tuner import MAX_CLASS_LIMIT_COUNT, RiskModel, Tuning, tune_threshold
from trimtab.columnar.table import Array, Index
from trimtab.columnar.values import MAX_MAGNITUDE
from trimtab.protocol.policy import Policy, Rule
from trimtab.scoring.block_evaluator import get_segment_indices
from trimtab.streams.rows import Rows

POOLED_SEGMENT = ""
_MAX_SEGMENT_COUNT = 16
_MIN_ROW_COUNT = 100  # To create a segment, or to take a quantile of a rolling set.
_MIN_RETAINED_ROW_COUNT = 50  # To keep an existing segment, and to calibrate it on its own rows.
_RISK_HALF_LIFE_LABELS = 500
_CONSTRAINTS_BY_SEVERITY = ("cap", "risk", "uncovered", "fixed", "target")

type SegmentSplit = Iterator[tuple[str, SegmentCalibration, Index]]


class SegmentCalibration(msgspec.Struct):
    conformal: AdaptiveConformal = msgspec.field(default_factory=AdaptiveConformal)
    tuning: Tuning | None = None  # None until one of its requests has been scored.


class Segments(msgspec.Struct):
    """The calibration state of each segment of one model version. The pooled segment is first."""

    by_name: dict[str, SegmentCalibration] = msgspec.field(
        default_factory=lambda: {POOLED_SEGMENT: SegmentCalibration()}
    )

    def select_segments(self, context: ModelContext, rows: Rows) -> None:
        """Keep one segment for each value of the segment feature that is frequent in `rows`."""
        names: list[str] = []
        feature = context.settings.segments
        if feature in context.schema.feature_has_values and (
            column := context.schema.decode_features(rows, feature).get(feature)
        ):
            column = column.to_classes()
            counts = np.bincount((np.full(len(rows), -1) if column.codes is None else column.codes) + 1)[1:]
            for code in np.argsort(-counts, kind="stable")[:_MAX_SEGMENT_COUNT].tolist():
                name = column.categories[code]
                if counts[code] >= (_MIN_RETAINED_ROW_COUNT if name in self.by_name else _MIN_ROW_COUNT):
                    names.append(name)
        self.by_name = {
            name: self.by_name.get(name) or SegmentCalibration() for name in (POOLED_SEGMENT, *sorted(names))
        }

    def reset_forecasts(self) -> None:
        """Call this when the estimates that the calibration set stores have changed."""
        for segment in self.by_name.values():
            segment.conformal.forecast = IntervalForecast()

    def split_rows(self, context: ModelContext, rows: Rows) -> SegmentSplit:
        """Yield each segment's name, its state, and the index that selects its `rows`."""
        if len(self.by_name) == 1:
            yield POOLED_SEGMENT, self.by_name[POOLED_SEGMENT], slice(None)
            return
        feature = context.settings.segments
        columns = context.schema.decode_features(rows, feature)
        segment_indices = get_segment_indices(feature, list(self.by_name)[1:], columns, len(rows))
        for segment_index, (name, segment) in enumerate(self.by_name.items()):
            yield name, segment, np.flatnonzero(segment_indices == segment_index)

    def _split_calibration_rows(self, context: ModelContext, rows: Rows) -> SegmentSplit:
        """Like `split_rows`, but a segment with too few rows gets all of them."""
        for name, segment, index in self.split_rows(context, rows):
            yield name, segment, index if len(rows.time[index]) >= _MIN_RETAINED_ROW_COUNT else slice(None)

    def calibrate_policy(self, context: ModelContext, policy: Policy, labeled_rows: Rows, weights: Array) -> Policy:
        """Return `policy` with recalibrated intervals or class sets, and with thresholds that reject nothing."""
        rules, accept_all_rule = {}, Rule(MAX_MAGNITUDE)
        for name, segment, index in self._split_calibration_rows(context, labeled_rows):
            if context.settings.adapt:
                rules[name] = segment.conformal.calibrate_rule(
                    context, labeled_rows[index], weights[index], accept_all_rule, use_estimates=policy.is_adaptive
                )
            else:
                rules[name] = calibrate_split_conformal(context, labeled_rows[index], accept_all_rule)
        return replace(policy, rule=rules.pop(POOLED_SEGMENT), segments=rules, classes=context.schema.classes)

    def tune_policy(
        self,
        context: ModelContext,
        policy: Policy,
        traffic: RollingSet,
        labeled: RollingSet,
        weights: Array,
        new_request_count: int,
        history: ClassHistory,
    ) -> Policy:
        """Return `policy` with recalibrated sets and tuned thresholds. The arguments are those of `tune_thresholds`."""
        settings, policy = context.settings, self.calibrate_policy(context, policy, labeled.rows, weights)
        rules = {POOLED_SEGMENT: policy.rule, **policy.segments}
        fixed_threshold = _resolve_fixed_threshold(context, policy, traffic, labeled)
        self.tune_thresholds(
            context,
            traffic,
            labeled,
            weights,
            new_request_count,
            fixed_threshold,
            history,
            has_token_bucket=True,
            scales_scores=policy.measure == "error",
        )
        rules = self.add_class_floors(context, rules, labeled.rows, weights, history, use_estimates=policy.is_adaptive)
        for name, segment in self.by_name.items():
            if tuning := segment.tuning:
                rule = replace(
                    rules[name],
                    threshold=tuning.threshold,
                    tie_share=tuning.tie_share,
                    threshold_levels=tuning.threshold_levels,
                    target_rejection=settings.target_rejection,
                    class_limits=tuning.class_limits,
                )
                rules[name] = rule if settings.adapt else rule.disable_rate_control()
        return replace(policy, rule=rules.pop(POOLED_SEGMENT), segments=rules)

    def add_class_floors(
        self,
        context: ModelContext,
        rules: dict[str, Rule],
        labeled_rows: Rows,
        weights: Array,
        history: ClassHistory,
        *,
        use_estimates: bool,
    ) -> dict[str, Rule]:
        """Return each segment's entry of `rules` with `class_floors`, if it has a pooled floor and `adapt` is true.

        With few labels, a class's floor shrinks toward its floor in all segments, and that toward the pooled floor.
        """
        if not context.settings.adapt or all(rule.min_class_probability is None for rule in rules.values()):
            return rules
        row_sets = ((history.labeled.rows, history.label_weights), (labeled_rows, weights))
        scores = [LabelScores.from_rows(context, *row_set, use_estimates=use_estimates) for row_set in row_sets]
        pooled_floors = [floor for rule in rules.values() if (floor := rule.min_class_probability) is not None]
        prior_floors = np.full(len(context.schema.classes), np.mean(pooled_floors))
        if len(self.by_name) > 1:
            levels = AdaptiveConformal().get_class_levels(context)
            prior_floors = compute_class_floors(context, LabelScores.concat(scores), levels, prior_floors)
        rules, splits = dict(rules), [self.split_rows(context, rows) for rows, _ in row_sets]
        for (name, segment, older_index), (*_, index) in zip(*splits, strict=True):
            if rules[name].min_class_probability is not None:
                segment_scores = LabelScores.concat([scores[0][older_index], scores[1][index]])
                levels = segment.conformal.get_class_levels(context)
                floors = compute_class_floors(context, segment_scores, levels, prior_floors)
                rules[name] = replace(rules[name], class_floors=encode_class_floors(floors))
        return rules

    def tune_thresholds(
        self,
        context: ModelContext,
        traffic: RollingSet,
        labeled: RollingSet,
        weights: Array,
        new_request_count: int,
        fixed_threshold: float | None,
        history: ClassHistory,
        has_token_bucket: bool = False,
        scales_scores: bool = False,
    ) -> None:
        """Update each segment's `tuning`.

        `weights` belong to `labeled`. `new_request_count` rows were added to `traffic` since the last tuning.
        `scales_scores` says that the scores are expected errors, to which the forecast error level applies.
        """
        if len(traffic) < _MIN_ROW_COUNT and len(labeled) > len(traffic):
            traffic = labeled
        max_risk = context.max_risk
        is_bad = context.baseline.find_bad_rows(labeled.rows) if context.baseline and max_risk is not None else None
        splits = [self._split_calibration_rows(context, rows) for rows in (traffic.rows, labeled.rows)]
        splits.append(self.split_rows(context, history.traffic.rows))
        has_class_limits = context.task.has_classes and context.settings.effective_max_class_rejection < 1
        older_requests, requests = (
            ClassTraffic.from_requests(context, scored, history.degraded_classes) if has_class_limits else None
            for scored in (history.traffic, traffic)
        )
        for (_, segment, traffic_index), (*_, labeled_index), (*_, older_index) in zip(*splits, strict=True):
            risk_model = None
            indices = np.arange(len(labeled))[labeled_index][~np.isnan(labeled.score[labeled_index])]
            if is_bad is not None and max_risk is not None and len(indices) >= _MIN_RETAINED_ROW_COUNT:
                decayed_weights = weights[indices] * compute_decay_weights(len(indices), _RISK_HALF_LIFE_LABELS)
                risk_model = RiskModel(max_risk, labeled.score[indices], is_bad[indices], decayed_weights)
            scores = traffic.score[traffic_index]
            if not np.isnan(scores).all():
                is_uncovered = traffic.distance[traffic_index] > 1
                class_traffic = None
                if older_requests is not None and requests is not None:
                    class_traffic = ClassTraffic.concat([older_requests[older_index], requests[traffic_index]])
                score_scales = None
                if scales_scores and (error_level := segment.conformal.forecast.error_level):
                    rows = labeled.rows[labeled_index][-LATEST_ROW_COUNT:]
                    request_times = traffic.rows.time[traffic_index]
                    score_scales = compute_score_scales(
                        error_level, rows, context.compute_residuals(rows), request_times
                    )
                segment.tuning = tune_threshold(
                    context.settings,
                    scores,
                    is_uncovered,
                    new_request_count,
                    risk_model,
                    fixed_threshold,
                    class_traffic,
                    max_limit_count=MAX_CLASS_LIMIT_COUNT // len(self.by_name),
                    has_token_bucket=has_token_bucket,
                    score_scales=score_scales,
                )

    def get_most_constrained(self) -> tuple[str, Tuning] | None:
        """Return the name and tuning of the segment with the most severe constraint, or None before any tuning."""
        tunings = [(name, segment.tuning) for name, segment in self.by_name.items() if segment.tuning]
        return min(tunings, key=lambda item: _CONSTRAINTS_BY_SEVERITY.index(item[1].constraint), default=None)


def _resolve_fixed_threshold(
    context: ModelContext, policy: Policy, traffic: RollingSet, labeled: RollingSet
) -> float | None:
    """Return the threshold that the settings fix, in the units of `policy.measure`, or None if they fix none."""
    settings = context.settings
    if settings.distance_percentile:
        distances = (labeled if len(labeled) >= _MIN_ROW_COUNT else traffic).distance
        covered_distances = distances[distances <= 1]
        return float(np.percentile(covered_distances, settings.distance_percentile)) if len(covered_distances) else 1.0
    return {"width": settings.max_width, "relative_width": settings.max_relative_width}.get(policy.measure)
