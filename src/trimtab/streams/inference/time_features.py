"""Recognize features that advance with time. They always leave the reference's range, which is not drift."""

import re
from collections.abc import Collection

import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.table import Array
from trimtab.streams.schema import OVERFLOW_CATEGORY

DATE, EPOCH_TIME, COUNTER = "a date", "an epoch time", "a counter"

_MONTH_NAME = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR, _MONTH, _DAY = r"(19|20)\d\d", r"(0?[1-9]|1[0-2])", r"(0?[1-9]|[12]\d|3[01])"
_DATE_PATTERN = re.compile(
    rf"({_YEAR}[-/.]{_MONTH}[-/.]{_DAY}|{_YEAR}[-/](0[1-9]|1[0-2]|w\d\d|q[1-4])|{_DAY}[-/.]{_DAY}[-/.]{_YEAR}"
    rf"|{_DAY}/{_DAY}/\d\d|([a-z]{{3}},? )?({_DAY}[- ]{_MONTH_NAME}[- ]|{_MONTH_NAME} {_DAY},? )(\d\d){{1,2}})"
    r"([t ,]+\d\d?:\d\d.*)?",
    re.IGNORECASE,
)
_MIN_MATCHING_SHARE = 0.95  # Of a feature's values. The others may be stray values.
_MIN_VALUE_COUNT = 20
_MIN_EPOCH_SECONDS, _MAX_EPOCH_SECONDS = 9.4e8, 4.2e9  # The years 2000 to 2100.
_MIN_COMPACT_DATE = 19_000_000  # As YYYYMMDD. Every epoch time is larger.
_UNITS_PER_SECOND = (1, 1e3, 1e6, 1e9)
_MAX_EPOCH_DISTANCE_SECONDS = 366 * 86_400.0  # From the time of the prediction.
_TIME_NAME_TOKENS = frozenset({"at", "ts", "dt", "time", "timestamp", "date", "datetime", "day", "epoch", "unix"})
_MIN_COUNTER_ROW_COUNT = 200  # Any feature may rise for a shorter time.
_MIN_COUNTER_VALUE_COUNT = 30  # Distinct values. An hour of the day also rises, but has fewer.
_MIN_COUNTER_CORRELATION = 0.99  # With the row index.
_MIN_TREND_CORRELATION = 0.9


def tokenize_name(name: str) -> list[str]:
    """Split a name in camelCase, snake_case or dotted form into lowercase tokens."""
    return [token.lower() for token in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]


def classify_time_feature(name: str, column: Column, times: Array) -> str | None:
    """Return DATE, EPOCH_TIME, COUNTER or None. The rows are in the order of `times`, which are epoch seconds."""
    if (value_count := int(column.get_present_mask().sum())) < _MIN_VALUE_COUNT:
        return None
    min_count = _MIN_MATCHING_SHARE * value_count
    if column.codes is not None and _count_dates(column) >= min_count:
        return DATE
    row_indices = np.flatnonzero(~np.isnan(column.numbers))
    if len(row_indices) < min_count:
        return None
    numbers = column.numbers[row_indices]
    correlation = _compute_correlation(numbers, row_indices)
    if numbers.max() > _MIN_COMPACT_DATE:
        is_timelike = correlation > _MIN_TREND_CORRELATION or _has_token(name, _TIME_NAME_TOKENS)
        if is_timelike and _find_compact_dates(numbers).sum() >= min_count:
            return DATE
        for units_per_second in _UNITS_PER_SECOND:
            seconds = numbers / units_per_second
            is_epoch = (seconds > _MIN_EPOCH_SECONDS) & (seconds < _MAX_EPOCH_SECONDS)
            if not is_timelike:
                is_epoch &= np.abs(seconds - times[row_indices]) < _MAX_EPOCH_DISTANCE_SECONDS
            if is_epoch.sum() >= min_count:
                return EPOCH_TIME
    is_rising = len(numbers) >= _MIN_COUNTER_ROW_COUNT and correlation > _MIN_COUNTER_CORRELATION
    return COUNTER if is_rising and _is_counter(numbers, has_times=times[-1] > times[0]) else None


def _is_counter(numbers: Array, has_times: bool) -> bool:
    """`numbers` rise with the row index. A table without times may just be sorted by them."""
    are_whole, distinct_count = not (numbers % 1).any(), len(np.unique(numbers))
    if not has_times:
        return are_whole and distinct_count >= _MIN_MATCHING_SHARE * len(numbers)
    # Requests from several hosts arrive slightly out of order, so whole numbers need not be monotonic.
    return distinct_count >= _MIN_COUNTER_VALUE_COUNT and (are_whole or bool((np.diff(numbers) >= 0).all()))


def _has_token(name: str, tokens: Collection[str]) -> bool:
    return any(token in tokens for token in tokenize_name(name))


def _count_dates(column: Column) -> int:
    """Count the rows with a date. Those beyond the limit of categories count if most other rows have one."""
    date_count = int(column.map_categories(lambda text: bool(_DATE_PATTERN.fullmatch(text)), 0).sum())
    overflow_count = int(column.map_categories(OVERFLOW_CATEGORY.__eq__, 0).sum()) if date_count else 0
    return date_count + overflow_count


def _find_compact_dates(numbers: Array) -> Array:
    """Return which numbers have the form YYYYMMDD. As float32, the day may be rounded by 1."""
    years, months, days = numbers // 10_000, numbers // 100 % 100, numbers % 100
    return np.asarray((years >= 1900) & (years <= 2100) & (months >= 1) & (months <= 12) & (days <= 32))


def _compute_correlation(numbers: Array, row_indices: Array) -> float:
    first, second = numbers - numbers.mean(), row_indices - row_indices.mean()
    return float(first @ second / max(np.sqrt(first @ first) * np.sqrt(second @ second), 1e-300))
