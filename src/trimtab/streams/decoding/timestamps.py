"""Parses event timestamps and time options to seconds since 1970."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from operator import attrgetter
from typing import Any

import numpy as np

from trimtab.columnar.table import Array
from trimtab.settings import parse_duration
from trimtab.streams.clock import MAX_TIMESTAMP, MIN_TIMESTAMP, to_epoch_seconds

_MIN_OPTION_TIMESTAMP_SECONDS = 1e8  # In a time option, a smaller number is a duration without its unit.
_RANGE_ERROR = "it is outside the years 1 to 9999"


def parse_timestamps(values: Sequence[float | str | None]) -> Array:
    """Return seconds since 1970, with NaN for a missing value. Raises ValueError if any value is not a timestamp.

    A value is an ISO 8601 string, or a number of seconds, milliseconds, microseconds or nanoseconds.
    """
    value_types = set(map(type, values))
    if value_types == {str} and (seconds := _parse_zoned_times(values)):
        timestamps = np.array(seconds)
    elif str in value_types:
        is_iso_8601 = np.array([type(value) is str and value[4:5] == "-" for value in values])
        numbers = np.fromiter(map(_parse_number, values), float, len(values))
        timestamps = np.where(is_iso_8601, numbers, to_epoch_seconds(numbers))
    else:
        timestamps = to_epoch_seconds(np.array(values, float))
    if ((timestamps <= MIN_TIMESTAMP) | (timestamps >= MAX_TIMESTAMP)).any():
        raise ValueError(_RANGE_ERROR)
    return timestamps


def parse_timestamp(value: float | str | None) -> float:
    """`parse_timestamps` for one value, without the overhead of arrays."""
    number = _parse_number(value)
    timestamp: float = number if isinstance(value, str) and value[4:5] == "-" else to_epoch_seconds(number)
    if timestamp <= MIN_TIMESTAMP or timestamp >= MAX_TIMESTAMP:
        raise ValueError(_RANGE_ERROR)
    return timestamp


def _parse_zoned_times(texts: Sequence[Any]) -> list[float] | None:
    """The fast path of `_parse_number`. Returns None unless each text is an ISO 8601 time with a zone."""
    with suppress(ValueError):
        if {text[4:5] for text in texts} == {"-"}:
            times = list(map(datetime.fromisoformat, texts))
            if all(map(attrgetter("tzinfo"), times)):
                return list(map(datetime.timestamp, times))
    return None


def _parse_number(value: float | str | None) -> float:
    """Return an ISO 8601 string in seconds since 1970, and a number in its original unit."""
    try:
        if isinstance(value, str) and value[4:5] == "-":
            parsed = datetime.fromisoformat(value.removesuffix(" UTC"))
            return (parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp()
        return np.nan if value is None or value == "" else float(value)
    except ValueError:
        raise ValueError("it is neither a number nor an ISO 8601 time") from None


def parse_time_option(option: object, now: float) -> float:
    """Return seconds since 1970 for "earliest", "latest", a timestamp, or a duration before `now`."""
    text = option.isoformat() if isinstance(option, date) else str(option).strip()
    if text.lower() in ("earliest", "latest"):
        return 0.0 if text.lower() == "earliest" else now
    with suppress(ValueError):
        if (timestamp := float(parse_timestamps([text])[0])) > _MIN_OPTION_TIMESTAMP_SECONDS:
            return timestamp
    try:
        return now - parse_duration(text)
    except ValueError:
        raise ValueError(
            f'{text!r} is not a time. Use "earliest", "latest", a timestamp such as "2026-03-02T09:30:00Z", '
            'or a duration before now such as "12h"'
        ) from None
