"""How much old rows count beside recent ones. Several weightings are fitted, and held-out losses blend them."""

from typing import NamedTuple

import msgspec
import numpy as np
from scipy.special import xlogy

from trimtab.calibration.fitting.training_set import TrainingSet
from trimtab.calibration.quantiles import compute_decay_weights
from trimtab.columnar.table import Array

_MIN_WEIGHT = 1e-4  # Not 0, so that a leaf without recent rows uses its old ones.
_LOSS_HALF_LIFE_LABELS = 6_000
_LOSS_TEMPERATURE = 0.005  # A weighting's share falls by a factor of e for each such relative excess of its loss.
_MIN_EXPECTED_ERROR_SHARE = 0.01  # Of the typical error. It keeps the deviance finite.
_MIN_HELD_OUT_ROWS = 20
_BLOCK_ROWS = 125
_BURST_ERROR_FACTOR = 3.0
_MAX_ERROR_RATIO = 10.0  # To the expected error. One outlier must not make its block a burst.


class Weighting(NamedTuple):
    half_life_labels: float  # Of the decaying weight of the calibration set's rows. The latest has 1.
    constant_weight: float  # Added for every row, including those of the long-term sample.

    def compute_weights(self, row_count: int, recent_count: int) -> Array:
        """The last `recent_count` rows are those of the calibration set."""
        weights = np.full(row_count, self.constant_weight + _MIN_WEIGHT)
        weights[row_count - recent_count :] += compute_decay_weights(recent_count, self.half_life_labels)
        return weights


DEFAULT_WEIGHTING = Weighting(2_500, 0.0)
SPLIT_WEIGHTING = Weighting(2_500, 0.15)  # For choosing the splits, which all weightings share.
WEIGHTINGS = (Weighting(600, 0.0), DEFAULT_WEIGHTING, SPLIT_WEIGHTING, Weighting(2_500, 5.0))


class WeightingLosses(msgspec.Struct):
    """Exponentially decayed sums of each weighting's held-out loss, relative to the mean of all weightings."""

    # (output, weighting). The two outputs are the expected error and the residual bounds.
    sums: Array = msgspec.field(default_factory=lambda: np.zeros((2, len(WEIGHTINGS))))

    def add_losses(self, estimates: Array, held_out: TrainingSet) -> None:
        """`estimates` is a (weighting, row, 3) array for the rows of `held_out`."""
        if (row_count := len(held_out.residuals)) < _MIN_HELD_OUT_ROWS:
            return
        losses = np.array([_compute_losses(values, held_out) for values in estimates]).T + 1e-300
        decay = 0.5 ** (row_count / _LOSS_HALF_LIFE_LABELS)
        self.sums = decay * self.sums + row_count * losses / losses.mean(axis=1, keepdims=True)

    def compute_shares(self, *, has_changed: bool) -> Array:
        """Return each weighting's share of each output. With `has_changed`, the long-term sample gets none."""
        if not self.sums.any():
            return np.array([[weighting == DEFAULT_WEIGHTING for weighting in WEIGHTINGS]] * 2, float)
        is_excluded = [has_changed and weighting.constant_weight > 0 for weighting in WEIGHTINGS]
        losses = np.where(is_excluded, np.inf, self.sums / self.sums.mean(axis=1, keepdims=True))
        shares = np.exp((losses.min(axis=1, keepdims=True) - losses) / _LOSS_TEMPERATURE)
        return np.asarray(shares / shares.sum(axis=1, keepdims=True))


def _compute_losses(estimates: Array, held_out: TrainingSet) -> tuple[float, float]:
    """Return the Poisson deviance of the expected errors, and the task's loss."""
    errors, expected_errors = (
        np.abs(held_out.residuals),
        estimates[:, 0] + _MIN_EXPECTED_ERROR_SHARE * held_out.typical_error,
    )
    deviance = float(held_out.weights @ (xlogy(errors, errors / expected_errors) - errors + expected_errors))
    return deviance, held_out.compute_calibrated_loss(estimates)


def compute_burst_factors(errors: Array, expected_errors: Array) -> Array:
    """Return a weight factor for each row, which is near 0 in a burst of errors that has ended, and otherwise 1.

    Rows are oldest first. A burst is a block of rows whose errors, relative to `expected_errors`, are several times
    those of both the latest block and the lower quartile of all blocks. The blocks beside it count too.
    """
    blocks = np.arange(len(errors))[::-1] // _BLOCK_ROWS  # The latest block is 0.
    error_sums = np.bincount(blocks, np.minimum(errors, _MAX_ERROR_RATIO * expected_errors))
    levels = error_sums / np.maximum(np.bincount(blocks, expected_errors), 1e-300)
    is_burst = levels > _BURST_ERROR_FACTOR * max(levels[0], np.quantile(levels, 0.25))
    is_excluded = np.convolve(is_burst, np.ones(3))[1:-1] > 0
    is_excluded[0] = False
    return np.where(is_excluded[blocks], _MIN_WEIGHT, 1.0)
