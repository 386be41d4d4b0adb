"""Find the feature regions in which errors exceed their expected number most."""

from collections.abc import Iterator

import msgspec
import numpy as np

from trimtab.columnar.table import Array
from trimtab.detection.descriptions import describe_region, get_category_formatter
from trimtab.detection.observations import FeatureSummary
from trimtab.detection.profile import BIN_COUNT, MISSING_BIN, compute_histograms
from trimtab.streams.rows import Rows
from trimtab.streams.schema import Schema

_MIN_EFFECT = 0.2
_MIN_ROW_COUNT = 20
_MIN_Z_SCORE = 4.0  # The best of some hundred regions reaches about 3 by chance.
_MIN_EXCESS_RATIO = 2.0  # Of observed to expected errors, in the part of a region that larger causes do not contain.

# Candidate regions as lists of bins, by whether the column is categorical. A numeric region includes one end.
_REGIONS = {
    True: [[bin_index] for bin_index in range(BIN_COUNT + 1)],
    False: [
        [MISSING_BIN],
        *[list(range(stop)) for stop in range(1, BIN_COUNT)],
        *[list(range(start, BIN_COUNT)) for start in range(1, BIN_COUNT)],
    ],
}
_REGION_MASKS = {
    is_categorical: np.array([np.isin(np.arange(BIN_COUNT + 1), bins) for bins in regions], float)
    for is_categorical, regions in _REGIONS.items()
}


class Region(msgspec.Struct, frozen=True, kw_only=True):
    """A range or a category of one feature."""

    feature: str
    description: str  # A condition, such as `region = eu`.
    effect: float  # Its share of the excess errors, minus its share of the rows.
    row_mask: Array
    reference_mask: Array


def find_error_regions(
    schema: Schema, features: FeatureSummary, rows: Rows, reference_rows: Rows, is_error: Array, probabilities: Array
) -> list[Region]:
    """Return each feature's region with the largest effect, if that is large and significant.

    `is_error` and `probabilities` are the observed and the expected errors of `rows`.
    """
    profile, excess = features.profile, is_error - probabilities
    bins, reference_bins = (profile.assign_bins(schema.get_feature_matrix(table)) for table in (rows, reference_rows))
    excess_shares = compute_histograms(bins, excess) / max(float(excess.sum()), 1.0)
    # The mean of both periods, so that a region which the traffic has moved into is not discounted entirely.
    row_shares = (compute_histograms(bins) / len(rows) + compute_histograms(reference_bins) / len(reference_rows)) / 2
    regions = []
    for column_index in np.flatnonzero(features.is_monitored).tolist():
        is_categorical = bool(profile.is_categorical[column_index])
        masks = _REGION_MASKS[is_categorical]
        effects = np.minimum(masks @ excess_shares[column_index], 1) - masks @ row_shares[column_index]
        region_bins = _REGIONS[is_categorical][int(effects.argmax())]
        if effects.max() >= _MIN_EFFECT and _is_significant(
            excess, mask := np.isin(bins[:, column_index], region_bins)
        ):
            name, format_category = (
                schema.stored_columns[column_index].name,
                get_category_formatter(schema, column_index),
            )
            description = describe_region(profile, column_index, name, region_bins, format_category)
            if schema.has_hidden_values(name) and not is_categorical and MISSING_BIN not in region_bins:
                description = f"a range of {name}"
            region = Region(
                feature=name,
                description=description,
                effect=float(effects.max()),
                row_mask=mask,
                reference_mask=np.isin(reference_bins[:, column_index], region_bins),
            )
            regions.append(region)
    return regions


def remove_confounded_regions(regions: list[Region], is_error: Array, probabilities: Array) -> Iterator[Region]:
    """Yield `regions` by descending effect, without those whose errors are normal outside the earlier ones."""
    is_explained = np.zeros(len(is_error), bool)
    for region in sorted(regions, key=lambda region: -region.effect):
        is_remaining = region.row_mask & ~is_explained
        has_excess = is_error[is_remaining].sum() >= _MIN_EXCESS_RATIO * probabilities[is_remaining].sum()
        if not is_explained.any() or is_remaining.sum() < _MIN_ROW_COUNT or has_excess:
            is_explained |= region.row_mask
            yield region


def _is_significant(excess: Array, in_region: Array) -> bool:
    """Whether the mean `excess` is significantly higher inside the region than outside, or few rows are outside."""
    inside, outside = excess[in_region], excess[~in_region]
    if len(outside) < _MIN_ROW_COUNT:
        return True
    standard_error = np.sqrt(excess.var() * (1 / len(inside) + 1 / len(outside)))
    return bool(inside.mean() - outside.mean() > _MIN_Z_SCORE * standard_error)
