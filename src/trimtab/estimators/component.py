"""The interface of an estimator's components."""

from collections.abc import Callable

import msgspec

from trimtab.columnar.table import Array

type RowPredictor = Callable[[list[float]], tuple[float, float, float]]


class BaseComponent(msgspec.Struct, frozen=True):
    """A fitted regressor from an input vector, as `trimtab.estimators.inputs` lays it out, to three estimates.

    They are the expected error, and the low and high quantiles of the residual. An input may be NaN, but an estimate
    may not. A new component is a subclass with its own `tag`, added to the union `Component`.
    """

    @property
    def reads_distance(self) -> bool:
        """Whether the estimates depend on the input at DISTANCE_INDEX, which must then be exact."""
        return False

    def predict_block(self, vectors: Array) -> Array:
        """Return the estimates for a matrix of input vectors, with shape (row count, 3)."""
        raise NotImplementedError

    def compile_row_predictor(self) -> RowPredictor:
        """Return a function that equals `predict_block` for one vector, up to rounding. It runs for every request."""
        raise NotImplementedError
