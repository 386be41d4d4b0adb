"""Seeded traffic for a classifier with a rare class, and the policy that a guard of an earlier release reads."""

import numpy as np
from msgspec.structs import replace

from support.traffic import make_regression_log
from trimtab.protocol.policy import PolicyBundle


def make_rare_class_log(row_count, seed=0, first_index=0):
    """About 4% of labels are `fraud`, and it is predicted from a calibrated probability of 0.2."""
    rng, frame = np.random.default_rng([seed, first_index, 2]), make_regression_log(row_count, seed, first_index)
    probabilities = 1 / (1 + np.exp(5.5 - 2.5 * frame.idle))
    return frame.assign(
        prediction=np.where(probabilities >= 0.2, "fraud", "ok"),
        label=np.where(rng.random(row_count) < probabilities, "fraud", "ok"),
        p_ok=1 - probabilities,
        p_fraud=probabilities,
    )


def remove_class_fields(bundle: PolicyBundle) -> PolicyBundle:
    """Return `bundle` without the fields that a guard of commit c107563 ignores."""
    policy = bundle.policy
    rule, *rules = (
        replace(rule, class_floors=[], class_limits=None) for rule in (policy.rule, *policy.segments.values())
    )
    return replace(bundle, policy=replace(policy, rule=rule, segments=dict(zip(policy.segments, rules, strict=True))))
