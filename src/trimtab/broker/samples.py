"""The filters of `trimtab samples`: a model version, and the rows of a retrain trigger."""

from collections.abc import Callable

import msgspec
import numpy as np

from trimtab.alerts.retrain import RetrainData, RetrainEvent
from trimtab.broker.cluster import ClusterClient
from trimtab.columnar.column import Column
from trimtab.columnar.table import Array
from trimtab.errors import BrokerError
from trimtab.protocol.events import encode_ids
from trimtab.protocol.topics import Topics
from trimtab.streams.clock import format_timestamp, parse_iso_timestamp
from trimtab.streams.join.history_join import JoinedRows
from trimtab.streams.time_range import TimeRange

type RowFilter = Callable[[JoinedRows], Array]  # It returns a boolean mask.

_ROUNDING_MARGIN_SECONDS = 0.001  # A trigger's timestamps are rounded to microseconds.


def compute_version_mask(version: str, rows: JoinedRows) -> Array:
    """A prediction that names no version has the version ""."""
    column = rows.predictions.version or Column.create_empty(len(rows))
    return np.asarray(column.map_categories(version.__eq__, default=version == "") == 1)


def compute_trigger_mask(trigger: RetrainData, rows: JoinedRows) -> Array:
    """An id may recur, so a row's timestamp must match too. A trigger of an earlier release has only its period."""
    predictions = rows.predictions
    mask: Array = np.isin(predictions.ids, encode_ids(trigger.rows))
    mask &= compute_version_mask(trigger.model_version, rows)
    mask &= get_trigger_range(trigger).contains_times(predictions.time)
    if trigger.row_timestamps:
        trigger_keys = set(zip(encode_ids(trigger.rows).tolist(), trigger.row_timestamps, strict=True))
        row_keys = zip(
            predictions.ids[mask].tolist(), map(format_timestamp, predictions.time[mask].tolist()), strict=True
        )
        mask[mask.nonzero()] = [key in trigger_keys for key in row_keys]
    return mask


def get_trigger_range(trigger: RetrainData) -> TimeRange:
    timestamps = trigger.row_timestamps or [trigger.data_from, trigger.data_to]
    times = [parse_iso_timestamp(timestamp) for timestamp in timestamps]
    return TimeRange(min(times) - _ROUNDING_MARGIN_SECONDS, max(times) + _ROUNDING_MARGIN_SECONDS)


def read_latest_trigger(cluster: ClusterClient, topics: Topics, model: str) -> RetrainData | None:
    with cluster.open_reader([topics.retrain]) as reader:
        events = [record.value for record in reader.read_to_end() if record.key == model.encode() and record.value]
    try:
        return msgspec.json.decode(events[-1], type=RetrainEvent).data if events else None
    except msgspec.DecodeError as error:
        raise BrokerError(f"the latest record of {model} on {topics.retrain} is not a trigger: {error}") from error
