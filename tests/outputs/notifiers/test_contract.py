"""What every notifier in NOTIFIERS must do, checked against a local HTTP server."""

import asyncio
import html
from collections.abc import Callable
from datetime import datetime
from time import time
from typing import Any, NamedTuple

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from msgspec.structs import replace

from trimtab.alerts.runbook import RUNBOOK_ENTRIES
from trimtab.config import NotifyConfig
from trimtab.outputs.notifiers import NOTIFIERS, alertmanager, create_notifiers, notifier
from trimtab.status import Alert, Incident

TIMESTAMP = "2026-03-02T09:30:00Z"
SECRET_PATH = "/s3cret"


class PayloadFormat(NamedTuple):
    """How a destination marks a resolution, and how a user's text must be escaped for it."""

    is_resolution: Callable[[Any], bool]
    escape_text: Callable[[str], str] = str


PAYLOAD_FORMATS = {
    "slack": PayloadFormat(
        lambda payload: payload["text"].startswith("Resolved"), lambda text: html.escape(text, quote=False)
    ),
    "webhook": PayloadFormat(lambda payload: payload["state"] == "resolved"),
    "alertmanager": PayloadFormat(
        lambda payload: datetime.fromisoformat(payload[0]["endsAt"]).timestamp() < time() + 1
    ),
}


class FakeIncidentSource:
    def __init__(self):
        self._open_incidents, self._changes = {}, asyncio.Queue()

    def publish_incident(self, incident):
        self._open_incidents[incident.model] = incident if incident.state == "firing" else None
        self._changes.put_nowait(incident)

    def get_open_incidents(self):
        return self._open_incidents

    def record_delivery(self, name, incidents, failure):
        pass

    async def consume_incidents(self, destination, deliver_incident):
        while True:
            await deliver_incident(await self._changes.get())


@pytest.fixture(params=NOTIFIERS, ids=lambda notifier_type: notifier_type.destination)
def notifier_type(request, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(alertmanager, "_POLL_INTERVAL_SECONDS", 0.001)
    for module in (alertmanager, notifier):
        monkeypatch.setattr(module, "INITIAL_BACKOFF_SECONDS", 0.001)
    return request.param


def build_incident(kind="retrain", summary="The summary."):
    fields = {"model": "eta", "severity": "critical", "state": "firing", "time": TIMESTAMP, "since": TIMESTAMP}
    alerts = [
        Alert(id=alert_kind, model_version=None, kind=alert_kind, summary=summary, causes=[], **fields)
        for alert_kind in (kind, "related_kind")
    ]
    return Incident(id="incident-1", kind=kind, summary=summary, alerts=alerts, **fields)


def send_incidents(notifier_type, incidents, error_statuses=(), final_status=400):
    """Return the body of each request that the server received. Its first responses have `error_statuses`."""
    payloads, pending_statuses, final_statuses = [], list(error_statuses), asyncio.Queue()

    async def handle_request(request):
        payloads.append(await request.json())
        status = pending_statuses.pop(0) if pending_statuses else 200
        if status in (200, final_status):
            final_statuses.put_nowait(status)
        return web.Response(status=status)

    async def run_notifier():
        app, source = web.Application(), FakeIncidentSource()
        app.router.add_post("/{path:.*}", handle_request)
        async with TestServer(app, host="127.0.0.1") as server, asyncio.timeout(30), asyncio.TaskGroup() as tasks:
            destination = notifier_type("test destination", str(server.make_url(SECRET_PATH)))
            task = tasks.create_task(destination.send_notifications(source))
            for incident in incidents:
                source.publish_incident(incident)
                await final_statuses.get()
            task.cancel()

    asyncio.run(run_notifier())
    return payloads


def extract_text(value):
    """Return the strings of a JSON value, one on each line."""
    if isinstance(value, dict | list):
        return "\n".join(map(extract_text, value.values() if isinstance(value, dict) else value))
    return value if isinstance(value, str) else ""


def test_configuration_creates_each_notifier_only_when_it_has_a_url(monkeypatch):
    monkeypatch.setenv("TEST_URL", "http://127.0.0.1/unused")
    config = NotifyConfig(
        alertmanager=["http://127.0.0.1/unused"], slack_url_env="TEST_URL", webhook_url_env="TEST_URL"
    )
    assert tuple(map(type, create_notifiers(config))) == NOTIFIERS
    assert create_notifiers(NotifyConfig()) == []


@pytest.mark.parametrize("kind", [*RUNBOOK_ENTRIES, "kind_of_a_later_release"])
def test_notification_has_the_model_kind_summary_and_related_alerts(notifier_type, kind):
    (payload,) = send_incidents(notifier_type, [build_incident(kind)])
    for expected_text in ("eta", kind, "The summary.", "related_kind"):
        assert expected_text in extract_text(payload)


def test_resolution_is_sent_and_marked(notifier_type):
    incident = build_incident()
    payloads = send_incidents(notifier_type, [incident, replace(incident, state="resolved")])
    assert list(map(PAYLOAD_FORMATS[notifier_type.destination].is_resolution, payloads)) == [False, True]
    assert "eta" in extract_text(payloads[1])
    assert "retrain" in extract_text(payloads[1])


def test_user_text_is_delivered_as_text(notifier_type):
    summary = 'zone = <!channel> & "{{ x }}" %s \\ *é*'
    (payload,) = send_incidents(notifier_type, [build_incident(summary=summary)])
    escaped_summary = PAYLOAD_FORMATS[notifier_type.destination].escape_text(summary)
    assert escaped_summary in extract_text(payload)
    assert "!channel" not in extract_text(payload).replace(escaped_summary, "")


def test_failed_request_is_retried_and_logged_without_the_url(notifier_type, caplog):
    payloads = send_incidents(notifier_type, [build_incident()], error_statuses=[503, 429])
    assert len(payloads) == 3
    log_text = "\n".join(record.getMessage() for record in caplog.records if record.name == "trimtab.worker")
    assert "test destination answered with status 503" in log_text
    assert SECRET_PATH not in log_text


def test_refused_request_is_not_retried(notifier_type):
    incident = build_incident()
    payloads = send_incidents(notifier_type, [incident, replace(incident, state="resolved")], error_statuses=[400])
    assert list(map(PAYLOAD_FORMATS[notifier_type.destination].is_resolution, payloads)) == [False, True]


@pytest.mark.parametrize("status", [403, 404, 410])
def test_slack_errors_are_permanent_and_block_no_later_message(notifier_type, status):
    """For the other destinations, a proxy may answer with 403 or 404 during a deployment."""
    is_permanent = status == 410 or notifier_type.destination == "slack"
    incidents = [build_incident(), replace(build_incident(), state="resolved")]
    payloads = send_incidents(notifier_type, incidents, [status], final_status=status if is_permanent else 200)
    expected = [False, True] if is_permanent else [False, False, True]
    assert list(map(PAYLOAD_FORMATS[notifier_type.destination].is_resolution, payloads)) == expected
