"""Enforce `max_class_rejection` where verdicts are computed, with a token bucket for each limited class.

A class's limit, a quantile of its recent uncertainties, selects which of its predictions to reject. That quantile lags
behind a change in traffic, so the bucket overrides it in both directions.
"""

import msgspec

from trimtab.protocol.policy import ClassLimits

# A bucket starts at 0, so that many short-lived guards together do not exceed the rate.
MIN_TOKENS, MAX_TOKENS = -10.0, 25.0
_SURPLUS_TOKENS = 5.0  # With this many, the class is below its rate, and its limit is ignored.


class ClassBucket(msgspec.Struct):
    """Each request of the class adds `ClassLimits.max_rejection` tokens, and each rejection takes one."""

    request_count: int = 0
    tokens: float = 0.0
    refilled_at_request: int = 0  # The last request that added tokens, by its sequence number in the class.


class ClassLimiter(msgspec.Struct, frozen=True):
    """One class's limit under one rule, with its bucket."""

    limits: ClassLimits
    threshold: float
    tie_share: float
    bucket: ClassBucket

    def refill_bucket(self, sequence_number: int) -> None:
        bucket = self.bucket
        if (request_count := sequence_number - bucket.refilled_at_request) > 0:
            bucket.tokens = min(MAX_TOKENS, bucket.tokens + request_count * self.limits.max_rejection)
            bucket.refilled_at_request = sequence_number

    @property
    def has_surplus(self) -> bool:
        return self.bucket.tokens >= _SURPLUS_TOKENS

    def permits_rejection(self, uncertainty: float) -> bool:
        """Return whether the bucket has a token, or a configured `max_risk` requires the rejection."""
        risk_threshold = self.limits.risk_threshold
        return self.bucket.tokens - 1 >= MIN_TOKENS or (risk_threshold is not None and uncertainty >= risk_threshold)

    def consume_token(self) -> None:
        self.bucket.tokens = max(MIN_TOKENS, self.bucket.tokens - 1)
