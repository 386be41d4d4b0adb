"""List the paths that occur in a topic's records, and classify the values at each path."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np

from trimtab.streams.decoding.bindings import to_canonical_string
from trimtab.streams.decoding.documents import DocumentBatch, parse_embedded_json
from trimtab.streams.decoding.outcomes import is_probability_vector, parse_outcomes
from trimtab.streams.decoding.paths import WILDCARD, PathRoot, PathStep, format_path, parse_path
from trimtab.streams.decoding.timestamps import parse_timestamps
from trimtab.streams.inference.time_features import tokenize_name

_PATH_SEARCH_RECORD_COUNT = 200
_RECENT_VALUE_COUNT = 1_000
_MAX_PATH_DEPTH = 5
_MAX_KEYS_PER_OBJECT = 200
_MAX_PATH_COUNT = 600
_MIN_MATCHING_SHARE = 0.8  # Below 1, so that a few malformed records do not hide a field.
_MIN_TIMESTAMP_SECONDS = 946_684_800  # 2000-01-01
_MAX_TIMESTAMP_SECONDS = 4_102_444_800  # 2100-01-01


class FieldCandidate:
    """One path into `documents`, with the values at that path. Instances compare by identity."""

    def __init__(self, documents: DocumentBatch, path_text: str) -> None:
        self._documents = documents
        self.path_text = path_text
        self.path = parse_path(path_text)
        route = self.path.alternatives[0]
        self.root, self.steps = route.root, route.steps
        keys = [step for step in route.steps if isinstance(step, str)] or [route.root]
        self.name_tokens = tokenize_name(keys[-1])
        self.parent_tokens = tokenize_name(" ".join(keys[:-1]))
        self.normalized_name = "".join(self.name_tokens)

    @cached_property
    def record_values(self) -> list[Any]:
        """One value for each record, or None. If the path has a wildcard, a value is a list of rows."""
        return self._documents.extract_column(self.path) or [None] * len(self._documents)

    @cached_property
    def row_values(self) -> list[Any]:
        """The values of all rows, without the missing ones."""
        rows = chain.from_iterable(filter(None, self.record_values)) if self.path.has_wildcard else self.record_values
        return [parse_embedded_json(value) for value in rows if value is not None]

    @cached_property
    def recent_values(self) -> list[Any]:
        return self.row_values[-_RECENT_VALUE_COUNT:]

    @cached_property
    def distinct_strings(self) -> set[str]:
        return {text for value in self.row_values if (text := to_canonical_string(value))}

    @property
    def distinct_ratio(self) -> float:
        return len(set(map(to_canonical_string, self.recent_values))) / max(len(self.recent_values), 1)

    @property
    def latest_type(self) -> type:
        return type(self.recent_values[-1])

    @property
    def is_in_body(self) -> bool:
        """Whether the path starts in the record's value, and not in its key or headers."""
        return self.root == "body"

    @property
    def is_scalar(self) -> bool:
        return _is_mostly_true(type(value) not in (list, dict) for value in self.recent_values)

    @property
    def is_container(self) -> bool:
        """Whether the values are objects, or lists of scalars."""
        return _is_mostly_true(map(_is_container, self.recent_values))

    @property
    def is_probability_vector(self) -> bool:
        return _is_mostly_true(
            type(value) in (list, dict) and is_probability_vector(value) for value in self.recent_values
        )

    @property
    def is_outcome(self) -> bool:
        """Whether the values can be parsed as predictions or labels."""
        return _is_mostly_true(map(_is_outcome, self.recent_values))

    @property
    def is_unit_interval(self) -> bool:
        """Whether all values are numbers in [0, 1], and some are not integers."""
        values = self.recent_values
        is_in_range = all(type(value) in (int, float) and 0 <= value <= 1 for value in values)
        return is_in_range and any(value % 1 for value in values)

    @cached_property
    def is_timestamp(self) -> bool:
        return _is_mostly_true(map(_is_timestamp, self.recent_values[-20:]))

    @property
    def is_increasing(self) -> bool:
        """Whether the timestamps increase with the record order. An event time does, and a date of birth does not."""
        subsample = self.row_values[:: len(self.row_values) // 100 + 1]
        timestamps = np.array([parse_timestamps([value])[0] for value in subsample if _is_timestamp(value)])
        half_count = len(timestamps) // 2
        return bool(half_count < 5 or (timestamps[-half_count:] >= timestamps[:half_count]).mean() > 0.85)

    def is_nested_in(self, other: FieldCandidate) -> bool:
        """Return whether this path starts with, or equals, the path of `other`."""
        return (self.root, self.steps[: len(other.steps)]) == (other.root, other.steps)

    def has_common_record(self, other: FieldCandidate) -> bool:
        """Return whether any record has a value at both paths."""
        value_pairs = zip(self.record_values, other.record_values, strict=True)
        return any(value is not None and other_value is not None for value, other_value in value_pairs)


def _is_mostly_true(flags: Iterable[bool]) -> bool:
    flag_list = list(flags)
    return bool(flag_list) and sum(flag_list) >= _MIN_MATCHING_SHARE * len(flag_list)


def _is_container(value: Any) -> bool:
    return type(value) is dict or (type(value) is list and not {list, dict} & set(map(type, value)))


def _is_outcome(value: Any) -> bool:
    try:
        return bool(parse_outcomes([value], ()))
    except ValueError:
        return False


def _is_timestamp(value: Any) -> bool:
    if type(value) not in (str, int, float):
        return False
    try:
        return bool(_MIN_TIMESTAMP_SECONDS < parse_timestamps([value])[0] < _MAX_TIMESTAMP_SECONDS)
    except ValueError, OverflowError:
        return False


def find_field_candidates(documents: DocumentBatch) -> list[FieldCandidate]:
    """Return a candidate for each path in the latest records' bodies, keys and headers, shortest path first."""
    latest = documents.select_records(range(max(len(documents) - _PATH_SEARCH_RECORD_COUNT, 0), len(documents)))
    user_headers = [
        {name: value for name, value in headers.items() if not name.startswith("__")} for headers in latest.headers
    ]
    values_by_root: dict[PathRoot, list[Any]] = {"body": latest.bodies, "@key": latest.keys, "@header": user_headers}
    routes = dict.fromkeys(
        (root, steps)
        for root, values in values_by_root.items()
        for value in values
        for steps in _walk_paths(value, ())
        if steps or root == "@key"
    )
    sorted_routes = sorted(routes, key=lambda route: len(route[1]))
    return [FieldCandidate(documents, format_path(*route)) for route in sorted_routes[:_MAX_PATH_COUNT]]


def _walk_paths(value: Any, steps: tuple[PathStep, ...]) -> Iterator[tuple[PathStep, ...]]:
    """Yield `steps`, which lead to `value`, and then the steps to each value nested in it."""
    if (value := parse_embedded_json(value)) is None:
        return
    yield steps
    if len(steps) >= _MAX_PATH_DEPTH:
        return
    if type(value) is dict:
        for key, child in islice(value.items(), _MAX_KEYS_PER_OBJECT):
            yield from _walk_paths(child, (*steps, key))
    elif type(value) is list and value and WILDCARD not in steps and not is_probability_vector(value):
        yield from _walk_paths(value[0], (*steps, WILDCARD))
