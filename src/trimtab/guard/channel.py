"""What a Kafka thread exchanges with its guards."""

from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import Protocol

from trimtab.connection.client import get_model_partition
from trimtab.guard.subscription import PolicyRecord, PolicySubscription
from trimtab.guard.telemetry import TelemetryQueue
from trimtab.protocol.blocks import Block
from trimtab.protocol.policy import FeatureNaming
from trimtab.protocol.problems import Fault, ProblemCause

_REFUSAL_REPORT_INTERVAL_SECONDS = 20.0
_REFUSAL_REPORT = Fault(
    cause=ProblemCause.POLICY_REFUSED,
    summary="A guard refused the latest policy as invalid, and keeps its last one. Its service's log has the cause.",
    lease_seconds=300.0,
)


class ChannelGroup(Protocol):
    """The guards that share one Kafka thread. `description` is the subject of the thread's log messages."""

    description: str

    def select_partitions(self, partition_count: int) -> Iterable[int]:
        """Return the indices of the policy topic's partitions to read. Each is then read from its beginning."""

    def read_records(self, partition_index: int, records: Iterable[PolicyRecord]) -> None: ...

    def list_channels(self) -> Sequence[GuardChannel]: ...

    def select_due_channels(self, channels: Sequence[GuardChannel]) -> Iterable[GuardChannel]:
        """Return those of `channels` to drain now. Each has data to send, and the least recently drained is first."""


class GuardChannel:
    """One guard's incoming policies and outgoing telemetry. It is also a `ChannelGroup` of that guard alone.

    `refresh_policy` applies what `subscription` has read, and returns the naming for the next block.
    """

    def __init__(
        self, telemetry: TelemetryQueue, subscription: PolicySubscription, refresh_policy: Callable[[], FeatureNaming]
    ) -> None:
        self.description = f"The guard of model {telemetry.model}"
        self.telemetry = telemetry
        self.subscription = subscription
        self.drained_at = monotonic()  # A new channel is not drained before those that have been waiting.
        self._refresh_policy = refresh_policy
        self._naming = FeatureNaming(1)
        self._refusal_report_due_at = 0.0  # On the monotonic clock.

    def select_partitions(self, partition_count: int) -> Iterable[int]:
        return [get_model_partition(self.telemetry.model, partition_count)]

    def read_records(self, partition_index: int, records: Iterable[PolicyRecord]) -> None:
        self.subscription.read_records(records)

    def list_channels(self) -> Sequence[GuardChannel]:
        return [self]

    def select_due_channels(self, channels: Sequence[GuardChannel]) -> Iterable[GuardChannel]:
        return channels

    def has_unsent_data(self) -> bool:
        return bool(self.telemetry) or self.telemetry.has_unreported_drops()

    def refresh_policy(self) -> None:
        """Call this after each read of the policy topic, and before `drain_block`."""
        self._naming = self._refresh_policy()

    def drain_block(self) -> Block | None:
        """Return None if there is nothing to send, or if the excluded features are not known yet."""
        if not self.subscription.is_ready or not (block := self.telemetry.drain_block(self._naming)):
            return None
        self.drained_at = monotonic()
        if self.subscription.is_refusing and self.drained_at >= self._refusal_report_due_at:
            block.problems.append(_REFUSAL_REPORT)
            self._refusal_report_due_at = self.drained_at + _REFUSAL_REPORT_INTERVAL_SECONDS
        return block
