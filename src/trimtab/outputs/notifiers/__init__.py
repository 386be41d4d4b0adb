"""Send incidents to people, with one module for each destination.

To add a destination, subclass `QueuedNotifier` or `Notifier`, list it in NOTIFIERS, and add its key to `NotifyConfig`.
"""

from trimtab.config import NotifyConfig
from trimtab.outputs.notifiers.alertmanager import AlertmanagerNotifier
from trimtab.outputs.notifiers.notifier import Notifier
from trimtab.outputs.notifiers.slack import SlackNotifier
from trimtab.outputs.notifiers.webhook import WebhookNotifier

NOTIFIERS: tuple[type[Notifier], ...] = (SlackNotifier, WebhookNotifier, AlertmanagerNotifier)


def create_notifiers(config: NotifyConfig) -> list[Notifier]:
    """Return one notifier for each URL that `config` names."""
    return [notifier for notifier_type in NOTIFIERS for notifier in notifier_type.from_config(config)]
