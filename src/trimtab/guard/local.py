"""A guard whose monitor is in the same process."""

from collections.abc import Iterator
from time import time
from typing import Any, override

from msgspec.structs import replace

from trimtab.guard.guard import Guard, GuardStats
from trimtab.protocol.blocks import Block
from trimtab.protocol.open_alerts import OpenAlerts
from trimtab.protocol.policy import FeatureNaming, PolicyBundle


class LocalGuard(Guard):
    """A guard with no Kafka thread: the caller drains its telemetry, and sets its policy and alerts.

    `naming` replaces the record that a worker would publish. `options` are keywords of `Guard`.
    """

    def __init__(self, model: str, naming: FeatureNaming, queue_size: int = 100_000, **options: Any) -> None:
        super().__init__(model, None, **options)
        self._enable_reporting(queue_size)
        self._merge_naming(naming)

    def drain_blocks(self) -> Iterator[Block]:
        """Yield the events that are queued now. It terminates even if requests arrive faster than they are read."""
        remaining_event_count = len(self._telemetry)
        while block := self._telemetry.drain_block(self._naming):
            yield block
            remaining_event_count -= block.count_events()
            if remaining_event_count <= 0:
                return

    def set_policy(self, bundle: PolicyBundle) -> None:
        self._replace_policy(bundle, time())

    def set_alerts(self, alerts: OpenAlerts) -> None:
        self._subscription.alerts = alerts

    @override
    def stats(self) -> GuardStats:
        return replace(super().stats(), connected=bool(self._queue_size))

    @override
    def close(self, timeout: float = 10.0) -> None:
        """Stop queuing events. Those that are already queued remain for `drain_blocks`."""
        self._queue_size = 0
