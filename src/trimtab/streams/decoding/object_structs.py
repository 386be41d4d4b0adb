"""Parses a batch's JSON objects into structs that are generated for its usual keys, which is twice as fast as dicts.

A struct has exactly one set of keys, and its values are untyped. A record with other keys does not fit, and is parsed
into dicts. Each record is parsed in a call of its own. `decode_lines` is no faster, and would merge or split records.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any, ClassVar, Self

import msgspec
from msgspec.structs import astuple

from trimtab.protocol.blocks import MAX_FEATURE_COUNT
from trimtab.streams.decoding.bindings import TopicBinding
from trimtab.streams.decoding.paths import FieldPath, PathStep

type _Steps = tuple[PathStep, ...]
type _Shape = tuple[tuple[str, _Shape | None], ...]  # An object's keys, each with its value's shape if it is a struct.

MIN_BATCH_RECORD_COUNT = 64  # A smaller batch would not recover the cost of the sample.
_SAMPLE_RECORD_COUNT = 5

parse_json_object: Callable[[bytes], Any] = msgspec.json.Decoder(dict).decode


class ObjectStruct(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """A JSON object, with the read-only methods of a dict. It does not keep the record's order of keys."""

    field_by_key: ClassVar[dict[str, str]]

    @classmethod
    def convert_dicts(cls, objects: list[Any]) -> list[Self]:
        """Replace each dict by a struct. A key that the dict lacks gets None, and its other keys are dropped."""
        return [cls(*map(item.get, cls.field_by_key)) if type(item) is dict else item for item in objects]

    @classmethod
    def build_getter(cls, *keys: str) -> Callable[[Any], Any]:
        """The equivalent of `itemgetter` for structs of this type."""
        if len(keys) > 1 and keys == cls.__struct_encode_fields__:
            return astuple
        return attrgetter(*[cls.field_by_key[key] for key in keys])

    def __contains__(self, key: object) -> bool:
        return key in self.field_by_key

    def get(self, key: str) -> Any:
        return getattr(self, self.field_by_key[key]) if key in self else None

    def values(self) -> tuple[Any, ...]:
        return astuple(self)

    def items(self) -> Iterator[tuple[str, Any]]:
        return zip(self.field_by_key, astuple(self), strict=True)


def find_struct_type(value_types: Iterable[type]) -> type[ObjectStruct] | None:
    """The values at one path of a batch have at most one struct type."""
    return next((value_type for value_type in value_types if issubclass(value_type, ObjectStruct)), None)


class StructPlan:
    """Determines which objects of a topic's records may be structs, from all `bindings` that read the topic.

    Those are the features, and the objects through which a path leads. A value that is read whole must stay a dict.
    """

    def __init__(self, bindings: Sequence[TopicBinding]) -> None:
        feature_paths = [binding.fields.get("features") for binding in bindings]
        feature_steps = _list_body_steps(path for path in feature_paths if isinstance(path, FieldPath))
        value_steps = _list_body_steps(
            chain.from_iterable(
                binding.iter_paths(excluded_field="features" if isinstance(path, FieldPath) else "")
                for binding, path in zip(bindings, feature_paths, strict=True)
            )
        )
        parent_steps = {steps[:depth] for steps in feature_steps | value_steps for depth in range(len(steps))}
        self._struct_steps = {
            steps
            for steps in parent_steps | feature_steps
            if steps not in value_steps and not any(steps[:depth] in feature_steps for depth in range(len(steps)))
        }
        # A list of attributions is named by the order of its record's features, which a struct does not keep.
        self._attribution_alternatives = [
            alternative
            for binding in bindings
            if isinstance(path := binding.fields.get("attributions"), FieldPath)
            for alternative in path.alternatives
        ]

    def select_parser(self, values: Sequence[bytes]) -> Callable[[bytes], Any]:
        """Return a parser for the keys that most of a sample of `values` have, or else `parse_json_object`."""
        if len(values) < MIN_BATCH_RECORD_COUNT:
            return parse_json_object
        shape_counts: Counter[_Shape | None] = Counter()
        for sample_index in range(_SAMPLE_RECORD_COUNT):
            with suppress(ValueError, RecursionError):
                body = parse_json_object(values[sample_index * len(values) // _SAMPLE_RECORD_COUNT])
                shape = None if self._may_have_attributions(body) else self._get_shape(body, ())
                shape_counts[shape] += 1
                if shape and shape_counts[shape] > _SAMPLE_RECORD_COUNT / 2:
                    return _build_parser(shape)
        return parse_json_object

    def _may_have_attributions(self, body: dict[str, Any]) -> bool:
        return any(
            alternative.root != "body" or not alternative.steps or alternative.steps[0] in body
            for alternative in self._attribution_alternatives
        )

    def _get_shape(self, value: Any, steps: _Steps) -> _Shape | None:
        if steps not in self._struct_steps or type(value) is not dict or len(value) > MAX_FEATURE_COUNT:
            return None
        return tuple(
            [(key, self._get_shape(item, (*steps, key)) if type(item) is dict else None) for key, item in value.items()]
        )


def _list_body_steps(paths: Iterable[FieldPath]) -> set[_Steps]:
    return {alternative.steps for path in paths for alternative in path.alternatives if alternative.root == "body"}


@lru_cache(maxsize=256)
def _build_parser(shape: _Shape) -> Callable[[bytes], Any]:
    try:
        return msgspec.json.Decoder(_build_struct_type(shape)).decode
    except ValueError:  # msgspec refuses a key with a quote, a backslash or a control character.
        return parse_json_object


def _build_struct_type(shape: _Shape) -> Any:
    field_by_key = {key: f"field_{index}" for index, (key, _) in enumerate(shape)}
    fields = [
        (field_by_key[key], _build_struct_type(value_shape) if value_shape else Any, msgspec.field(name=key))
        for key, value_shape in shape
    ]
    return msgspec.defstruct("GeneratedStruct", fields, bases=(ObjectStruct,), namespace={"field_by_key": field_by_key})
