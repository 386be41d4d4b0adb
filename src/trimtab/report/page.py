"""Render report.html."""

from pathlib import Path

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

from trimtab.alerts.runbook import get_entry
from trimtab.calibration.baseline import QualityBaseline
from trimtab.calibration.context import ModelContext
from trimtab.detection.descriptions import format_duration
from trimtab.estimators.tasks import TASKS, Task
from trimtab.outputs.metrics_text import format_metric_value
from trimtab.outputs.text import escape_control_characters, format_optional_percent
from trimtab.report import figures, quality_figures
from trimtab.report.alert_spans import build_alert_spans
from trimtab.report.conclusion import build_conclusion, format_rate_comparison
from trimtab.report.drift_heatmap import compute_drift_heatmap
from trimtab.report.feature_comparison import compare_features
from trimtab.report.quality_section import build_quality_section
from trimtab.report.rates import RateSeries, ReportRates, Strategy, compute_rates
from trimtab.report.recorder import FREEZE_AFTER_REQUEST_COUNT, ReportData
from trimtab.settings import Settings
from trimtab.status import ModelStatus
from trimtab.streams.clock import format_timestamp

_MAX_LISTED_ALERT_COUNT = 100  # Open alerts are listed beyond this too.
_DEFAULT_TASK = TASKS["regression"]  # For a status whose task is unknown.


class MetricPanel(msgspec.Struct, frozen=True, kw_only=True):
    """One rate's table and chart."""

    name: str
    description: str
    rates: dict[Strategy, RateSeries]
    reference_lines: dict[str, float]  # Targets and limits, by label.
    higher_is_worse: bool = True


def write_report(path: Path, data: ReportData, status: ModelStatus, source_name: str) -> None:
    """`status` is the final status, and `source_name` says where the events came from."""
    context, rows = _build_context(data, status), data.served_rows
    served_rates = compute_rates(context, rows)
    frozen_rates = compute_rates(context, data.frozen_rows) if data.frozen_rows else ReportRates()
    spans = build_alert_spans(data.alerts, status.alerts)
    listed_spans = [span for index, span in enumerate(spans) if index < _MAX_LISTED_ALERT_COUNT or span.is_open]
    start, end = (float(rows.time[0]), float(rows.time[-1])) if len(rows) else (0.0, 0.0)
    reference_rows = data.reference_rows or rows[: min(FREEZE_AFTER_REQUEST_COUNT, len(rows) // 2)]
    versions_with_curves = [version for version in status.versions.values() if version.serving and version.risk_curve]
    template = _create_environment().get_template("report.html.j2")
    html = template.render(
        status=status,
        task=context.task,
        source_name=source_name,
        data=data,
        axis=figures.TimeAxis(start, max(end, start + 1), listed_spans, data.release_times),
        figures=figures,
        quality_figures=quality_figures,
        quality=build_quality_section(context, data, status.positive_class),
        conclusion=build_conclusion(status, spans, data.history),
        rate_comparison=format_rate_comparison(status, served_rates, frozen_rates, data.history),
        panels=_build_panels(status, context.task, served_rates, frozen_rates),
        unlisted_alert_count=len(spans) - len(listed_spans),
        drift_heatmap=compute_drift_heatmap(context, reference_rows, rows),
        feature_comparisons=compare_features(context, reference_rows, rows, listed_spans),
        curve_version=max(versions_with_curves, key=lambda version: version.predictions, default=None),
        get_runbook_entry=get_entry,
        freeze_after_request_count=FREEZE_AFTER_REQUEST_COUNT,
        plotly_script=Markup(get_plotlyjs()),
    )
    path.write_text(html, encoding="utf-8")


def _build_context(data: ReportData, status: ModelStatus) -> ModelContext:
    """Rebuild the parts of the monitor's context that define residuals and bad predictions."""
    task = TASKS.get(status.task or "", _DEFAULT_TASK)
    tolerance = 0.0 if task.has_classes else status.tolerance
    baseline = None if tolerance is None else QualityBaseline(task.name, tolerance, 0.0, status.relative_tolerance)
    return ModelContext(
        model=status.model, settings=Settings(), task_name=task.name, schema=data.schema, baseline=baseline
    )


def _build_panels(status: ModelStatus, task: Task, served: ReportRates, frozen: ReportRates) -> list[MetricPanel]:
    """Return a panel for each rate that is defined for the served verdicts."""
    rejection_lines = {"target": status.target_rejection}
    if status.target_rejection < status.max_rejection < 1:
        rejection_lines["max_rejection"] = status.max_rejection
    panels = [
        MetricPanel(
            name="Rejection",
            description="The share of requests sent to the fallback",
            rates=_key_by_strategy(served.rejection, frozen.rejection),
            reference_lines=rejection_lines,
        ),
        MetricPanel(
            name="Risk",
            description="The share of accepted predictions that were bad",
            rates=_key_by_strategy(served.risk, frozen.risk, served.unguarded_risk),
            reference_lines={"max_risk": status.max_risk} if status.max_risk and status.max_risk < 1 else {},
        ),
        MetricPanel(
            name="Coverage",
            description=f"The share of labels inside their {task.prediction_set}",
            rates=_key_by_strategy(served.coverage, frozen.coverage),
            reference_lines={"target": status.target_coverage},
            higher_is_worse=False,
        ),
    ]
    return [panel for panel in panels if Strategy.TRIMTAB in panel.rates]


def _key_by_strategy(
    served: RateSeries | None, frozen: RateSeries | None, unguarded: RateSeries | None = None
) -> dict[Strategy, RateSeries]:
    rates = {Strategy.TRIMTAB: served, Strategy.FROZEN_THRESHOLD: frozen, Strategy.NO_GUARD: unguarded}
    return {strategy: rate for strategy, rate in rates.items() if rate}


def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("trimtab.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_count": "{:,}".format,
        "format_percent": format_optional_percent,
        "format_metric": _format_metric,
        "format_duration": format_duration,
        "format_time": _format_time,
        "render_code_spans": _render_code_spans,
    }
    return environment


def _format_metric(value: float | None) -> str:
    return "\N{EN DASH}" if value is None else format_metric_value(value)


def _format_time(time: float | str) -> str:
    """Convert epoch seconds or ISO 8601 to the form 2026-01-31 09:30:00."""
    return (time if isinstance(time, str) else format_timestamp(time))[:19].replace("T", " ")


def _render_code_spans(text: str) -> Markup:
    """Escape `text`, and put what is between backticks in <code>. Unbalanced backticks are kept as text."""
    text = escape_control_characters(text)
    fragments = text.split("`")
    if len(fragments) % 2 == 0:
        return Markup.escape(text)
    return Markup().join(
        Markup("<code>{}</code>").format(fragment) if index % 2 else fragment
        for index, fragment in enumerate(fragments)
    )
