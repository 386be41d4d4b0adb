"""Format a comparison of two versions for a terminal."""

from trimtab.outputs.metrics_text import format_metric_value
from trimtab.outputs.text import escape_control_characters
from trimtab.quality.comparison.verdict import Comparison

_MAX_LISTED_SLICE_COUNT = 10
_HEADLINES = frozendict(
    better="{b} is better than {a}",
    no_worse="{b} is no worse than {a}",
    worse="{b} is worse than {a}",
    unknown="it is not yet known whether {b} is worse than {a}",
)


def format_comparison(model: str, names: tuple[str, str], comparison: Comparison) -> str:
    a_name, b_name = (name or '""' for name in names)
    lines = [f"{model}: {_HEADLINES[comparison.verdict].format(a=a_name, b=b_name)}.", comparison.reason]
    if comparison.metrics:
        margin = "" if comparison.margin is None else f", with a margin of {format_metric_value(comparison.margin)}"
        positive_class = comparison.positive_class
        lines.append(
            f"The verdict is on {comparison.metric}{margin}."
            + ("" if positive_class is None else f" The positive class is {positive_class}.")
        )
        column_titles = [a_name, b_name, "difference", f"{100 * comparison.confidence:.6g}% interval"]
        lines += ["", *_format_metrics(comparison, column_titles)]
        if comparison.tested_slice_count:
            lines += ["", *_format_slices(comparison, column_titles)]
    if comparison.notes:
        lines += ["", *comparison.notes]
    return "\n".join(map(escape_control_characters, lines))


def _format_metrics(comparison: Comparison, column_titles: list[str]) -> list[str]:
    rows = [
        [name, *_format_values(entry.a, entry.b, entry.lower, entry.upper)]
        for name, entry in comparison.metrics.items()
        if entry.a is not None or entry.b is not None
    ]
    counts = {"predictions": comparison.prediction_counts, "labels": comparison.label_counts}
    counts["paired labels"] = [comparison.paired_count] * 2
    rows += [[name, *[f"{count:,}" for count in pair], "", ""] for name, pair in counts.items()]
    return _align_columns([["", *column_titles], *rows])


def _format_slices(comparison: Comparison, column_titles: list[str]) -> list[str]:
    summary = f"The versions differ in {len(comparison.slices) or 'none'} of {comparison.tested_slice_count} slices"
    if not comparison.slices:
        return [f"{summary}."]
    rows = [
        [
            f"{entry.slice}: {entry.metric} is {'worse' if entry.is_worse else 'better'}",
            *_format_values(entry.a, entry.b, entry.lower, entry.upper),
        ]
        for entry in comparison.slices[:_MAX_LISTED_SLICE_COUNT]
    ]
    suffix = ". --json has all of them." if len(rows) < len(comparison.slices) else "."
    return [summary + suffix, *_align_columns([["", *column_titles], *rows])]


def _format_values(a: float | None, b: float | None, lower: float | None, upper: float | None) -> list[str]:
    def format_difference(value: float) -> str:
        return "+" * (value > 0) + format_metric_value(value)

    return [
        *["-" if value is None else format_metric_value(value) for value in (a, b)],
        "-" if a is None or b is None else format_difference(b - a),
        "-" if lower is None or upper is None else f"{format_difference(lower)} to {format_difference(upper)}",
    ]


def _align_columns(rows: list[list[str]]) -> list[str]:
    """Align the first column to the left, and the others to the right."""
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in rows]
