"""The primary SSD and its replica, each replaying a recorded workload. Times are in seconds unless named otherwise."""

import numpy as np
import pandas as pd
from scipy.optimize import nnls

_HISTORY_LENGTH = 3  # The number of completed I/Os whose latencies are features.
FEATURES = ["size", "queued", "queued_size", *[f"latency_{lag}" for lag in range(1, _HISTORY_LENGTH + 1)]]


def extract_reads(workload: pd.DataFrame) -> pd.DataFrame:
    """Return one row per read: `FEATURES`, `time`, `latency`, `bytes`, `in_flight` and `bytes_in_flight`.

    The features use only what was known at submission. They are log1p of the read's size in KiB, of the count and
    the KiB of the I/Os in flight, and of the latest completed latencies in microseconds.
    """
    start_times = (workload.ts_submit_ms / 1e3).to_numpy()
    latencies = (workload.latency_us / 1e6).to_numpy()
    sizes = workload.size_bytes.to_numpy()
    completion_order = (start_times + latencies).argsort()
    completed_counts = (start_times + latencies)[completion_order].searchsorted(start_times)
    in_flight = np.arange(len(workload)) - completed_counts
    bytes_in_flight = sizes.cumsum() - sizes - np.append(0, sizes[completion_order].cumsum())[completed_counts]
    recent_latencies_us = [
        latencies[completion_order[(completed_counts - lag).clip(0)]] * 1e6 for lag in range(1, _HISTORY_LENGTH + 1)
    ]
    features = np.log1p([sizes / 1_024, in_flight, bytes_in_flight / 1_024, *recent_latencies_us])
    operations = pd.DataFrame(features.T, columns=FEATURES).assign(
        time=start_times, latency=latencies, bytes=sizes, in_flight=in_flight, bytes_in_flight=bytes_in_flight
    )
    return operations[(workload.is_read.to_numpy() == 1) & (completed_counts >= _HISTORY_LENGTH)]


def concatenate_workloads(workloads: list[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate the workloads, shifting `time` so that each starts when the previous one ends."""
    reads = pd.concat([rows.assign(time=rows.time.diff().fillna(0.0)) for rows in workloads], ignore_index=True)
    return reads.assign(time=reads.time.cumsum())


class Replica:
    """A device that replays `background_reads` for at least `duration_seconds`, and also serves redirected reads.

    A redirected read takes the recorded latency of the next background read, plus a queueing delay. The queue holds
    the work of the redirected reads, and it also delays the background reads.
    """

    def __init__(self, background_reads: pd.DataFrame, duration_seconds: float) -> None:
        # Estimate the latency that each I/O in flight and each byte in flight adds, by non-negative least squares.
        reads = background_reads
        design_matrix = np.column_stack([reads.in_flight, reads.bytes_in_flight, np.ones(len(reads))])
        self._seconds_per_read, self._seconds_per_byte, _ = nnls(design_matrix, reads.latency)[0]
        reads = concatenate_workloads([reads] * int(duration_seconds / np.ptp(reads.time) + 2))
        self._times, self._latencies = reads.time.to_numpy(), reads.latency.to_numpy()
        self._busy_until = 0.0

    def submit_read(self, now: float, size_bytes: float) -> tuple[float, float]:
        """Return the read's latency and the total delay that it adds to the background reads, both in seconds."""
        start_time, next_index = max(now, self._busy_until), self._times.searchsorted(now)
        service_seconds = self._seconds_per_read + self._seconds_per_byte * size_bytes
        self._busy_until = start_time + service_seconds
        delayed_read_times = self._times[next_index : self._times.searchsorted(self._busy_until)]
        background_delay = np.minimum(self._busy_until - delayed_read_times, service_seconds).sum()
        return self._latencies[next_index] + self._busy_until - now, background_delay


def generate_io_trace(io_count: int = 30_000) -> pd.DataFrame:
    """Generate five bursty workloads of `io_count` I/Os, on a FIFO device with random garbage collection pauses."""
    rng, workloads = np.random.default_rng(0), []
    parameters = [(30, 0.05), (60, 0.3), (20, 0.15), (40, 0.1), (80, 0.05)]
    for index, (burst_length, large_io_fraction) in enumerate(parameters):
        interarrival_ms = rng.exponential(0.01, io_count)
        idle_ms = rng.exponential(2 * burst_length, io_count) * (rng.random(io_count) < 1 / burst_length)
        start_ms = (interarrival_ms + idle_ms).cumsum()
        size_bytes = np.where(rng.random(io_count) < large_io_fraction, 65_536, 4_096)
        service_ms = (0.02 + size_bytes / 1.5e6) * rng.lognormal(0, 0.5, io_count)
        service_ms += rng.exponential(4, io_count) * (rng.random(io_count) < 1e-3)  # Garbage collection.
        end_ms = service_ms.cumsum() + np.maximum.accumulate(start_ms - service_ms.cumsum() + service_ms)
        latency_us = (80 + 1e3 * (end_ms - start_ms)) * rng.lognormal(0, 0.25, io_count)
        columns = {
            "trace": f"synthetic-{index}",
            "ts_submit_ms": start_ms,
            "latency_us": latency_us.round(),
            "is_read": (rng.random(io_count) < 0.75) * 1,
            "size_bytes": size_bytes,
        }
        workloads.append(pd.DataFrame(columns))
    return pd.concat(workloads, ignore_index=True)
