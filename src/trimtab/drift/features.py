"""The alerts `feature_drift` and `data_quality`, over the traffic of all of a model's versions."""

from typing import ClassVar, Self, override

import msgspec
import numpy as np

from trimtab.calibration.context import ModelContext
from trimtab.columnar.table import Array
from trimtab.detection.descriptions import (
    MAX_CAUSE_COUNT,
    describe_causes,
    describe_shift,
    get_category_formatter,
    rank_causes,
)
from trimtab.detection.detector import Detector, ReferenceChange
from trimtab.detection.findings import Finding, Findings
from trimtab.detection.observations import FeatureSummary, TrafficWindow
from trimtab.detection.profile import MISSING_BIN, Profile, compute_histograms
from trimtab.drift.correlations import CorrelationProfile
from trimtab.drift.data_quality import BinnedWindow, DataQualityChecks
from trimtab.drift.embedding import EmbeddingProfile
from trimtab.protocol.events import EMBEDDING_NAMES
from trimtab.status import Cause
from trimtab.streams.inference.feature_types import is_identifier
from trimtab.streams.rows import Rows
from trimtab.streams.schema import Schema

_MAX_DESCRIBED_COLUMNS = 10
_MAX_STABLE_MISSING_CHANGE = 0.1


class FeatureStatistics(msgspec.Struct):
    """What was learned from the reference, and the latest window's figures by feature."""

    profile: Profile
    is_monitored: Array  # For each stored column. False for identifiers and time features.
    correlations: CorrelationProfile
    data_quality: DataQualityChecks
    shifts: dict[str, float] = {}
    missing_shares: dict[str, float] = {}
    embedding: EmbeddingProfile | None = None

    @classmethod
    def from_reference(cls, schema: Schema, reference_rows: Rows) -> Self:
        columns, matrix = schema.decode_features(reference_rows), schema.get_feature_matrix(reference_rows)
        is_categorical = np.array([column.vocabulary is not None for column in schema.stored_columns], bool)
        has_identifiers = np.array([is_identifier(columns[column.name]) for column in schema.stored_columns], bool)
        is_time = np.array([column.name in schema.time_features for column in schema.stored_columns], bool)
        is_monitored = ~(is_categorical & has_identifiers) & ~is_time
        profile = Profile.from_matrix(matrix, is_categorical)
        bins = profile.assign_bins(matrix)
        return cls(
            profile=profile,
            is_monitored=is_monitored,
            correlations=CorrelationProfile.from_bins(bins, is_categorical, is_monitored),
            data_quality=DataQualityChecks.from_reference(matrix, profile),
            embedding=EmbeddingProfile.from_bins(schema, bins),
        )


class FeatureDriftDetector(Detector[TrafficWindow]):
    """Compares each feature's histogram, and each pair's correlation, with the reference.

    It also runs the data quality checks, which read the same histograms.
    """

    observation_type: ClassVar[type] = TrafficWindow
    alert_kinds: ClassVar[tuple[str, ...]] = ("data_quality", "feature_drift")

    statistics: FeatureStatistics | None = None  # None until there is a reference.

    @override
    def fit_reference(self, context: ModelContext, reference_rows: Rows, change: ReferenceChange) -> None:
        self.statistics = FeatureStatistics.from_reference(context.schema, reference_rows)

    @override
    def fit_missing_statistics(self, context: ModelContext, reference_rows: Rows) -> None:
        schema, statistics = context.schema, self.statistics
        if statistics and not statistics.embedding and EMBEDDING_NAMES[0] in schema.feature_has_values:
            bins = statistics.profile.assign_bins(schema.get_feature_matrix(reference_rows))
            statistics.embedding = EmbeddingProfile.from_bins(schema, bins)

    @override
    def evaluate_observation(self, observation: TrafficWindow) -> Findings:
        if not (statistics := self.statistics):
            return {}
        schema = observation.context.schema
        matrix = np.asfortranarray(schema.get_feature_matrix(observation.rows))  # Every operation is by column.
        bins = statistics.profile.assign_bins(matrix)
        window = BinnedWindow(
            schema=schema,
            matrix=matrix,
            shares=compute_histograms(bins) / len(bins),
            profile=statistics.profile,
            is_monitored=statistics.is_monitored,
        )
        causes = rank_causes(_measure_drift(statistics, window, bins), max_count=None)
        summary = f"Feature drift: {describe_causes(causes)}. No action is needed unless labels show more errors."
        finding = Finding("info", summary, causes[:MAX_CAUSE_COUNT], all_causes=causes)
        return {
            "data_quality": statistics.data_quality.check_window(window, observation.has_final_reference),
            "feature_drift": finding if causes and observation.reports_drift else None,
        }

    def summarize_features(self) -> FeatureSummary | None:
        if not (statistics := self.statistics):
            return None
        return FeatureSummary(
            profile=statistics.profile,
            is_monitored=statistics.is_monitored,
            shifts=statistics.shifts,
            features_with_new_categories=statistics.data_quality.features_with_new_categories,
        )


def _measure_drift(statistics: FeatureStatistics, window: BinnedWindow, bins: Array) -> list[Cause]:
    """Store the window's figures in `statistics`, and return a cause for each column or pair beyond its limit."""
    profile, missing_shares = statistics.profile, window.shares[:, MISSING_BIN]
    shifts = profile.compute_shift(window.shares) * statistics.is_monitored
    ascending = shifts.argsort()
    statistics.shifts = _key_by_feature(window, ascending[statistics.is_monitored[ascending]], shifts)
    statistics.missing_shares = _key_by_feature(window, statistics.is_monitored.nonzero()[0], missing_shares)
    has_shifted = shifts > profile.shift_limit
    embedding_cause = statistics.embedding.find_shift(bins) if statistics.embedding else None
    causes, shifted_indices = [], ascending[has_shifted[ascending]].tolist()
    for position, column_index in enumerate(shifted_indices):
        name, shift = window.get_name(column_index), float(shifts[column_index])
        if embedding_cause and name in EMBEDDING_NAMES:
            detail = embedding_cause.detail
        elif position < len(shifted_indices) - _MAX_DESCRIBED_COLUMNS or (
            window.schema.has_hidden_values(name) and not profile.is_categorical[column_index]
        ):  # A full description sorts the column.
            detail = f"{name} has a shift of {shift:.2f}"
        else:
            values, format_category = (
                window.matrix[:, column_index],
                get_category_formatter(window.schema, column_index),
            )
            detail = describe_shift(profile, column_index, name, values, window.shares, format_category)
        causes.append(Cause(name, shift, detail))
    causes += [embedding_cause] if embedding_cause else []
    is_stable = ~has_shifted & (np.abs(missing_shares - profile.shares[:, MISSING_BIN]) < _MAX_STABLE_MISSING_CHANGE)
    if change := statistics.correlations.find_changed_pair(bins, profile.is_categorical, is_stable):
        names = [window.get_name(column_index) for column_index in change.column_indices]
        detail = (
            f"the rank correlation of {names[0]} and {names[1]} is {change.correlation:.2f}, "
            f"was {change.reference_correlation:.2f}"
        )
        causes += [Cause(name, abs(change.correlation - change.reference_correlation) / 2, detail) for name in names]
    return causes


def _key_by_feature(window: BinnedWindow, column_indices: Array, values: Array) -> dict[str, float]:
    columns = window.schema.stored_columns
    names = [columns[column_index].name for column_index in column_indices.tolist()]
    return dict(zip(names, values[column_indices].round(4).tolist(), strict=True))
