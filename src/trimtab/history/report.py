"""Write the report of a time range from what trimtab's own topics recorded."""

from collections.abc import Callable, Iterator
from math import inf, isnan
from pathlib import Path
from typing import TextIO

import msgspec
import numpy as np
from msgspec.structs import replace

from trimtab.broker.block_scan import ProgressCallback
from trimtab.broker.cluster import ClusterClient
from trimtab.broker.history import read_policies_from
from trimtab.columnar.hashing import mix_bits
from trimtab.errors import InputError
from trimtab.history.alerts import find_alert_deletion_time, read_alerts
from trimtab.history.metric_windows import WindowBuilder
from trimtab.history.policies import write_policies
from trimtab.history.range_status import add_open_alerts, describe_worker_delay, restrict_status
from trimtab.history.redaction import redact_past_alert
from trimtab.history.rows import ModelHistory
from trimtab.history.sampling import compute_sample_mask
from trimtab.history.verdict_counts import VerdictCounts
from trimtab.protocol.topics import Topics
from trimtab.quality.metrics.registry import METRICS_BY_TASK
from trimtab.quality.metrics.window import MetricWindow
from trimtab.replay.metrics_file import MetricsWriter
from trimtab.report.history_details import HistoryDetails, PolicyPeriod
from trimtab.report.metric_history import MetricHistory
from trimtab.report.page import write_report
from trimtab.report.recorder import ReportData, compute_sample_row_limit
from trimtab.status import Alert, ModelStatus
from trimtab.streams.clock import format_timestamp
from trimtab.streams.rows import Rows

FILE_NAMES = ("report.html", "metrics.csv", "alerts.jsonl", "policies.csv")


class ReportSummary(msgspec.Struct, frozen=True, kw_only=True):
    """`start` and `end` are the times of the first and the last prediction, as ISO 8601."""

    model: str
    start: str
    end: str
    prediction_count: int
    label_count: int
    alert_count: int
    metrics: dict[str, float]  # Of all traffic. An undefined value is absent.
    gaps: list[str]  # See `HistoryDetails`.
    notes: list[str]


class _RangeRecorder:
    """Counts and metrics include every row. The rows themselves are sampled."""

    def __init__(self, history: ModelHistory) -> None:
        self._history = history
        self.verdicts, self.metric_history = VerdictCounts(), MetricHistory()
        self.sampled_rows: list[Rows] = []
        self.release_times: dict[str, float] = {}
        self.label_count = 0
        self.start, self.end = inf, -inf

    def write_metrics(self, file: TextIO, report_progress: ProgressCallback) -> None:
        """Read all rows, and write each window as soon as it is complete."""
        writer, context = MetricsWriter(file), self._history.context
        for window in self._build_windows(report_progress):
            writer.write_windows(context, [window])
            self.metric_history.add_windows(context, [window])

    def _build_windows(self, report_progress: ProgressCallback) -> Iterator[MetricWindow]:
        history, builder, row_count = self._history, WindowBuilder(self._history), 0
        sample_rate = compute_sample_row_limit(history.context.schema) / history.joined.row_count
        for chunk in history.joined.read_chunks():
            rows = history.encode_rows(chunk)
            self.verdicts.add_rows(chunk)
            self._count_rows(rows)
            row_hashes = mix_bits(chunk.sequence_number.astype(np.uint64))
            self.sampled_rows.append(rows[compute_sample_mask(row_hashes, sample_rate)])
            yield from builder.add_rows(rows)
            report_progress(row_count := row_count + len(rows), history.joined.row_count)
        yield from builder.close_window()

    def _count_rows(self, rows: Rows) -> None:
        self.start, self.end = min(self.start, float(rows.time[0])), float(rows.time[-1])
        self.label_count += int(np.count_nonzero(~np.isnan(self._history.context.compute_residuals(rows))))
        version_names = list(self._history.versions.codes)
        for first_index in np.sort(np.unique(rows.version, return_index=True)[1]).tolist():
            self.release_times.setdefault(version_names[rows.version[first_index]], float(rows.time[first_index]))

    def compute_total_metrics(self) -> dict[str, float]:
        table, names = self.metric_history.compute_total_table(), METRICS_BY_TASK[self._history.context.task_name]
        values = zip(names.metrics, table.values[0].tolist(), strict=True) if table else ()
        return {name: value for name, value in values if not isnan(value)}


def write_history_report(
    cluster: ClusterClient,
    topics: Topics,
    history: ModelHistory,
    read_status: Callable[[], ModelStatus],
    output_directory: Path,
    report_progress: ProgressCallback,
) -> ReportSummary:
    """Write FILE_NAMES. Raises InputError, and writes nothing, if the range has no prediction."""
    state, joined, time_range = history.state, history.joined, history.joined.time_range
    if not joined.row_count:
        cause = joined.describe_deletion() or "Check --since and --until, which apply to the predictions' timestamps."
        raise InputError(f"{topics.blocks} holds no prediction of {state.model} in the range. {cause}")
    alerts = [redact_past_alert(state, alert) for alert in read_alerts(cluster, topics, state.model, time_range)]
    status = read_status()  # After the blocks and the alerts, so that it is at least as recent.
    alerts = add_open_alerts(alerts, status, time_range)
    output_directory.mkdir(parents=True, exist_ok=True)
    report_path, metrics_path, alerts_path, policies_path = (output_directory / name for name in FILE_NAMES)
    alerts_path.write_bytes(msgspec.json.Encoder().encode_lines(alerts))
    recorder = _RangeRecorder(history)
    with metrics_path.open("w", encoding="utf-8", newline="") as file:
        recorder.write_metrics(file, report_progress)
    policy_versions, request_counts = recorder.verdicts.count_by_policy()
    policies = read_policies_from(cluster, topics, state.model, policy_versions, joined.seek_time)
    with policies_path.open("w", encoding="utf-8", newline="") as file:
        policy_periods, unlisted_count = write_policies(file, state, policies, policy_versions, request_counts)
    gaps = [
        joined.describe_deletion(),
        _describe_deleted_alerts(find_alert_deletion_time(cluster, topics), recorder.start),
        describe_worker_delay(status, time_range, recorder.end),
    ]
    notes = [
        *recorder.verdicts.list_notes(),
        history.describe_default_label(),
        f"{topics.history} no longer holds the policies of {unlisted_count:,} requests." if unlisted_count else None,
    ]
    summary = ReportSummary(
        model=state.model,
        start=format_timestamp(recorder.start),
        end=format_timestamp(recorder.end),
        prediction_count=joined.row_count,
        label_count=recorder.label_count,
        alert_count=len({alert.id for alert in alerts}),
        metrics=recorder.compute_total_metrics(),
        gaps=[*filter(None, gaps)],
        notes=[*filter(None, notes)],
    )
    data = _build_report_data(history, recorder, alerts, policy_periods, summary)
    write_report(report_path, data, _build_page_status(history, status, alerts, summary), "recorded history")
    return summary


def _describe_deleted_alerts(deletion_time: float, first_prediction_time: float) -> str | None:
    if deletion_time <= first_prediction_time:
        return None
    return f"Kafka's retention may have deleted alerts from before {format_timestamp(deletion_time)[:19]}Z."


def _build_report_data(
    history: ModelHistory,
    recorder: _RangeRecorder,
    alerts: list[Alert],
    policy_periods: list[PolicyPeriod],
    summary: ReportSummary,
) -> ReportData:
    reference, rows = history.state.reference, Rows.concat(recorder.sampled_rows)
    recorder.sampled_rows.clear()
    return ReportData(
        schema=history.context.schema,
        reference_rows=reference.labeled.rows or reference.inputs.rows,
        served_rows=rows,
        frozen_rows=None,
        is_frozen_from_start=False,
        is_sampled=len(rows) < summary.prediction_count,
        alerts=alerts,
        release_times=recorder.release_times,
        metric_history=recorder.metric_history,
        history=HistoryDetails(gaps=summary.gaps, is_shadow=recorder.verdicts.is_shadow, policy_periods=policy_periods),
    )


def _build_page_status(
    history: ModelHistory, status: ModelStatus, alerts: list[Alert], summary: ReportSummary
) -> ModelStatus:
    """The risk curves and the notes of `status` describe the present, so a range with an end has none."""
    is_current = history.joined.time_range.until == inf
    return replace(
        restrict_status(status, alerts),
        task=history.context.task_name,
        positive_class=history.resolve_positive_class(),
        predictions=summary.prediction_count,
        labels_joined=summary.label_count,
        labels_unusable=0,
        versions=status.versions if is_current else {},
        notes=list(dict.fromkeys([*summary.notes, *(status.notes if is_current else [])])),
    )
