"""A model's open alerts, in the form that workers publish for guards."""

from typing import Literal

import msgspec


class OpenAlert(msgspec.Struct, frozen=True):
    id: str
    kind: str
    severity: Literal["info", "warning", "critical"]
    model_version: str | None  # None if the alert applies to all versions.
    since: str
    summary: str
    features: tuple[str, ...] = ()  # The features that the alert names as causes.


class OpenAlerts(msgspec.Struct, frozen=True):
    format: Literal[1]
    epoch: int = 0  # The fencing epoch of the worker that wrote the record.
    alerts: tuple[OpenAlert, ...] = ()  # The most severe is first.
