"""The retrain trigger, as a structured CloudEvent. docs/alerts.md describes its fields."""

import msgspec
import numpy as np

from trimtab.calibration.rolling_set import RollingSet
from trimtab.status import Alert, Cause
from trimtab.streams.clock import format_timestamp

CONTENT_TYPE = "application/cloudevents+json"
_MAX_ROW_COUNT = 500


class RetrainMetric(msgspec.Struct, frozen=True):
    """The metric that shows the degradation. A value is None where the metric is undefined."""

    name: str
    class_name: str | None = msgspec.field(name="class")
    value: float | None
    reference: float | None


class RetrainData(msgspec.Struct, frozen=True):
    model: str
    model_version: str
    reason: str
    summary: str
    observed: float  # The current share of bad predictions.
    expected: float  # The share in the reference.
    data_from: str
    data_to: str
    causes: list[Cause]
    rows: list[str]  # The ids of the latest labeled requests, newest first.
    metric: RetrainMetric | None = None
    row_timestamps: list[str] = []  # One for each of `rows`, since an id may recur.


class RetrainEvent(msgspec.Struct, frozen=True, kw_only=True):
    specversion: str = "1.0"
    id: str
    source: str
    type: str = "trimtab.retrain.requested.v1"
    subject: str
    time: str
    datacontenttype: str = "application/json"
    data: RetrainData


def build_retrain_event(
    alert: Alert,
    labeled: RollingSet,
    metric: RetrainMetric,
    *,
    started_at: float,
    observed_share: float,
    expected_share: float,
) -> RetrainEvent:
    """Build the event for a `retrain` alert, with the latest rows of `labeled` that were served since `started_at`.

    The event has the alert's id, so that a consumer can recognize a duplicate after a crash.
    """
    affected = labeled.rows[(labeled.rows.time >= started_at) & (labeled.rows.sequence_number > 0)]
    latest = affected[affected.time.argsort(kind="stable")[::-1][:_MAX_ROW_COUNT]]
    data = RetrainData(
        model=alert.model,
        model_version=alert.model_version or "",
        reason="bad_share",
        summary=alert.summary,
        observed=observed_share,
        expected=expected_share,
        data_from=alert.since,
        data_to=alert.time,
        causes=alert.causes,
        rows=np.strings.decode(latest.ids, errors="replace").tolist(),
        metric=metric,
        row_timestamps=[*map(format_timestamp, latest.time.tolist())],
    )
    return RetrainEvent(id=alert.id, source=f"/trimtab/{alert.model}", subject=alert.model, time=alert.time, data=data)
