"""The causes of the `telemetry` alert that a monitor finds in its own blocks."""

from collections.abc import Iterator, Mapping

import msgspec
import numpy as np

from trimtab.detection.sustained_share import SustainedShare
from trimtab.monitor.version import ModelVersion
from trimtab.protocol.blocks import Labels, Predictions
from trimtab.protocol.problems import Fault, ProblemCause, Recovery

_POLICY_DELIVERY_SECONDS = 60.0  # Twice the longest time for which a block waits for its batch.
_SUMMARY_TEMPLATES: Mapping[str, str] = frozendict(
    {
        ProblemCause.DEAD_LETTERS: "{share} of recent events could not be decoded. The dead-letter topic says why.",
        ProblemCause.GUARD_DROPS: "Guards dropped {share} of recent events. Their services' logs have the cause.",
        ProblemCause.STALE_POLICY: (
            "Guards served {share} of recent requests with no policy, or with one that was replaced over a minute "
            "earlier. They refuse the current policy, or cannot read the policy topic."
        ),
    }
)


class TelemetryChecks(msgspec.Struct):
    """Durations advance with event time or with elapsed time, whichever is faster.

    A policy's age is only ever elapsed time. A backlog's requests were served before the worker could publish.
    """

    shares: dict[str, SustainedShare] = {}  # By cause.
    event_time: float | None = None  # Of the last block's last event.
    elapsed_seconds: float = 0.0  # Since that block.
    # Policy versions by model version. Each _POLICY_DELIVERY_SECONDS, the published ones become the expected ones.
    published_versions: dict[str, int] = {}
    expected_versions: dict[str, int] = {}
    published_seconds_ago: float = 0.0

    def check_events(
        self, predictions: Predictions | None, labels: Labels | None, dead_letter_count: int, drop_count: int
    ) -> list[Fault | Recovery]:
        """Add one block's events. Its tables are in time order."""
        tables = [table for table in (predictions, labels) if table]
        seconds = span_seconds = 0.0
        if tables:
            end_time = max(float(table.time[-1]) for table in tables)
            span_seconds = max(float(table.time[-1] - table.time[0]) for table in tables)
            seconds = span_seconds if self.event_time is None else end_time - self.event_time - self.elapsed_seconds
            self.event_time, self.elapsed_seconds = end_time, 0.0
        event_count = sum(map(len, tables))
        counts: dict[str, tuple[int, int]] = {
            ProblemCause.DEAD_LETTERS: (dead_letter_count, event_count + dead_letter_count),
            ProblemCause.GUARD_DROPS: (drop_count, event_count + drop_count),
            ProblemCause.STALE_POLICY: self._count_stale_verdicts(predictions),
        }
        return list(self._update_shares(counts, max(seconds, 0.0), span_seconds))

    def advance_time(self, elapsed_seconds: float, versions: Mapping[str, ModelVersion]) -> list[Fault | Recovery]:
        self.elapsed_seconds += elapsed_seconds
        self.published_seconds_ago += elapsed_seconds
        if self.published_seconds_ago >= _POLICY_DELIVERY_SECONDS:
            self.expected_versions, self.published_seconds_ago = self.published_versions, 0.0
            self.published_versions = {
                name: bundle.policy.version
                for name, version in versions.items()
                if (bundle := version.serving.published)
            }
        return list(self._update_shares(dict.fromkeys(self.shares, (0, 0)), elapsed_seconds, 0.0))

    def _count_stale_verdicts(self, predictions: Predictions | None) -> tuple[int, int]:
        """Return the number of guards' verdicts that used an outdated policy, and the number of all predictions."""
        if not predictions or predictions.served is None or not self.expected_versions:
            return 0, len(predictions or ())
        names = predictions.version
        categories, codes = ((), -1) if names is None or names.codes is None else (names.categories, names.codes)
        expected_versions = np.array([self.expected_versions.get(name, 0) for name in (*categories, "")])[codes]
        is_stale = predictions.served.get_guard_mask() & (predictions.served.policy_version < expected_versions)
        return int(is_stale.sum()), len(predictions)

    def _update_shares(
        self, counts: Mapping[str, tuple[int, int]], seconds: float, span_seconds: float
    ) -> Iterator[Fault | Recovery]:
        for cause, (affected_count, event_count) in counts.items():
            if cause not in _SUMMARY_TEMPLATES or not (affected_count or cause in self.shares):
                continue
            share = self.shares.setdefault(str(cause), SustainedShare())
            was_sustained = share.sustained is not None
            share.add_events(affected_count, event_count, seconds, span_seconds)
            if sustained := share.sustained:
                percent = f"{sustained.affected_count / sustained.event_count:.1%}"
                yield Fault(cause=cause, summary=_SUMMARY_TEMPLATES[cause].format(share=percent))
            elif was_sustained:
                yield Recovery(cause=cause)
