"""An ensemble of small decision trees. A block is evaluated with bit masks, in the manner of QuickScorer.

For each input, one binary search finds a mask of the leaves that its value can reach in every tree. The AND of the
masks of all inputs leaves one bit set for each tree. One row is faster through `tree_compiler`.
"""

from functools import cached_property
from typing import override

import msgspec
import numpy as np

from trimtab.columnar.table import Array
from trimtab.estimators.component import BaseComponent, RowPredictor
from trimtab.estimators.tree_compiler import compile_leaf_sum

MAX_LEAF_COUNT = 64  # A tree's leaves are the bits of one uint64.
MAX_LEAF_VALUE = 2**28
_FIELD_BITS = 40  # The one-row path packs a leaf's three values into one integer, in fields of this width.
_FIELD_MASK = (1 << _FIELD_BITS) - 1
_HIGH_FIELD_SHIFT = 2 * _FIELD_BITS
_ALL_BITS = np.uint64(2**64 - 1)


class Forest(BaseComponent, frozen=True, dict=True, tag="forest"):
    """The fields from `tree_indices` to `end_leaves` have one entry for each split, over all trees.

    A tree's leaves are numbered from left to right. A split sends a value that is at most its threshold to the leaves
    `first:middle`, and a larger value to the leaves `middle:end`.
    """

    tree_indices: list[int] = msgspec.field(name="tree")
    input_indices: list[int] = msgspec.field(name="input")
    thresholds: list[float] = msgspec.field(name="threshold")
    missing_left: list[bool]  # Whether NaN goes to the left.
    first_leaves: list[int] = msgspec.field(name="first")
    middle_leaves: list[int] = msgspec.field(name="middle")
    end_leaves: list[int] = msgspec.field(name="last")
    # By tree and leaf, the three estimates as multiples of `unit`. Integers sum exactly, in any order.
    leaves: list[list[tuple[int, int, int]]]
    unit: float

    @cached_property
    def _mask_tables(self) -> list[tuple[int, Array, Array]]:
        """For each input that has a split: its index, its bin edges, and the reachable leaves by bin and tree."""
        prefix_masks = np.array([(1 << leaf_count) - 1 for leaf_count in range(MAX_LEAF_COUNT + 1)], np.uint64)
        left_masks = prefix_masks[self.middle_leaves] ^ prefix_masks[self.first_leaves]
        right_masks = prefix_masks[self.end_leaves] ^ prefix_masks[self.middle_leaves]
        tree_indices, input_indices = np.array(self.tree_indices), np.array(self.input_indices)
        thresholds, missing_left = np.array(self.thresholds), np.array(self.missing_left)
        tables = []
        for input_index in np.unique(input_indices).tolist():
            splits = np.flatnonzero(input_indices == input_index)
            splits = splits[np.argsort(thresholds[splits], kind="stable")]
            # The split of rank r lies between bins r and r + 1. A value above it cannot reach its left leaves, and a
            # value at or below it cannot reach its right leaves.
            ranks = np.arange(len(splits))
            above_masks, below_masks = np.full((2, len(splits) + 1, len(self.leaves)), _ALL_BITS)
            above_masks[ranks + 1, tree_indices[splits]] = ~left_masks[splits]
            below_masks[ranks, tree_indices[splits]] = ~right_masks[splits]
            bin_masks = np.bitwise_and.accumulate(above_masks) & np.bitwise_and.accumulate(below_masks[::-1])[::-1]
            nan_mask = np.bitwise_and.reduce(np.where(missing_left[splits, None], below_masks[:-1], above_masks[1:]))
            # NaN sorts after infinity, so it needs no test of its own.
            tables.append((input_index, np.append(thresholds[splits], np.inf), np.vstack([bin_masks, nan_mask])))
        return tables

    @cached_property
    def _leaf_values(self) -> Array:
        """The estimates of a leaf are in row `tree_index * MAX_LEAF_COUNT + leaf_index`."""
        values = np.zeros((len(self.leaves), MAX_LEAF_COUNT, 3))
        for tree_index, tree_leaves in enumerate(self.leaves):
            values[tree_index, : len(tree_leaves)] = tree_leaves
        return values.reshape(-1, 3)

    @cached_property
    def _all_leaves_masks(self) -> Array:
        """For each tree, a mask with one bit for each leaf that it has."""
        return np.array([(1 << len(tree_leaves)) - 1 for tree_leaves in self.leaves], "<u8")

    def replace_leaves(self, leaves: list[list[tuple[int, int, int]]], unit: float) -> Forest:
        """Return a forest with the same splits, which shares this one's mask tables."""
        forest = msgspec.structs.replace(self, leaves=leaves, unit=unit)
        vars(forest)["_mask_tables"] = self._mask_tables
        return forest

    def find_leaves(self, vectors: Array) -> Array:
        """Return the index of each row's leaf in each tree, as a (tree, row) matrix."""
        reachable = np.tile(self._all_leaves_masks, (len(vectors), 1))
        for input_index, edges, masks in self._mask_tables:
            reachable &= masks.take(edges.searchsorted(vectors[:, input_index]), axis=0)
        return np.asarray(np.bitwise_count(reachable - 1).T)

    @override
    def predict_block(self, vectors: Array) -> Array:
        leaf_indices = self.find_leaves(vectors) + np.arange(len(self.leaves))[:, None] * MAX_LEAF_COUNT
        return np.asarray(self._leaf_values.take(leaf_indices, axis=0).sum(axis=0) * self.unit)

    @override
    def compile_row_predictor(self) -> RowPredictor:
        """Raises ValueError or KeyError if the fields do not describe trees that `predict_block` can evaluate."""
        leaf_counts = [*map(len, self.leaves)]
        if max(leaf_counts) > MAX_LEAF_COUNT or len(self.thresholds) != sum(leaf_counts) - len(leaf_counts):
            raise ValueError(f"a tree must have at most {MAX_LEAF_COUNT} leaves, and one split fewer than leaves")
        keys = zip(self.tree_indices, self.first_leaves, self.end_leaves, strict=True)
        tests = zip(self.input_indices, self.thresholds, self.missing_left, self.middle_leaves, strict=True)
        packed_leaves = [[_pack_estimates(*leaf) for leaf in tree_leaves] for tree_leaves in self.leaves]
        sum_leaves = compile_leaf_sum(dict(zip(keys, tests, strict=True)), packed_leaves)
        unit, total_offset = self.unit, MAX_LEAF_VALUE * len(self.leaves)

        def predict_row(vector: list[float]) -> tuple[float, float, float]:
            total = sum_leaves(vector)
            return (
                (total & _FIELD_MASK) * unit,
                ((total >> _FIELD_BITS & _FIELD_MASK) - total_offset) * unit,
                ((total >> _HIGH_FIELD_SHIFT) - total_offset) * unit,
            )

        return predict_row


def _pack_estimates(error: int, low: int, high: int) -> int:
    """The quantiles are offset by MAX_LEAF_VALUE, so that no field is negative."""
    return error + (low + MAX_LEAF_VALUE << _FIELD_BITS) + (high + MAX_LEAF_VALUE << _HIGH_FIELD_SHIFT)
