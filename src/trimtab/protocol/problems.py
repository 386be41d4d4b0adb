"""Reports of what trimtab has lost, discarded or cannot see. A model with an open problem has a `telemetry` alert."""

from enum import StrEnum, auto
from typing import Annotated

import msgspec

LOSS_TIMEOUT_SECONDS = 3_600.0

type UnixSeconds = Annotated[float, msgspec.Meta(ge=0, le=1e11)]


class ProblemCause(StrEnum):
    """The values are public: they are in the status and in a Prometheus label."""

    RECORDS_DELETED = auto()
    TOPIC_RECREATED = auto()
    DEAD_LETTERS = auto()
    GUARD_DROPS = auto()
    STALE_POLICY = auto()
    POLICY_REFUSED = auto()
    VERSION_LIMIT = auto()
    LABEL_MISMATCH = auto()
    DAMAGED_CHECKPOINT = auto()
    MODEL_FAILURE = auto()
    CONFIG_REFUSED = auto()
    TOPIC_DROPPED = auto()
    SCHEMA_REGISTRY = auto()
    DESTINATION = auto()


class _Report(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, tag=True):
    """`cause` and `subject` together identify one of a model's problems."""

    cause: str  # A ProblemCause. A later release may send other values.
    subject: str = ""  # What is affected, such as the name of a topic or a destination.


class Loss(_Report, frozen=True, kw_only=True):
    """A one-off loss. It is open until LOSS_TIMEOUT_SECONDS after its last report, and it stays in the totals."""

    summary: str  # Complete sentences, with no secret and no record content. The alert appends the record count.
    record_count: Annotated[int, msgspec.Meta(ge=0, le=2**50)] = 0  # 0 if it is unknown.
    id: str = ""  # Reports with the same id describe one loss, which counts once, with the highest `record_count`.
    time: UnixSeconds = 0.0  # By the reporter's clock. The default is the monitor's event time.


class Fault(_Report, frozen=True, kw_only=True):
    """A lasting condition. It is open until its `Recovery`. A repeated report replaces its summary and its lease."""

    summary: str
    lease_seconds: float | None = None  # If set, it also ends after this much elapsed time without a repeated report.
    time: UnixSeconds = 0.0


class Recovery(_Report, frozen=True, kw_only=True):
    """The end of the problem with this `cause` and `subject`. It has no effect if that problem is not open."""


type ProblemReport = Loss | Fault | Recovery
