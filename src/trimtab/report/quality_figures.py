"""The charts of the report's section on model quality."""

from itertools import pairwise

import numpy as np

from trimtab.columnar.table import Array
from trimtab.report.class_diagnostics import Reliability, ScoreDistribution
from trimtab.report.figures import TimeAxis
from trimtab.report.metric_summary import MetricSummary
from trimtab.report.plotly_objects import (
    BLUE,
    GRAY,
    ORANGE,
    PURPLE,
    TEXT_COLOR,
    PlotlyObject,
    build_layout,
    format_dates,
    format_label,
    to_json_numbers,
)
from trimtab.report.regression_diagnostics import ErrorDistribution, PredictionDensity

_ESTIMATE_FILL_COLOR, _INTERVAL_FILL_COLOR = "rgba(217, 121, 26, 0.18)", "rgba(29, 95, 209, 0.1)"
_DOTTED_LINE = frozendict(color=TEXT_COLOR, width=1, dash="dot")
_DIAGNOSTIC_HEIGHT_PIXELS = 320
_MAX_MARKER_COUNT = 30
_METRIC_FORMAT, _COORDINATE_FORMAT = ".6g", ".12g"


def plot_metric(axis: TimeAxis, metric: MetricSummary) -> PlotlyObject:
    """Draw the realized values over the estimates and their bounds. The bounds do not widen the y axis much."""
    dates, (estimates, lower_bounds, upper_bounds) = format_dates(metric.timestamps), metric.estimates.T
    traces = []
    if (has_estimate := np.isfinite(metric.estimates).all(axis=1)).any():
        estimate_dates = format_dates(metric.timestamps[has_estimate])
        bounds = [to_json_numbers(values[has_estimate], _METRIC_FORMAT) for values in (lower_bounds, upper_bounds)]
        estimate_trace = {
            "name": "estimate",
            "x": estimate_dates,
            "y": to_json_numbers(estimates[has_estimate], _METRIC_FORMAT),
            "customdata": list(zip(*bounds, strict=True)),
            "mode": "lines" if len(estimate_dates) > 1 else "markers",
            "line": {"color": ORANGE, "width": 1.5},
            "hovertemplate": "%{y:.4~g} (%{customdata[0]:.4~g} to %{customdata[1]:.4~g})",
        }
        traces += [*_build_band(estimate_dates, bounds[0], bounds[1], _ESTIMATE_FILL_COLOR), estimate_trace]
    # A line omits a point whose neighbors are both undefined.
    needs_markers = len(dates) <= _MAX_MARKER_COUNT or np.isnan(metric.values[1:-1]).any()
    realized_trace = {
        "name": "realized",
        "x": dates,
        "y": to_json_numbers(metric.values, _METRIC_FORMAT),
        "mode": "lines+markers" if needs_markers else "lines",
        "line": {"color": BLUE, "width": 2},
        "marker": {"size": 5},
        "hovertemplate": "%{y:.4~g}",
    }
    layout = axis.build_layout(180, {"nticks": 5, "automargin": True, "range": _compute_metric_range(metric)})
    layout |= {"margin": {"l": 44, "r": 14, "t": 6, "b": 40}, "hovermode": "x unified"}
    layout["xaxis"]["nticks"] = 4
    layout["shapes"] = [marker | {"label": {}} for marker in axis.build_event_markers()]
    if metric.reference is not None:
        position = {"xref": "paper", "x0": 0, "x1": 1, "y0": metric.reference, "y1": metric.reference}
        layout["shapes"].append({"type": "line", "line": dict(_DOTTED_LINE), **position})
    return {"data": [*traces, realized_trace], "layout": layout}


def _compute_metric_range(metric: MetricSummary) -> list[float]:
    """Include every value and estimate, and the bounds as far as the span of those again on each side."""
    reference = np.nan if metric.reference is None else metric.reference
    values = np.concatenate([metric.values, metric.estimates[:, 0], [reference]])
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    span = high - low or abs(high) / 10 or 1.0
    bounds = np.append(metric.estimates[:, 1:], [low, high]).clip(low - span, high + span)
    return [float(np.nanmin(bounds)) - 0.06 * span, float(np.nanmax(bounds)) + 0.06 * span]


def plot_reliability(reliability: Reliability, max_score: float, positive_class: str | None) -> PlotlyObject:
    shares = reliability.observed_shares
    trace = {
        "x": to_json_numbers(reliability.mean_scores, _METRIC_FORMAT),
        "y": to_json_numbers(shares, _METRIC_FORMAT),
        "customdata": reliability.label_counts.tolist(),
        "error_y": {
            "array": to_json_numbers(reliability.upper_bounds - shares, _METRIC_FORMAT),
            "arrayminus": to_json_numbers(shares - reliability.lower_bounds, _METRIC_FORMAT),
            "thickness": 1,
            "width": 3,
        },
        "mode": "lines+markers",
        "line": {"color": BLUE, "width": 2},
        "cliponaxis": False,
        "hovertemplate": "score %{x:.3~g}: %{y:.1%} of %{customdata:,} labels<extra></extra>",
    }
    y_title = "share correct" if positive_class is None else f"share of {format_label(positive_class)}"
    y_range = [0, max(max_score, float(reliability.upper_bounds.max()))]
    layout = _build_diagnostic_layout(
        _describe_score(positive_class), {"range": [0, max_score]}, y_title, {"range": y_range, "tickformat": "~%"}
    )
    return {"data": [_build_diagonal(0, max_score), trace], "layout": layout}


def plot_score_distribution(distribution: ScoreDistribution, positive_class: str | None) -> PlotlyObject:
    traces = [
        _build_histogram(format_label(name, max_length=40), distribution.bin_edges, shares, color)
        for (name, shares), color in zip(distribution.shares_by_group.items(), (GRAY, PURPLE), strict=False)
    ]
    x_axis = {"range": [0, float(distribution.bin_edges[-1])]}
    layout = _build_diagnostic_layout(_describe_score(positive_class), x_axis, "share of group", {"tickformat": "~%"})
    return {"data": traces, "layout": layout | {"bargap": 0.15}}


def plot_prediction_density(density: PredictionDensity) -> PlotlyObject:
    edges = to_json_numbers(density.bin_edges, _COORDINATE_FORMAT)
    predictions, labels, lower_bounds, upper_bounds = (
        to_json_numbers(values, _COORDINATE_FORMAT)
        for values in (density.predictions, density.labels, density.lower_bounds, density.upper_bounds)
    )
    heatmap = {
        "type": "heatmap",
        "x": edges,
        "y": edges,
        "z": [to_json_numbers(np.log1p(np.where(counts > 0, counts, np.nan)), ".2f") for counts in density.counts],
        "zmin": 0,
        "colorscale": [[0, "#f6f7f9"], [1, "#5d6878"]],
        "showscale": False,
        "hoverinfo": "skip",
    }
    median_trace = {
        "x": predictions,
        "y": labels,
        "customdata": list(zip(lower_bounds, upper_bounds, strict=True)),
        "mode": "lines+markers",
        "line": {"color": PURPLE, "width": 2},
        "marker": {"size": 4},
        "hovertemplate": "prediction %{x:.4~g}: median label %{y:.4~g}<extra></extra>",
    }
    band = _build_band(predictions, lower_bounds, upper_bounds, _INTERVAL_FILL_COLOR)
    limits = density.bin_edges[[0, -1]]
    axis = {"type": "log", "range": np.log10(limits).tolist()} if density.is_logarithmic else {"range": limits.tolist()}
    return {
        "data": [
            heatmap,
            *[trace | {"line": {"color": BLUE, "width": 1.25}} for trace in band],
            _build_diagonal(*limits.tolist()),
            median_trace,
        ],
        "layout": _build_diagnostic_layout("prediction", axis, "label", axis | {"showgrid": False}),
    }


def plot_error_distribution(distribution: ErrorDistribution) -> PlotlyObject:
    groups = (("reference", distribution.reference_shares, GRAY), ("live", distribution.shares, PURPLE))
    traces = [
        _build_histogram(name, distribution.bin_edges, shares, color)
        for name, shares, color in groups
        if shares is not None
    ]
    x_axis = {"zeroline": True, "zerolinecolor": TEXT_COLOR}
    layout = _build_diagnostic_layout("prediction minus label", x_axis, "share of labels", {"tickformat": "~%"})
    return {"data": traces, "layout": layout | {"bargap": 0.15}}


def _describe_score(positive_class: str | None) -> str:
    return f"probability of {'the predicted class' if positive_class is None else format_label(positive_class)}"


def _build_band(x: object, lower_bounds: object, upper_bounds: object, fill_color: str) -> list[PlotlyObject]:
    trace = {"x": x, "mode": "lines", "line": {"width": 0}, "hoverinfo": "skip"}
    return [trace | {"y": lower_bounds}, trace | {"y": upper_bounds, "fill": "tonexty", "fillcolor": fill_color}]


def _build_diagonal(low: float, high: float) -> PlotlyObject:
    return {"x": [low, high], "y": [low, high], "mode": "lines", "line": dict(_DOTTED_LINE), "hoverinfo": "skip"}


def _build_histogram(name: str, bin_edges: Array, shares: Array, color: str) -> PlotlyObject:
    return {
        "type": "bar",
        "name": name,
        "x": to_json_numbers((bin_edges[:-1] + bin_edges[1:]) / 2, _COORDINATE_FORMAT),
        "y": to_json_numbers(shares),
        "customdata": [f"{low:.3g} to {high:.3g}" for low, high in pairwise(bin_edges.tolist())],
        "marker": {"color": color},
        "hovertemplate": "%{customdata}: %{y:.1%}",
    }


def _build_diagnostic_layout(x_title: str, x_axis: PlotlyObject, y_title: str, y_axis: PlotlyObject) -> PlotlyObject:
    x_axis, y_axis = (
        axis | {"title": {"text": title, "font": {"size": 12}, "standoff": 6}, "fixedrange": True, "automargin": True}
        for axis, title in ((x_axis | {"showgrid": False, "ticks": "outside"}, x_title), (y_axis, y_title))
    )
    return build_layout(_DIAGNOSTIC_HEIGHT_PIXELS, x_axis, y_axis) | {"margin": {"l": 56, "r": 16, "t": 10, "b": 46}}
