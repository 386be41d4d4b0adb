"""An integral controller that selects a threshold level, so that the rejection rate tracks `target_rejection`.

A burst can end before a worker has seen it. The controller therefore runs where verdicts are computed, on local
counts, and its feedback is never delayed by Kafka.
"""

import msgspec

from trimtab.protocol.policy import MIDDLE_LEVEL_INDEX, THRESHOLD_LEVEL_COUNT, ClassLimits, Rule
from trimtab.scoring.class_limiter import ClassBucket, ClassLimiter

# The error is an integer in millionths of a rejection, so its sum does not depend on how often it is updated.
_ERROR_PER_REJECTION = 1_000_000
_ERROR_PER_LEVEL = 4 * _ERROR_PER_REJECTION
_MAX_ERROR = THRESHOLD_LEVEL_COUNT * _ERROR_PER_LEVEL - 1  # Clamping the error prevents integral windup.
_NEUTRAL_ERROR = _MAX_ERROR // 2  # It selects MIDDLE_LEVEL_INDEX.
_MAX_UPDATE_INTERVAL_REQUESTS = 50  # A new policy's levels and target take effect within this many requests.


class RateController(msgspec.Struct):
    """The controller state of one segment. Requests are identified by their sequence number in that segment."""

    request_count: int = 0
    integral_error: int = _NEUTRAL_ERROR  # It rises with each rejection, and falls by the target with each request.
    updated_at_request: int = 0  # The last request that `integral_error` includes.
    level_index: int = MIDDLE_LEVEL_INDEX  # An index into `Rule.threshold_levels`.
    next_update_request: int = 0  # `level_index` is valid before this request, unless one is rejected.
    class_buckets: dict[str, ClassBucket] = {}  # For each class that has had a limit in this segment.

    def create_class_limiter(self, limits: ClassLimits, class_index: int, classes: list[str]) -> ClassLimiter:
        """Combine the limit of `classes[class_index]` with that class's bucket, which persists across policies."""
        bucket = self.class_buckets.setdefault(classes[class_index], ClassBucket())
        return ClassLimiter(limits, *limits.by_class_index[class_index], bucket)

    def update_level(self, rule: Rule, sequence_number: int, rejection_count: int = 0) -> None:
        """Integrate the error up to request `sequence_number`, adding `rejection_count` new rejections."""
        if sequence_number < self.updated_at_request:  # Other threads overtook this request while it waited for a lock.
            sequence_number = self.updated_at_request
        target_per_request, error = int(rule.target_rejection * _ERROR_PER_REJECTION), _NEUTRAL_ERROR
        if rule.threshold_levels:
            elapsed_requests = sequence_number - self.updated_at_request
            error = self.integral_error + rejection_count * _ERROR_PER_REJECTION - target_per_request * elapsed_requests
            error = 0 if error < 0 else _MAX_ERROR if error > _MAX_ERROR else error  # Faster than `min` and `max`.
        self.integral_error, self.updated_at_request = error, sequence_number
        self.level_index, error_within_level = divmod(error, _ERROR_PER_LEVEL)
        interval = _MAX_UPDATE_INTERVAL_REQUESTS
        if target_per_request and self.level_index:
            requests_until_lower_level = error_within_level // target_per_request + 1
            if requests_until_lower_level < interval:
                interval = requests_until_lower_level
        self.next_update_request = sequence_number + interval
