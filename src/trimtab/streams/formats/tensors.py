"""Tensors as rows. All inference protocols are normalized to the keys `instances`, `predictions`, `probabilities`."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from trimtab.streams.formats.format import Unreadable

type Tensors = dict[str, list[Any]]  # By name. A tensor has one entry for each row: a scalar, or a list of scalars.

ROW_FIELDS = frozendict(features="instances[*]", prediction="predictions[*]", probabilities="probabilities[*]")
_MAX_DIMENSION_COUNT = 32
_SCALAR_SHAPES = ([1], [1, 1])
_PREDICTION_TENSOR_NAMES = ("predict", "prediction", "predictions", "label", "output_label", "class", "classes")
_PROBABILITY_TENSOR_NAMES = ("predict_proba", "probabilities", "proba", "probs", "output_probability")


def split_tensor_rows(data: list[Any], shape: Sequence[int]) -> list[Any]:
    """Split row-major `data`, flat or nested, along its first dimension. A row of one element becomes a scalar.

    A dimension of -1 is inferred from `data`. Several of them can be inferred only if `data` is nested.
    """
    if shape in _SCALAR_SHAPES and len(data) == 1 and type(data[0]) is not list:
        return data
    if data and type(data[0]) is list:
        array = np.array(data, object)
        data = array.ravel().tolist()
        if shape.count(-1) > 1 and array.ndim == len(shape):
            shape = [actual if size == -1 else size for size, actual in zip(shape, array.shape, strict=True)]
    if shape.count(-1) == 1 and len(shape) <= _MAX_DIMENSION_COUNT and (known_element_count := -prod(shape)) > 0:
        shape = [len(data) // known_element_count if size == -1 else size for size in shape]
    if min(shape, default=1) < 0 or len(shape) > _MAX_DIMENSION_COUNT or len(data) != prod(shape):
        raise Unreadable("a tensor's data does not match its shape", "tensor_shape")
    width = prod(shape[1:])
    return data if width <= 1 else [data[start : start + width] for start in range(0, len(data), width)]


def build_instances(inputs: Tensors) -> list[Any]:
    """Return each row's features: a list if `inputs` is a single tensor of several columns, otherwise an object."""
    if len(inputs) == 1 and (rows := next(iter(inputs.values()))) and type(rows[0]) is list:
        return rows
    scalars = {name: rows[0] for name, rows in inputs.items() if len(rows) == 1 and type(rows[0]) is not list}
    if scalars and len(scalars) == len(inputs):  # The usual request: one row, with a tensor for each feature.
        return [scalars]
    columns: dict[str, Sequence[Any]] = {}
    for name, rows in inputs.items():
        if rows and type(rows[0]) is list:
            columns |= {f"{name}[{index}]": column for index, column in enumerate(zip(*rows, strict=True))}
        else:
            columns[name] = rows
    if len(set(map(len, columns.values()))) > 1:
        raise Unreadable("its input tensors have different numbers of rows", "tensor_row_count")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def map_output_tensors(outputs: Tensors) -> dict[str, Any]:
    """Return the body's `outputs`, `predictions` and `probabilities`."""
    prediction_name, probability_name = _select_output_names(*outputs)
    return {
        "outputs": outputs,
        "predictions": None if prediction_name is None else outputs[prediction_name],
        "probabilities": None if probability_name is None else outputs[probability_name],
    }


@lru_cache(maxsize=64)
def _select_output_names(*names: str) -> tuple[str | None, str | None]:
    """Return the names of the prediction's tensor and of the probabilities' tensor.

    Tensors are selected by their conventional names. Otherwise the prediction is the only remaining tensor. If several
    remain, such as a mean and a standard deviation, the user's mapping must select one.
    """
    probability_name = next((name for name in names if name.lower() in _PROBABILITY_TENSOR_NAMES), None)
    other_names = [name for name in names if name != probability_name]
    candidate_names = [name for name in other_names if name.lower() in _PREDICTION_TENSOR_NAMES] or other_names
    return candidate_names[0] if len(candidate_names) == 1 else None, probability_name
