"""Text for alert summaries: bins, shifts, causes and durations."""

from collections.abc import Callable, Sequence

import numpy as np

from trimtab.calibration.policy_reason import format_percent
from trimtab.columnar.table import Array
from trimtab.columnar.values import format_number
from trimtab.detection.profile import BIN_COUNT, MISSING_BIN, Profile
from trimtab.protocol.events import EMBEDDING_NAMES
from trimtab.status import Cause
from trimtab.streams.schema import Schema

type CategoryFormatter = Callable[[float], str]  # From a category's code to its name.
MAX_CAUSE_COUNT = 5


def get_category_formatter(schema: Schema, column_index: int) -> CategoryFormatter:
    """For a numeric column that is treated as categorical, the code is the number itself."""
    column = schema.stored_columns[column_index]

    def format_code(code: float) -> str:
        if code != code:
            return "nothing"
        category = list(column.vocabulary.codes)[int(code)] if column.vocabulary else format_number(code)
        return schema.format_category(column.name, category)

    return format_code


def describe_region(
    profile: Profile, column_index: int, name: str, bins: Sequence[int], format_category: CategoryFormatter
) -> str:
    """Return `bins` as a condition on the column `name`. For a numeric column they must be adjacent."""
    edges, first_bin, last_bin = profile.edges[column_index], min(bins), max(bins)
    if last_bin == MISSING_BIN:
        return f"{name} is missing"
    if profile.is_categorical[column_index]:
        categories = ("a rare or new value" if i == BIN_COUNT - 1 else format_category(edges[i]) for i in bins)
        return f"{name} = " + " or ".join(categories)
    if first_bin == 0:
        return f"{name} < {edges[last_bin]:.4g}" if last_bin < BIN_COUNT - 1 else f"any {name}"
    if last_bin == BIN_COUNT - 1:
        return f"{name} {'>' if first_bin == last_bin else '≥'} {edges[first_bin - 1]:.4g}"
    return f"{edges[first_bin - 1]:.4g} ≤ {name} < {edges[last_bin]:.4g}"


def describe_shift(
    profile: Profile, column_index: int, name: str, values: Array, shares: Array, format_category: CategoryFormatter
) -> str:
    """Compare a window's `values` of one column with the reference. `shares` are the window's, for all columns."""
    reference_shares, current_shares = profile.shares[column_index], shares[column_index]
    if profile.is_categorical[column_index]:
        grown_bin = int((current_shares - reference_shares)[:BIN_COUNT].argmax())
        region = describe_region(profile, column_index, name, [grown_bin], format_category)
        share, reference_share = current_shares[grown_bin], reference_shares[grown_bin]
        return f"{region} in {format_percent(share)} of requests, was {format_percent(reference_share)}"
    low, median, high = np.nanquantile(values, [0.1, 0.5, 0.9])
    edges = profile.edges[column_index]
    return (
        f"{name} has a median of {median:.4g} (80% of values from {low:.4g} to {high:.4g}), "
        f"was {edges[BIN_COUNT // 2 - 1]:.4g} ({edges[1]:.4g} to {edges[-2]:.4g})"
    )


def get_source_feature(column_name: str) -> str:
    """Return "embedding" for any projected dimension of the embedding, since those have no meaning individually."""
    return "embedding" if column_name in EMBEDDING_NAMES else column_name


def rank_causes(causes: list[Cause], max_count: int | None = MAX_CAUSE_COUNT) -> list[Cause]:
    """Return the `max_count` causes with the largest effects, at most one for each feature."""
    by_feature: dict[str, Cause] = {}
    for cause in sorted(causes, key=lambda cause: -cause.effect):
        feature = get_source_feature(cause.feature)
        by_feature.setdefault(feature, Cause(feature, cause.effect, cause.detail))
    return list(by_feature.values())[:max_count]


def describe_causes(causes: list[Cause], max_count: int = 2) -> str:
    return "; ".join(dict.fromkeys(cause.detail for cause in causes[:max_count]))


def describe_segment(schema: Schema, segment_feature: str, segment: str) -> str:
    return f"{segment_feature} = {schema.format_category(segment_feature, segment) if segment else 'any rare value'}"


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.0f} s"
