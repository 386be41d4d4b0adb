"""Tell evidence from stray values, such as an error text or a sentinel number in place of a prediction."""

from trimtab.columnar.values import NULL_TEXTS

MIN_EVIDENCE_COUNT = 3
_MIN_EVIDENCE_SHARE = 0.01
MISSING_VALUE_TEXTS = NULL_TEXTS | {"na", "none", "nil", "unknown", "missing", "error"}


def is_missing_value_text(text: str) -> bool:
    """Return whether systems write `text` for a missing value. It can still be a class, but is no evidence of one."""
    return text.casefold() in MISSING_VALUE_TEXTS


def exceeds_stray_values(count: int, total_count: int) -> bool:
    """Return whether `count` of `total_count` values are too many to be stray values."""
    return count >= max(MIN_EVIDENCE_COUNT, _MIN_EVIDENCE_SHARE * total_count)
