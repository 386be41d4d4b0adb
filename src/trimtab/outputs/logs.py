"""A worker's logging: all of its own messages, and its libraries' errors at a limited rate."""

import logging
from typing import override

_WORKER_LOGGER_NAME = "trimtab.worker"
_MIN_REPEAT_INTERVAL_SECONDS = 30.0
# A broker returns this error while it creates its offsets topic for the first consumer group.
_EXPECTED_KAFKA_ERROR = "GroupCoordinatorNotAvailable"


class _RateLimitFilter(logging.Filter):
    """Passes one record per interval from each call site in a library.

    While the broker is down, the Kafka client logs ten connection attempts per second.
    """

    def __init__(self) -> None:
        super().__init__()
        self._logged_at_by_call_site: dict[tuple[str, int], float] = {}

    @override
    def filter(self, record: logging.LogRecord) -> bool:
        if record.name == _WORKER_LOGGER_NAME:
            return True
        call_site = record.pathname, record.lineno
        elapsed_seconds = record.created - self._logged_at_by_call_site.get(call_site, 0)
        if _EXPECTED_KAFKA_ERROR in record.getMessage() or elapsed_seconds < _MIN_REPEAT_INTERVAL_SECONDS:
            return False
        self._logged_at_by_call_site[call_site] = record.created
        return True


def configure_logging(verbose: bool) -> None:
    """Log to stderr. With `verbose`, libraries log from INFO upward, with no rate limit."""
    handler = logging.StreamHandler()
    if not verbose:
        handler.addFilter(_RateLimitFilter())
    logging.basicConfig(
        level=logging.INFO if verbose else logging.ERROR,
        format="%(asctime)s %(levelname)s %(message)s",
        handlers=[handler],
    )
    logging.getLogger(_WORKER_LOGGER_NAME).setLevel(logging.INFO)
