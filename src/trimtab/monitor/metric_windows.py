"""Close a model's windows of metrics at exact points in its events, and hand out those that are final."""

from collections.abc import Iterator

import numpy as np

from trimtab.monitor.metric_estimates import estimate_closed_window
from trimtab.monitor.state import MonitorState
from trimtab.protocol.blocks import Predictions
from trimtab.quality.metrics.window import MetricWindow
from trimtab.settings import parse_duration

_IDLE_GRACE_SECONDS = 60.0  # How long after the end of its period a window without traffic waits for predictions.


def find_window_boundaries(state: MonitorState, predictions: Predictions) -> Iterator[int]:
    """Yield the index of each of `predictions` at which a window closes.

    The caller must process the predictions up to and including each index before it takes the next.
    """
    start = 0
    while (boundary := state.metrics.find_boundary(state.settings, predictions.time[start:])) is not None:
        yield start + boundary
        start += boundary + 1


def close_elapsed_window(state: MonitorState, time: float) -> list[MetricWindow]:
    """Close the open window if `time` is outside its period. Returns the windows that are released."""
    window = state.metrics.get_open_window()
    is_elapsed = window and state.metrics.get_rule(state.settings).is_outside_period(window.opened_at, time)
    return close_window(state) if is_elapsed else []


def close_complete_window(state: MonitorState) -> list[MetricWindow]:
    """Close the open window if it has all its predictions. Returns the windows that are released."""
    window = state.metrics.get_open_window()
    is_complete = window and state.metrics.get_rule(state.settings).is_complete(
        window.row_count, window.start, window.end
    )
    return close_window(state) if is_complete else []


def close_idle_window(state: MonitorState) -> list[MetricWindow]:
    """Close a window whose period has passed without predictions. Returns the windows that are released."""
    window, idle_seconds = state.metrics.get_open_window(), state.prediction_clock.idle_seconds
    if window and idle_seconds > _IDLE_GRACE_SECONDS:
        return close_elapsed_window(state, window.end + idle_seconds - _IDLE_GRACE_SECONDS)
    return []


def close_window(state: MonitorState) -> list[MetricWindow]:
    """Close the open window, and fix its estimates. Returns the windows that are released."""
    context = state.get_context()
    state.metrics.close_window(context, state.reference)
    if context:
        estimate_closed_window(state, context)
    return state.metrics.release_windows(context, state.expired_at - parse_duration(state.settings.label_window))


def release_all_windows(state: MonitorState) -> list[MetricWindow]:
    """Release every window with the labels that it has.

    The open window gets an estimate only if no event is later than its last prediction.
    """
    context = state.get_context()
    if window := state.metrics.get_open_window():
        state.metrics.close_window(context, state.reference)
        if context and state.schedule.event_time <= window.end:
            estimate_closed_window(state, context)
    return state.metrics.release_windows(context, np.inf)
