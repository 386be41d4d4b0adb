"""The state behind a worker's readiness and liveness probes."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

_READINESS_TIMEOUT_SECONDS = 20.0
_LIVENESS_TIMEOUT_SECONDS = 600.0  # Far above the 120 s after which a worker that cannot reach Kafka exits by itself.


class HealthState:
    """The event loop writes it, and the metrics server's threads read it."""

    def __init__(self) -> None:
        self._waiting_for: str | None = "Kafka's topics"
        self._heartbeat_at: float | None = None
        self._busy_since: dict[str, float] = {}  # By agent. Replaced, never mutated.

    def record_heartbeat(self, waiting_for: str | None) -> None:
        """Record that the event loop runs. `waiting_for` completes "Waiting for ...", and is None when ready."""
        self._waiting_for, self._heartbeat_at = waiting_for, monotonic()

    @contextmanager
    def track_activity(self, agent_name: str) -> Iterator[None]:
        """Time the `with` block. The probes fail if it runs for longer than their timeouts."""
        self._busy_since = self._busy_since | {agent_name: monotonic()}
        try:
            yield
        finally:
            self._busy_since = {name: since for name, since in self._busy_since.items() if name != agent_name}

    def get_unready_reason(self) -> str | None:
        waiting_for = self._waiting_for
        return f"Waiting for {waiting_for}." if waiting_for else self._describe_stall(_READINESS_TIMEOUT_SECONDS)

    def get_unhealthy_reason(self) -> str | None:
        return self._describe_stall(_LIVENESS_TIMEOUT_SECONDS)

    def _describe_stall(self, timeout_seconds: float) -> str | None:
        now = monotonic()
        for component, since in {"event loop": self._heartbeat_at or now, **self._busy_since}.items():
            if now - since > timeout_seconds:
                return f"The {component} has made no progress for {now - since:.0f} s. Check that Kafka accepts writes."
        return None
