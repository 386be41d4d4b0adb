"""What to do about each alert."""

from textwrap import fill

from dashboards.board import assemble_dashboard
from dashboards.failures import FAILURES
from dashboards.panels import create_text_panel
from trimtab.alerts.runbook import RUNBOOK_ENTRIES

_LINE_WIDTH = 120
_FAILURE_ENTRIES = frozendict({name: failure.entry for name, failure in FAILURES.items()})
_ENTRIES_BY_SECTION = frozendict({"Model alerts": RUNBOOK_ENTRIES, "trimtab itself": _FAILURE_ENTRIES})
_PREFACE = """\
# Runbook

<!-- `make dashboards` generates this file from src/trimtab/alerts/runbook.py and dashboards/failures.py. -->

1. Read the alert. It states the cause and when it began.
2. Run `trimtab status MODEL`, or open the Model dashboard. If the risk is below `max_risk` and the fallback can handle
   its load, the guard is limiting the effect on users. In shadow or observe mode, trimtab rejects nothing, so it does
   not protect users. `status` shows a `mode` line in that case.
3. Follow the steps for the alert below. To examine one request, run `trimtab explain MODEL ID`.

The [glossary](glossary.md) defines the terms on this page.
"""


def get_panel_id(alert_name):
    """Return the id of an entry's panel. `assemble_dashboard` numbers panels in order, from 1."""
    return [*RUNBOOK_ENTRIES, *_FAILURE_ENTRIES].index(alert_name) + 1


def _render_entry(entry):
    steps = [
        fill(f"{number}. {step}", _LINE_WIDTH, subsequent_indent="   ") for number, step in enumerate(entry.steps, 1)
    ]
    return "\n".join([fill(f"**{entry.title}.** {entry.description}", _LINE_WIDTH), "", *steps])


def build_dashboard():
    panels_by_row = {
        title: [create_text_panel(name, _render_entry(entry)) for name, entry in entries.items()]
        for title, entries in _ENTRIES_BY_SECTION.items()
    }
    return assemble_dashboard("runbook", __doc__, panels_by_row)


def render_markdown():
    sections = [_PREFACE]
    for title, entries in _ENTRIES_BY_SECTION.items():
        sections.append(f"## {title}\n")
        sections += [f"### {name}\n\n{_render_entry(entry)}\n" for name, entry in entries.items()]
    return "\n".join(sections)
