"""Select the features that estimators read, and fit a target encoding for the categorical ones."""

import numpy as np
from msgspec.structs import replace
from scipy.stats import rankdata

from trimtab.calibration.fitting.scaling import fit_robust_scaler
from trimtab.columnar.column import Column
from trimtab.columnar.hashing import PROJECTED_WIDTH
from trimtab.columnar.table import Array
from trimtab.estimators.inputs import CategoryEncoding, InputEncoder, ProjectedFeatures
from trimtab.streams.inference.feature_types import is_identifier
from trimtab.streams.rows import Rows
from trimtab.streams.schema import OVERFLOW_CATEGORY, Schema

_MAX_NUMERIC_INPUTS = 64
_MAX_CATEGORICAL_FEATURES = 32
_MAX_TOTAL_CATEGORIES = 2_000  # Over all features. It keeps a policy within one Kafka message.
_MIN_CATEGORY_ROWS = 5  # A category with fewer rows is not covered.
_SMOOTHING_ROWS = 5.0  # The weight of the overall mean in each category's encoding.


def fit_input_encoder(
    schema: Schema, covered_rows: Rows, labeled_rows: Rows, residuals: Array, outlier_share: float
) -> InputEncoder:
    """`residuals` belong to `labeled_rows`. Up to `outlier_share` of normal traffic may count as uncovered."""
    rare_names = schema.find_rare_features(covered_rows)
    covered_columns = schema.decode_features(covered_rows, skipped_names=rare_names)
    labeled_columns = schema.decode_features(labeled_rows, skipped_names=rare_names)
    error_ranks = rankdata(np.abs(residuals)) / max(len(residuals), 1) - 0.5
    numeric_names = [
        column.name
        for column in schema.stored_columns
        if column.vocabulary is None
        and column.name not in rare_names
        and not np.isnan(covered_columns[column.name].numbers).all()
    ]
    projected_features = None
    if len(numeric_names) > _MAX_NUMERIC_INPUTS:
        relevances = [_compute_relevance(labeled_columns[name].numbers, error_ranks) for name in numeric_names]
        descending = np.argsort(relevances, kind="stable")[::-1].tolist()
        direct_count = _MAX_NUMERIC_INPUTS - PROJECTED_WIDTH
        projected_names = [numeric_names[index] for index in sorted(descending[direct_count:])]
        numeric_names = [numeric_names[index] for index in sorted(descending[:direct_count])]
        center, scale = fit_robust_scaler(np.column_stack([covered_columns[name].numbers for name in projected_names]))
        projected_features = ProjectedFeatures(projected_names, center.tolist(), scale.tolist())
    categorical_names = [
        name
        for name, column in covered_columns.items()
        if column.codes is not None and name not in schema.time_features and not is_identifier(column)
    ][:_MAX_CATEGORICAL_FEATURES]
    max_category_count = _MAX_TOTAL_CATEGORIES // max(len(categorical_names), 1)
    category_encodings = {
        name: replace(
            _fit_category_encoding(
                covered_columns[name], labeled_columns[name], error_ranks, outlier_share, max_category_count
            ),
            code_width=schema.code_widths.get(name),
        )
        for name in categorical_names
    }
    class_encodings = {}
    if schema.classes:
        class_encodings = _compute_mean_ranks(schema.decode_outcomes(labeled_rows.prediction).to_classes(), error_ranks)
    encoder = InputEncoder(numeric_names, category_encodings, class_encodings, projected_features)
    # Among many sparse features, a normal request may have none of those that were selected.
    has_unread_features = len(covered_columns) + len(rare_names) > _MAX_CATEGORICAL_FEATURES and not projected_features
    if has_unread_features and (names := [*numeric_names, *categorical_names]):
        has_input = np.any([covered_columns[name].get_present_mask() for name in names], axis=0)
        if 1 - has_input.mean() > outlier_share:
            return replace(encoder, allows_empty_rows=True)
    return encoder


def _compute_relevance(numbers: Array, error_ranks: Array) -> float:
    """Measure how strongly the error rank covaries with a feature's z-score, and with that score's magnitude."""
    is_present = ~np.isnan(numbers)
    numbers, error_ranks = numbers[is_present], error_ranks[is_present]
    if len(numbers) < 2 or not (deviation := numbers.std()):
        return 0.0
    z_scores = ((numbers - numbers.mean()) / deviation).clip(-3, 3)
    return float(abs(z_scores @ error_ranks) + abs((np.abs(z_scores) - np.abs(z_scores).mean()) @ error_ranks))


def _fit_category_encoding(
    covered_column: Column, labeled_column: Column, error_ranks: Array, outlier_share: float, max_category_count: int
) -> CategoryEncoding:
    categories, counts = covered_column.categories, covered_column.count_categories()
    frequent_codes = [
        code
        for code in np.argsort(-counts, kind="stable")[:max_category_count].tolist()
        if counts[code] >= _MIN_CATEGORY_ROWS and categories[code] != OVERFLOW_CATEGORY
    ]
    mean_ranks = _compute_mean_ranks(labeled_column, error_ranks)
    rare_share = 1 - counts[frequent_codes].sum() / max(counts.sum(), 1)
    return CategoryEncoding(
        values={categories[code]: mean_ranks.get(categories[code], 0.0) for code in frequent_codes},
        is_closed_set=bool(rare_share <= outlier_share) and OVERFLOW_CATEGORY not in categories,
    )


def _compute_mean_ranks(column: Column, error_ranks: Array) -> dict[str, float]:
    """Return the smoothed mean of `error_ranks` for each category that occurs in `column`."""
    if column.codes is None:
        return {}
    counts, sums = (np.bincount(column.codes + 1, weights)[1:] for weights in (None, error_ranks))
    means = (sums / (counts + _SMOOTHING_ROWS)).round(6).tolist()
    return {column.categories[code]: means[code] for code in np.flatnonzero(counts).tolist()}
