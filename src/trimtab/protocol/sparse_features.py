"""Keep features that few rows have in sparse form, so that a table's size follows its values and not its names."""

from collections import Counter
from collections.abc import Callable, Sequence, Set
from itertools import chain
from typing import Any

from msgspec.structs import replace

from trimtab.columnar.column import Column
from trimtab.columnar.sparse import SparseColumns
from trimtab.columnar.values import to_feature_name
from trimtab.protocol.blocks import MAX_FEATURE_COUNT, Predictions
from trimtab.protocol.events import build_columns, build_selected_columns, build_uniform_columns

_MAX_DENSE_COLUMN_COUNT = 128
_MIN_DENSE_SHARE = 1 / 8  # Of the rows, for a feature of a wider table to get a dense column.


def build_mixed_columns(
    rows: Sequence[dict[Any, Any]], to_name: Callable[[Any], str | None], other_column_count: int = 0
) -> tuple[dict[str, Column], SparseColumns | None]:
    """Like `build_columns`, but if there are many keys, those that few rows have are returned in sparse form.

    `other_column_count` is the number of dense columns that the table gets from elsewhere.
    """
    max_column_count = MAX_FEATURE_COUNT - other_column_count
    if (columns := build_uniform_columns(rows, to_name, max_column_count)) is not None:
        return columns, None
    counts = Counter(chain.from_iterable(rows))
    min_dense_count = _MIN_DENSE_SHARE * len(rows) if len(counts) + other_column_count > _MAX_DENSE_COLUMN_COUNT else 0
    rare_keys = [key for key, count in counts.items() if count < min_dense_count]
    if not rare_keys:
        return build_columns(rows, to_name, max_column_count), None
    name_by_key = {key: name for key in rare_keys if (name := to_name(key)) is not None}
    dense_keys = [key for key, count in counts.most_common(max_column_count) if count >= min_dense_count]
    return build_selected_columns(rows, dense_keys, to_name), SparseColumns.from_rows(rows, name_by_key)


def build_attributions(rows: Sequence[dict[Any, Any] | None]) -> dict[str, Column]:
    """Attributions that would be sparse are left out, as those features are too rare to be among the important."""
    return build_mixed_columns([row or {} for row in rows], to_feature_name)[0] if any(rows) else {}


def expand_features[T: Predictions](predictions: T, selected_names: Set[str] | None = None) -> T:
    """Return `predictions` with the selected features, or all, as dense columns, and with no others."""
    if predictions.sparse_features is None and (
        selected_names is None or predictions.features.keys() <= selected_names
    ):
        return predictions
    features = {
        name: column
        for name, column in predictions.features.items()
        if selected_names is None or name in selected_names
    }
    if predictions.sparse_features is not None:
        for name, column in predictions.sparse_features.expand_columns(selected_names):
            features[name] = features[name].fill_missing(column) if name in features else column
    return replace(predictions, features=features, sparse_features=None)
