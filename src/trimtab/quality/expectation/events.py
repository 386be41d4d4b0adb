"""Kinds of error, with their observed and expected counts."""

import msgspec
import numpy as np

from trimtab.columnar.table import Array

# The CUSUM does not accumulate below about 1.6 times the expected count, so this much error in an expectation is safe.
_TOLERATED_EXPECTATION_ERROR = 1.5


class Event(msgspec.Struct, frozen=True):
    """Something that can happen to a labeled row."""

    description: str  # A plural noun phrase, for messages. It also identifies the event in stored state.
    metric: str  # The metric in which a user sees this event.
    alarm_ratio: float  # Of observed to expected counts. Below 1, too few occurrences are the problem.
    class_name: str | None = None


class EventCounts(msgspec.Struct, frozen=True, kw_only=True):
    """Weighted counts over some rows. The first event is the primary one, which is also tested in each slice."""

    events: list[Event]
    observed: Array
    expected: Array
    is_primary_event: Array  # For each row.
    primary_probabilities: Array  # For each row.
    # Tests that add up the evidence of two disjoint events, given by their indices.
    joint_events: list[tuple[Event, int, int]] = []


def compute_safety_factors(reference_observed: Array, reference_expected: Array, alarm_ratios: Array) -> Array:
    """Return the factors by which to scale expected counts, to allow for the reference's sampling error and misfit.

    A factor is 1 unless a two-sigma Poisson bound on the reference's own ratio is outside the tolerated error.
    """
    deviations, expected = 2 * np.sqrt(reference_observed), reference_expected + 0.5
    upper_ratios = (reference_observed + deviations + 1) / expected
    lower_ratios = np.maximum(reference_observed - deviations, 0) / expected
    return np.where(
        alarm_ratios > 1,
        np.maximum(upper_ratios / _TOLERATED_EXPECTATION_ERROR, 1),
        np.minimum(lower_ratios * _TOLERATED_EXPECTATION_ERROR, 1),
    )
