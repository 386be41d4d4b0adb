"""Format a version's metrics for a terminal."""

from collections.abc import Iterator

from trimtab.status import (
    ACCEPTED_SLICE,
    ALL_TRAFFIC_SLICE,
    REJECTED_SLICE,
    EstimatedMetrics,
    RecentMetrics,
    SliceMetrics,
)

_MIN_WHOLE_NUMBER, _MAX_WHOLE_NUMBER = 1e3, 1e12  # Values in this range are shown without an exponent.


def describe_metrics(metrics: RecentMetrics, positive_class: str | None) -> Iterator[str]:
    """Yield one line for all traffic, and one for each verdict that has labels. The JSON has the other slices."""
    if not metrics.slices[ALL_TRAFFIC_SLICE].values:  # `unobserved_decisions` may leave only those of a class.
        yield from [f"{name}: {_format_slice(entry)}" for name, entry in metrics.slices.items() if entry.values] or [
            "None is defined."
        ]
        return
    yield _format_slice(metrics.slices[ALL_TRAFFIC_SLICE], _describe_class(positive_class))
    if ACCEPTED_SLICE in metrics.slices and REJECTED_SLICE in metrics.slices:
        yield f"accepted: {_format_slice(metrics.slices[ACCEPTED_SLICE])}"
        yield f"rejected: {_format_slice(metrics.slices[REJECTED_SLICE])}"


def describe_estimates(estimates: EstimatedMetrics, positive_class: str | None) -> str:
    values = ", ".join(
        f"{name} {format_metric_value(value.estimate)} "
        f"[{format_metric_value(value.lower)}, {format_metric_value(value.upper)}]"
        for name, value in estimates.values.items()
    )
    return f"{values} (90% bounds, before the labels of the window to {estimates.end}{_describe_class(positive_class)})"


def _describe_class(positive_class: str | None) -> str:
    return "" if positive_class is None else f"; the positive class is {positive_class}"


def _format_slice(metrics: SliceMetrics, suffix: str = "") -> str:
    values = ", ".join(f"{name} {format_metric_value(value)}" for name, value in metrics.values.items())
    return f"{values} ({metrics.label_count:,} labels{suffix})"


def format_metric_value(value: float) -> str:
    return f"{value:,.0f}" if _MIN_WHOLE_NUMBER <= abs(round(value)) < _MAX_WHOLE_NUMBER else f"{value:.3g}"
