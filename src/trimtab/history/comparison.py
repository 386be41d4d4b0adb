"""Compare two versions of a model on the requests that trimtab's topics hold."""

from math import inf, log

from msgspec.structs import replace

from trimtab.broker.block_scan import ProgressCallback
from trimtab.broker.cluster import ClusterClient
from trimtab.errors import InputError
from trimtab.history.model_state import read_model_state
from trimtab.history.rows import open_model_history
from trimtab.history.sampling import VersionSample, sample_versions
from trimtab.monitor.state import MonitorState
from trimtab.protocol.topics import Topics
from trimtab.quality.comparison.verdict import Comparison, Criterion, compare_versions
from trimtab.status import ModelStatus
from trimtab.streams.time_range import TimeRange

_ROLLOUT_MARGIN_SECONDS = 3_600.0  # It includes requests that a shadow answered late, or before the task was known.


def compare_recorded_versions(
    cluster: ClusterClient,
    topics: Topics,
    status: ModelStatus,
    names: tuple[str, str],
    *,
    criterion: Criterion,
    time_range: TimeRange,
    starts_at_rollout: bool,
    report_progress: ProgressCallback,
) -> Comparison:
    """With `starts_at_rollout`, the range begins shortly before the first prediction of the newer version.

    Raises InputError if a version is neither in `status` nor in the range, unless the model's task is unknown.
    """
    state = read_model_state(cluster, topics, status.model)
    if not state or not (context := state.get_context()) or state.task_inference.awaits_labels:
        return Comparison(
            verdict="unknown",
            reason="No checkpoint of the model has its task yet. `trimtab status` shows what the workers wait for.",
            metric=criterion.metric,
            margin=None,
            confidence=criterion.confidence,
            prediction_counts=[0, 0],
            label_counts=[0, 0],
            paired_count=0,
            metrics={},
        )
    criterion.resolve_metric(context)  # An invalid metric is reported before the long read.
    if starts_at_rollout:
        time_range = replace(time_range, since=_find_rollout_time(state, names) - _ROLLOUT_MARGIN_SECONDS)
    with open_model_history(cluster, topics, state, time_range, report_progress) as history:
        samples = sample_versions(history, names)
    for name, sample in zip(names, samples, strict=True):
        if not sample.row_count and name not in status.versions:
            raise InputError(
                f"{status.model} has no version {name!r}, and no prediction in the range has it. "
                f"Known versions: {', '.join(map(repr, status.versions)) or 'none'}."
            )
    comparison = compare_versions(
        context,
        samples[0].rows,
        samples[1].rows,
        criterion,
        positive_class=history.resolve_positive_class(),
        window_count=_estimate_window_count(status, names, samples),
    )
    notes = [history.joined.describe_deletion(), history.describe_default_label(), _describe_sampling(samples)]
    return replace(
        comparison,
        prediction_counts=[sample.row_count for sample in samples],
        notes=[*filter(None, notes), *comparison.notes],
    )


def _find_rollout_time(state: MonitorState, names: tuple[str, str]) -> float:
    """Return minus infinity unless `state` has both versions, since a forgotten one may have served at any time."""
    if not all(name in state.versions for name in names):
        return -inf
    return max(state.versions[name].first_prediction_time or -inf for name in names)


def _estimate_window_count(status: ModelStatus, names: tuple[str, str], samples: list[VersionSample]) -> float:
    """Return the number of disjoint sets of rows that earlier calls may have seen since both versions began.

    `--since` and retention drop old rows. A sample of a fixed size is replaced once for each factor of e in the rows.
    """
    turnovers = [
        status.versions[name].predictions / sample.row_count
        for name, sample in zip(names, samples, strict=True)
        if name in status.versions and sample.row_count
    ]
    sampling_ratio = max(sample.row_count / max(len(sample.rows), 1) for sample in samples)
    return max(min(turnovers, default=1), 1) * (1 + log(max(sampling_ratio, 1)))


def _describe_sampling(samples: list[VersionSample]) -> str | None:
    if all(len(sample.rows) == sample.row_count for sample in samples):
        return None
    counts = " and ".join(f"{len(sample.rows):,}" for sample in samples)
    return f"The metrics come from a sample of {counts} predictions. A later --since needs less sampling."
