"""The part of a policy that follows from the settings and the estimator, before its rules are calibrated."""

import msgspec
import numpy as np

from trimtab.calibration.context import ModelContext
from trimtab.calibration.fitting.fitter import DISTANCE_ONLY_ESTIMATORS
from trimtab.calibration.prediction_sets import get_set_method
from trimtab.estimators.estimator import Estimator
from trimtab.protocol.policy import Policy, Rule, UncertaintyMeasure, hash_estimator
from trimtab.streams.rows import Rows

_MIN_EXPECTED_MISSES_PER_TAIL = 3  # With fewer labels, interval widths are too noisy to compare with a threshold.


def build_draft_policy(context: ModelContext, estimator: Estimator, rows: Rows) -> Policy:
    """Return a policy with a placeholder rule. `rows` are those that `estimator` was fitted to."""
    settings, measure = context.settings, _select_measure(context, estimator, rows)
    return Policy(
        format=1,
        model=context.model,
        model_version="",
        version=0,
        time=0.0,
        reason="",
        estimator_id=hash_estimator(msgspec.json.encode(estimator)),
        measure=measure,
        rule=Rule(0.0),
        max_rejection=settings.effective_max_rejection,
        is_adaptive=settings.adapt and bool(estimator.components),
        reject_uncovered=not settings.is_rate_only,
        audit=settings.audit,
        observe=settings.observe,
        classes=context.schema.classes,
        segment_feature=settings.segments,
        invert_uncertainty=settings.invert_uncertainty and measure == "own",
    )


def _select_measure(context: ModelContext, estimator: Estimator, rows: Rows) -> UncertaintyMeasure:
    settings, label_count = context.settings, (~np.isnan(rows.label)).sum()
    is_distance = settings.distance_percentile or settings.estimator in DISTANCE_ONLY_ESTIMATORS
    if get_set_method(context.task).has_width and label_count * context.miss_rate >= _MIN_EXPECTED_MISSES_PER_TAIL:
        if settings.max_width:
            return "width"
        # A relative tolerance makes small predictions the bad ones, which an absolute error would never reject.
        if settings.max_relative_width or (settings.relative_tolerance and estimator.components and not is_distance):
            return "relative_width"
    if is_distance:
        return "distance"
    if estimator.components:
        return "error"
    return "distance" if (np.isnan(rows.reported_uncertainty) & np.isnan(rows.model_uncertainty)).any() else "own"
