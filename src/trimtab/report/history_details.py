"""What a report of recorded history has beyond that of a replay."""

import msgspec


class PolicyPeriod(msgspec.Struct, kw_only=True):
    """Consecutive policies of one model version with the same kind of reason. `time` and `reason` are the first's."""

    model_version: str
    time: float  # Epoch seconds.
    reason: str
    policy_count: int = 0
    request_count: int = 0


class HistoryDetails(msgspec.Struct, frozen=True, kw_only=True):
    gaps: list[str]  # A sentence for each part of the range that is missing.
    is_shadow: bool  # Most rejections were not applied: they were shadow verdicts, or `observe` was set.
    policy_periods: list[PolicyPeriod]  # The latest ones.
