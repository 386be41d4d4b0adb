"""The parts of plotly.js figures. They are plain dicts, since plotly's own classes take a second to load."""

from html import escape
from math import isfinite
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from trimtab.calibration.policy_reason import format_percent
from trimtab.columnar.table import Array
from trimtab.streams.clock import format_timestamp

type PlotlyObject = dict[str, Any]  # A figure, or a part of one such as a trace, an axis or a shape.

# report.css repeats the colors of the lines and bars, for the legends.
TEXT_COLOR, MUTED_TEXT_COLOR, _GRID_COLOR = "#1c2430", "#5d6878", "#eceff3"
BLUE, ORANGE, GRAY, PURPLE = "#1d5fd1", "#d9791a", "#a5aebb", "#6a48bd"
_MARGIN_PIXELS = frozendict(l=120, r=116, t=22, b=38)


def format_label(text: str, max_length: int = 18) -> str:
    """Truncate and escape `text`. plotly.js interprets some HTML tags in every text."""
    return escape(text if len(text) <= max_length else f"{text[: max_length - 1]}…", quote=False)


def format_dates(timestamps: ArrayLike) -> list[str]:
    """Convert epoch seconds to ISO 8601 in UTC, with milliseconds and no time zone."""
    return [format_timestamp(timestamp)[:23] for timestamp in np.asarray(timestamps).tolist()]


def to_json_numbers(values: Array, number_format: str = ".4f") -> list[float | None]:
    """Round `values` to `number_format`, and replace those that are not finite with None."""
    return [float(format(value, number_format)) if isfinite(value) else None for value in values.tolist()]


def build_layout(height_pixels: int, x_axis: PlotlyObject, y_axis: PlotlyObject) -> PlotlyObject:
    axis_style = {"gridcolor": _GRID_COLOR, "linecolor": GRAY, "tickcolor": GRAY, "zeroline": False}
    return {
        "height": height_pixels,
        "margin": dict(_MARGIN_PIXELS),
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": MUTED_TEXT_COLOR},
        "showlegend": False,
        "xaxis": axis_style | {"showline": True} | x_axis,
        "yaxis": axis_style | y_axis,
    }


def build_vertical_line(x: str | float, label: str, color: str) -> PlotlyObject:
    return {
        "type": "line",
        "yref": "paper",
        "x0": x,
        "x1": x,
        "y0": 0,
        "y1": 1,
        "line": {"color": color, "width": 1, "dash": "dash"},
        "label": {"text": label, "textposition": "end", "textangle": 0, "yanchor": "bottom", "font": {"size": 11}},
    }


def build_reference_lines(rates_by_label: dict[str, float]) -> PlotlyObject:
    """Return the layout entries for a horizontal line at each rate, labeled in the right margin."""
    line_style, font = {"color": TEXT_COLOR, "width": 1, "dash": "dot"}, {"size": 11, "color": TEXT_COLOR}
    shape = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "line": line_style, "opacity": 0.6}
    annotation = {"xref": "paper", "x": 1, "xanchor": "left", "showarrow": False, "font": font}
    return {
        "shapes": [shape | {"y0": rate, "y1": rate} for rate in rates_by_label.values()],
        "annotations": [
            annotation | {"y": rate, "text": f"{label} {format_percent(rate)}"}
            for label, rate in rates_by_label.items()
        ],
    }
