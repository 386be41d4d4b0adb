"""90% bounds of estimates: sampling noise, widened by the errors of past estimates."""

from math import isfinite, sqrt

import msgspec
from scipy.special import stdtrit

_UPPER_PROBABILITY = 0.95
PRIOR_ERROR_RATIO = 2.0  # It has the weight of one window.
_MAX_ERROR_RATIO = 50.0  # It limits how long one corrupt window widens the bounds.
_DECAY_PER_WINDOW = 0.9


class ErrorHistory(msgspec.Struct):
    """An EWMA of one metric's squared errors, each in units of its estimate's sampling noise."""

    squared_ratio_sum: float = PRIOR_ERROR_RATIO**2
    weight: float = 1.0

    def add_error(self, error: float, noise: float, labeled_share: float) -> None:
        """`noise` is a standard deviation. A realized value from only `labeled_share` of the rows has more of it."""
        if noise > 0 and isfinite(error):
            squared_ratio = min(abs(error) / noise * sqrt(labeled_share), _MAX_ERROR_RATIO) ** 2
            self.squared_ratio_sum = _DECAY_PER_WINDOW * self.squared_ratio_sum + squared_ratio
            self.weight = _DECAY_PER_WINDOW * self.weight + 1

    def get_width_factor(self) -> float:
        """Return the distance from an estimate to each bound, in units of its sampling noise.

        It uses Student's t distribution, because the size of the errors is itself estimated from few windows.
        """
        return float(stdtrit(self.weight + 1, _UPPER_PROBABILITY)) * sqrt(max(self.squared_ratio_sum / self.weight, 1))
