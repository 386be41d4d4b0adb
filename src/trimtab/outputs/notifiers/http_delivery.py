"""HTTP delivery for all destinations. A URL may be a secret, so no failure's description contains it."""

from collections.abc import Container
from http import HTTPStatus
from typing import Any, NamedTuple

import aiohttp

PERMANENT_STATUSES = frozenset(
    {HTTPStatus.BAD_REQUEST, HTTPStatus.GONE, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY}
)
_MAX_RETRY_AFTER_SECONDS = 3_600
_REQUEST_TIMEOUT = aiohttp.ClientTimeout(total=10)


class DeliveryFailure(NamedTuple):
    description: str  # It follows the notifier's name in a sentence.
    is_permanent: bool = False  # If so, the request must not be retried.
    retry_after_seconds: float = 0.0  # The minimum delay that the server has asked for.


def create_session() -> aiohttp.ClientSession:
    """Return a session that uses the proxy settings of the environment."""
    return aiohttp.ClientSession(trust_env=True)


async def send_request(
    session: aiohttp.ClientSession,
    method: str,
    url: str,
    payload: Any,
    permanent_statuses: Container[int] = PERMANENT_STATUSES,
) -> DeliveryFailure | bytes:
    """Send `payload` as JSON, unless it is None. On success, returns the body of a GET, and otherwise no bytes."""
    try:
        async with session.request(
            method, url, json=payload, allow_redirects=False, timeout=_REQUEST_TIMEOUT
        ) as response:
            body = await response.read() if method == "GET" else b""
            status, retry_after = response.status, response.headers.get("Retry-After", "")
    except (aiohttp.ClientError, TimeoutError) as error:
        return DeliveryFailure(f"cannot be reached ({type(error).__name__})")
    if status < HTTPStatus.MULTIPLE_CHOICES:
        return body
    return DeliveryFailure(
        description=f"answered with status {status}",
        is_permanent=status in permanent_statuses,
        retry_after_seconds=min(float(retry_after), _MAX_RETRY_AFTER_SECONDS) if retry_after.isdecimal() else 0,
    )
