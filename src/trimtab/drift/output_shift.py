"""Compare the distribution of a version's predictions or decisions with the reference."""

import msgspec
import numpy as np

from trimtab.calibration.policy_reason import format_percent
from trimtab.columnar.table import Array
from trimtab.columnar.values import format_number
from trimtab.detection.descriptions import CategoryFormatter, describe_shift
from trimtab.detection.profile import BIN_COUNT, Profile
from trimtab.status import Cause
from trimtab.streams.schema import Schema

_LARGE_SHIFT_MARGIN = 0.15  # Above the control limit.
_MIN_COMMON_SHARE = 0.2


class OutputShift(msgspec.Struct, frozen=True):
    cause: Cause
    is_large: bool


def find_output_shift(
    schema: Schema, name: str, profile: Profile | None, outcomes: Array, *, reports_stopped_values: bool = False
) -> OutputShift | None:
    """Return how a window's `outcomes` differ from their one-column `profile`, or None if they are within its limit."""
    if profile is None:
        return None
    shares = profile.compute_shares(outcomes[:, None])
    shift, limit = float(profile.compute_shift(shares)[0]), float(profile.shift_limit[0])
    if shift <= limit and not (reports_stopped_values and shift > 0 and _has_stopped_value(profile, shares)):
        return None

    def format_outcome(outcome: float) -> str:
        column = schema.decode_outcomes(np.array([outcome]))
        return format_number(outcome) if column.codes is None else column.categories[column.codes[0]]

    if profile.is_categorical[0]:
        detail = _describe_category_changes(profile, name, outcomes, format_outcome)
    else:
        detail = describe_shift(profile, 0, name, outcomes, shares, format_outcome)
    return OutputShift(Cause(name, shift, detail), shift > limit + _LARGE_SHIFT_MARGIN)


def find_score_shift(profile: Profile | None, uncertainties: Array) -> Cause | None:
    """Compare a window's `Rows.model_uncertainty` with its one-column `profile`."""
    if profile is None:
        return None
    shares = profile.compute_shares(uncertainties[:, None])
    if (shift := float(profile.compute_shift(shares)[0])) <= profile.shift_limit[0]:
        return None
    detail = describe_shift(profile, 0, "the probability of a wrong class", uncertainties, shares, format_number)
    return Cause("probabilities", shift, f"by the model's own scores, {detail}")


def _has_stopped_value(profile: Profile, shares: Array) -> bool:
    """Whether a common value has almost disappeared. The loss of one value in four is a shift of only 0.25."""
    current, reference = (row[0, :BIN_COUNT] / max(row[0, :BIN_COUNT].sum(), 1e-9) for row in (shares, profile.shares))
    lower_bounds = reference - profile.max_reference_shift[0]  # No window of the reference had a smaller share.
    was_common = (reference >= _MIN_COMMON_SHARE) & (lower_bounds >= _MIN_COMMON_SHARE / 4)
    return bool((was_common & (current <= lower_bounds / 4)).any())


def _describe_category_changes(profile: Profile, name: str, outcomes: Array, format_outcome: CategoryFormatter) -> str:
    """Name the value whose share rose most, even if the reference lacks it, and the one whose share fell most."""
    values, counts = np.unique(outcomes[~np.isnan(outcomes)], return_counts=True)
    current = dict(zip(values.tolist(), (counts / len(outcomes)).tolist(), strict=True))
    binned_values = zip(profile.edges[0].tolist(), profile.shares[0].tolist(), strict=False)
    reference = {value: share for value, share in binned_values if not np.isnan(value)}
    changes = {value: current.get(value, 0) - reference.get(value, 0) for value in (*current, *reference)}
    risen, fallen = max(current, key=changes.__getitem__), min(reference, key=changes.__getitem__)
    # The profile has individual shares for only the most frequent values.
    has_known_share = risen in reference or not profile.shares[0, BIN_COUNT - 1]
    reference_text = format_percent(reference.get(risen, 0)) if has_known_share else "rare or new"
    detail = f"{name} = {format_outcome(risen)} in {format_percent(current[risen])} of requests, was {reference_text}"
    if changes[fallen] >= 0:
        return detail
    return (
        f"{detail}; {format_outcome(fallen)} in {format_percent(current.get(fallen, 0))}, "
        f"was {format_percent(reference[fallen])}"
    )
