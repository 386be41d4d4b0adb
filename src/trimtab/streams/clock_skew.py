"""Detect hosts whose clocks are far from the majority's, and shift their timestamps. Times are epoch seconds."""

import msgspec
import numpy as np

from trimtab.columnar.table import Array

# Workers that decode one backlog can be this far apart in event time, since it is Kafka's default retention.
MIN_SKEW_SECONDS = 7 * 86_400.0
_CHUNK_SIZE = 512
_MAX_CLOCK_COUNT = 8
# A clock's weight decays by a factor of e in an hour. Each event counts for at most _MAX_STEP_SECONDS of that.
_DECAY_SECONDS, _MAX_STEP_SECONDS = 3_600.0, 10.0
_MIN_WEIGHT = 0.5
_TAKEOVER_RATIO = 2.0


class _Clock(msgspec.Struct):
    """A cluster of recent timestamps."""

    time: float  # Its last timestamp.
    weight: float = 0.0  # Its exponentially decayed event count.
    is_skewed: bool = False


class SkewCorrector(msgspec.Struct):
    """Clusters a stream's timestamps into clocks.

    A step forward to another clock may be a pause, and is accepted. A step back shows that two clocks run concurrently,
    and the one with fewer events is then skewed. A stream in time order is therefore never changed.
    """

    clocks: list[_Clock] = []
    last_timestamp: float | None = None  # Before correction.
    last_corrected_time: float = 0.0
    # The time of a clock whose events were accepted before it proved to be behind, and the time of that proof.
    revoked_clock: tuple[float, float] | None = None

    def correct_timestamps(self, times: Array, min_skew_seconds: float) -> Array:
        """Return `times`, which are in order of arrival. A skewed event continues from the event before it."""
        if self.last_timestamp is None:
            self.last_timestamp = self.last_corrected_time = float(times[0])
            self.clocks = [_Clock(self.last_timestamp)]
        steps = times - np.concatenate([[self.last_timestamp], times[:-1]])
        if len(self.clocks) == 1 and (step_sizes := np.abs(steps)).max() <= min_skew_seconds:
            self.last_timestamp = self.last_corrected_time = float(times[-1])
            self.clocks = [_Clock(self.last_timestamp, self.clocks[0].weight * _compute_decay(step_sizes) + len(times))]
            return times
        self.last_timestamp = float(times[-1])
        chunks = [slice(start, start + _CHUNK_SIZE) for start in range(0, len(times), _CHUNK_SIZE)]
        return np.concatenate([self._correct_chunk(times[chunk], steps[chunk], min_skew_seconds) for chunk in chunks])

    def _correct_chunk(self, times: Array, steps: Array, min_skew_seconds: float) -> Array:
        """`steps` holds the difference of each of `times` from the timestamp before it."""
        known_count, step_sizes = len(self.clocks), np.abs(steps)
        all_times = np.concatenate([[clock.time for clock in self.clocks], times])
        clusters = _cluster_timestamps(np.append(all_times, times[0] - steps[0]), min_skew_seconds)
        previous_clusters = np.concatenate([clusters[-1:], clusters[known_count:-2]])
        known_clusters, event_clusters = clusters[:known_count], clusters[known_count:-1]
        cluster_count = int(clusters.max()) + 1
        known_weights = np.bincount(known_clusters, [clock.weight for clock in self.clocks], cluster_count)
        weights = known_weights * _compute_decay(step_sizes) + np.bincount(event_clusters, minlength=cluster_count)
        last_times = np.zeros(cluster_count)
        last_times[clusters[:-1]] = all_times

        was_accepted, is_skewed = np.zeros(cluster_count, bool), np.zeros(cluster_count, bool)
        was_accepted[known_clusters] = [bool(clock.weight) and not clock.is_skewed for clock in self.clocks]
        is_skewed[known_clusters] = [clock.is_skewed for clock in self.clocks]
        is_step_back = event_clusters < previous_clusters
        _mark_skewed(is_skewed, weights, np.union1d(event_clusters[is_step_back], previous_clusters[is_step_back]))

        if not known_weights.any():  # The stream's first timestamp may be skewed.
            self.last_corrected_time = float(times[is_skewed[event_clusters].argmin()])
        # Index 0 stands for the last event of the previous chunk.
        elapsed = np.cumulative_sum(np.where(step_sizes > min_skew_seconds, 0, steps), include_initial=True)
        anchors = np.maximum.accumulate(np.where(is_skewed[event_clusters], 0, np.arange(1, len(times) + 1)))
        corrected: Array = np.append(self.last_corrected_time, times)[anchors] + (elapsed[1:] - elapsed[anchors])
        self.last_corrected_time = now = float(corrected[-1])
        if (revoked_time := last_times[was_accepted & is_skewed].min(initial=now)) < now:
            self.revoked_clock = float(revoked_time), now
        self.clocks = [
            _Clock(float(last_times[cluster]), float(weights[cluster]), bool(is_skewed[cluster]))
            for cluster in dict.fromkeys([event_clusters[-1], *np.argsort(-weights, kind="stable")[:_MAX_CLOCK_COUNT]])
            if weights[cluster] >= _MIN_WEIGHT
        ]
        return corrected


def _compute_decay(step_sizes: Array) -> float:
    return float(np.exp(-np.minimum(step_sizes, _MAX_STEP_SECONDS).sum() / _DECAY_SECONDS))


def _cluster_timestamps(times: Array, max_gap_seconds: float) -> Array:
    """Return each timestamp's cluster under single linkage. Clusters are numbered in time order."""
    sorted_times = np.sort(times)
    return sorted_times[1:][np.diff(sorted_times) > max_gap_seconds].searchsorted(times, "right")


def _mark_skewed(is_skewed: Array, weights: Array, concurrent_clusters: Array) -> None:
    """Mark all of `concurrent_clusters` but the heaviest. A skewed cluster that outweighs the others is unmarked."""
    if len(concurrent_clusters):
        scores = np.where(is_skewed, weights / _TAKEOVER_RATIO, weights)[concurrent_clusters]
        is_skewed[np.delete(concurrent_clusters, scores.argmax())] = True
    if weights.max() > _TAKEOVER_RATIO * weights[~is_skewed].max(initial=0):
        is_skewed[weights.argmax()] = False
