"""Describe a degradation that the tests have detected: its metric, its causes and what to do."""

import msgspec
import numpy as np

from trimtab.calibration.policy_reason import format_percent
from trimtab.columnar.table import Array
from trimtab.detection.descriptions import describe_causes
from trimtab.detection.findings import Finding, Findings, Resolution
from trimtab.detection.observations import LabelBatch
from trimtab.quality.error_causes import find_causes
from trimtab.quality.expectation.events import Event
from trimtab.quality.expectation.reference_fit import ReferenceFit
from trimtab.quality.metric_changes import MetricChange, measure_change
from trimtab.quality.poisson_cusum import PoissonCusum
from trimtab.status import Cause
from trimtab.streams.clock import parse_iso_timestamp
from trimtab.streams.rows import Rows

_OVERALL_ROW_COUNT = 500  # The latest rows, for figures on all traffic. A class or a slice needs more.
# A data quality fault explains a degradation if their starts are within this many label windows of each other.
_MAX_ONSET_GAP_WINDOWS = 3
_BACKOFF_FACTOR = 2.0
_UNNAMED_MODEL = "model"  # Replay's default name.


class DegradationSummary(msgspec.Struct, frozen=True):
    """The figures for the retrain event."""

    started_at: float
    bad_share: float
    metric_change: MetricChange


def report_degradation(
    batch: LabelBatch,
    fit: ReferenceFit,
    alarms: list[tuple[Event, PoissonCusum]],
    slice_cusums: dict[str, PoissonCusum],
    has_been_normal: bool,
) -> tuple[Findings, DegradationSummary]:
    """`alarms` are the events to describe. The first is in alarm, and leads the summary."""
    started_at = min(cusum.started_at for _, cusum in alarms if cusum.is_sustained)
    rows, weights = _select_rows_since(batch, started_at)
    latest = slice(-_OVERALL_ROW_COUNT, None)
    changes = {}
    for event, _ in alarms:
        index = latest if event.class_name is None else slice(None)
        change = measure_change(
            batch.context, event.metric, event.class_name, rows[index], weights[index], batch.reference_rows
        )
        changes[event.metric, event.class_name] = change
    bad_share = float(np.average(batch.baseline.find_bad_rows(rows[latest]), weights=weights[latest]))
    summary = DegradationSummary(started_at, bad_share, next(iter(changes.values())))
    lead_event, lead_cusum = alarms[0]
    description = (
        f"{_describe_version(batch)} has {'more' if lead_event.alarm_ratio > 1 else 'fewer'} {lead_event.description} "
        "than the reference predicts for these inputs. "
        + " ".join(f"{change.describe_change()}." for change in changes.values())
    )
    is_retrain_open = batch.alerts.get_state("retrain", batch.version)
    if not is_retrain_open and (causes := _find_data_faults(batch, summary, lead_cusum.is_at_threshold)):
        advice = (
            f"The errors started with a data quality problem: {describe_causes(causes, 1)}. Fix that feature "
            "upstream; retraining will not help. If the change is intended, run `trimtab reference accept`, which "
            "allows a retrain trigger."
        )
        return {"performance": Finding("critical", f"{description} {advice}", causes, started_at)}, summary
    causes = find_causes(
        batch, fit, rows[latest], weights[latest], _list_sustained_keys(slice_cusums), searches_ranges=True
    )
    location = (
        f"The errors are concentrated at {describe_causes(causes, 1)}." if causes else "No single feature explains it."
    )
    never_normal = "It has never been as accurate as the reference"
    findings: Findings = {}
    if batch.is_baseline_version or has_been_normal:
        kind, advice = "retrain", "Retrain it on recent data."
    elif is_retrain_open or _is_retrigger_due(batch):
        kind, advice = "retrain", f"{never_normal}. Retrain it again, on the data that has arrived since."
        findings["performance"] = Resolution("A retrain alert has replaced this one.")
    elif failing_alerts := batch.alerts.get_firing_alerts("retrain"):
        other_version = failing_alerts[0].model_version or "(unnamed)"
        kind, advice = "performance", f"{never_normal}, and version {other_version} fails too: retrain again."
    else:
        kind, advice = "performance", f"{never_normal}: roll it back."
    findings[kind] = Finding("critical", f"{description} {location} {advice}", causes, started_at)
    return findings, summary


def report_degraded_slices(batch: LabelBatch, fit: ReferenceFit, cusums: dict[str, PoissonCusum]) -> Finding | None:
    """Return a warning, unless the rest of the traffic is about as degraded as the slices that are in alarm."""
    keys = _list_sustained_keys(cusums)
    started_at = min(cusums[key].started_at for key in keys)
    if not (causes := find_causes(batch, fit, *_select_rows_since(batch, started_at), keys, searches_ranges=False)):
        return None
    summary = (
        f"Errors have increased in a part of the traffic: {describe_causes(causes, 1)}. Check its inputs, then retrain "
        "with more of its rows."
    )
    return Finding("warning", summary, causes, started_at)


def report_harder_inputs(batch: LabelBatch, cusum: PoissonCusum) -> Finding:
    rows, weights = (column[-_OVERALL_ROW_COUNT:] for column in _select_rows_since(batch, cusum.started_at))
    bad_share = float(np.average(batch.baseline.find_bad_rows(rows), weights=weights))
    summary = (
        f"{format_percent(bad_share)} of predictions are bad, compared with {format_percent(batch.baseline.bad_share)} "
        "in the reference, because more requests are of a kind that the model always found difficult. The model has "
        "not degraded, so retraining is not expected to help."
    )
    return Finding("info", summary, started_at=cusum.started_at)


def _is_retrigger_due(batch: LabelBatch) -> bool:
    """Return whether a version that fails during the `retrain` alerts of other versions gets a trigger.

    The labels must extend past the last trigger by a backoff: the detection delay of the first open alert, doubled for
    each open alert. This bounds the number of retrains if no model can reach the reference's accuracy. It does not
    depend on when this version began to fail, so a period of normal errors does not postpone the trigger.
    """
    periods = [
        (parse_iso_timestamp(alert.time), parse_iso_timestamp(alert.since))
        for alert in batch.alerts.get_firing_alerts("retrain")
    ]
    if not periods:
        return False
    (first_trigger_time, first_start_time), (last_trigger_time, _) = min(periods), max(periods)
    backoff_seconds = (first_trigger_time - first_start_time) * _BACKOFF_FACTOR ** len(periods)
    return float(batch.rows.time.max()) >= last_trigger_time + backoff_seconds


def _select_rows_since(batch: LabelBatch, started_at: float) -> tuple[Rows, Array]:
    """Return the recent rows that were served from `started_at` on, or else the current batch, with their weights."""
    is_affected = (batch.recent_rows.time >= started_at) & (batch.recent_rows.sequence_number > 0)
    if not is_affected.any():
        return batch.rows, batch.weights
    return batch.recent_rows[is_affected], batch.recent_weights[is_affected]


def _list_sustained_keys(cusums: dict[str, PoissonCusum]) -> list[str]:
    return [key for key, cusum in cusums.items() if cusum.is_sustained]


def _find_data_faults(batch: LabelBatch, summary: DegradationSummary, is_at_threshold: bool) -> list[Cause]:
    """Return the `data_quality` causes that began with the degradation and affect enough rows to explain it."""
    fault = batch.alerts.get_state("data_quality", None)
    if not (fault and fault.alert and batch.features) or fault.alert.severity == "info":
        return []
    if fault.normal_count and not is_at_threshold:
        return []
    window_seconds = float(np.ptp(np.quantile(batch.rows.time, [0.05, 0.95])))
    if abs(fault.started_at - summary.started_at) > _MAX_ONSET_GAP_WINDOWS * window_seconds:
        return []
    return [
        cause
        for cause in fault.alert.causes
        if cause.effect >= (summary.bad_share - batch.baseline.bad_share) / 2
        and cause.feature not in batch.features.features_with_new_categories  # Retraining does fix those.
    ]


def _describe_version(batch: LabelBatch) -> str:
    model = batch.context.model
    if batch.version:
        return f"Version {batch.version} of {'the model' if model == _UNNAMED_MODEL else model}"
    return "The model" if model == _UNNAMED_MODEL else model
