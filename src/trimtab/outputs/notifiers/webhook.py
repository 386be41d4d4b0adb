"""A generic webhook, which receives each incident as the JSON of the incident topic."""

from typing import Any, override

import msgspec

from trimtab.outputs.notifiers.notifier import QueuedNotifier
from trimtab.status import Incident


class WebhookNotifier(QueuedNotifier):
    destination = "webhook"

    @override
    def build_payload(self, incident: Incident) -> Any:
        return build_webhook_payload(incident)


def build_webhook_payload(incident: Incident) -> Any:
    return msgspec.to_builtins(incident)
