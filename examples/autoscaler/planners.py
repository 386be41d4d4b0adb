"""Planners, which choose the number of containers that one service should have now."""

from collections.abc import Callable
from functools import cache

import daqp
import numpy as np

MAX_SPARE_FRACTION = 0.15  # Of the required containers. Spare containers avoid scaling changes.

# Takes the current container count and the count required at each future step. Returns the new count.
type Planner = Callable[[float, np.ndarray], float]


def plan_exact(current_count: float, required_counts: np.ndarray) -> float:
    return required_counts[0]


def plan_greedy(current_count: float, required_counts: np.ndarray) -> float:
    """Make the smallest change that satisfies the bounds of the next step."""
    return min(max(current_count, required_counts[0]), _compute_max_counts(required_counts[0]))


def plan_smoothed(current_count: float, required_counts: np.ndarray) -> float:
    """Take the first step of the plan that minimizes the sum of squared changes."""
    plan = minimize_squared_changes(current_count, required_counts, _compute_max_counts(required_counts))
    return np.rint(plan[0])  # The bounds are integers, so the rounded count satisfies them.


def minimize_squared_changes(current_count: float, min_counts: np.ndarray, max_counts: np.ndarray) -> np.ndarray:
    """Return the count at each step, within the bounds, by solving a quadratic program."""
    step_count = len(min_counts)
    differences = _build_difference_matrix(step_count)
    bounds = np.array([max_counts, min_counts], float)  # A contiguous copy, because DAQP misreads strided arrays.
    plan, _, exit_flag, _ = daqp.solve(
        differences.T @ differences, -current_count * differences[0], np.empty((0, step_count)), *bounds
    )
    if exit_flag < 1:
        raise ArithmeticError(f"DAQP found no plan between {min_counts} and {max_counts}: exit flag {exit_flag}")
    return plan


@cache
def _build_difference_matrix(step_count: int) -> np.ndarray:
    return np.eye(step_count) - np.eye(step_count, k=-1)


def _compute_max_counts(required_counts: np.ndarray) -> np.ndarray:
    return np.floor((1 + MAX_SPARE_FRACTION) * required_counts + 1e-9)
