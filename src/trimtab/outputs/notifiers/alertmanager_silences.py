"""Mirror trimtab's silences in Alertmanager, for incidents that it has already received.

Alertmanager repeats its notification of such an incident, and would report it as resolved if it were no longer resent.
"""

import logging
from collections.abc import Mapping
from typing import Any

import aiohttp
import msgspec

from trimtab.outputs.notifiers.http_delivery import DeliveryFailure, send_request
from trimtab.status import Incident
from trimtab.streams.clock import format_timestamp

logger = logging.getLogger("trimtab.worker")
_AUTHOR = "trimtab"


class _Matcher(msgspec.Struct, rename="camel"):
    name: str
    value: str
    is_regex: bool = False


class _SilenceStatus(msgspec.Struct):
    state: str


class _AlertmanagerSilence(msgspec.Struct, rename="camel", omit_defaults=True):
    matchers: list[_Matcher]
    starts_at: str
    ends_at: str
    created_by: str
    comment: str
    id: str | None = None
    status: _SilenceStatus | None = None


class _RequestError(Exception):
    """Its message follows the notifier's name in a sentence."""


class AlertmanagerSilences:
    """Each silence matches one incident's id, and is a lease: it expires unless it is renewed."""

    def __init__(self, notifier_name: str, api_url: str) -> None:
        self._notifier_name = notifier_name
        self._api_url = api_url
        self._model_by_incident_id: dict[str, str] = {}  # Of the silences that this process has requested.

    async def update_silences(
        self,
        session: aiohttp.ClientSession,
        incident_by_model: Mapping[str, Incident | None],
        now: float,
        expires_at: float,
    ) -> None:
        """Create or renew a silence for each silenced incident, and delete this process's other silences.

        Those of a model that is not in `incident_by_model` are left to its new owner. A failure is only logged.
        """
        silenced_models = {
            incident.id: model for model, incident in incident_by_model.items() if incident and incident.silenced
        }
        ended_models = {
            incident_id: model
            for incident_id, model in self._model_by_incident_id.items()
            if model in incident_by_model and incident_id not in silenced_models
        }
        self._model_by_incident_id = silenced_models
        if not silenced_models and not ended_models:
            return
        try:
            silences = await self._fetch_silences(session)
            for incident_id in ended_models.keys() & silences.keys():
                await self._send_request(session, "DELETE", f"silence/{silences[incident_id].id}")
            for incident_id, model in silenced_models.items():
                silence = silences.get(incident_id) or _build_silence(incident_id, model, now)
                silence.ends_at, silence.status = format_timestamp(expires_at), None
                await self._send_request(session, "POST", "silences", msgspec.to_builtins(silence))
        except _RequestError as error:
            logger.warning("%s %s, so its silences were not updated.", self._notifier_name, error)

    async def _fetch_silences(self, session: aiohttp.ClientSession) -> dict[str, _AlertmanagerSilence]:
        """Return the unexpired silences that any worker has created, by incident id."""
        body = await self._send_request(session, "GET", "silences")
        try:
            silences = msgspec.json.decode(body, type=list[_AlertmanagerSilence])
        except msgspec.DecodeError as error:
            raise _RequestError(f"answered with an invalid list of silences ({error})") from error
        return {
            matcher.value: silence
            for silence in silences
            if silence.created_by == _AUTHOR and silence.status != _SilenceStatus("expired")
            for matcher in silence.matchers
            if matcher.name == "incident"
        }

    async def _send_request(self, session: aiohttp.ClientSession, method: str, path: str, payload: Any = None) -> bytes:
        result = await send_request(session, method, f"{self._api_url}/{path}", payload)
        if isinstance(result, DeliveryFailure):
            raise _RequestError(result.description)
        return result


def _build_silence(incident_id: str, model: str, now: float) -> _AlertmanagerSilence:
    return _AlertmanagerSilence(
        matchers=[_Matcher("incident", incident_id)],
        starts_at=format_timestamp(now),
        ends_at=format_timestamp(now),
        created_by=_AUTHOR,
        comment=f"Renewed until the silence in `trimtab silence {model} --list` ends.",
    )
