"""Infer which features are codes, which advance with time, and which are identifiers."""

from collections.abc import Mapping
from itertools import islice

import msgspec
import numpy as np
from msgspec.structs import replace

from trimtab.columnar.column import Column
from trimtab.columnar.table import Array
from trimtab.columnar.values import to_feature_name
from trimtab.protocol.blocks import MAX_FEATURE_COUNT
from trimtab.settings import Settings
from trimtab.streams.inference.stray_values import exceeds_stray_values
from trimtab.streams.inference.time_features import COUNTER, classify_time_feature, tokenize_name
from trimtab.streams.rows import Rows
from trimtab.streams.schema import MAX_CATEGORY_COUNT, OVERFLOW_CATEGORY, Schema

_MIN_IDENTIFIER_ROWS = 50
_CODE_NAME_TOKENS = frozenset(
    {"id", "code", "zip", "zipcode", "postcode", "sku", "mcc", "type", "category", "store", "region", "branch"}
)
_MIN_CODE_VALUE_COUNT = 3  # Two values mean the same as numbers and as categories.
_MIN_ROWS_PER_CODE = 5
_MIN_UNNAMED_CODE = 100
_MAX_UNNAMED_CODE_DENSITY = 0.6  # The share of the whole numbers in their range that occur.


class ZeroPadding(msgspec.Struct):
    """One feature's values with leading zeros, such as "00042"."""

    row_count: int = 0
    width: int = 0  # Their length, or 0 if it varies.


class CodeInference(msgspec.Struct):
    """Whole numbers are codes if they are written with leading zeros, or if `categorical_features` says so."""

    row_count: int = 0
    paddings: dict[str, ZeroPadding] = {}
    padded_widths: dict[str, int] = {}  # Of the features whose leading zeros are more than stray values.

    def observe_features(self, features: Mapping[str, Column], row_count: int) -> None:
        self.row_count += row_count
        for name, column in features.items():
            if column.codes is None or name in self.padded_widths or len(self.paddings) >= MAX_FEATURE_COUNT:
                continue
            widths = column.map_categories(lambda text: len(text) * text.isdecimal(), 0)
            if not len(widths := widths[widths > 0]) or (column.numbers % 1 > 0).any():
                continue
            padding = self.paddings.setdefault(name, ZeroPadding(width=int(widths[0])))
            padding.row_count += len(widths)
            padding.width *= bool((widths == padding.width).all())
            if exceeds_stray_values(padding.row_count, self.row_count):
                self.add_widths({name: self.paddings.pop(name).width})

    def add_widths(self, padded_widths: dict[str, int]) -> None:
        self.padded_widths = dict(islice((self.padded_widths | padded_widths).items(), MAX_FEATURE_COUNT))

    def resolve_code_widths(self, settings: Settings) -> dict[str, int]:
        """Return the value for `Schema.code_widths`."""
        return dict.fromkeys(map(to_feature_name, settings.categorical_features), 0) | self.padded_widths


def is_identifier(column: Column) -> bool:
    """Whether `column` is categorical and most of its rows have a unique value."""
    if column.codes is None:
        return False
    counts = column.count_categories()
    has_overflow = OVERFLOW_CATEGORY in column.categories
    overflow_count = counts[column.categories.index(OVERFLOW_CATEGORY)] if has_overflow else 0
    return bool(counts.sum() >= _MIN_IDENTIFIER_ROWS and overflow_count + (counts == 1).sum() > counts.sum() / 2)


def infer_feature_roles(schema: Schema, rows: Rows, settings: Settings, keeps_counters: bool = False) -> None:
    """Set the `time_features` and `likely_codes` of `schema` from the reference's `rows`.

    With `keeps_counters`, `rows` span too short a time to tell a counter from a drifting feature.
    """
    rows = rows[rows.time.argsort(kind="stable")]
    declared_names = {*settings.categorical_features, settings.segments}
    time_features, schema.likely_codes = {}, []
    for name, column in replace(schema, time_features={}).decode_features(rows).items():
        if name in declared_names:
            continue
        kind = classify_time_feature(name, column, rows.time)
        if keeps_counters and kind in (None, COUNTER):
            kind = schema.time_features.get(name)
        if kind:
            time_features[name] = kind
        elif column.codes is None and _looks_like_codes(name, column.numbers):
            schema.likely_codes.append(name)
    schema.time_features = time_features


def _looks_like_codes(name: str, numbers: Array) -> bool:
    """Codes are repeated whole numbers that have a name such as `store_id`, or have equal length and many gaps."""
    numbers = numbers[~np.isnan(numbers)]
    if not len(numbers) or (numbers % 1).any() or numbers.min() < 0:
        return False
    values, counts = np.unique(numbers, return_counts=True)
    if not _MIN_CODE_VALUE_COUNT <= len(values) <= MAX_CATEGORY_COUNT or np.median(counts) < _MIN_ROWS_PER_CODE:
        return False
    if not _CODE_NAME_TOKENS.isdisjoint(tokenize_name(name)[-1:]):
        return True
    has_equal_length = len(f"{values[0]:.0f}") == len(f"{values[-1]:.0f}")
    density = len(values) / (values[-1] - values[0] + 1)
    return bool(values[0] >= _MIN_UNNAMED_CODE and has_equal_length and density <= _MAX_UNNAMED_CODE_DENSITY)
