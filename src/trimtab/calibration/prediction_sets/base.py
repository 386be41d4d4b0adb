"""The interface behind which calibration keeps everything that differs between intervals and class sets."""

from abc import ABC, abstractmethod

import msgspec

from trimtab.calibration.context import ModelContext
from trimtab.calibration.interval_forecast import IntervalForecast
from trimtab.columnar.table import Array
from trimtab.estimators.estimator import Estimates
from trimtab.protocol.policy import Rule
from trimtab.streams.rows import Rows


class SortedResiduals(msgspec.Struct, frozen=True):
    """A training set's residuals in ascending order."""

    row_indices: Array  # Each one's index in the training set.
    values: Array
    weights: Array  # (weighting, residual).


class PredictionSetMethod(ABC):
    """The conformal method for one `PredictionSetKind`. Instances are stateless, and `rows` are labeled."""

    has_width: bool  # Whether `max_width` and `max_relative_width` apply.

    @abstractmethod
    def find_misses(self, context: ModelContext, rows: Rows) -> tuple[Array, Array]:
        """Return a mask of the rows that were served a set, and a (tail, row) mask of the labels outside theirs."""

    @abstractmethod
    def calibrate_split(self, context: ModelContext, rows: Rows, rule: Rule) -> Rule:
        """Return `rule` with the set parameters of split conformal prediction, which uses no error estimator."""

    @abstractmethod
    def calibrate_adaptive(
        self,
        context: ModelContext,
        rows: Rows,
        weights: Array,
        levels: list[float],
        rule: Rule,
        forecast: IntervalForecast,
        *,
        use_estimates: bool,
    ) -> Rule:
        """Return `rule` with set parameters from the latest `rows`, at one quantile level for each tail.

        With `use_estimates`, conformal scores are relative to the estimates that are stored in `rows`. `forecast` is
        the segment's state between calls, which this method may update.
        """

    @abstractmethod
    def update_stored_estimates(self, context: ModelContext, rows: Rows, refitted: Estimates) -> Rows:
        """Return `rows` with the `refitted` estimates wherever those give a better conformal score."""

    @abstractmethod
    def compute_bound_deviations(self, rows: Rows, residuals: Array) -> list[Array]:
        """Return per-row statistics that have a mean of 0 if the residual bounds stored in `rows` are unbiased."""

    @abstractmethod
    def compute_residual_bounds(
        self,
        residuals: SortedResiduals,
        groups: Array,
        group_count: int,
        tail_probability: float,
        margin: float | Array,
    ) -> tuple[Array, Array]:
        """Return each group's low and high residual quantile, widened by `margin`, or zeros if sets do not use them.

        Both are (weighting, group) matrices. `groups` holds each row's group index, in the order of the training set.
        """
