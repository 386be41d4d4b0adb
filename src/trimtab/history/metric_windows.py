"""Divide rows that already have their labels into windows of metrics, by the monitor's rules."""

from collections.abc import Iterator

import numpy as np

from trimtab.history.rows import ModelHistory
from trimtab.quality.metrics.tracker import MetricsTracker
from trimtab.quality.metrics.window import MetricWindow
from trimtab.streams.rows import Rows


class WindowBuilder:
    def __init__(self, history: ModelHistory) -> None:
        self._history, self._context = history, history.context
        self._tracker = MetricsTracker(rarer_class=history.state.metrics.rarer_class)

    def add_rows(self, rows: Rows) -> Iterator[MetricWindow]:
        """Yield the windows that `rows` complete. They are in time order, and later than those of earlier calls."""
        tracker, settings = self._tracker, self._context.settings
        while (boundary := tracker.find_boundary(settings, rows.time)) is not None:
            # The prediction at a period's boundary begins the next window. Any other completes this one.
            stop = boundary + (tracker.get_rule(settings).period_seconds is None)
            self._add_to_open_window(rows[:stop])
            rows = rows[stop:]
            yield from self.close_window()
        self._add_to_open_window(rows)

    def close_window(self) -> list[MetricWindow]:
        """Return the open window, if there is one."""
        if self._tracker.get_open_window():
            self._tracker.close_window(self._context, self._history.state.reference)
        return self._tracker.release_windows(self._context, np.inf)

    def _add_to_open_window(self, rows: Rows) -> None:
        if not rows:
            return
        window = self._tracker.open_window(self._context.settings, float(rows.time[0]))
        version_names = list(self._history.versions.codes)
        for number in np.unique(rows.version).tolist():
            version_rows = rows[rows.version == number]
            window.add_predictions(self._context, version_rows, number, version_names[number])
            if labeled_rows := version_rows[~np.isnan(version_rows.label)]:
                self._tracker.add_labels(self._context, labeled_rows)
