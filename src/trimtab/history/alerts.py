"""Read the alerts that a model raised in a time range. Times are epoch seconds."""

from collections.abc import Iterator
from math import inf
from time import time

import msgspec
from kafka.admin import ConfigResource

from trimtab.broker.cluster import ClusterClient
from trimtab.errors import BrokerError
from trimtab.protocol.topics import Topics
from trimtab.status import Alert
from trimtab.streams.clock import parse_iso_timestamp
from trimtab.streams.time_range import TimeRange

_DEFAULT_RETENTION_MS = 7 * 86_400_000  # Kafka's. It is assumed if the login lacks the DescribeConfigs ACL.


def read_alerts(cluster: ClusterClient, topics: Topics, model: str, time_range: TimeRange) -> list[Alert]:
    """Return every distinct state change of the alerts whose condition overlaps `time_range`, in time order.

    If retention has deleted the record with which an alert fired, its resolution stands in for that record.
    """
    changes_by_id: dict[str, list[Alert]] = {}
    for alert in _decode_alerts(cluster, topics.alerts, model):
        if alert.state == "resolved" and parse_iso_timestamp(alert.time) < time_range.since:
            changes_by_id.pop(alert.id, None)
        elif parse_iso_timestamp(alert.since) < time_range.until:
            if alert.id not in changes_by_id:
                changes_by_id[alert.id] = [] if alert.state == "firing" else [_derive_firing_record(alert)]
            if alert not in changes_by_id[alert.id]:  # A worker sends an alert again after a crash.
                changes_by_id[alert.id].append(alert)
    return sorted((alert for changes in changes_by_id.values() for alert in changes), key=lambda alert: alert.time)


def _decode_alerts(cluster: ClusterClient, topic: str, model: str) -> Iterator[Alert]:
    with cluster.open_reader([topic]) as reader:
        for record in reader.read_to_end():
            if record.key == model.encode() and record.value:
                try:
                    yield msgspec.json.decode(record.value, type=Alert)
                except msgspec.DecodeError as error:
                    raise BrokerError(f"offset {record.offset} of {topic} is not an alert: {error}") from error


def _derive_firing_record(resolved: Alert) -> Alert:
    return msgspec.structs.replace(resolved, state="firing", time=resolved.since, resolution=None)


def find_alert_deletion_time(cluster: ClusterClient, topics: Topics) -> float:
    """Return the time before which retention may have deleted alerts, or minus infinity if it has deleted none.

    Alerts are rare, so the first retained one can be much later than the last deleted one.
    """
    with cluster.open_reader([topics.alerts]) as reader:
        if not any(offsets.start for offsets in reader.get_unread_offsets()):
            return -inf
        first_time = next((record.timestamp / 1e3 for record in reader.read_to_end()), inf)
    with cluster.open_admin() as admin:
        configs = admin.describe_configs([ConfigResource("topic", topics.alerts)], config_filter="all")["topic"]
    retention_ms = int(configs[topics.alerts].get("retention.ms", {}).get("value") or _DEFAULT_RETENTION_MS)
    return float(min(first_time, time() - max(retention_ms, 0) / 1e3))
