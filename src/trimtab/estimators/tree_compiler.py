"""Compile trees to a Python function of nested conditional expressions, which visits only one path in each tree.

The source text is built from a fixed template, integers and floats. No string from a policy or a request is part of it.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from math import inf, nan
from types import CodeType
from typing import Any

# (tree index, first leaf, end leaf) -> (input index, threshold, whether NaN goes to the left, middle leaf).
type Splits = Mapping[tuple[int, int, int], tuple[int, float, bool, int]]

_MAX_INPUT_COUNT = 4_096


def compile_leaf_sum(splits: Splits, leaf_values: Sequence[Sequence[int]]) -> Callable[[list[float]], int]:
    """Return a function from an input vector to the sum, over all trees, of the value of the leaf that it reaches.

    `leaf_values` is by tree and leaf. Raises KeyError or ValueError if `splits` do not form such trees.
    """

    def format_subtree(tree_index: int, first_leaf: int, end_leaf: int) -> str:
        """Return an expression for the index of the leaf that the inputs reach."""
        if end_leaf - first_leaf == 1:
            return f"{first_leaf:d}"
        input_index, threshold, missing_left, middle_leaf = splits[tree_index, first_leaf, end_leaf]
        if not (first_leaf < middle_leaf < end_leaf and 0 <= input_index < _MAX_INPUT_COUNT):
            raise ValueError(f"a split of tree {tree_index} has `input` {input_index} and `middle` {middle_leaf}")
        left = format_subtree(tree_index, first_leaf, middle_leaf)
        right = format_subtree(tree_index, middle_leaf, end_leaf)
        # A comparison with NaN is false.
        if_true, operator, if_false = (right, ">", left) if missing_left else (left, "<=", right)
        if_true = if_true if if_true.isdecimal() else f"({if_true})"  # Parentheses are slow to parse.
        return f"{if_true} if x{input_index:d} {operator} {float(threshold)!r} else {if_false}"

    additions = [
        f"total += values{tree_index}[{format_subtree(tree_index, 0, len(values))}]"
        for tree_index, values in enumerate(leaf_values)
    ]
    input_count = max((input_index for input_index, *_ in splits.values()), default=-1) + 1
    unpacking = f"[{', '.join(f'x{index}' for index in range(input_count))}] = vector[:{input_count}]"
    source = "\n    ".join(["def sum_leaves(vector):", unpacking, "total = 0", *additions, "return total"])
    namespace: dict[str, Any] = {f"values{tree_index}": values for tree_index, values in enumerate(leaf_values)}
    namespace.update(__builtins__={}, inf=inf, nan=nan)
    exec(_compile_source(source), namespace)
    return namespace.pop("sum_leaves")  # type: ignore[no-any-return]


@lru_cache(maxsize=8)
def _compile_source(source: str) -> CodeType:
    """This takes about 10 ms. Guards of one model version share the result, as do forests with the same splits."""
    return compile(source, "<trees>", "exec")
