"""Supply a worker's notifiers with incidents."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from time import monotonic

import msgspec
from aiokafka import AIOKafkaConsumer
from aiokafka.errors import KafkaError

from trimtab.agents.destination_health import DestinationHealth
from trimtab.broker.async_client import build_aiokafka_options
from trimtab.config import KafkaConfig
from trimtab.outputs.notifiers.http_delivery import DeliveryFailure
from trimtab.outputs.snapshots import WorkerSnapshot
from trimtab.status import Incident

logger = logging.getLogger("trimtab.worker")


def get_notifier_group(kafka: KafkaConfig, destination: str) -> str:
    return f"{kafka.prefix}.notify.{destination}"


class WorkerIncidentSource:
    """Implements `IncidentSource` with the incident topic and the worker's latest snapshot."""

    def __init__(
        self, kafka: KafkaConfig, get_snapshot: Callable[[], WorkerSnapshot], health: DestinationHealth
    ) -> None:
        self._health = health
        self._kafka = kafka
        self._get_snapshot = get_snapshot

    def get_open_incidents(self) -> dict[str, Incident | None]:
        worker = self._get_snapshot()
        removed_models = (model for partition in worker.partitions.values() for model in partition.removed_models)
        incidents = {snapshot.status.model: snapshot.status.incident for snapshot in worker.models}
        return dict.fromkeys(removed_models) | {
            model: incident if incident and incident.notified else None for model, incident in incidents.items()
        }

    def record_delivery(self, name: str, incidents: Sequence[Incident], failure: DeliveryFailure | None) -> None:
        self._health.record_delivery(name, incidents, failure, monotonic())

    async def consume_incidents(
        self, destination: str, deliver_incident: Callable[[Incident], Awaitable[None]]
    ) -> None:
        """Commit each offset only after delivery. The destination's consumer group lets only one worker deliver."""
        kafka = self._kafka
        consumer = AIOKafkaConsumer(
            kafka.topics.incidents,
            **build_aiokafka_options(kafka.servers, kafka.security),
            group_id=get_notifier_group(kafka, destination),
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            max_poll_interval_ms=2**31 - 1,  # A delivery is retried for as long as the destination is down.
            session_timeout_ms=int(kafka.session_timeout * 1e3),
            heartbeat_interval_ms=int(kafka.session_timeout * 100),
            rebalance_timeout_ms=30_000,
        )
        async with consumer:
            async for record in consumer:
                try:
                    incident = msgspec.json.decode(record.value or b"", type=Incident)
                except msgspec.DecodeError as error:
                    logger.error("Skipping offset %d of topic %s: %s", record.offset, record.topic, error)
                    continue
                await deliver_incident(incident)
                with suppress(KafkaError):  # After a rebalance it may be delivered twice, but it is never lost.
                    await consumer.commit()
