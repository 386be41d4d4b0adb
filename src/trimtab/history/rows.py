"""Encode a model's joined history as its monitor encodes live traffic."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from trimtab.broker.block_scan import ProgressCallback
from trimtab.broker.cluster import ClusterClient
from trimtab.broker.joined_history import JoinedHistory, open_joined_history
from trimtab.calibration.context import ModelContext
from trimtab.columnar.column import Column
from trimtab.history.alerts import read_alerts
from trimtab.monitor.default_labels import describe_invalid_default, get_released_labels
from trimtab.monitor.intake import build_rows, encode_labels
from trimtab.monitor.serving import ServingState
from trimtab.monitor.state import MonitorState
from trimtab.protocol.blocks import NO_REASON_CODE
from trimtab.protocol.topics import Topics
from trimtab.report.alert_spans import build_alert_spans
from trimtab.settings import parse_duration
from trimtab.streams.clock import format_timestamp
from trimtab.streams.inference.reencoding import restrict_to_score_classes
from trimtab.streams.join.history_join import JoinedRows
from trimtab.streams.join.outages import LabelOutages
from trimtab.streams.rows import Rows
from trimtab.streams.schema import Vocabulary
from trimtab.streams.time_range import TimeRange


class ModelHistory:
    """`state` is a copy of the monitor's, whose task is known. Encoding adds categories and classes to its schema."""

    def __init__(self, state: MonitorState, joined: JoinedHistory) -> None:
        context = state.get_context()
        assert context
        self.state, self.joined = state, joined
        self.context: ModelContext = context
        self.versions = Vocabulary()  # Its codes are the values of `Rows.version`.

    def encode_rows(self, joined: JoinedRows) -> Rows:
        """Return the rows with their recorded verdicts and their labels. `joined` must not be empty."""
        state, predictions = self.state, joined.predictions
        rows, _ = build_rows(state, state.schema.select_features(predictions))
        rows.key = predictions.key
        versions = predictions.version or Column.create_empty(len(rows))
        version_numbers = versions.map_categories(self.versions.encode_category)
        if (is_unnamed := np.isnan(version_numbers)).any():
            version_numbers[is_unnamed] = self.versions.encode_category("")
        rows.version = version_numbers.astype(np.int32)
        rows.label, rows.labeled_at = encode_labels(state, joined.label), np.fmax(joined.label_time, rows.time)
        restrict_to_score_classes(state.schema, rows)
        if state.settings.default_label is not None:
            expiry_times = rows.time + parse_duration(state.settings.label_window)
            rows.label = np.where(rows.labeled_at > expiry_times, np.nan, rows.label)
            rows.label, rows.labeled_at = get_released_labels(state, state.schema, rows), expiry_times
        rows.reason = np.where(joined.shadow_reason == NO_REASON_CODE, rows.reason, joined.shadow_reason)
        if predictions.served is not None:
            ServingState().apply_served_verdicts(self.context, rows, predictions.served)
        return rows

    def resolve_positive_class(self) -> str | None:
        return self.state.metrics.resolve_positive_class(self.context, self.state.reference)

    def describe_default_label(self) -> str | None:
        """Return a note on the predictions that have no outcome because of `default_label`."""
        settings = self.state.settings
        if problem := describe_invalid_default(self.state):
            return problem
        cutoff = self.state.expired_at - parse_duration(settings.label_window)
        if settings.default_label is None or cutoff >= self.joined.time_range.until:
            return None
        scope = f"Those from {format_timestamp(cutoff)[:19]}Z on have" if self.state.expired_at else "All so far have"
        return (
            f"With default_label, a prediction's outcome counts once its label_window ({settings.label_window}) has "
            f"ended. {scope} none yet."
        )


@contextmanager
def open_model_history(
    cluster: ClusterClient,
    topics: Topics,
    state: MonitorState,
    time_range: TimeRange,
    report_progress: ProgressCallback,
) -> Iterator[ModelHistory]:
    """`state` is from `read_model_state`, and its task is known."""
    if state.settings.default_label is not None:
        _restore_label_outages(cluster, topics, state, time_range.since)
    with open_joined_history(
        cluster, topics, state.model, time_range, report_progress, with_shadow_verdicts=True
    ) as joined:
        yield ModelHistory(state, joined)


def _restore_label_outages(cluster: ClusterClient, topics: Topics, state: MonitorState, since: float) -> None:
    """A monitor forgets an outage once its predictions have expired. They must not get `default_label` here either."""
    alerts = read_alerts(cluster, topics, state.model, TimeRange(since))
    spans = build_alert_spans([alert for alert in alerts if alert.kind == "labels_missing"], [])
    periods = [*state.label_join.outages.periods, *[(span.start_time, span.end_time) for span in spans]]
    state.label_join.outages = LabelOutages()
    for start, end in sorted(periods):
        state.label_join.outages.add_period(start, end)
