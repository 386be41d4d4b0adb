"""Resolve the reason for a prediction that may be rejected. The row and block evaluators share this code."""

import msgspec

from trimtab.columnar.hashing import hash_to_unit_interval
from trimtab.columnar.table import Array
from trimtab.protocol.policy import THRESHOLD_LEVEL_COUNT, Policy, Rule
from trimtab.protocol.verdict import Reason
from trimtab.scoring.class_limiter import ClassLimiter
from trimtab.scoring.rate_controller import RateController
from trimtab.scoring.token_bucket import TokenBucket

_TIE_SEED = 1
_AUDIT_SEED = 2
_CLASS_TIE_SEED = 3
_TIE_RELATIVE_TOLERANCE = 1e-9  # Uncertainties that differ only by floating-point rounding are tied.


class RejectionCounters(msgspec.Struct):
    """The state of the rejection cap and of rate control. It persists from one policy to the next."""

    token_bucket: TokenBucket = msgspec.field(default_factory=TokenBucket)
    rate_controllers: dict[str, RateController] = {}  # By segment. The key "" is for `Policy.rule`.

    def get_rate_controllers(self, policy: Policy) -> list[RateController]:
        """Return the controller of `policy.rule`, then that of each segment. Those of other segments are dropped."""
        self.rate_controllers = {
            name: self.rate_controllers.get(name) or RateController() for name in ("", *policy.segments)
        }
        return list(self.rate_controllers.values())


def get_tie_bounds[T: (float, Array)](threshold: T) -> tuple[T, T]:
    """Return the lowest and highest uncertainty that count as equal to `threshold`."""
    tolerance = abs(threshold) * _TIE_RELATIVE_TOLERANCE
    return threshold - tolerance, threshold + tolerance


def get_trusted_limits(rule: Rule) -> list[float]:
    """Return, for each threshold level, the uncertainty below which a covered prediction is always trusted."""
    if not rule.threshold_levels:
        return [get_tie_bounds(rule.threshold)[0]] * THRESHOLD_LEVEL_COUNT
    return [get_tie_bounds(threshold)[0] for threshold, _ in rule.threshold_levels]


def resolve_reason(
    policy: Policy,
    rule: Rule,
    token_bucket: TokenBucket,
    controller: RateController,
    sequence_number: int,
    segment_sequence_number: int,
    request_id: bytes,
    uncertainty: float,
    is_uncovered: bool,
    class_limiter: ClassLimiter | None,
    class_sequence_number: int,
) -> Reason:
    """Apply the thresholds, the audit sample and the caps in that order, and update the buckets and `controller`.

    `rule` is from `Policy.resolve_rules`. `sequence_number` counts all requests, `segment_sequence_number` those under
    `rule`, and `class_sequence_number` those under `class_limiter`. Ties and audits are decided by a hash of
    `request_id`, so every process decides them alike.
    """
    controller.update_level(rule, segment_sequence_number)
    if not is_uncovered:
        if rule.threshold_levels:
            threshold, tie_share = rule.threshold_levels[controller.level_index]
        else:
            threshold, tie_share = rule.threshold, rule.tie_share
        min_tied, max_tied = get_tie_bounds(threshold)
        if uncertainty < min_tied:
            return Reason.TRUSTED
        if uncertainty <= max_tied and hash_to_unit_interval(request_id, _TIE_SEED) >= tie_share:
            return Reason.TRUSTED
    if class_limiter:
        class_limiter.refill_bucket(class_sequence_number)
        if not (is_uncovered or class_limiter.has_surplus or _exceeds_limit(class_limiter, request_id, uncertainty)):
            return Reason.TRUSTED
    if policy.audit and hash_to_unit_interval(request_id, _AUDIT_SEED) < policy.audit:
        return Reason.AUDIT
    if class_limiter and not is_uncovered and not class_limiter.permits_rejection(uncertainty):
        return Reason.CAPPED
    if not token_bucket.consume_token(sequence_number, policy.max_rejection, request_id):
        return Reason.CAPPED
    if class_limiter:
        class_limiter.consume_token()
    controller.update_level(rule, segment_sequence_number, rejection_count=1)
    if policy.observe:
        return Reason.OBSERVED
    return Reason.UNCOVERED if is_uncovered else Reason.UNCERTAIN


def _exceeds_limit(limiter: ClassLimiter, request_id: bytes, uncertainty: float) -> bool:
    min_tied, max_tied = get_tie_bounds(limiter.threshold)
    if min_tied <= uncertainty <= max_tied:
        return hash_to_unit_interval(request_id, _CLASS_TIE_SEED) < limiter.tie_share
    return bool(uncertainty > max_tied)
