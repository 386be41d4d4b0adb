"""Each feature's distance from the reference, over time."""

from itertools import pairwise

import msgspec
import numpy as np

from trimtab.calibration.context import ModelContext
from trimtab.calibration.reference import MIN_REFERENCE_ROWS, WINDOW_ROW_COUNT
from trimtab.columnar.table import Array
from trimtab.detection.descriptions import get_source_feature
from trimtab.detection.profile import MISSING_BIN
from trimtab.drift.features import FeatureStatistics
from trimtab.report.rates import compute_window_bounds
from trimtab.streams.rows import Rows, sample_evenly

_MAX_FEATURE_COUNT = 12
_MAX_WINDOW_COUNT = 60


class DriftHeatmap(msgspec.Struct, frozen=True):
    features: list[str]  # The most drifted first.
    time_edges: Array  # The windows' bounds, in epoch seconds.
    drift_scores: Array  # Features by windows, from 0 to 1.


def compute_drift_heatmap(context: ModelContext, reference_rows: Rows, rows: Rows) -> DriftHeatmap | None:
    """Return None if there are too few rows or no monitored features.

    A score is the larger of the drift detector's shift and the change in the share of missing values.
    """
    schema = context.schema
    if len(reference_rows) < WINDOW_ROW_COUNT or len(rows) < 2 * WINDOW_ROW_COUNT or not schema.stored_columns:
        return None
    statistics = FeatureStatistics.from_reference(schema, reference_rows)
    profile, bounds = statistics.profile, compute_window_bounds(len(rows), _MAX_WINDOW_COUNT)
    scores_by_window = []
    for start, stop in pairwise(bounds):
        sample = rows[start:stop][sample_evenly(stop - start, MIN_REFERENCE_ROWS)]
        shares = profile.compute_shares(schema.get_feature_matrix(sample))
        missing_changes = np.abs(shares[:, MISSING_BIN] - profile.shares[:, MISSING_BIN])
        scores_by_window.append(np.maximum(profile.compute_shift(shares), missing_changes))
    scores_by_column = np.array(scores_by_window).T
    scores_by_feature: dict[str, Array] = {}
    for column, is_monitored, scores in zip(
        schema.stored_columns, statistics.is_monitored, scores_by_column, strict=True
    ):
        if is_monitored:
            name = get_source_feature(column.name)  # An embedding has several columns.
            scores_by_feature[name] = np.maximum(scores_by_feature.get(name, 0), scores)
    if not scores_by_feature:
        return None
    ranked_names = sorted(scores_by_feature, key=lambda name: -float(np.square(scores_by_feature[name]).sum()))
    names = ranked_names[:_MAX_FEATURE_COUNT]
    return DriftHeatmap(
        features=names,
        time_edges=rows.time[np.minimum(bounds, len(rows) - 1)],
        drift_scores=np.array([scores_by_feature[name] for name in names]),
    )
