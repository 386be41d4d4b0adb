"""A calibration curve over one input, such as the model's own uncertainty."""

from bisect import bisect_left
from typing import override

import msgspec
import numpy as np

from trimtab.columnar.table import Array
from trimtab.estimators.component import BaseComponent, RowPredictor
from trimtab.estimators.inputs import DISTANCE_INDEX

type Estimate = tuple[float, float, float]  # The expected error, and the residual's low and high quantiles.


class Curve(BaseComponent, frozen=True, tag="curve"):
    """Linear interpolation between knots, and constant outside them."""

    input_index: int = msgspec.field(name="input")
    knots: list[float]  # In ascending order.
    values: list[Estimate]  # One for each knot.
    default_estimate: Estimate = msgspec.field(name="otherwise")  # Used if the input is NaN or there are no knots.

    @property
    @override
    def reads_distance(self) -> bool:
        return self.input_index == DISTANCE_INDEX

    @override
    def predict_block(self, vectors: Array) -> Array:
        if not self.knots:
            return np.tile(self.default_estimate, (len(vectors), 1))
        inputs = vectors[:, self.input_index]
        columns = [np.interp(inputs, self.knots, knot_values) for knot_values in zip(*self.values, strict=True)]
        return np.where(np.isnan(inputs)[:, None], self.default_estimate, np.column_stack(columns))

    @override
    def compile_row_predictor(self) -> RowPredictor:
        input_index, knots, values, default_estimate = self.input_index, self.knots, self.values, self.default_estimate

        def predict_row(vector: list[float]) -> Estimate:
            value = vector[input_index]
            if value != value or not knots:
                return default_estimate
            right_index = bisect_left(knots, value)
            if right_index == 0 or right_index == len(knots):
                return values[-1 if right_index else 0]
            left_index = right_index - 1
            left_error, left_low, left_high = values[left_index]
            right_error, right_low, right_high = values[right_index]
            fraction = (value - knots[left_index]) / (knots[right_index] - knots[left_index])
            return (
                left_error + (right_error - left_error) * fraction,
                left_low + (right_low - left_low) * fraction,
                left_high + (right_high - left_high) * fraction,
            )

        return predict_row
