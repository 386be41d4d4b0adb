"""The arguments of `Guard.check_many`, split into batches and converted to tables."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import repeat
from typing import Any

import msgspec
import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.containers import SCALAR_TYPES, get_table_columns, to_array, to_scalar
from trimtab.columnar.table import Array
from trimtab.columnar.values import to_feature_name
from trimtab.estimators.tasks import TASKS
from trimtab.guard.telemetry import ROWS_PER_BLOCK
from trimtab.protocol.blocks import MAX_FEATURE_COUNT, MAX_ID_BYTES, Predictions
from trimtab.protocol.events import build_predictions, to_class_probabilities
from trimtab.protocol.naming import get_positional_names, to_named_features
from trimtab.protocol.policy import FeatureNaming, PolicyBundle

MIN_VECTORIZED_ROW_COUNT = 64  # A smaller batch is faster row by row.
_VECTORIZED_KEYWORDS = frozenset({"probabilities", "uncertainty"})


class RequestBatch(msgspec.Struct):
    """At most ROWS_PER_BLOCK requests, with their values as the service passed them."""

    request_ids: list[Any]
    # A matrix, columns by name, or a list of rows. `iterate_rows` does not accept a column that is already a `Column`.
    features: Array | dict[Any, Any] | list[Any]
    predictions: list[Any]
    keyword_columns: dict[str, list[Any]]  # By keyword of `Guard.check`.

    @property
    def is_vectorizable(self) -> bool:
        has_enough_rows = len(self.request_ids) >= MIN_VECTORIZED_ROW_COUNT
        return has_enough_rows and self.keyword_columns.keys() <= _VECTORIZED_KEYWORDS

    def build_table(self, bundle: PolicyBundle, naming: FeatureNaming, time: float | Array) -> Predictions | None:
        """Return the batch as a table, or None if a row needs `Guard.check`.

        That is so for an invalid value, an id that is too long, too many features, or a class that the policy lacks.
        `time` is the Unix time of all rows, or of each.
        """
        try:
            feature_columns = _build_feature_columns(self.features, naming)
            feature_rows = [] if feature_columns else _build_feature_rows(self.features, naming)
            probabilities = [
                None if row is None else to_class_probabilities(row, naming.classes)
                for row in self.keyword_columns.get("probabilities", ())
            ]
            timestamps = np.full(len(self.request_ids), time)
            uncertainties = _to_scalars(self.keyword_columns.get("uncertainty", []))
            table = build_predictions(
                self.request_ids, timestamps, feature_rows, self.predictions, probabilities, uncertainties
            )
        except Exception:  # The special methods of a value may raise any error.
            return None
        table.features = feature_columns or table.features
        if table.ids.itemsize > MAX_ID_BYTES or len(table.features) >= MAX_FEATURE_COUNT:
            return None
        has_open_classes = TASKS[bundle.estimator.task].has_classes and not bundle.policy.score_rule
        if has_open_classes and not _has_only_known_classes(table, bundle.policy.classes):
            return None
        return table

    def iterate_rows(self) -> Iterator[tuple[Any, Any, Any, dict[str, Any]]]:
        """Return each row's arguments for `Guard.check`: the id, the features, the prediction and the keywords."""
        if isinstance(self.features, dict):
            feature_rows = _transpose_columns({name: column.tolist() for name, column in self.features.items()})
        else:
            feature_rows = _to_list(self.features)
        keyword_rows = _transpose_columns(self.keyword_columns)
        return zip(self.request_ids, feature_rows, self.predictions, keyword_rows, strict=False)


def split_requests(
    request_ids: Iterable[Any],
    features: Any,
    predictions: Iterable[Any],
    keyword_columns: Mapping[str, Iterable[Any] | None],
) -> Iterator[RequestBatch]:
    """Yield the requests in order. Raises ValueError, before the first batch, if the arguments differ in length."""
    features = _convert_features(features)
    id_list, prediction_list = _to_list(request_ids), _to_scalars(_to_list(predictions))
    columns = {keyword: _to_list(values) for keyword, values in keyword_columns.items() if values is not None}
    feature_columns = features.values() if isinstance(features, dict) else [features]
    for name, values in (*zip(repeat("features"), feature_columns), ("predictions", prediction_list), *columns.items()):
        if len(values) != len(id_list):
            raise ValueError(f"{name} must have the same length as request_ids, {len(id_list)}, got {len(values)}")
    for start in range(0, len(id_list), ROWS_PER_BLOCK):
        row_slice = slice(start, start + ROWS_PER_BLOCK)
        yield RequestBatch(
            request_ids=id_list[row_slice],
            features=(
                {name: column[row_slice] for name, column in features.items()}
                if isinstance(features, dict)
                else features[row_slice]
            ),
            predictions=prediction_list[row_slice],
            keyword_columns={keyword: values[row_slice] for keyword, values in columns.items()},
        )


def _to_list(values: Any) -> list[Any]:
    """Return one entry for each row. A row of a matrix or a data frame is a list."""
    if hasattr(values, "tolist") and not hasattr(values, "columns"):
        return values.tolist()  # type: ignore[no-any-return]
    return to_array(values).tolist() if hasattr(values, "__array__") else list(values)


def _to_scalars(values: list[Any]) -> list[Any]:
    return values if set(map(type, values)) <= SCALAR_TYPES else [*map(to_scalar, values)]


def _convert_features(features: Any) -> Any:
    """Return the `features` of `Guard.check_many` in one of the forms of `RequestBatch.features`."""
    if columns := (features if isinstance(features, Mapping) else get_table_columns(features)):
        return {name: _convert_feature_column(column) for name, column in columns.items()}
    return to_array(features) if len(getattr(features, "shape", ())) == 2 else list(features)


def _convert_feature_column(column: Any) -> Array:
    array = to_array(column) if hasattr(column, "__array__") else np.fromiter(column, object)
    return array[:, 0] if array.shape[1:] == (1,) else array


def _transpose_columns(columns: Mapping[Any, list[Any]]) -> Iterable[dict[Any, Any]]:
    """Return a dict for each row. Without columns, the result is an infinite sequence of empty dicts."""
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)] or repeat({})


def _build_feature_columns(features: Any, naming: FeatureNaming) -> dict[str, Column]:
    """Return the columns of a matrix or a data frame. The result is empty for a list of rows."""
    named_columns: Iterable[tuple[Any, Any]]
    if isinstance(features, np.ndarray) and features.ndim == 2:
        named_columns = zip(naming.features or get_positional_names(features.shape[1]), features.T, strict=True)
    else:
        named_columns = features.items() if isinstance(features, dict) else ()
    return {to_feature_name(name): _build_column(values) for name, values in named_columns}


def _build_column(values: Array | Column) -> Column:
    if isinstance(values, Column):
        return values
    if values.ndim == 1 and values.dtype.kind in "fiu":
        with np.errstate(over="ignore"):  # A long double can exceed the range of a float.
            return Column.from_numbers(values.astype(float))
    return Column.from_values(values.tolist())


def _build_feature_rows(rows: Iterable[Any], naming: FeatureNaming) -> list[dict[Any, Any]]:
    return [row if type(row) is dict else to_named_features(row, naming.features) for row in rows]


def _has_only_known_classes(table: Predictions, known_classes: list[str]) -> bool:
    table_classes = {*table.prediction.to_classes().categories, *table.probabilities}
    return bool(known_classes) and table_classes <= set(known_classes)
