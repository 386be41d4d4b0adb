"""The interface of a fitted distribution of the label, given a prediction and its features."""

from typing import ClassVar, Self

import msgspec
import numpy as np

from trimtab.calibration.context import ModelContext
from trimtab.columnar.table import Array
from trimtab.quality.metrics.estimation.bounds import PRIOR_ERROR_RATIO
from trimtab.quality.metrics.estimation.training_data import LabelModelRows


class BaseLabelModel(msgspec.Struct, frozen=True):
    # The assumed error of an estimate before any has been evaluated, in units of its sampling noise.
    prior_error_ratio: ClassVar[float] = PRIOR_ERROR_RATIO

    @classmethod
    def fit_model(cls, context: ModelContext, data: LabelModelRows, rng: np.random.Generator) -> Self:
        """`data` is oldest first, and all its outcomes are valid."""
        raise NotImplementedError

    def draw_labels(
        self, context: ModelContext, data: LabelModelRows, uniforms: Array, rng: np.random.Generator
    ) -> Array:
        """Return an encoded label for each of `uniforms`, which are draws by rows and lie in [0, 1)."""
        raise NotImplementedError
