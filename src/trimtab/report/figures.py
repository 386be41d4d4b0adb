"""The charts of rates, alerts and features."""

from typing import NamedTuple

import msgspec
import numpy as np

from trimtab.calibration.policy_reason import format_percent
from trimtab.report.alert_spans import AlertSpan
from trimtab.report.drift_heatmap import DriftHeatmap
from trimtab.report.feature_comparison import FeatureComparison
from trimtab.report.plotly_objects import (
    BLUE,
    GRAY,
    MUTED_TEXT_COLOR,
    ORANGE,
    PURPLE,
    PlotlyObject,
    build_layout,
    build_reference_lines,
    build_vertical_line,
    format_dates,
    format_label,
    to_json_numbers,
)
from trimtab.report.rates import RateSeries, Strategy
from trimtab.status import CurvePoint

_SEVERITY_COLORS = frozendict(info="#8fa6c4", warning="#e0a100", critical="#c9372c")
_LINE_STYLES: frozendict[Strategy, PlotlyObject] = frozendict(
    {
        Strategy.TRIMTAB: {"color": BLUE, "width": 2.5},
        Strategy.FROZEN_THRESHOLD: {"color": ORANGE, "width": 1.75},
        Strategy.NO_GUARD: {"color": GRAY, "width": 1.5, "dash": "dot"},
    }
)
_MAX_EVENT_MARKER_COUNT = 8
_EVENT_LABEL_WIDTH_SHARE = 1 / 7  # Of the time axis.


class _Event(NamedTuple):
    time: float
    label: str
    color: str


class TimeAxis(msgspec.Struct, frozen=True):
    """The x axis and the events that all time series charts share. Times are epoch seconds."""

    start: float
    end: float
    alert_spans: list[AlertSpan]
    release_times: dict[str, float]  # By model version.

    def get_time_range(self, span: AlertSpan) -> tuple[float, float]:
        return span.start_time, self.end if span.is_open else span.end_time

    def build_layout(self, height_pixels: int, y_axis: PlotlyObject) -> PlotlyObject:
        x_axis = {"type": "date", "range": format_dates([self.start, self.end]), "showgrid": False, "ticks": "outside"}
        # The page's script synchronizes the zoom of all charts with this `meta`.
        return build_layout(height_pixels, x_axis, y_axis | {"fixedrange": True}) | {"meta": "time"}

    def build_event_markers(self) -> list[PlotlyObject]:
        """Return a labeled vertical line for each retrain alert, and for each model version after the first."""
        events = [
            _Event(span.firing_time, "retrain alert", _SEVERITY_COLORS["critical"])
            for span in self.alert_spans
            if span.firing_alert.kind == "retrain"
        ]
        events += [
            _Event(time, f"version {format_label(version)}", MUTED_TEXT_COLOR)
            for version, time in list(self.release_times.items())[1:]
        ]
        markers, previous_time = [], self.start
        for event in sorted(events)[:_MAX_EVENT_MARKER_COUNT]:
            has_space_on_left = event.time - previous_time >= (self.end - self.start) * _EVENT_LABEL_WIDTH_SHARE
            marker = build_vertical_line(format_dates([event.time])[0], event.label, event.color)
            marker["label"]["xanchor"] = "right" if has_space_on_left else "left"
            markers.append(marker)
            previous_time = event.time
        return markers


def plot_rates(
    axis: TimeAxis, rates: dict[Strategy, RateSeries], reference_lines: dict[str, float], starts_at_zero: bool
) -> PlotlyObject:
    """The y axis starts at 0% if `starts_at_zero`, and otherwise ends at 100%."""
    values = np.concatenate(
        [[*reference_lines.values()], *[[rate.overall, *rate.window_rates] for rate in rates.values()]]
    )
    if starts_at_zero:
        y_range = [0.0, max(float(np.nanmax(values) * 1.08), 0.05)]
    else:
        y_range = [float(min(np.nanmin(values) - 0.03, 0.75)), 1.01]
    layout = axis.build_layout(205, {"tickformat": ".0%", "range": y_range, "nticks": 6})
    layout |= build_reference_lines(reference_lines) | {"hovermode": "x unified"}
    layout["shapes"] += axis.build_event_markers()
    traces = [
        {
            "name": strategy.value,
            "x": format_dates(rate.timestamps),
            "y": to_json_numbers(rate.window_rates),
            "line": _LINE_STYLES[strategy],
            "mode": "lines" if len(rate.timestamps) > 3 else "lines+markers",
            "hovertemplate": "%{y:.1%}",
        }
        for strategy, rate in reversed(rates.items())  # The first is drawn on top.
    ]
    return {"data": traces, "layout": layout}


def plot_alert_timeline(axis: TimeAxis) -> PlotlyObject:
    kinds = list(dict.fromkeys(span.firing_alert.kind for span in axis.alert_spans))
    traces = []
    for span in reversed(axis.alert_spans):
        alert, color = span.firing_alert, _SEVERITY_COLORS[span.firing_alert.severity]
        bar = {
            "x": format_dates(axis.get_time_range(span)),
            "y": [alert.kind] * 2,
            "mode": "lines",
            "hoverinfo": "skip",
            "opacity": 0.45,
            "line": {"color": color, "width": 12},
        }
        firing_marker = {
            "x": format_dates([span.firing_time]),
            "y": [alert.kind],
            "mode": "markers",
            "cliponaxis": False,
            "marker": {"color": color, "size": 11, "symbol": "diamond", "line": {"color": "white", "width": 1}},
            "hovertemplate": f"{alert.severity} at %{{x}}<extra></extra>",
        }
        traces += [bar, firing_marker]
    y_axis = {"type": "category", "categoryarray": kinds, "range": [len(kinds) - 0.5, -0.5], "ticksuffix": "  "}
    return {"data": traces, "layout": axis.build_layout(60 + 24 * len(kinds), y_axis)}


def plot_drift_heatmap(axis: TimeAxis, heatmap: DriftHeatmap) -> PlotlyObject:
    trace = {
        "type": "heatmap",
        "x": format_dates(heatmap.time_edges),
        "z": [to_json_numbers(scores) for scores in heatmap.drift_scores],
        "zmin": 0,
        "zmax": 1,
        "ygap": 3,
        "colorscale": [[0, "#f6f7f9"], [0.12, "#f1f0f7"], [0.3, "#cbbfe8"], [1, "#45278c"]],
        "colorbar": {"thickness": 8, "outlinewidth": 0, "tickvals": [0, 0.5, 1], "ypad": 4},
        "hovertemplate": "%{x}: %{z:.2f}<extra></extra>",
    }
    y_axis = {
        "tickvals": list(range(len(heatmap.features))),
        "ticktext": [f"{format_label(name)}  " for name in heatmap.features],
        "autorange": "reversed",
        "showgrid": False,
    }
    return {"data": [trace], "layout": axis.build_layout(70 + 22 * len(heatmap.features), y_axis)}


def plot_feature_comparison(comparison: FeatureComparison) -> PlotlyObject:
    """Draw both histograms and, if there are enough labels, each bin's bad rate above them."""
    bin_count = len(comparison.bin_labels)
    has_bad_rates = not np.isnan(comparison.after.bad_rates).all()
    traces = []
    for name, histogram, color in (("before", comparison.before, GRAY), ("after", comparison.after, PURPLE)):
        trace = {
            "name": name,
            "x": list(range(bin_count)),
            "customdata": [format_label(label, max_length=40) for label in comparison.bin_labels],
            "hovertemplate": "%{customdata}: %{y:.1%}",
        }
        traces.append(trace | {"type": "bar", "y": to_json_numbers(histogram.shares), "marker": {"color": color}})
        if has_bad_rates:
            bad_rates, marker = to_json_numbers(histogram.bad_rates), {"color": color, "size": 7}
            traces.append(trace | {"mode": "markers", "y": bad_rates, "yaxis": "y2", "marker": marker})
    x_axis = {
        "tickvals": list(comparison.tick_labels),
        "ticktext": [format_label(label, max_length=14) for label in comparison.tick_labels.values()],
        "range": [-0.7, bin_count - 0.3],
        "automargin": True,
        "ticklabeloverflow": "allow",
        "fixedrange": True,
    }
    y_axis = {
        "tickformat": ".0%",
        "nticks": 5,
        "fixedrange": True,
        "title": {"text": "share of requests", "font": {"size": 12}},
    }
    layout = build_layout(290, x_axis, y_axis)
    layout |= {"margin": {"l": 58, "r": 24, "t": 8, "b": 28}, "bargap": 0.15}
    if has_bad_rates:
        layout["yaxis2"] = layout["yaxis"] | {
            "domain": [0.7, 1],
            "range": [-0.1, 1.1],
            "tickvals": [0, 0.5, 1],
            "title": {"text": "bad rate", "font": {"size": 12}},
        }
        layout["yaxis"]["domain"] = [0, 0.62]
    return {"data": traces, "layout": layout}


def plot_risk_curve(points: list[CurvePoint], target_rejection: float, max_risk: float | None) -> PlotlyObject:
    trace = {
        "x": [round(point.rejection, 4) for point in points],
        "y": [round(point.risk, 4) for point in points],
        "customdata": [[float(f"{point.threshold:.4g}"), point.accepted] for point in points],
        "mode": "lines+markers",
        "line": _LINE_STYLES[Strategy.TRIMTAB],
        "cliponaxis": False,
        "hovertemplate": "A threshold of %{customdata[0]} rejects %{x:.0%} of requests.<br>"
        "The risk is %{y:.1%}, measured on %{customdata[1]:,} labels.<extra></extra>",
    }
    y_max = max(max_risk or 0, 0.01, *[point.risk for point in points]) * 1.15
    x_axis = {"tickformat": ".0%", "range": [0, 1], "title": {"text": "rejection rate"}, "showgrid": False}
    y_axis = {"tickformat": ".0%", "range": [0, y_max], "title": {"text": "risk"}}
    layout = build_layout(280, x_axis, y_axis) | build_reference_lines({"max_risk": max_risk} if max_risk else {})
    layout["margin"]["b"] = 48
    target_label = f"target {format_percent(target_rejection)}"
    layout["shapes"].append(build_vertical_line(target_rejection, target_label, MUTED_TEXT_COLOR))
    return {"data": [trace], "layout": layout}
