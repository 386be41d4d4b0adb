"""A stream's event time, robust to invalid, outlying and skewed timestamps. Times are epoch seconds."""

from datetime import UTC, datetime, timedelta

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trimtab.columnar.table import Array
from trimtab.streams.clock_skew import MIN_SKEW_SECONDS, SkewCorrector

MAX_TIMESTAMP = 253_402_300_799.0  # The end of the year 9999.
MIN_TIMESTAMP = -62_135_596_800.0  # The start of the year 1.
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MEDIAN_WINDOW_SIZE = 9
_MAX_DEVIATION_SECONDS = 365 * 86_400.0
# The watermark's buckets cover at least 16 events, and either 32 s or several of a guard's largest blocks.
_BUCKET_COUNT, _BUCKET_SECONDS, _BUCKET_EVENT_COUNT = 16, 2.0, 1_000


class StreamClock(msgspec.Struct):
    """Corrects a stream's implausible timestamps, and tracks its time and its watermark."""

    recent_timestamps: list[float] = []
    idle_seconds: float = 0.0  # How long the worker has received nothing from this stream.
    skew: SkewCorrector = msgspec.field(default_factory=SkewCorrector)
    bucket_minima: list[float] = []  # The earliest timestamp of each of the latest buckets of events.
    bucket_steps: list[float] = []  # The largest step forward in each, in seconds.
    bucket_progress: float = 0.0  # The fraction of the last bucket that is full.
    last_time: float | None = None  # The last corrected timestamp.

    @property
    def time(self) -> float | None:
        """The median of the last nine timestamps."""
        return sorted(self.recent_timestamps)[len(self.recent_timestamps) // 2] if self.recent_timestamps else None

    def add_timestamps(
        self, times: Array, default_time: float = 0.0, min_skew_seconds: float = MIN_SKEW_SECONDS
    ) -> Array:
        """Advance the clock by `times`, which are in order of arrival and not empty, and return them corrected.

        `default_time` replaces invalid timestamps if the stream has had no valid one.
        """
        times = self.skew.correct_timestamps(self._replace_invalid(times, default_time), min_skew_seconds)
        # A new clock starts from its first timestamps, repeated if there are fewer than nine.
        history = self.recent_timestamps or np.resize(times[:_MEDIAN_WINDOW_SIZE], _MEDIAN_WINDOW_SIZE).tolist()
        self.recent_timestamps = [*history, *times[-_MEDIAN_WINDOW_SIZE:].tolist()][-_MEDIAN_WINDOW_SIZE:]
        self.idle_seconds = 0.0
        if max(times.max(), *history) - min(times.min(), *history) > _MAX_DEVIATION_SECONDS:
            medians = np.median(sliding_window_view(np.concatenate([history[1:], times]), _MEDIAN_WINDOW_SIZE), axis=1)
            times = np.where(np.abs(times - medians) > _MAX_DEVIATION_SECONDS, medians, times)
        self._add_to_buckets(times)
        return times

    def get_watermark(self, window_seconds: float) -> float:
        """Return a time that every host of the stream has reached. Rows may expire `window_seconds` before it.

        It discounts the largest recent step forward, which may be a step to a host whose clock is ahead.
        """
        if self.time is None or not self.bucket_steps:  # An older checkpoint has no buckets.
            return self.time or 0.0
        watermark = max(min(self.bucket_minima), self.time - max(0.0, *self.bucket_steps))
        if revoked_clock := self.skew.revoked_clock:
            revoked_time, revoked_at = revoked_clock
            if watermark < revoked_at + window_seconds:  # Its rows kept their timestamps, and are not yet due.
                return min(watermark, revoked_time)
        return watermark

    def _replace_invalid(self, times: Array, default_time: float) -> Array:
        """Give each timestamp outside the years 1 to 9999 the last valid one, or else the stream's current time."""
        if (is_valid := (times > MIN_TIMESTAMP) & (times < MAX_TIMESTAMP)).all():
            return times
        if self.skew.last_timestamp is not None:
            default_time = self.skew.last_timestamp + self.idle_seconds
        elif is_valid.any():
            default_time = times[is_valid][0]
        source_indices = np.maximum.accumulate(np.where(is_valid, np.arange(1, len(times) + 1), 0))
        return np.append(default_time, times)[source_indices]

    def _add_to_buckets(self, times: Array) -> None:
        """A bucket ends after _BUCKET_SECONDS of steps forward or _BUCKET_EVENT_COUNT events, and at a larger step."""
        steps = times - np.concatenate([times[:1] if self.last_time is None else [self.last_time], times[:-1]])
        increments = np.minimum(np.maximum(steps / _BUCKET_SECONDS, 1 / _BUCKET_EVENT_COUNT), 1)
        progress = self.bucket_progress + increments.cumsum()
        last_bucket = int(progress[-1])
        buckets = np.arange(max(last_bucket + 1 - _BUCKET_COUNT, int(progress[0])), last_bucket + 1)
        starts = progress.searchsorted(buckets)
        minima, largest_steps = np.minimum.reduceat(times, starts).tolist(), np.maximum.reduceat(steps, starts).tolist()
        if buckets[0] == 0 and self.bucket_steps:
            minima[0] = min(minima[0], self.bucket_minima.pop())
            largest_steps[0] = max(largest_steps[0], self.bucket_steps.pop())
        self.bucket_steps = [*self.bucket_steps, *largest_steps][-_BUCKET_COUNT:]
        self.bucket_minima = [*self.bucket_minima, *minima][-_BUCKET_COUNT:]
        self.bucket_progress, self.last_time = float(progress[-1]) - last_bucket, float(times[-1])


def format_timestamp(time: float) -> str:
    """Return ISO 8601 in UTC, with microseconds. `time` is clipped to the years 1 to 9999."""
    time = min(max(time, MIN_TIMESTAMP), MAX_TIMESTAMP)
    return (_EPOCH + timedelta(seconds=time)).isoformat(timespec="microseconds").replace("+00:00", "Z")


def parse_iso_timestamp(time: str) -> float:
    """Invert `format_timestamp`."""
    return datetime.fromisoformat(time).timestamp()


def to_epoch_seconds(numbers: Array | float) -> Array:
    """Convert epoch seconds, milliseconds, microseconds or nanoseconds. The magnitude of each gives its unit."""
    magnitudes = abs(numbers)
    return numbers / 1e3 ** sum(magnitudes >= limit for limit in (1e11, 1e14, 1e17))
