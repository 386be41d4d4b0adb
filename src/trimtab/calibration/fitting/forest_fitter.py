"""Fit the estimator `learned` to the calibration set and the long-term sample, and update its leaves between fits."""

import msgspec
import numpy as np
from msgspec.structs import replace

from trimtab.calibration.fitting.candidate import FitResult
from trimtab.calibration.fitting.forest import fill_leaves, grow_trees
from trimtab.calibration.fitting.leaves import (
    compute_held_out_errors,
    compute_leaf_errors,
    compute_leaf_estimates,
    select_leaf_values,
)
from trimtab.calibration.fitting.training_set import TrainingSet
from trimtab.calibration.fitting.weightings import (
    SPLIT_WEIGHTING,
    WEIGHTINGS,
    WeightingLosses,
    compute_burst_factors,
)
from trimtab.columnar.table import Array
from trimtab.estimators.forest import Forest

_MIN_SHARE = 0.01  # A weighting with a smaller share is left out of the held-out errors.


class FittedForest(msgspec.Struct, frozen=True):
    forest: Forest
    leaf_estimates: Array  # (weighting, tree, leaf, 3). The leaves of `forest` are a blend of these.
    is_in_bag: Array  # (tree, row), for the rows of the calibration set: whether the tree chose its splits on the row.


class ForestFitter(msgspec.Struct):
    """All weightings share the trees' splits, so their blend is one forest, and costs a guard no more than one does."""

    fitted: FittedForest | None = None
    losses: WeightingLosses = msgspec.field(default_factory=WeightingLosses)

    def evaluate_weightings(self, held_out: TrainingSet) -> None:
        """`held_out` holds rows that the last fit did not use, encoded for its forest."""
        if self.fitted:
            row_leaves = self.fitted.forest.find_leaves(held_out.vectors)
            estimates = [select_leaf_values(values, row_leaves).mean(axis=0) for values in self.fitted.leaf_estimates]
            self.losses.add_losses(np.array(estimates), held_out)

    def fit_forest(
        self, training_set: TrainingSet, recent_count: int, new_count: int | None, *, has_changed: bool
    ) -> FitResult:
        """Return the forest, and the held-out errors of the last `recent_count` rows, which are the calibration set.

        `training_set.weights` must not decay with age. With `new_count`, the number of labels since the last fit, that
        fit's splits are kept. `has_changed` says that the errors have just changed, which the losses do not show yet.
        """
        row_count, recent = len(training_set.residuals), slice(-recent_count, None)
        weights = training_set.weights * [
            weighting.compute_weights(row_count, recent_count) for weighting in WEIGHTINGS
        ]
        split_index = WEIGHTINGS.index(SPLIT_WEIGHTING)
        if self.fitted and new_count is not None:
            forest, is_in_bag = self.fitted.forest, np.pad(self.fitted.is_in_bag, ((0, 0), (0, new_count)))
        else:
            forest, is_in_bag = grow_trees(replace(training_set, weights=weights[split_index]))
        row_leaves, errors = forest.find_leaves(training_set.vectors), np.abs(training_set.residuals)
        leaf_errors, leaf_weights = compute_leaf_errors(training_set, row_leaves, weights)
        expected_errors = select_leaf_values(leaf_errors[split_index], row_leaves).mean(axis=0)
        # The expected errors still include a burst, so that the inputs on which it occurred stay uncertain.
        bound_weights = weights * compute_burst_factors(errors, expected_errors)
        estimates = compute_leaf_estimates(training_set, row_leaves, leaf_errors, bound_weights)
        shares = self.losses.compute_shares(has_changed=has_changed)
        forest = fill_leaves(forest, np.einsum("wtlo,ow->tlo", estimates, shares[[0, 1, 1]]))
        self.fitted = FittedForest(forest, estimates, is_in_bag := is_in_bag[:, recent].copy())
        indices = np.flatnonzero(shares[0] >= _MIN_SHARE)
        held_out_errors = [
            compute_held_out_errors(
                errors[recent],
                weights[index, recent],
                row_leaves[:, recent],
                is_in_bag,
                leaf_errors[index],
                leaf_weights[index],
            )
            for index in indices
        ]
        return FitResult(forest, np.average(held_out_errors, 0, shares[0, indices]))
