"""Group alert state changes into spans, each from an alert's firing to its resolution."""

from math import inf

import msgspec

from trimtab.alerts.tracker import get_severity_key
from trimtab.status import Alert
from trimtab.streams.clock import parse_iso_timestamp


class AlertSpan(msgspec.Struct):
    """Times are epoch seconds."""

    firing_alert: Alert  # As it was sent, at its highest severity.
    latest_alert: Alert  # As it resolved or, if it is still open, as in the final status.
    updates: list[Alert] = []  # The records that named new causes after `firing_alert`.

    @property
    def resolution(self) -> str:
        """Why the alert resolved, without the summary that the report already shows."""
        return self.latest_alert.resolution or self.latest_alert.summary

    @property
    def features(self) -> list[str]:
        return list(
            dict.fromkeys(cause.feature for alert in (self.firing_alert, *self.updates) for cause in alert.causes)
        )

    @property
    def is_open(self) -> bool:
        return self.latest_alert.state == "firing"

    @property
    def is_paging(self) -> bool:
        return self.firing_alert.severity != "info"

    @property
    def start_time(self) -> float:
        """When the condition began, which precedes `firing_time`."""
        return parse_iso_timestamp(self.firing_alert.since)

    @property
    def firing_time(self) -> float:
        return parse_iso_timestamp(self.firing_alert.time)

    @property
    def end_time(self) -> float:
        """Infinity while the alert is open."""
        return inf if self.is_open else parse_iso_timestamp(self.latest_alert.time)


def build_alert_spans(changes: list[Alert], open_alerts: list[Alert]) -> list[AlertSpan]:
    """Return the spans sorted by severity, highest first, and then by time.

    `changes` has every state change in time order, and `open_alerts` has the alerts of the final status.
    """
    spans: list[AlertSpan] = []
    latest_span_by_id: dict[str, AlertSpan] = {}
    for alert in changes:
        if (span := latest_span_by_id.get(alert.id)) and span.is_open:
            span.latest_alert = alert
            if alert.state == "firing" and alert.severity == span.firing_alert.severity:
                span.updates.append(alert)
            elif alert.state == "firing":
                span.firing_alert = alert
        elif alert.state == "firing":
            span = latest_span_by_id[alert.id] = AlertSpan(alert, alert)
            spans.append(span)
    for alert in open_alerts:
        if (span := latest_span_by_id.get(alert.id)) and span.is_open:
            span.latest_alert = alert
    return sorted(spans, key=_get_sort_key)


def _get_sort_key(span: AlertSpan) -> tuple[int, str, int]:
    severity_rank, kind_rank = get_severity_key(span.firing_alert)
    return severity_rank, span.firing_alert.time, kind_rank
