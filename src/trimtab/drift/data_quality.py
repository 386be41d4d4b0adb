"""Checks for invalid feature values: missing, stuck, far out of range, or new."""

from collections.abc import Iterator
from typing import Self

import msgspec
import numpy as np
from scipy.special import bdtr

from trimtab.calibration.policy_reason import format_percent
from trimtab.columnar.table import Array
from trimtab.detection.control_limits import WINDOWS_PER_FALSE_ALARM, compute_control_limits
from trimtab.detection.descriptions import MAX_CAUSE_COUNT, describe_causes, get_category_formatter, rank_causes
from trimtab.detection.findings import Finding
from trimtab.detection.profile import BIN_COUNT, MISSING_BIN, Profile, split_windows
from trimtab.status import Cause
from trimtab.streams.schema import Schema

_MIN_MISSING_SHARE = 0.2
_MIN_STUCK_SHARE = 0.5
_MIN_OUTLIER_SHARE = 0.05
_MIN_NEW_CATEGORY_SHARE = 0.2  # For a warning. A smaller share is reported as info.
_OUTLIER_RANGE_MULTIPLE = 5  # An outlier is this many reference ranges beyond the reference's minimum or maximum.
# A column is continuous if fewer rows than this equal its median. An hour or a count may validly stay constant.
_MAX_CONTINUOUS_MEDIAN_SHARE = 0.05
# A column that shifts this much within the reference, such as a counter, is expected to leave its range.
_TREND_SHIFT = 0.6


class BinnedWindow(msgspec.Struct, frozen=True, kw_only=True):
    """A window's features, with their histograms over the bins of `profile`."""

    schema: Schema
    matrix: Array
    shares: Array
    profile: Profile
    is_monitored: Array  # For each column of `profile`.

    def get_name(self, column_index: int) -> str:
        return self.schema.stored_columns[column_index].name


class DataQualityChecks(msgspec.Struct):
    """Limits learned from the reference. Each array has one entry for each column."""

    missing_limit: Array
    stuck_limit: Array
    lower_bounds: Array
    upper_bounds: Array
    known_categories: dict[int, Array]  # The reference's codes, for each column with a closed set of categories.
    features_with_new_categories: list[str] = []  # In the latest window, in at least _MIN_NEW_CATEGORY_SHARE of rows.

    @classmethod
    def from_reference(cls, matrix: Array, profile: Profile) -> Self:
        windows = split_windows(matrix)
        missing_shares = np.array([np.isnan(window).mean(axis=0) for window in windows])
        median_shares = np.array([_compute_median_shares(window)[1] for window in windows])
        is_stationary = ~profile.is_categorical & (profile.max_reference_shift < _TREND_SHIFT)
        has_distinct_deciles = (np.diff(profile.edges[:, :-1], axis=1) > 0).all(axis=1)
        is_continuous = has_distinct_deciles & (median_shares.mean(axis=0) < _MAX_CONTINUOUS_MEDIAN_SHARE)
        minima, maxima = profile.edges[:, 0], profile.edges[:, -1]
        has_range = is_stationary & (np.nextafter(minima, np.inf) < maxima)
        margins = np.where(has_range, _OUTLIER_RANGE_MULTIPLE * (maxima - minima), np.inf)
        known_categories = {}
        for column_index in np.flatnonzero(profile.is_categorical).tolist():
            codes, counts = np.unique(matrix[:, column_index], return_counts=True, equal_nan=True)
            if (counts == 1).sum() <= len(matrix) / 1_000:  # The Good-Turing estimate of unseen categories.
                known_categories[column_index] = codes
        stuck_limits = compute_control_limits(median_shares, _MIN_STUCK_SHARE)
        return cls(
            missing_limit=compute_control_limits(missing_shares, _MIN_MISSING_SHARE),
            stuck_limit=np.where(is_stationary & is_continuous, stuck_limits, 1),
            lower_bounds=minima - margins,
            upper_bounds=maxima + margins,
            known_categories=known_categories,
        )

    def check_window(self, window: BinnedWindow, has_final_reference: bool) -> Finding | None:
        """New values are reported only against a final reference, since a provisional one may be incomplete."""
        missing_causes = list(self._find_missing_values(window))
        category_causes = list(self._find_new_categories(window)) if has_final_reference else []
        frequent_causes = [cause for cause in category_causes if cause.effect >= _MIN_NEW_CATEGORY_SHARE]
        self.features_with_new_categories = [cause.feature for cause in frequent_causes]
        invalid_causes = [*missing_causes, *self._find_stuck_values(window), *self._find_outliers(window)]
        if causes := rank_causes([*invalid_causes, *frequent_causes], max_count=None):
            summary = f"{describe_causes(causes)}. Check the job or service that supplies it."
            return Finding(
                "warning", summary, causes[:MAX_CAUSE_COUNT], fires_immediately=bool(missing_causes), all_causes=causes
            )
        if has_final_reference and (
            causes := rank_causes(
                [*category_causes, *_find_changed_constants(window), *_find_new_columns(window)], None
            )
        ):
            summary = f"{describe_causes(causes)}. If that is intended, run `trimtab reference accept`."
            return Finding("info", summary, causes[:MAX_CAUSE_COUNT], fires_immediately=True, all_causes=causes)
        return None

    def _find_missing_values(self, window: BinnedWindow) -> Iterator[Cause]:
        shares, reference_shares = window.shares[:, MISSING_BIN], window.profile.shares[:, MISSING_BIN]
        # A rare feature may be absent from a whole window by chance.
        row_count = len(window.matrix)
        p_values = bdtr(np.round((1 - shares) * row_count), row_count, (1 - reference_shares).clip(0, 1))
        is_significant = p_values * len(shares) < 1 / WINDOWS_PER_FALSE_ALARM
        for column_index in np.flatnonzero(
            window.is_monitored & is_significant & (shares > self.missing_limit)
        ).tolist():
            name, share, reference_share = (
                window.get_name(column_index),
                shares[column_index],
                reference_shares[column_index],
            )
            has_one_type = sum(column.name == name for column in window.schema.stored_columns) == 1
            problem = "missing" if has_one_type else "missing or of another type"
            detail = f"is {problem} in {format_percent(share)} of requests, was {format_percent(reference_share)}"
            yield Cause(name, float(share - reference_share), f"{name} {detail}")

    def _find_stuck_values(self, window: BinnedWindow) -> Iterator[Cause]:
        # A repeated value fills one bin, so the histograms exclude most columns cheaply.
        for column_index in np.flatnonzero(window.shares[:, :BIN_COUNT].max(axis=1) > self.stuck_limit).tolist():
            (value,), (share,) = _compute_median_shares(window.matrix[:, [column_index]])
            if share > self.stuck_limit[column_index]:
                name = window.get_name(column_index)
                detail = (
                    f"is stuck at {window.schema.format_number(name, value, 6)} in {format_percent(share)} of requests"
                )
                yield Cause(name, float(share), f"{name} {detail}")

    def _find_outliers(self, window: BinnedWindow) -> Iterator[Cause]:
        for column_index in np.flatnonzero(_get_outer_bin_shares(window) > _MIN_OUTLIER_SHARE).tolist():
            name, values = window.get_name(column_index), window.matrix[:, column_index]
            outliers = values[(values < self.lower_bounds[column_index]) | (values > self.upper_bounds[column_index])]
            if (share := len(outliers) / len(values)) > _MIN_OUTLIER_SHARE:
                detail = f"is far out of its range in {format_percent(share)} of requests"
                median = window.schema.format_number(name, np.median(outliers), 4)
                yield Cause(name, share, f"{name} {detail}, at about {median}")

    def _find_new_categories(self, window: BinnedWindow) -> Iterator[Cause]:
        for column_index, known_codes in self.known_categories.items():
            column, codes = window.schema.stored_columns[column_index], window.matrix[:, column_index]
            new_codes = codes[~np.isin(codes, known_codes) & ~np.isnan(codes)].astype(int)
            if len(new_codes) and column.vocabulary and window.is_monitored[column_index]:
                category = get_category_formatter(window.schema, column_index)(np.bincount(new_codes).argmax())
                detail = f"has a new category, {category}; {len(new_codes)} of the last {len(codes)} requests have one"
                yield Cause(column.name, len(new_codes) / len(codes), f"{column.name} {detail}")


def _find_changed_constants(window: BinnedWindow) -> Iterator[Cause]:
    profile, outer_shares = window.profile, _get_outer_bin_shares(window)
    # All deciles of a constant are equal, so its rows are all in the last decile's bin.
    was_constant = profile.shares[:, BIN_COUNT - 2] + profile.shares[:, MISSING_BIN] > 1 - 1e-9
    for column_index in np.flatnonzero(~profile.is_categorical & was_constant & (outer_shares > 0)).tolist():
        name, share = window.get_name(column_index), float(outer_shares[column_index])
        constant = window.schema.format_number(name, profile.edges[column_index, 0], 6)
        detail = f"was always {constant}, and now differs in {format_percent(share)}"
        yield Cause(name, share, f"{name} {detail} of requests")


def _find_new_columns(window: BinnedWindow) -> Iterator[Cause]:
    columns, reference_column_count = window.schema.stored_columns, len(window.is_monitored)
    for column_index, column in enumerate(columns[reference_column_count:], reference_column_count):
        if share := float((~np.isnan(window.matrix[:, column_index])).mean()):
            is_known_feature = any(other.name == column.name for other in columns[:reference_column_count])
            new_type = "text values" if column.vocabulary else "numeric values"
            change = f"now has {new_type}" if is_known_feature else "is a new feature"
            yield Cause(column.name, share, f"{column.name} {change}, in {format_percent(share)} of requests")


def _get_outer_bin_shares(window: BinnedWindow) -> Array:
    """Return each column's share of rows outside the reference's range."""
    return window.shares[:, 0] + window.shares[:, BIN_COUNT - 1]


def _compute_median_shares(matrix: Array) -> tuple[Array, Array]:
    """Return each column's median, and the share of rows equal to it. A value in over half the rows is the median."""
    sorted_matrix, present_counts = np.sort(matrix, axis=0), (~np.isnan(matrix)).sum(axis=0)
    medians = sorted_matrix[present_counts // 2 * (present_counts > 0), np.arange(matrix.shape[1])]
    return medians, (matrix == medians).mean(axis=0)
