"""The values of one field for many rows."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, Self, override

import msgspec
import numpy as np

from trimtab.columnar.table import Array, Index, Table
from trimtab.columnar.values import (
    MAX_MAGNITUDE,
    NULL_TEXTS,
    coerce_value,
    format_code,
    format_number,
    has_leading_zero,
    has_trailing_zero,
    strip_text,
)

_NUMERIC_TYPES = frozenset({float, int, type(None), np.float64, np.float32, np.int64, np.int32})
_CATEGORICAL_TYPES = frozenset({str, bool, type(None)})
_BOOLEAN_CATEGORIES = ("true", "false")


class Column(Table):
    """Each row holds a number, a category or nothing, so one stray string never makes a numeric column categorical.

    Categories are dictionary-encoded. A boolean is stored as both a number and a category. So is a numeric string
    whose zeros may matter: see `from_values` and `from_outcomes`.
    """

    numbers: Array  # NaN where the row has no number.
    codes: Array | None = None  # Indices into `categories`, or -1 where the row has none. None if no row has one.
    categories: tuple[str, ...] = msgspec.field(default=(), name="words")

    @classmethod
    def from_values(cls, values: Sequence[Any], keeps_text: Callable[[str], bool] = has_leading_zero) -> Self:
        """Build a column from arbitrary Python values, with the result of `coerce_value` for each.

        A numeric string for which `keeps_text` is true is also a category.
        """
        value_types = set(map(type, values))
        if value_types <= _NUMERIC_TYPES:
            try:
                return cls.from_numbers(np.array(values, float))
            except OverflowError:  # An int is too large for a float. `coerce_value` clips it.
                pass
        if value_types <= _CATEGORICAL_TYPES:  # Coerce each distinct value once.
            index_by_value = {value: index for index, value in enumerate(dict.fromkeys(values))}
            indices = np.fromiter(map(index_by_value.__getitem__, values), int, len(values))
            return cls._coerce_values(list(index_by_value), keeps_text)[indices]
        return cls._coerce_values(values, keeps_text)

    @classmethod
    def from_outcomes(cls, values: Sequence[Any]) -> Self:
        """Build a column of predictions or labels, in which the class "1.10" stays distinct from "1.1"."""
        return cls.from_values(values, has_trailing_zero)

    @classmethod
    def _coerce_values(cls, values: Sequence[Any], keeps_text: Callable[[str], bool]) -> Self:
        coerced = [coerce_value(value) for value in values]
        categories = (
            category or (text if (text := strip_text(value)) and keeps_text(text) else None)
            for value, (_, category) in zip(values, coerced, strict=True)
        )
        code_by_category: dict[str, int] = {}
        codes = [
            -1 if category is None else code_by_category.setdefault(category, len(code_by_category))
            for category in categories
        ]
        numbers = np.array([number for number, _ in coerced], float)
        return cls(numbers, np.array(codes, np.int32), tuple(code_by_category)) if code_by_category else cls(numbers)

    @classmethod
    def from_numbers(cls, numbers: Array) -> Self:
        """Build a column in which infinities are missing and other values are clipped to ±MAX_MAGNITUDE."""
        if not (np.abs(numbers) <= MAX_MAGNITUDE).all():
            numbers = np.where(np.isinf(numbers), np.nan, numbers).clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
        return cls(numbers)

    @classmethod
    @override
    def create_empty(cls, row_count: int) -> Self:
        return cls(np.full(row_count, np.nan))

    @override
    def __getitem__(self, index: Index) -> Self:
        if self.codes is None:
            return type(self)(self.numbers[index])
        codes, categories = self.codes[index], self.categories
        if len(categories) > len(codes):  # Drop unused categories, so that a small slice is small when encoded.
            used_codes, inverse = np.unique(np.concatenate([codes, [-1]]), return_inverse=True)
            codes = (inverse[:-1] - 1).astype(np.int32)
            categories = tuple(categories[code] for code in used_codes[1:].tolist())
        return type(self)(self.numbers[index], codes, categories)

    @classmethod
    @override
    def concat(cls, tables: Sequence[Self]) -> Self:
        numbers = np.concatenate([column.numbers for column in tables])
        if all(column.codes is None for column in tables):
            return cls(numbers)
        code_by_category: dict[str, int] = {}

        def assign_code(category: str) -> int:
            return code_by_category.setdefault(category, len(code_by_category))

        codes = [column.map_categories(assign_code, -1) for column in tables]
        return cls(numbers, np.concatenate(codes).astype(np.int32), tuple(code_by_category))

    def map_categories(self, convert: Callable[[str], float], default: float = np.nan) -> Array:
        """Return `convert(category)` as a float for each row, or `default` where the row has no category.

        `convert` is called once for each category that occurs.
        """
        if self.codes is None:
            return np.full(len(self), default, float)
        lookup_table = np.full(len(self.categories) + 1, default, float)  # Code -1 selects the last entry.
        used_codes = np.flatnonzero(np.bincount(self.codes + 1)[1:])
        lookup_table[used_codes] = [convert(self.categories[code]) for code in used_codes.tolist()]
        return lookup_table.take(self.codes)

    def to_classes(self) -> Self:
        """Return a column in which each number has become a category, formatted as `to_class_name` does."""
        is_numeric = ~np.isnan(self.numbers)
        if not is_numeric.any():
            return self
        if self.codes is not None:
            is_numeric &= self.map_categories(has_trailing_zero, 0) == 0
        return self._format_numbers(is_numeric, format_number)

    def drop_null_texts(self, classes: Collection[str]) -> Self:
        """Return a column in which each of NULL_TEXTS, such as "N/A", is missing unless it is one of `classes`."""
        null_codes = [
            code for code, text in enumerate(self.categories) if text.casefold() in NULL_TEXTS and text not in classes
        ]
        if self.codes is None or not null_codes:
            return self
        return type(self)(self.numbers, np.where(np.isin(self.codes, null_codes), -1, self.codes), self.categories)

    def list_classes(self) -> list[str]:
        """Return the distinct values as sorted class names."""
        classes = self.to_classes()
        return sorted({classes.categories[code] for code in np.flatnonzero(classes.count_categories()).tolist()})

    def to_categories(self, code_width: int | None) -> Self:
        """Return a feature's categories, and no numbers. Unless `code_width` is None, `format_code` converts those."""
        if code_width is not None:
            is_numeric = ~np.isnan(self.numbers) & ~self.get_text_mask()
            return self._format_numbers(is_numeric, partial(format_code, width=code_width))
        codes = None if self.codes is None else np.where(self.get_text_mask(), self.codes, np.int32(-1))
        return type(self)(np.full(len(self), np.nan), codes, self.categories)

    def get_text_mask(self) -> Array:
        """Return, for each row, whether it is a boolean or a text that is not a number."""
        if self.codes is None:
            return np.zeros(len(self), bool)
        has_category, has_number = self.codes >= 0, ~np.isnan(self.numbers)
        if (has_category & has_number).any():
            has_number &= self.map_categories(_BOOLEAN_CATEGORIES.__contains__, 0) == 0
        return np.asarray(has_category & ~has_number)

    def count_categories(self) -> Array:
        """Return the number of rows with each of `categories`."""
        codes = np.zeros(0, int) if self.codes is None else self.codes
        return np.bincount(codes + 1, minlength=len(self.categories) + 1)[1:]

    def _format_numbers(self, is_numeric: Array, format_value: Callable[[float], str]) -> Self:
        """Return a column without numbers, in which the rows of `is_numeric` have theirs as a category."""
        distinct_numbers, inverse = np.unique(self.numbers[is_numeric], return_inverse=True)
        codes = np.full(len(self), -1, np.int32) if self.codes is None else self.codes.copy()
        codes[is_numeric] = len(self.categories) + inverse
        categories = (*self.categories, *map(format_value, distinct_numbers.tolist()))
        return type(self)(np.full(len(self), np.nan), codes, categories)

    def fill_missing(self, other: Self) -> Self:
        """Return a copy with the value from `other` in each row that has no value."""
        row_indices = np.arange(len(self))
        return self.concat([self, other])[np.where(self.get_present_mask(), row_indices, row_indices + len(self))]

    def get_present_mask(self) -> Array:
        """Return, for each row, whether it has a number or a category."""
        is_numeric: Array = ~np.isnan(self.numbers)
        return is_numeric if self.codes is None else is_numeric | (self.codes >= 0)
