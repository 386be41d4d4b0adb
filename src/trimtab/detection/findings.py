"""What a detector reports, and what it can read of the alerts that result."""

from typing import Protocol

import msgspec

from trimtab.status import Alert, Cause, Severity


class Finding(msgspec.Struct, frozen=True):
    """An alert condition holds in the current window."""

    severity: Severity
    summary: str
    causes: list[Cause] = []
    started_at: float | None = None  # Epoch seconds. The default is the start of the window.
    fires_immediately: bool = False  # True if the effect is so large that no second window must confirm it.
    # One cause for every affected feature. If set, a feature that is affected later gives another alert record.
    all_causes: list[Cause] = []


class StillFiring(msgspec.Struct, frozen=True):
    """The alert stays open with its current summary and causes."""


class Resolution(msgspec.Struct, frozen=True):
    """The alert ends at once. `explanation` is a sentence for its final summary."""

    explanation: str


# By alert kind. None means that the window was normal. A kind that is absent was not evaluated.
type Findings = dict[str, Finding | StillFiring | Resolution | None]


class AlertState(msgspec.Struct):
    """One alert condition, from its first finding until it resolves."""

    started_at: float  # Epoch seconds.
    breach_count: int = 0  # Consecutive findings that have not yet fired the alert or raised its severity.
    normal_count: int = 0  # Consecutive normal windows.
    alert: Alert | None = None  # None until it fires.
    # These three follow `Finding.all_causes` since the alert fired.
    reported_features: list[str] = []  # The latest first.
    unconfirmed_features: list[str] = []  # Not reported, and in the previous window.
    finding_count: int = 0


class AlertLookup(Protocol):
    """Read-only access to one model's alerts. `version` is None for an alert that concerns all versions."""

    def get_state(self, kind: str, version: str | None) -> AlertState | None: ...

    def get_alert(self, kind: str, version: str | None) -> Alert | None: ...

    def get_firing_alerts(self, kind: str | None = None) -> list[Alert]: ...
