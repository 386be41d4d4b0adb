"""Decode the features of a list's events to structs of a generated type, which is faster than dicts."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import starmap
from operator import attrgetter
from struct import Struct
from typing import Any, ClassVar, cast

import msgspec
from msgspec.structs import astuple

from trimtab.columnar.column import Column
from trimtab.columnar.values import to_feature_name
from trimtab.protocol.events import unpack_matrix
from trimtab.streams.decoding.validation import Scalar

_MAX_FIELD_COUNT = 256  # msgspec searches a struct's fields linearly for a key that is out of order.


class FeatureStruct(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """It has exactly one set of keys. The `numeric_fields` accept only numbers, and the others any scalar."""

    numeric_fields: ClassVar[list[str]]

    @classmethod
    def build_columns(cls, rows: Sequence[FeatureStruct]) -> dict[str, Column]:
        fields, numeric_fields = cls.__struct_fields__, cls.numeric_fields
        get_numbers = astuple if len(numeric_fields) == len(fields) else attrgetter(*numeric_fields)
        packed_rows = starmap(Struct(f"{len(numeric_fields)}d").pack, map(get_numbers, rows))
        numbers_by_field = dict(zip(numeric_fields, unpack_matrix(packed_rows, len(numeric_fields)), strict=True))
        return {
            name: Column(numbers_by_field[field])
            if field in numbers_by_field
            else Column.from_values([*map(attrgetter(field), rows)])
            for name, field in zip(cls.__struct_encode_fields__, fields, strict=True)
        }


def find_struct_type(features: dict[str, Any]) -> type[FeatureStruct] | None:
    """Return the type for rows like `features`, or None if they are better decoded as dicts."""
    if len(features) > _MAX_FIELD_COUNT:
        return None
    return _build_struct_type(tuple(features), tuple([type(value) in (float, int) for value in features.values()]))


@lru_cache(maxsize=64)
def _build_struct_type(names: tuple[str, ...], is_numeric: tuple[bool, ...]) -> type[FeatureStruct] | None:
    fields = [
        (f"field_{index}", float if is_numeric[index] else Scalar, msgspec.field(name=name))
        for index, name in enumerate(names)
    ]
    numeric_fields = [field for field, field_type, _ in fields if field_type is float]
    if len(numeric_fields) < 2 or names != tuple(map(to_feature_name, names)):
        return None
    namespace = {"numeric_fields": numeric_fields}
    try:
        return cast(type[FeatureStruct], msgspec.defstruct("Row", fields, bases=(FeatureStruct,), namespace=namespace))
    except ValueError:  # msgspec refuses a name with a quote, a backslash or a control character.
        return None
