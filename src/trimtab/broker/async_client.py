"""The options that every aiokafka client shares, and a fix for its consumer."""

import asyncio
from typing import Any, override

from aiokafka.abc import AbstractTokenProvider
from aiokafka.consumer import fetcher
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord

from trimtab.connection.security import Security
from trimtab.connection.tokens import TokenProvider

_TOKEN_PROVIDER_OPTION = "sasl_oauth_token_provider"
# aiokafka does not retry a failed metadata refresh. A group leader that missed one assigns nothing until the next.
_METADATA_MAX_AGE_MS = 5_000


class _PartitionRecords(fetcher.PartitionRecords):  # type: ignore[misc]
    @override
    def _contains_abort_marker(self, next_batch: Any) -> bool:
        """Accept an empty control batch, for which aiokafka raises an error.

        Compaction removes an old transaction marker, but keeps its batch if that is the producer's last.
        """
        control_record = next(next_batch, None)
        return control_record is not None and bool(ControlRecord.parse(control_record.key) == ABORT_MARKER)


fetcher.PartitionRecords = _PartitionRecords  # aiokafka has no option for this class.


class _AsyncTokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    """Calls a blocking token provider in a thread, so that it does not block the event loop."""

    def __init__(self, provider: TokenProvider) -> None:
        self._provider = provider

    async def token(self) -> str:
        return await asyncio.to_thread(self._provider.token)

    def extensions(self) -> dict[str, str]:
        return self._provider.extensions()


def build_aiokafka_options(servers: list[str], security: Security | None) -> dict[str, Any]:
    options = security.build_client_options() if security else {}
    if _TOKEN_PROVIDER_OPTION in options:
        options[_TOKEN_PROVIDER_OPTION] = _AsyncTokenProvider(options[_TOKEN_PROVIDER_OPTION])
    return options | {"bootstrap_servers": servers, "client_id": "trimtab", "metadata_max_age_ms": _METADATA_MAX_AGE_MS}
