"""A Slack incoming webhook, which receives each incident as plain text."""

import html
from http import HTTPStatus
from typing import Any, override

from trimtab.outputs.notifiers.incident_text import format_related_alerts, format_runbook_steps
from trimtab.outputs.notifiers.notifier import QueuedNotifier
from trimtab.status import Incident

_MAX_TEXT_CHARACTERS = 3_500


class SlackNotifier(QueuedNotifier):
    destination = "slack"
    # Slack answers with these for a revoked or restricted webhook, and for a deleted channel.
    permanent_statuses = QueuedNotifier.permanent_statuses | {HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND}

    @override
    def build_payload(self, incident: Incident) -> Any:
        return build_slack_payload(incident)


def build_slack_payload(incident: Incident) -> Any:
    if incident.state == "resolved":
        lines = [f"Resolved: {incident.model}, {incident.kind}, since {incident.since[:19]}Z."]
    else:
        lines = [
            f"{incident.severity.upper()}: {incident.model}, {incident.kind}.",
            incident.summary,
            *format_runbook_steps(incident),
            *[f"- {line}" for line in format_related_alerts(incident)],
        ]
    text = "\n".join(lines)[:_MAX_TEXT_CHARACTERS]
    # Angle brackets would start a link or a mention. With `mrkdwn` on, so would a bare address.
    return {"text": html.escape(text, quote=False), "mrkdwn": False, "unfurl_links": False}
