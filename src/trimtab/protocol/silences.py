"""An operator's request to send no notifications about a model for some time."""

from typing import Annotated

import msgspec

from trimtab.protocol.problems import UnixSeconds

MAX_SILENCE_SECONDS = 30 * 86_400.0
MAX_COMMENT_LENGTH = 200
_MAX_CLOCK_SKEW_SECONDS = 3_600.0


class Silence(msgspec.Struct, frozen=True):
    kind: str | None  # The kind of alert, or None for all kinds.
    ends_at: UnixSeconds  # In wall time, not event time.
    comment: Annotated[str, msgspec.Meta(max_length=MAX_COMMENT_LENGTH)] = ""

    def includes_kind(self, kind: str) -> bool:
        return self.kind in (None, kind)

    def has_expired(self, wall_time: float) -> bool:
        """An end beyond the maximum duration also counts, so that a wrong clock cannot silence a model for years."""
        return not 0 < self.ends_at - wall_time <= MAX_SILENCE_SECONDS + _MAX_CLOCK_SKEW_SECONDS
