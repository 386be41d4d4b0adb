"""Coerce one value from a service to a number, a category or a missing value."""

import re
from decimal import Decimal
from math import isfinite, nan
from typing import Any
from unicodedata import normalize

import numpy as np

from trimtab.columnar.containers import SCALAR_TYPES, to_scalar, unwrap_array

MAX_MAGNITUDE = 1e30  # It fits in a float32, and its square is finite in a float64.
MAX_CATEGORY_LENGTH = 96
_INVALID_ID = b"?" * 1_024  # Longer than any valid id, so that its event is dropped and counted.
TRAILING_ZERO_PATTERN = re.compile(r"-?[0-9]{1,20}\.[0-9]{0,20}[1-9]0{1,20}")
NULL_TEXTS = frozenset({"n/a", "#n/a", "<na>", "null", "undefined", "-", "--", "?"})  # Case-folded.
_COERCED_BOOLEANS = frozendict(true=(1.0, "true"), false=(0.0, "false"))


def coerce_value(value: Any) -> tuple[float, str | None]:
    """Return `value` as a number (or NaN) and as a category (or None). Only a boolean is both.

    Numbers are clipped to ±MAX_MAGNITUDE, and infinities are missing. A numeric string is a number. An array of
    size 1 is its element. No value raises an error.
    """
    try:
        return _coerce_scalar(value if type(value) in SCALAR_TYPES else unwrap_array(value))
    except Exception:  # Any object may arrive here, and its special methods may raise any error.
        return nan, None


def _coerce_scalar(value: Any) -> tuple[float, str | None]:
    if isinstance(value, bool | np.bool_):
        return _COERCED_BOOLEANS["true" if value else "false"]
    try:
        number = float(value)
    except OverflowError:
        return (MAX_MAGNITUDE if value > 0 else -MAX_MAGNITUDE), None
    except TypeError, ValueError:
        if not isinstance(value, str) or not (text := value.strip()):
            return nan, None
        # Equal texts can have different Unicode code points.
        if not text.isascii() and (normalized := normalize("NFKC", text)) != text:
            return coerce_value(normalized)
        return _COERCED_BOOLEANS.get(text.lower()) or (nan, replace_surrogates(text[:MAX_CATEGORY_LENGTH]))
    return (max(-MAX_MAGNITUDE, min(number, MAX_MAGNITUDE)) if isfinite(number) else nan), None


def replace_surrogates(text: str) -> str:
    """Replace each lone surrogate, which UTF-8 cannot encode, with "?"."""
    return text.encode(errors="replace").decode()


def to_feature_name(key: Any) -> str:
    try:
        return replace_surrogates(str(key)[:MAX_CATEGORY_LENGTH])
    except Exception:
        return "?"


def to_number(value: Any) -> float:
    return coerce_value(value)[0]


def format_number(number: float) -> str:
    return f"{number:.15g}"


def has_trailing_zero(text: str) -> bool:
    """Return whether `text` is a fraction such as "1.10". As a class, that differs from "1.1"."""
    return bool(TRAILING_ZERO_PATTERN.fullmatch(text))


def has_leading_zero(text: str) -> bool:
    """Return whether `text` is a whole number such as "00042", which suggests a code and not a quantity."""
    return 1 < len(text) <= MAX_CATEGORY_LENGTH and text[0] == "0" and text.isdecimal()


def format_code(number: float, width: int) -> str:
    """Return a number as a category. A whole number gets leading zeros up to `width`."""
    return format_number(number + 0.0).zfill(width * (number >= 0 and number % 1 == 0))


def to_class_name(value: Any) -> str | None:
    """Return the canonical name of a class, or None if `value` is missing. 1, 1.0, "1" and True have the same name."""
    number, category = coerce_value(value)
    if number != number:
        return category
    return text if (text := strip_text(value)) and has_trailing_zero(text) else format_number(number)


def strip_text(value: Any) -> str | None:
    """Return `value` without surrounding whitespace if it is a string, and otherwise None."""
    return str.strip(value) if issubclass(type(value), str) else None


def encode_id(request_id: Any) -> bytes:
    """Return the canonical bytes of an id, so that 17, 17.0 and "17" match in a join. No value raises an error."""
    try:
        if type(request_id) is not str and type(request_id) is not int:
            request_id = to_scalar(request_id)
            if isinstance(request_id, bytes):
                return bytes(request_id)
            is_real_number = isinstance(request_id, float | np.floating | Decimal)
            if is_real_number and float(request_id).is_integer() and int(request_id) == request_id:
                request_id = int(request_id)
        return str(request_id).encode(errors="replace")
    except Exception:
        return _INVALID_ID
