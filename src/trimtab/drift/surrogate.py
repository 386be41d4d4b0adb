"""Feature importance from an additive surrogate of the model, for services that send no attributions."""

import numpy as np
from scipy.stats import rankdata
from sklearn.linear_model import ridge_regression

from trimtab.calibration.context import ModelContext
from trimtab.columnar.table import Array
from trimtab.detection.descriptions import get_source_feature
from trimtab.streams.rows import Rows

type FeatureWeights = dict[str, float]
_MAX_COLUMN_COUNT = 64
_MAX_INDICATOR_COUNT = 4  # For each categorical feature, and for the predicted class.
_RIDGE_PENALTY_PER_ROW = 0.05  # Large, so that correlated features share their weight evenly.
_MAX_UNEXPLAINED_VARIANCE = 0.7


def compute_surrogate_weights(context: ModelContext, rows: Rows) -> FeatureWeights:
    """Return each feature's share of the variance that a ridge regression explains in the predictions of `rows`.

    The result is empty if the surrogate fits the model poorly.
    """
    matrix, columns = context.schema.get_feature_matrix(rows), context.schema.stored_columns
    predictions = context.task.filter_outcomes(rows.prediction)
    targets = _build_indicators(predictions) if context.task.has_classes else _build_rank_powers(predictions)[:, :1]
    targets = targets - targets.mean(axis=0)
    bases = [
        (_build_indicators if column.vocabulary else _build_rank_powers)(values)
        for column, values in zip(columns, matrix.T, strict=True)
    ]
    bases = [(basis - basis.mean(axis=0)) / np.maximum(basis.std(axis=0), 1e-3) for basis in bases]
    # The best of many features explain some variance by chance. A fit to shuffled targets shows how much.
    _, chance_squared_error = _fit_ridge(bases, np.random.default_rng(0).permutation(targets))
    coefficients_by_index, squared_error = _fit_ridge(bases, targets)
    if squared_error > _MAX_UNEXPLAINED_VARIANCE * chance_squared_error:
        return {}
    weights: FeatureWeights = {}
    for index, coefficients in coefficients_by_index.items():
        feature = get_source_feature(columns[index].name)
        weights[feature] = weights.get(feature, 0) + float(np.square(bases[index] @ coefficients).sum())
    return normalize_weights(weights)


def _fit_ridge(bases: list[Array], targets: Array) -> tuple[dict[int, Array], float]:
    """Return the coefficients of the most relevant `bases` by index, and the sum of squared residuals."""
    relevance = np.array([np.square(basis.T @ targets).sum() for basis in bases])
    selected_indices = [index for index in np.argsort(-relevance)[:_MAX_COLUMN_COUNT].tolist() if relevance[index] > 0]
    if not selected_indices:
        return {}, float(np.square(targets).sum())
    design_matrix, penalty = (
        np.hstack([bases[index] for index in selected_indices]),
        _RIDGE_PENALTY_PER_ROW * len(targets),
    )
    coefficients = ridge_regression(design_matrix, targets, alpha=penalty, check_input=False)
    coefficients = coefficients.reshape(targets.shape[1], -1).T
    boundaries = np.cumsum([bases[index].shape[1] for index in selected_indices])[:-1]
    coefficients_by_index = dict(zip(selected_indices, np.split(coefficients, boundaries), strict=True))
    return coefficients_by_index, float(np.square(targets - design_matrix @ coefficients).sum())


def normalize_weights(weights: FeatureWeights) -> FeatureWeights:
    total = sum(weights.values())
    return {feature: weight / total for feature, weight in weights.items()} if total else {}


def _build_indicators(values: Array) -> Array:
    """One-hot encode the most frequent values."""
    distinct_values, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    frequent_values = distinct_values[np.argsort(-counts, kind="stable")[:_MAX_INDICATOR_COUNT]]
    return np.asarray(values[:, None] == frequent_values, float)


def _build_rank_powers(values: Array) -> Array:
    """Return a cubic basis in the rank, which is invariant to shifting and scaling `values`."""
    is_present = ~np.isnan(values)
    ranks = np.zeros(len(values))
    ranks[is_present] = 2 * rankdata(values[is_present]) / (is_present.sum() + 1) - 1
    return np.column_stack([ranks, ranks**2, ranks**3])
