"""The report's comparison baseline: a policy whose threshold is set once and never updated."""

import numpy as np
from msgspec.structs import replace

from trimtab.calibration.tuner import tune_threshold
from trimtab.estimators.estimator import Estimates
from trimtab.protocol.blocks import Predictions
from trimtab.protocol.policy import PolicyBundle
from trimtab.scoring.block_evaluator import (
    Requests,
    Verdicts,
    build_policy_requests,
    compute_uncertainties,
    compute_verdicts,
)
from trimtab.scoring.rejection import RejectionCounters
from trimtab.settings import Settings


def fit_frozen_thresholds(bundle: PolicyBundle, reference: Predictions) -> PolicyBundle:
    """Return `bundle` with thresholds that reject `target_rejection` of `reference`, in each segment.

    A first policy's thresholds can miss the target by several percentage points. A guard's rate controller corrects
    that, but the frozen policy has no controller, so the comparison would be biased against it.
    """
    verdicts, rules, segment_indices = compute_uncertainties(bundle, *_estimate_errors(bundle, reference))
    for segment_index, rule in enumerate(rules):
        scores = verdicts.uncertainty[segment_indices == segment_index]
        if rule.threshold_levels and not np.isnan(scores).all():
            settings = Settings(target_rejection=rule.target_rejection, max_risk=1)
            is_uncovered = np.zeros(len(scores), bool)
            tuning = tune_threshold(settings, scores, is_uncovered, len(scores), None, None)
            rules[segment_index] = replace(rule, threshold=tuning.threshold, tie_share=tuning.tie_share)
    segments = dict(zip(bundle.policy.segments, rules[1:], strict=True))
    return replace(bundle, policy=replace(bundle.policy, rule=rules[0], segments=segments))


def compute_frozen_verdicts(bundle: PolicyBundle, predictions: Predictions) -> Verdicts:
    """Apply only the threshold: no rate control, no `max_rejection`, and no rejection of uncovered inputs."""
    policy = replace(
        bundle.disable_rate_control().policy, max_rejection=1.0, reject_uncovered=False, audit=0.0, observe=False
    )
    requests, estimates = _estimate_errors(bundle, predictions)
    return compute_verdicts(replace(bundle, policy=policy), requests, estimates, RejectionCounters(), 1)


def _estimate_errors(bundle: PolicyBundle, predictions: Predictions) -> tuple[Requests, Estimates]:
    requests = build_policy_requests(predictions, bundle.policy)
    return requests, requests.estimate_errors(bundle.estimator)
