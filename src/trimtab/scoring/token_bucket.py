"""The token bucket that enforces `max_rejection` where verdicts are computed."""

import msgspec

from trimtab.columnar.hashing import hash_to_unit_interval

# The burst size, in rejections. The bursts of 40 guards add at most 10 percentage points over 1,000 requests.
BUCKET_CAPACITY = 2.5
_INITIAL_TOKENS_SEED = 4


class TokenBucket(msgspec.Struct):
    """Each request adds `max_rejection` tokens, and each rejection takes one. Time plays no role.

    A new bucket has a uniformly random fraction of one token. Its expected number of rejections is then at most
    `max_rejection` times its requests, even if it serves only one.
    """

    tokens: float = 0.0
    refilled_at_request: int = 0  # The sequence number of the last request that added tokens.

    def consume_token(self, sequence_number: int, max_rejection: float, request_id: bytes) -> bool:
        """Return whether request `sequence_number` may be rejected, and take a token if so."""
        if max_rejection >= 1:
            return True
        if not self.refilled_at_request:
            self.tokens = hash_to_unit_interval(request_id, _INITIAL_TOKENS_SEED)
        if sequence_number > self.refilled_at_request:
            added_tokens = (sequence_number - self.refilled_at_request) * max_rejection
            # The current request's own share is not part of the burst.
            self.tokens = min(BUCKET_CAPACITY + max_rejection, self.tokens + added_tokens)
            self.refilled_at_request = sequence_number
        if self.tokens < 1 or max_rejection <= 0:
            return False
        self.tokens -= 1
        return True
