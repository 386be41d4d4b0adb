"""The demo's output: a log, and below it a live chart if stdout is a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from rich.console import Console, Group
from rich.live import Live
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from trimtab.demo.metrics import DemoMetrics
from trimtab.demo.service import MODEL_NAME
from trimtab.outputs.text import escape_control_characters, format_optional_percent
from trimtab.status import Alert

_SPARKLINE_LEVELS = "▁▂▃▄▅▆▇█"
_STYLE_BY_SEVERITY = frozendict(info="cyan", warning="yellow", critical="bold red")
_METRICS_LOG_INTERVAL_SECONDS = 2.0
_MAX_CHARTED_RATE = 0.6


class TerminalView:
    """Prints to `console`. If `live` is None, metrics are printed as log lines instead of a chart."""

    def __init__(self, console: Console, live: Live | None) -> None:
        self._console = console
        self._live = live
        self._history: list[DemoMetrics] = []
        self._started_at = self._metrics_logged_at = monotonic()

    def print_phase(self, title: str, description: str) -> None:
        self._console.print()
        self._console.print(Text(title, "bold"))
        self._console.print(Text(description, "dim"))

    def print_message(self, message: str, style: str = "") -> None:
        elapsed, message = f"{monotonic() - self._started_at:4.0f} s", escape_control_characters(message)
        if self._live:
            grid = Table.grid(padding=(0, 2))
            grid.add_row(Text(elapsed, "dim"), Text(message, style))
            self._console.print(grid)
        else:
            self._console.print(Text(f"{elapsed}  {message}"))

    def print_alert(self, alert: Alert) -> None:
        if alert.severity == "info" and alert.kind != "feature_drift":
            return  # The metrics already show what these alerts report.
        if alert.state == "resolved":
            self.print_message(f"{alert.state}: {alert.kind}.", "green")
        else:
            self.print_message(f"{alert.severity}: {alert.kind}. {alert.summary}", _STYLE_BY_SEVERITY[alert.severity])

    def show_metrics(self, metrics: DemoMetrics) -> None:
        self._history.append(metrics)
        if self._live:
            self._live.update(self._render_chart(metrics), refresh=True)
            return
        is_due = monotonic() - self._metrics_logged_at >= _METRICS_LOG_INTERVAL_SECONDS
        if is_due and metrics.rejection_rate is not None:
            self._metrics_logged_at = monotonic()
            rejection_bar = "#" * round(metrics.rejection_rate * 25)
            self.print_message(
                f"v{metrics.version}  rejected {_format_rate(metrics.rejection_rate)} {rejection_bar:<20} "
                f"model wrong {_format_rate(metrics.bad_rate)}  served wrong {_format_rate(metrics.risk)}  "
                f"coverage {_format_rate(metrics.coverage)}"
            )

    def _render_chart(self, metrics: DemoMetrics) -> Panel:
        grid = Table.grid(padding=(0, 2))
        sparkline_width = max(self._console.width - 50, 10)
        history = self._history[:: len(self._history) // sparkline_width + 1]
        target, max_risk = map(format_optional_percent, (metrics.target_rejection, metrics.max_risk))
        for title, field, caption, color, max_value in (
            ("rejected", "rejection_rate", f"target {target}", "cyan", _MAX_CHARTED_RATE),
            ("model wrong", "bad_rate", "of all requests", "red", _MAX_CHARTED_RATE),
            ("served wrong", "risk", f"max_risk {max_risk}", "yellow", _MAX_CHARTED_RATE),
            ("coverage", "coverage", "of intervals", "green", 1.0),
        ):
            sparkline = _render_sparkline([getattr(scrape, field) for scrape in history], max_value)
            latest_value = Text(_format_rate(getattr(metrics, field)), "bold")
            grid.add_row(title, latest_value, Text(caption, "dim"), Text(sparkline, color))
        counts = f"{metrics.prediction_count:,.0f} predictions, {metrics.joined_label_count:,.0f} labels joined"
        title = f"{MODEL_NAME}, version {metrics.version}"
        return Panel(Group(grid, Text(counts, "dim")), title=title, title_align="left")


def _format_rate(rate: float | None) -> str:
    return f"{format_optional_percent(rate):>6}"


def _render_sparkline(values: list[float | None], max_value: float) -> str:
    level_count = len(_SPARKLINE_LEVELS)
    return "".join(
        " " if value is None else _SPARKLINE_LEVELS[min(int(value / max_value * level_count), level_count - 1)]
        for value in values
    )


@contextmanager
def open_view() -> Iterator[TerminalView]:
    console = Console(highlight=False)
    if not console.is_terminal or console.is_dumb_terminal:
        yield TerminalView(Console(highlight=False, soft_wrap=True), None)
        return
    with Live(console=console, auto_refresh=False) as live:
        yield TerminalView(console, live)
