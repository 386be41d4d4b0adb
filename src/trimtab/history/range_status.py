"""A model's condition over a time range, and the parts of that range of which nothing is known."""

from time import time

from msgspec.structs import replace

from trimtab.alerts.tracker import get_severity_key
from trimtab.report.alert_spans import build_alert_spans
from trimtab.status import Alert, ModelStatus
from trimtab.streams.clock import format_timestamp, parse_iso_timestamp
from trimtab.streams.time_range import TimeRange

_MAX_WORKER_DELAY_SECONDS = 60.0


def add_open_alerts(changes: list[Alert], status: ModelStatus, time_range: TimeRange) -> list[Alert]:
    """Add the open alerts that the alert topic lacks, because they are not yet sent or retention has deleted them."""
    known_ids = {alert.id for alert in changes}
    return changes + [
        alert
        for alert in status.alerts
        if alert.id not in known_ids and parse_iso_timestamp(alert.since) < time_range.until
    ]


def restrict_status(status: ModelStatus, changes: list[Alert]) -> ModelStatus:
    """Return `status` with only the open alerts among `changes`, and with the condition that they imply."""
    spans = build_alert_spans(changes, status.alerts)
    alerts = sorted((span.latest_alert for span in spans if span.is_open), key=get_severity_key)
    if alerts and (severity := alerts[0].severity) != "info":
        return replace(status, alerts=alerts, condition=severity, state=alerts[0].summary)
    return replace(status, alerts=alerts, condition="starting" if status.condition == "starting" else "ok")


def describe_worker_delay(status: ModelStatus, time_range: TimeRange, last_prediction_time: float) -> str | None:
    """Return a sentence if the workers have not evaluated the end of the range."""
    if status.time and last_prediction_time > parse_iso_timestamp(status.time) + _MAX_WORKER_DELAY_SECONDS:
        return f"No worker has processed the predictions after {status.time[:19]}Z yet, so they have raised no alerts."
    if status.reported_at and min(time(), time_range.until) > status.reported_at + _MAX_WORKER_DELAY_SECONDS:
        last_time = format_timestamp(status.reported_at)[:19]
        return f"No worker has reported since {last_time}Z, so later predictions and alerts may be missing."
    return None
