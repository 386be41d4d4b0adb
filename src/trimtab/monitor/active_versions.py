"""Create and evict a model's versions, and tell which are being served."""

from trimtab.monitor.state import MonitorState
from trimtab.monitor.version import ModelVersion
from trimtab.monitor.version_limit import IDLE_REQUEST_COUNT, MAX_VERSION_COUNT, RETURN_TIMEOUT_SECONDS
from trimtab.protocol.problems import Fault, ProblemCause, Recovery
from trimtab.streams.rows import Rows

_UNMONITORED_VERSION_NUMBER = 0
_MAX_LISTED_VERSION_COUNT = 5


def admit_version(state: MonitorState, name: str) -> ModelVersion:
    """Return the version that has just served some requests.

    If the limit leaves no room for it, the result is not kept. Its requests then count only in the model's totals,
    metrics and drift.
    """
    limit, prediction_count, now = state.version_limit, state.totals.predictions, state.schedule.now
    if name not in state.versions and len(state.versions) >= MAX_VERSION_COUNT:
        if not (replaced := limit.select_replaced_version(name, state.versions.values(), prediction_count, now)):
            limit.record_refusal(name, now)
            return ModelVersion(name, _UNMONITORED_VERSION_NUMBER, is_baseline_version=False)
        _evict_version(state, replaced)
    version = get_or_create_version(state, name)
    version.last_prediction_count, version.last_prediction_time = prediction_count, now
    return version


def report_refused_versions(state: MonitorState) -> None:
    """Keep a `telemetry` problem open while a version is served but not monitored."""
    limit, now = state.version_limit, state.schedule.now
    if not limit.refused_at:
        return
    limit.refused_at = {
        name: time
        for name, time in limit.refused_at.items()
        if name not in state.versions and abs(now - time) < RETURN_TIMEOUT_SECONDS
    }
    if not (names := sorted(limit.refused_at)):
        state.report_problem(Recovery(cause=ProblemCause.VERSION_LIMIT))
        return
    listed_names = ", ".join(map(repr, names[:_MAX_LISTED_VERSION_COUNT]))
    summary = (
        f"More than {MAX_VERSION_COUNT} versions are serving, so these have no policy and their errors are not "
        f"monitored: {listed_names}{' and others' * (len(names) > _MAX_LISTED_VERSION_COUNT)}. Serve fewer versions at "
        "once, or log some under another model name."
    )
    state.report_problem(Fault(cause=ProblemCause.VERSION_LIMIT, summary=summary))


def get_or_create_version(state: MonitorState, name: str) -> ModelVersion:
    """Beyond MAX_VERSION_COUNT, this evicts the least recently used version."""
    if name in state.versions:
        return state.versions[name]
    unnamed = state.versions.get("")
    if unnamed and len(state.versions) == 1 and not unnamed.serving.request_count:
        # The reference named no version, so it describes the first one that serves.
        version, version.name = state.versions.pop(""), name
    else:
        version = _create_version(state, name)
    state.versions[name] = version
    if len(state.versions) > MAX_VERSION_COUNT:
        others = (other for other in state.versions.values() if other is not version)
        _evict_version(state, min(others, key=lambda other: other.last_prediction_count))
    return version


def _evict_version(state: MonitorState, version: ModelVersion) -> None:
    del state.versions[version.name]
    state.version_limit.record_eviction(version.name)
    state.alerts.resolve_version(version.name, state.schedule.now, "This version is no longer served.")


def _create_version(state: MonitorState, name: str) -> ModelVersion:
    """A new version inherits the primary version's covered inputs and drift baselines, but none of its errors."""
    state.created_version_count += 1
    version = ModelVersion(name, state.created_version_count, is_baseline_version=not state.versions)
    version.first_prediction_count = state.totals.predictions
    if primary := get_primary_version(state):
        covered_rows = Rows.concat([primary.calibrator.trusted_rows, primary.calibrator.labeled.rows])
        if len(covered_rows):
            version.calibrator.trust_rows(covered_rows)
        version.detectors = primary.detectors.create_successor(primary.detectors.degradation.is_sustained)
    return version


def get_primary_version(state: MonitorState) -> ModelVersion | None:
    """Return the version with the most requests, among those that are still serving if any is."""
    serving = [version for version in state.versions.values() if is_serving(state, version)]
    return max(serving or state.versions.values(), key=lambda version: version.serving.request_count, default=None)


def is_serving(state: MonitorState, version: ModelVersion) -> bool:
    return state.totals.predictions - version.last_prediction_count < IDLE_REQUEST_COUNT
