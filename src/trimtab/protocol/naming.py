"""Name the features that are given by position, and remove the excluded ones."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from hashlib import sha256
from itertools import accumulate, islice
from typing import Any
from unicodedata import normalize

import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.containers import SCALAR_TYPES, get_table_columns, to_array, to_scalar
from trimtab.columnar.values import replace_surrogates
from trimtab.protocol.blocks import MAX_FEATURE_COUNT, Predictions
from trimtab.protocol.policy import FeatureNaming

MAX_NAME_PART_COUNT = 16  # Of a dotted name in `exclude_features`.
_POSITIONAL_NAME_PREFIX = "#"
_HASHED_NAME_PREFIX = "(excluded) "


@lru_cache(maxsize=16)
def get_positional_names(feature_count: int) -> tuple[str, ...]:
    """Return the names "#0", "#1", ... for features that a service passes without names."""
    return tuple(f"{_POSITIONAL_NAME_PREFIX}{index}" for index in range(feature_count))


def to_named_features(features: Any, names: Sequence[str] = ()) -> dict[Any, Any]:
    """Copy one row's features, given as a mapping, a table of one row, a sequence or a vector, to a new dict.

    Raises ValueError if a table has several rows, or if `names` is not empty and a sequence has a different length.
    """
    if type(features) is list or type(features) is tuple:
        values = features
    elif type(features) is np.ndarray and features.dtype.kind in "fiuO":
        values = features.ravel().tolist()
    elif isinstance(features, Mapping):
        return dict(features)
    elif (columns := get_table_columns(features)) is not None:
        if len(columns) == 1 and hasattr(column := next(iter(columns.values())), "keys") and len(column) > 1:
            return dict(column)  # A column vector, whose index holds the names.
        return {name: to_array(column).item() for name, column in columns.items()}
    elif hasattr(features, "keys"):
        return dict(features)
    elif isinstance(features, np.ndarray) or hasattr(features, "toarray"):
        values = to_array(features).ravel().tolist()
    else:
        values = list(islice(features, MAX_FEATURE_COUNT + 1))  # An iterator may be infinite.
    if values and type(values[0]) not in SCALAR_TYPES:
        values = [*map(to_scalar, values)]  # A column vector.
        if len(values) == 1 and isinstance(values[0], Collection) and not isinstance(values[0], str | bytes):
            return to_named_features(values[0], names)  # A list of one row.
    return dict(zip(names or get_positional_names(len(values)), values, strict=True))


@lru_cache(maxsize=4_096)
def hash_feature_name(name: str) -> str:
    """Return the digest that identifies an excluded feature, whose name may itself be confidential. Idempotent."""
    if is_hashed_name(name):
        return name
    return _HASHED_NAME_PREFIX + sha256(replace_surrogates(name).encode()).hexdigest()[:16]


def hash_feature_names(names: Iterable[str]) -> list[str]:
    """Return the hash of each name as written, which is all that an older guard compares, and of its folded form."""
    return list(dict.fromkeys(hash_feature_name(form) for name in names for form in (name, _fold_name(name))))


def is_hashed_name(name: str) -> bool:
    return name.startswith(_HASHED_NAME_PREFIX)


def _fold_name(name: str) -> str:
    return ".".join(part.strip() for part in normalize("NFKC", name).casefold().split("."))


@lru_cache(maxsize=4_096)
def match_feature_name(name: str, name_hashes: frozenset[str]) -> bool:
    """Return whether consecutive parts of the dotted `name`, in any letter case, are among `hash_feature_names`."""
    return any(
        hash_feature_name(joined_parts) in name_hashes
        for parts in (form.split(".") for form in {name, _fold_name(name)})
        for start in range(len(parts))
        for joined_parts in accumulate(parts[start : start + MAX_NAME_PART_COUNT], "{}.{}".format)
    )


def is_excluded(name: str, excluded: Collection[str]) -> bool:
    """`excluded` is from `hash_feature_names`. Excluding `email` also excludes `Email`, `rider.email` and `email.host`.

    A name that is itself a hash stands for an excluded feature that is passed by position.
    """
    return bool(excluded) and (is_hashed_name(name) or match_feature_name(name, frozenset(excluded)))


def apply_naming(predictions: Predictions, naming: FeatureNaming) -> None:
    """Rename positional features and attributions, and remove the excluded ones. Modifies `predictions`."""
    name_by_position = dict(zip(get_positional_names(len(naming.features)), naming.features, strict=True))
    excluded = frozenset(naming.excluded)

    def to_name(key: str) -> str | None:
        return None if is_excluded(name := name_by_position.get(key, key), excluded) else name

    predictions.features = _rename_columns(predictions.features, to_name)
    predictions.attributions = _rename_columns(predictions.attributions, to_name)
    if predictions.sparse_features is not None:
        predictions.sparse_features = predictions.sparse_features.rename_columns(to_name)


def _rename_columns(columns: dict[str, Column], to_name: Callable[[str], str | None]) -> dict[str, Column]:
    renamed: dict[str, Column] = {}
    for key, column in columns.items():
        if (name := to_name(key)) is not None:
            # Some rows may give a feature by name and others by position.
            renamed[name] = column if name not in renamed else renamed[name].fill_missing(column)
    return renamed
