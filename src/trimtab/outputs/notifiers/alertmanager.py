"""Prometheus Alertmanager, which receives the open incidents repeatedly, as one alert each."""

import asyncio
from collections.abc import Mapping
from time import time
from typing import Any, NamedTuple, Self, override

from trimtab.config import NotifyConfig
from trimtab.outputs.notifiers.alertmanager_silences import AlertmanagerSilences
from trimtab.outputs.notifiers.http_delivery import create_session
from trimtab.outputs.notifiers.incident_text import format_related_alerts, format_runbook_steps
from trimtab.outputs.notifiers.notifier import INITIAL_BACKOFF_SECONDS, IncidentSource, Notifier
from trimtab.status import Incident
from trimtab.streams.clock import format_timestamp

_POLL_INTERVAL_SECONDS = 0.5
_RESEND_INTERVAL_SECONDS = 30.0
# Alertmanager resolves an alert that is not resent within this time. It is longer than a worker's restart.
_ALERT_TTL_SECONDS = 8 * _RESEND_INTERVAL_SECONDS
_SILENCE_TTL_SECONDS = _ALERT_TTL_SECONDS + 10  # If its worker stops, a silenced alert expires before its silence.
_RESOLUTION_RESEND_SECONDS = 300.0  # How long a resolution is resent.
_MAX_UNDELIVERED_RESOLUTIONS = 1_000


class _FiringAlert(NamedTuple):
    incident: Incident
    started_at: float


class _ResolvedAlert(NamedTuple):
    incident: Incident
    started_at: float
    ended_at: float


class AlertmanagerNotifier(Notifier):
    """Open incidents are part of the checkpointed state, so it sends them again after any restart."""

    destination = "alertmanager"

    def __init__(self, name: str, url: str) -> None:
        api_url = f"{url.rstrip('/')}/api/v2"
        super().__init__(name, f"{api_url}/alerts")
        self._silences = AlertmanagerSilences(name, api_url)
        self._firing_alerts: dict[tuple[str, str, str], _FiringAlert] = {}  # By incident id, kind and severity.
        self._resolved_alerts: list[_ResolvedAlert] = []

    @classmethod
    @override
    def from_config(cls, config: NotifyConfig) -> list[Self]:
        return [cls(f"Alertmanager {number}", url) for number, url in enumerate(config.resolve_alertmanager_urls(), 1)]

    @override
    async def send_notifications(self, source: IncidentSource) -> None:
        resend_at, backoff_seconds = 0.0, INITIAL_BACKOFF_SECONDS
        async with create_session() as session:
            while True:
                now, incident_by_model = time(), source.get_open_incidents()
                has_changed = self._update_alerts(incident_by_model, now)
                incidents = [alert.incident for alert in self._resolved_alerts]
                incidents += [alert.incident for alert in self._firing_alerts.values()]
                if not incidents:
                    source.record_delivery(self.name, [], None)  # Their models may have moved to another worker.
                elif has_changed or now >= resend_at:
                    await self._silences.update_silences(session, incident_by_model, now, now + _SILENCE_TTL_SECONDS)
                    if await self._post_payload(session, source, incidents, self._build_alerts(now)) is None:
                        resend_at, backoff_seconds = now + _RESEND_INTERVAL_SECONDS, INITIAL_BACKOFF_SECONDS
                        self._resolved_alerts = [
                            alert
                            for alert in self._resolved_alerts
                            if now - alert.ended_at < _RESOLUTION_RESEND_SECONDS
                        ]
                    else:
                        resend_at = now + backoff_seconds
                        backoff_seconds = min(2 * backoff_seconds, _RESEND_INTERVAL_SECONDS)
                        self._resolved_alerts = self._resolved_alerts[-_MAX_UNDELIVERED_RESOLUTIONS:]
                await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    def _update_alerts(self, incident_by_model: Mapping[str, Incident | None], now: float) -> bool:
        """Match the alerts to the open incidents, and return whether the firing or the silenced ones have changed."""
        previous_alerts = self._firing_alerts
        incidents = {
            (incident.id, incident.kind, incident.severity): incident
            for incident in incident_by_model.values()
            if incident
        }
        # An incident whose model has moved to another worker is not resolved. That worker sends it from now on.
        self._resolved_alerts += [
            _ResolvedAlert(alert.incident, alert.started_at, now)
            for key, alert in previous_alerts.items()
            if key not in incidents and alert.incident.model in incident_by_model
        ]
        self._firing_alerts = {
            key: _FiringAlert(incident, previous_alerts[key].started_at if key in previous_alerts else now)
            for key, incident in incidents.items()
        }
        return incidents.keys() != previous_alerts.keys() or any(
            incident.silenced != previous_alerts[key].incident.silenced for key, incident in incidents.items()
        )

    def _build_alerts(self, now: float) -> list[Any]:
        expires_at = now + _ALERT_TTL_SECONDS
        return [
            *[build_alertmanager_payload(*alert) for alert in self._resolved_alerts],
            *[build_alertmanager_payload(*alert, expires_at) for alert in self._firing_alerts.values()],
        ]


def build_alertmanager_payload(incident: Incident, starts_at: float, ends_at: float) -> Any:
    """Return one alert for the whole incident. Times are in Unix seconds.

    An alert's labels are its identity, so text that changes goes in the annotations.
    """
    return {
        "labels": {
            "alertname": "TrimtabIncident",
            "model": incident.model,
            "kind": incident.kind,
            "severity": incident.severity,
            "incident": incident.id,
        },
        "annotations": {
            "summary": incident.summary,
            "description": "\n".join(format_runbook_steps(incident)),
            "since": incident.since,
            "related": "\n".join(format_related_alerts(incident)),
        },
        "startsAt": format_timestamp(starts_at),
        "endsAt": format_timestamp(ends_at),
    }
