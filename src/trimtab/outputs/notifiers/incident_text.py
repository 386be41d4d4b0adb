"""Lines of text that several destinations show for an incident."""

from trimtab.alerts.runbook import get_entry
from trimtab.status import Incident


def format_runbook_steps(incident: Incident) -> list[str]:
    steps = get_entry(incident.kind).format_steps(incident.model)
    return [f"{step_number}. {step}" for step_number, step in enumerate(steps, 1)]


def format_related_alerts(incident: Incident) -> list[str]:
    """Return one line for each open alert whose kind is not the incident's own."""
    return [
        f"{alert.kind} ({alert.severity}): {alert.summary}" for alert in incident.alerts if alert.kind != incident.kind
    ]
