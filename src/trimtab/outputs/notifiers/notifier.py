"""The interface between a worker and a destination."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol, Self, override

import aiohttp

from trimtab.config import NotifyConfig
from trimtab.outputs.notifiers.http_delivery import PERMANENT_STATUSES, DeliveryFailure, create_session, send_request
from trimtab.status import Incident

logger = logging.getLogger("trimtab.worker")
INITIAL_BACKOFF_SECONDS = 1.0
_MAX_BACKOFF_SECONDS = 60.0


class IncidentSource(Protocol):
    """Where a notifier gets incidents: as the current state, or as a queue of changes. It also takes the results."""

    def get_open_incidents(self) -> Mapping[str, Incident | None]:
        """Return the open, notified incident, or None, for each model that this worker owns."""

    async def consume_incidents(
        self, destination: str, deliver_incident: Callable[[Incident], Awaitable[None]]
    ) -> None:
        """Await `deliver_incident` at least once for each change of an incident, in order, until canceled.

        Each `destination` has its own position in the queue, which survives a restart.
        """

    def record_delivery(self, name: str, incidents: Sequence[Incident], failure: DeliveryFailure | None) -> None:
        """Record the result of one request of the notifier `name`. `failure` is None if nothing remains to be sent."""


class Notifier(ABC):
    """Sends incidents to one URL. The URL may be a secret, so log messages use `name`."""

    destination: ClassVar[str]
    permanent_statuses: ClassVar[frozenset[int]] = PERMANENT_STATUSES

    def __init__(self, name: str, url: str) -> None:
        self.name = name
        self._url = url

    @classmethod
    @abstractmethod
    def from_config(cls, config: NotifyConfig) -> list[Self]:
        """Return one notifier for each URL that `config` has for this destination."""

    @abstractmethod
    async def send_notifications(self, source: IncidentSource) -> None:
        """Run until canceled. A failed request is logged and retried, never raised."""

    async def _post_payload(
        self, session: aiohttp.ClientSession, source: IncidentSource, incidents: Sequence[Incident], payload: Any
    ) -> DeliveryFailure | None:
        """Send one request that describes `incidents`. Returns its failure if it must be retried."""
        result = await send_request(session, "POST", self._url, payload, self.permanent_statuses)
        failure = result if isinstance(result, DeliveryFailure) else None
        source.record_delivery(self.name, incidents, failure)
        if failure is None:
            return None
        if failure.is_permanent:
            logger.error("%s %s. The notification will not be retried.", self.name, failure.description)
            return None
        logger.warning("%s %s. The notification will be retried.", self.name, failure.description)
        return failure


class QueuedNotifier(Notifier):
    """Posts one message for each change of an incident, in order."""

    @abstractmethod
    def build_payload(self, incident: Incident) -> Any:
        """Return the request's body, as JSON-compatible values."""

    @classmethod
    @override
    def from_config(cls, config: NotifyConfig) -> list[Self]:
        url = config.resolve_webhook_urls().get(cls.destination)
        return [cls(cls.destination, url)] if url else []

    @override
    async def send_notifications(self, source: IncidentSource) -> None:
        async with create_session() as session:

            async def deliver_incident(incident: Incident) -> None:
                payload, backoff_seconds = self.build_payload(incident), INITIAL_BACKOFF_SECONDS
                while failure := await self._post_payload(session, source, [incident], payload):
                    await asyncio.sleep(max(failure.retry_after_seconds, backoff_seconds))
                    backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)

            await source.consume_incidents(self.destination, deliver_incident)
