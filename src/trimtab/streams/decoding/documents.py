"""Parses a topic's records into JSON-like documents, and evaluates paths on a batch of them."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain, islice, repeat
from operator import attrgetter, itemgetter
from typing import Any, Protocol

from trimtab.errors import RegistryError
from trimtab.protocol.events import transpose_rows
from trimtab.streams.decoding.bindings import to_canonical_string
from trimtab.streams.decoding.object_structs import ObjectStruct, StructPlan, find_struct_type, parse_json_object
from trimtab.streams.decoding.paths import WILDCARD, FieldPath, PathAlternative, PathStep, normalize_header_name
from trimtab.streams.formats import FORMATS
from trimtab.streams.formats.format import Headers, ParseFunction, SkipCause, Unreadable
from trimtab.streams.formats.payload import parse_json, parse_payload
from trimtab.streams.formats.registry import SchemaSource, split_frame

MAX_RECORD_BYTES = 1_048_576
_MIN_SIBLING_COUNT = 8  # Fewer keys of one object are read faster one by one.
_MAX_INDEXED_KEY_COUNT = 16  # With more keys in a body, collecting them costs more than it saves.
_KEY_SCHEMA_HEADER = "__key_schema_id"


class KafkaRecord(Protocol):
    """A consumed record. `timestamp` is in milliseconds since 1970."""

    @property
    def partition(self) -> int: ...
    @property
    def offset(self) -> int: ...
    @property
    def timestamp(self) -> int: ...
    @property
    def key(self) -> bytes | None: ...
    @property
    def value(self) -> bytes | None: ...
    @property
    def headers(self) -> Sequence[tuple[str, bytes | None]]: ...


# The cause is None for a valid record that has no row, such as a tombstone.
type SkippedRecord = tuple[KafkaRecord, SkipCause | None]


def get_headers(record: KafkaRecord) -> Headers:
    """Return the headers by normalized name. If a name is repeated, its first value is used."""
    headers = record.headers
    return {normalize_header_name(name): value for name, value in reversed(headers)} if headers else {}


class DocumentBatch:
    """Records of one topic and their parsed bodies, as parallel lists.

    If `headers` is None, they are read from the records on first use. `parse` is used for framed keys.
    """

    def __init__(
        self,
        topic: str,
        records: Sequence[KafkaRecord],
        bodies: list[Any],
        headers: list[Headers] | None,
        parse: ParseFunction,
    ) -> None:
        self.topic = topic
        self.records = records
        self.bodies = bodies
        self._headers = headers
        self._parse = parse
        self._groups_by_path: dict[FieldPath, dict[str | None, list[int]]] = {}
        self._texts_by_header: dict[str, list[Any]] = {}

    def __len__(self) -> int:
        return len(self.records)

    def select_records(self, indices: Sequence[int]) -> DocumentBatch:
        """Return the batch of the records at `indices`, which must be ascending and distinct."""
        if len(indices) == len(self):
            return self
        return DocumentBatch(
            topic=self.topic,
            records=[self.records[index] for index in indices],
            bodies=[self.bodies[index] for index in indices],
            headers=self._headers and [self._headers[index] for index in indices],
            parse=self._parse,
        )

    @property
    def headers(self) -> list[Headers]:
        if self._headers is None:
            self._headers = list(map(get_headers, self.records))
        return self._headers

    @cached_property
    def keys(self) -> list[Any]:
        """Each record's key: deserialized if it is framed, and otherwise as text. None if it is empty or invalid."""
        return [
            self._parse_key(record.key, headers) for record, headers in zip(self.records, self.headers, strict=True)
        ]

    @cached_property
    def _body_keys(self) -> set[str] | None:
        """The keys of all bodies, if those are small dicts. Most default paths then need no pass over the batch."""
        if set(map(type, self.bodies)) != {dict} or len(self.bodies[0]) > _MAX_INDEXED_KEY_COUNT:
            return None
        return set().union(*self.bodies)

    def _parse_key(self, key: bytes | None, headers: Headers) -> Any:
        schema_header = headers.get(_KEY_SCHEMA_HEADER)
        if not key or not split_frame(key, schema_header):
            return key.decode("utf-8", "replace") if key else None
        try:
            return self._parse((schema_header or b"") + key, {})
        except RegistryError:
            raise
        except Exception:
            return None

    def group_by_path(self, path: FieldPath) -> dict[str | None, list[int]]:
        """Return the record indices for each value at `path`. The result is cached for all models on the topic."""
        if path not in self._groups_by_path:
            groups = self._groups_by_path[path] = {}
            for index, value in enumerate(self.extract_column(path) or [None] * len(self)):
                groups.setdefault(value if type(value) is str else to_canonical_string(value), []).append(index)
        return self._groups_by_path[path]

    def find_matching_indices(self, filters: Iterable[tuple[FieldPath, Iterable[str | None]]]) -> Sequence[int]:
        """Return the ascending indices of the records in which each filter's path has one of its allowed values."""
        index_sets = [
            {index for value in allowed_values for index in self.group_by_path(path).get(value, ())}
            for path, allowed_values in filters
        ]
        return sorted(set.intersection(*index_sets)) if index_sets else range(len(self))

    def extract_column(self, path: FieldPath) -> list[Any] | None:
        """Return each record's value at `path`, which is a list of rows for [*]. Returns None if all are null."""
        column: list[Any] | None = None
        for alternative in path.alternatives:
            if column is not None and None not in column:
                break
            if (values := self._evaluate_alternative(alternative)) is None:
                continue
            if WILDCARD not in alternative.steps and path.has_wildcard:
                values = [None if value is None else [value] for value in values]
            if column is None:
                column = values
            else:
                column = [default if value is None else value for value, default in zip(column, values, strict=True)]
        return None if column is None or (column[0] is None and column.count(None) == len(column)) else column

    def extract_columns[K](self, paths: dict[K, FieldPath]) -> dict[K, list[Any]]:
        """Return the column of each path in `paths`. A column that is null in every record may be omitted."""
        columns = self._extract_sibling_columns(paths)
        return {
            name: column for name, path in paths.items() if (column := columns.get(name) or self.extract_column(path))
        }

    def _extract_sibling_columns[K](self, paths: dict[K, FieldPath]) -> dict[K, list[Any]]:
        """Fast path: read the keys of one object with a single getter, if every record has all of them."""
        keys_by_parent: dict[tuple[PathStep, ...], dict[K, str]] = {}
        for name, path in paths.items():
            alternative = path.alternatives[0]
            if (
                len(path.alternatives) == 1
                and alternative.root == "body"
                and not path.has_wildcard
                and alternative.steps
                and isinstance(key := alternative.steps[-1], str)
            ):
                keys_by_parent.setdefault(alternative.steps[:-1], {})[name] = key
        columns: dict[K, list[Any]] = {}
        for parent_steps, keys in keys_by_parent.items():
            parents = _apply_steps(self.bodies, parent_steps)
            struct_type = find_struct_type(parent_types := set(map(type, parents)))
            if parents and parent_types <= {struct_type, dict}:
                parents = struct_type.convert_dicts(parents) if struct_type and dict in parent_types else parents
                build_getter: Callable[..., Any] = struct_type.build_getter if struct_type else itemgetter
                present_keys = {name: key for name, key in keys.items() if key in parents[0]}
                with suppress(KeyError):
                    if len(present_keys) >= _MIN_SIBLING_COUNT:
                        rows = map(build_getter(*present_keys.values()), parents)
                        columns |= zip(present_keys, transpose_rows(rows, len(present_keys)), strict=True)
        return columns

    def has_path(self, index: int, path: FieldPath) -> bool:
        """Return whether the body at `index` has the last key of `path`, even if its value is null."""
        for alternative in path.alternatives:
            if alternative.root == "body" and alternative.steps and WILDCARD not in alternative.steps:
                (parent,) = _apply_steps([self.bodies[index]], alternative.steps[:-1])
                if isinstance(parent, dict | ObjectStruct) and alternative.steps[-1] in parent:
                    return True
        return False

    def _evaluate_alternative(self, alternative: PathAlternative) -> list[Any] | None:
        """Return one value for each record. May return None if all are null."""
        if not self.records:
            return None
        root, steps = alternative.root, alternative.steps
        if root == "body":
            if steps and type(steps[0]) is str and self._body_keys is not None and steps[0] not in self._body_keys:
                return None
            return _apply_steps(self.bodies, steps)
        if root == "@header":
            return _apply_steps(self._get_header_texts(str(steps[0])), steps[1:])
        if root == "@key":
            return _apply_steps(self.keys, steps)
        return [self.topic if root == "@topic" else steps[0]] * len(self)

    def _get_header_texts(self, name: str) -> list[Any]:
        """The result is cached, because several fields read a model server's id header."""
        if name not in self._texts_by_header:
            self._texts_by_header[name] = [
                value.decode("utf-8", "replace") if type(value := headers.get(name)) is bytes else value
                for headers in self.headers
            ]
        return self._texts_by_header[name]


def parse_embedded_json(value: Any) -> Any:
    """Parse `value` if it is a string that holds a JSON object or array, as loggers and databases often write."""
    if type(value) is str and value.lstrip()[:1] in ("{", "["):
        with suppress(Unreadable, RecursionError):
            return parse_json(value)
    return value


def _apply_steps(values: list[Any], steps: tuple[PathStep, ...]) -> list[Any]:
    """Return the value at `steps` in each of `values`, or None where there is none."""
    for depth, step in enumerate(steps):
        if type(step) is str:
            values = _get_key_values(values, step)
            continue
        values = [value if type(value) is list else None for value in map(parse_embedded_json, values)]
        if isinstance(step, int):
            values = [value[step] if value and -len(value) <= step < len(value) else None for value in values]
        elif remaining_steps := steps[depth + 1 :]:
            # After a wildcard, evaluate the rows of all records in one pass, then regroup them by record.
            rows = iter(_apply_steps(list(chain.from_iterable(filter(None, values))), remaining_steps))
            return [value and list(islice(rows, len(value))) for value in values]
    return values


def _get_key_values(values: list[Any], key: str) -> list[Any]:
    with suppress(TypeError):
        return list(map(dict.get, values, repeat(key)))
    value_types = set(map(type, values))
    struct_type = find_struct_type(value_types)
    field_name = struct_type.field_by_key.get(key) if struct_type else None
    if struct_type and len(value_types) == 1:
        return list(map(attrgetter(field_name), values)) if field_name else [None] * len(values)
    return [
        field_name and getattr(value, field_name) if type(value) is struct_type else _get_key_value(value, key)
        for value in values
    ]


def _get_key_value(value: Any, key: str) -> Any:
    value = parse_embedded_json(value)
    return value.get(key) if type(value) is dict else None


def parse_documents(
    topic: str,
    records: Sequence[KafkaRecord],
    format_name: str,
    registry: SchemaSource | None,
    struct_plan: StructPlan | None = None,
) -> tuple[DocumentBatch, list[SkippedRecord]]:
    """Return the records that have a body, and the skipped records. An invalid record does not affect the others.

    With a `struct_plan`, the bodies may hold an `ObjectStruct` in place of a dict, so only the plan's bindings may read
    them. Raises RegistryError if the registry is unavailable.
    """
    decode = FORMATS[format_name].decode
    parse, parse_key = (partial(parse_payload, registry, f"{topic}-{suffix}") for suffix in ("value", "key"))
    bodies: list[Any]
    remaining_indices: Sequence[int]
    if decode is None and not FORMATS[format_name].requires_registry:
        bodies, remaining_indices = _parse_json_objects(records, struct_plan)
    else:
        bodies, remaining_indices = [None] * len(records), range(len(records))
    parsed_headers = []
    skipped_records: list[SkippedRecord] = []
    for index in remaining_indices:
        record = records[index]
        value, headers, cause = record.value, get_headers(record), None
        try:
            if value is not None:
                if len(value) > MAX_RECORD_BYTES:
                    raise Unreadable(f"it has {len(value):,} bytes; the limit is {MAX_RECORD_BYTES:,}", "too_large")
                bodies[index] = decode(value, headers, parse) if decode else parse(value, headers)
        except RegistryError:
            raise
        except Exception as error:  # Arbitrary bytes can raise any error.
            cause = _build_parse_cause(error, format_name)
        if bodies[index] is None:
            skipped_records.append((record, cause))
        else:
            parsed_headers.append(headers)
    if skipped_records:
        records = [record for record, body in zip(records, bodies, strict=True) if body is not None]
        bodies = [body for body in bodies if body is not None]
    # Only a decode function adds to the headers.
    return DocumentBatch(topic, records, bodies, parsed_headers if decode else None, parse_key), skipped_records


def _parse_json_objects(records: Sequence[KafkaRecord], struct_plan: StructPlan | None) -> tuple[list[Any], list[int]]:
    """The fast path for strict JSON. Returns each body or None, and the indices of the records that it cannot parse."""
    values = [value if (value := record.value) and len(value) <= MAX_RECORD_BYTES else b"" for record in records]
    parse_object = struct_plan.select_parser(values) if struct_plan else parse_json_object
    bodies: list[Any] = []
    remaining_indices = []
    for value in values:
        try:
            bodies.append(parse_object(value))
        except ValueError, RecursionError:
            remaining_indices.append(len(bodies))
            bodies.append(None)
    return bodies, remaining_indices


def _build_parse_cause(error: Exception, format_name: str) -> SkipCause:
    """The message of an unexpected error is omitted, because it may quote a value."""
    if isinstance(error, Unreadable):
        return error.cause
    if isinstance(error, RecursionError):
        return SkipCause("it is nested too deeply", "too_deep")
    error_type = type(error).__name__
    return SkipCause(f"it is not valid in the format {format_name} ({error_type})", f"invalid_format:{error_type}")
