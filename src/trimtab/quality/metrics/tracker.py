"""A model's windows of metrics, from the first prediction of each until it is final or evicted."""

import msgspec
import numpy as np

from trimtab.calibration.context import ModelContext
from trimtab.calibration.reference import Reference
from trimtab.columnar.table import Array
from trimtab.quality.metrics.boundaries import WindowRule
from trimtab.quality.metrics.positive_class import find_named_positive_class, find_rarer_class
from trimtab.quality.metrics.samples import Samples, encode_samples
from trimtab.quality.metrics.window import KEYS_PER_WINDOW, MetricWindow
from trimtab.settings import Settings, parse_duration
from trimtab.streams.rows import Rows
from trimtab.streams.schema import OVERFLOW_CATEGORY

MAX_WINDOW_COUNT = 1_000  # Counts each version's part of a window.
MAX_BYTE_COUNT = 16_000_000
RECENT_LABEL_COUNT, MAX_RECENT_WINDOW_COUNT = 2_000, 32  # Either limit ends the windows that a status merges.
_MAX_BUFFERED_VALUE_COUNT, _MAX_BUFFERED_BATCH_COUNT = 100_000, 32


class MetricsTracker(msgspec.Struct):
    """Only the last window can be open. Released windows come first, and are kept only for the status."""

    windows: list[MetricWindow] = []  # With consecutive indices.
    created_window_count: int = 0
    buffered_samples: list[Samples] = []  # Labels are added in large batches, since each window has a fixed cost.
    late_label_count: int = 0  # Labels whose window had been evicted.
    rarer_class: str | None = None  # Kept, so that a provisional reference does not switch the positive class.
    first_prediction_time: float | None = None
    label_delay_seconds: float | None = None  # The mean, over the labels that joined during one earlier window.
    label_delay_sum: float = 0.0  # These two count the labels since then.
    label_delay_count: int = 0

    def get_open_window(self) -> MetricWindow | None:
        return self.windows[-1] if self.windows and not self.windows[-1].is_closed else None

    def get_rule(self, settings: Settings) -> WindowRule:
        """Until the first label, the label delay is taken to be the age of the traffic."""
        delay_seconds = self.label_delay_seconds
        if delay_seconds is None:
            closed_at = next((window.end for window in reversed(self.windows) if window.is_closed), None)
            age_seconds = 0.0 if closed_at is None else closed_at - (self.first_prediction_time or 0.0)
            delay_seconds = min(age_seconds, parse_duration(settings.label_window))
        return WindowRule.from_settings(settings, delay_seconds)

    def find_boundary(self, settings: Settings, times: Array) -> int | None:
        """Return the index of the first prediction, among the sorted `times`, at which a window closes."""
        if not len(times):
            return None
        rule, first_time = self.get_rule(settings), float(times[0])
        if window := self.get_open_window():
            return rule.find_boundary(window.row_count, window.start, window.opened_at, times)
        return rule.find_boundary(0, first_time, first_time, times)

    def open_window(self, settings: Settings, time: float) -> MetricWindow:
        """Return the open window. If there is none, create one for a prediction at `time`."""
        if window := self.get_open_window():
            return window
        window = MetricWindow(index=self.created_window_count, opened_at=time, segment_feature=settings.segments)
        if settings.segments:
            is_unchanged = self.windows and self.windows[-1].segment_feature == settings.segments
            window.segment_names = self.windows[-1].list_inherited_segments() if is_unchanged else [OVERFLOW_CATEGORY]
        if self.first_prediction_time is None:
            self.first_prediction_time = time
        self.windows.append(window)
        self.created_window_count += 1
        return window

    def add_labels(self, context: ModelContext, rows: Rows) -> None:
        """Count `rows`, which have just been joined with their labels, in the windows of their predictions."""
        if context.settings.unobserved_decisions and (unobserved_rows := rows[context.find_unobserved_rows(rows)]):
            window_indices = unobserved_rows.metrics_key // KEYS_PER_WINDOW
            for window in self.windows:
                if not window.is_released and (is_in_window := window_indices == window.index).any():
                    window.count_unobserved_rows(context, unobserved_rows[is_in_window], -1)
        self.buffered_samples.append(Samples.from_rows(rows))
        value_count = sum(8 * len(samples) + samples.other_class_shares.size for samples in self.buffered_samples)
        if value_count >= _MAX_BUFFERED_VALUE_COUNT or len(self.buffered_samples) >= _MAX_BUFFERED_BATCH_COUNT:
            self.flush_labels(context)

    def list_unobserved_class_counts(self, before: float) -> list[Array]:
        """Return the counts, by predicted class, of hidden outcomes in the latest windows that began by `before`."""
        windows = [window for window in self.windows if window.start <= before][-MAX_RECENT_WINDOW_COUNT:]
        counts = [part.unobserved for window in windows for part in window.versions.values() if part.unobserved]
        return [entry.by_predicted_class for entry in counts if (entry.by_verdict > 0).any()]

    def flush_labels(self, context: ModelContext) -> None:
        """Add the buffered labels to the statistics. Call it before reading them."""
        if not self.buffered_samples:
            return
        samples, self.buffered_samples = encode_samples(context, Samples.concat(self.buffered_samples)), []
        self.label_delay_sum += float(samples.label_delay_seconds.sum())
        self.label_delay_count += len(samples)
        window_indices, first_index = (
            samples.metrics_key // KEYS_PER_WINDOW,
            self.created_window_count - len(self.windows),
        )
        if (window_indices[1:] < window_indices[:-1]).any():
            order = window_indices.argsort(kind="stable")
            samples, window_indices = samples[order], window_indices[order]
        starts = [0, *(np.flatnonzero(np.diff(window_indices)) + 1).tolist()]
        for start, stop in zip(starts, [*starts[1:], len(samples)], strict=True):
            window_index = int(window_indices[start])
            if window_index >= first_index and not (window := self.windows[window_index - first_index]).is_released:
                window.add_samples(context, samples[start:stop])
            elif window_index >= 0:  # A prediction from a checkpoint without windows has a negative key.
                self.late_label_count += stop - start

    def close_window(self, context: ModelContext | None, reference: Reference) -> None:
        """Close the open window, which must exist."""
        window = self.windows[-1]
        if context:
            self.flush_labels(context)
            window.positive_class = self.resolve_positive_class(context, reference)
            self.rarer_class = self.rarer_class or _find_rarer_of_two(context, reference)
        window.is_closed = True
        if self.label_delay_count:
            self.label_delay_seconds = self.label_delay_sum / self.label_delay_count
            self.label_delay_sum, self.label_delay_count = 0.0, 0

    def resolve_positive_class(self, context: ModelContext, reference: Reference) -> str | None:
        """Return None for regression, for more than two classes, and while only the negative class is known."""
        classes = context.schema.classes
        if not context.task.has_classes or len(classes) > 2:
            return None
        positive_class = (
            find_named_positive_class(context) or self.rarer_class or _find_rarer_of_two(context, reference)
        )
        return positive_class or (classes[1] if len(classes) == 2 else None)

    def release_windows(self, context: ModelContext | None, expired_before: float) -> list[MetricWindow]:
        """Return the windows that have become final or are evicted, in order. They take no more labels.

        A window is final once each prediction has joined its label, or is from before `expired_before`.
        """
        if context:
            self.flush_labels(context)
        evicted_count, released_windows = self._count_excess_windows(context), []
        for position, window in enumerate(self.windows):
            if window.is_released:
                continue
            is_final = window.joined_count >= window.row_count or window.end < expired_before
            if not window.is_closed or not (is_final or position < evicted_count):
                break
            window.is_released = True
            released_windows.append(window)
        kept_count = label_count = 0
        removed_count = sum(window.is_released for window in self.windows)
        while (
            removed_count > evicted_count and label_count < RECENT_LABEL_COUNT and kept_count < MAX_RECENT_WINDOW_COUNT
        ):
            removed_count, kept_count = removed_count - 1, kept_count + 1
            label_count += self.windows[removed_count].joined_count
        del self.windows[:removed_count]
        return released_windows

    def _count_excess_windows(self, context: ModelContext | None) -> int:
        """Return how many of the oldest windows exceed the limits. The newest window always stays."""
        part_count = byte_count = 0
        for kept_count, window in enumerate(reversed(self.windows)):
            part_count += len(window.versions)
            byte_count += window.estimate_byte_count(context) if context else 0
            if kept_count and (part_count > MAX_WINDOW_COUNT or byte_count > MAX_BYTE_COUNT):
                return len(self.windows) - kept_count
        return 0


def _find_rarer_of_two(context: ModelContext, reference: Reference) -> str | None:
    return find_rarer_class(context, reference) if len(context.schema.classes) == 2 else None
