"""A classifier's confusion matrix, reliability diagram and score distribution."""

import msgspec
import numpy as np
from scipy.special import betaincinv

from trimtab.calibration.context import ModelContext
from trimtab.columnar.table import Array, pad_columns
from trimtab.quality.metrics.statistics import divide_or_nan
from trimtab.streams.rows import Rows

MAX_MATRIX_CLASS_COUNT = 10
_RELIABILITY_BIN_COUNT, _SCORE_BIN_COUNT = 10, 20
_MIN_BIN_LABEL_COUNT = 10
_TAIL_PROBABILITY = 0.05


class ConfusionMatrix(msgspec.Struct, frozen=True, kw_only=True):
    """Rows are labels and columns are predictions. With `omitted_count`, a last row and column hold the rest."""

    classes: list[str]
    omitted_count: int
    counts: list[list[int]]
    row_shares: list[list[float]]


class Reliability(msgspec.Struct, frozen=True, kw_only=True):
    """One entry for each bin of scores that has enough labels."""

    mean_scores: Array
    observed_shares: Array
    lower_bounds: Array  # These two are the 90% Jeffreys interval of the observed share.
    upper_bounds: Array
    label_counts: Array


class ScoreDistribution(msgspec.Struct, frozen=True, kw_only=True):
    bin_edges: Array
    shares_by_group: dict[str, Array]  # Each sums to 1.


class ScoreDiagnostics(msgspec.Struct, frozen=True, kw_only=True):
    """The score is the probability of `positive_class` or, if that is None, of the predicted class."""

    positive_class: str | None
    reliability: Reliability | None
    distribution: ScoreDistribution


def compute_confusion_matrix(context: ModelContext, rows: Rows) -> ConfusionMatrix | None:
    """Beyond MAX_MATRIX_CLASS_COUNT classes, keep those of the most frequent confusions."""
    classes = context.schema.classes
    labels, predictions = (context.schema.get_class_indices(outcomes) for outcomes in (rows.label, rows.prediction))
    is_valid = (labels >= 0) & (predictions >= 0)
    if not is_valid.any():
        return None
    labels, predictions = labels[is_valid], predictions[is_valid]
    cells, cell_counts = np.unique(np.column_stack([labels, predictions]), axis=0, return_counts=True)
    ranked_indices = dict.fromkeys(cells[np.lexsort((-cell_counts, cells[:, 0] == cells[:, 1]))].ravel().tolist())
    shown_indices = list(ranked_indices)[:MAX_MATRIX_CLASS_COUNT]
    omitted_count = len(ranked_indices) - len(shown_indices)
    if not omitted_count:
        shown_indices.sort(key=lambda index: (len(classes[index]) * classes[index].isdecimal(), classes[index]))
    positions = np.full(len(classes), len(shown_indices))
    positions[shown_indices] = range(len(shown_indices))
    counts = np.zeros((len(shown_indices) + bool(omitted_count),) * 2, int)
    np.add.at(counts, (positions[cells[:, 0]], positions[cells[:, 1]]), cell_counts)
    return ConfusionMatrix(
        classes=[classes[index] for index in shown_indices],
        omitted_count=omitted_count,
        counts=counts.tolist(),
        row_shares=(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)).tolist(),
    )


def compute_score_diagnostics(context: ModelContext, rows: Rows, positive_class: str | None) -> ScoreDiagnostics | None:
    """Return None if no row has class probabilities."""
    schema = context.schema
    rows = rows[~np.isnan(rows.model_uncertainty) & (schema.get_class_indices(rows.prediction) >= 0)]
    if not len(rows):
        return None
    labels, predictions = schema.get_class_indices(rows.label), schema.get_class_indices(rows.prediction)
    uncertainties = rows.model_uncertainty.astype(float).clip(0, 1)
    if positive_class in schema.classes:
        index = schema.classes.index(positive_class)
        shares = np.nan_to_num(pad_columns(rows.other_class_shares, len(schema.classes))[:, index])
        scores, is_hit = np.where(predictions == index, 1 - uncertainties, shares * uncertainties), labels == index
        group_names = (f"label is not {positive_class}", f"label is {positive_class}")
    else:
        positive_class, scores, is_hit = None, 1 - uncertainties, labels == predictions
        group_names = ("wrong predictions", "correct predictions")
    is_labeled, score_range = labels >= 0, (0.0, _round_up_score(float(scores.max())))
    groups = dict(zip(group_names, (is_labeled & ~is_hit, is_labeled & is_hit), strict=True))
    groups = {name: mask for name, mask in groups.items() if mask.any()} or {"all requests": ~is_labeled}
    bin_edges = np.linspace(*score_range, _SCORE_BIN_COUNT + 1)
    return ScoreDiagnostics(
        positive_class=positive_class,
        reliability=_compute_reliability(scores[is_labeled], is_hit[is_labeled], score_range),
        distribution=ScoreDistribution(
            bin_edges=bin_edges,
            shares_by_group={name: np.histogram(scores[m], bin_edges)[0] / m.sum() for name, m in groups.items()},
        ),
    )


def _round_up_score(score: float) -> float:
    """Return the end of the score axis. The scores of a rare class may all be far below 1."""
    return next((limit for limit in (0.01, 0.02, 0.05, 0.1, 0.2, 0.5) if score <= limit), 1.0)


def _compute_reliability(scores: Array, is_hit: Array, score_range: tuple[float, float]) -> Reliability | None:
    counts, score_sums, hit_counts = (
        np.histogram(scores, _RELIABILITY_BIN_COUNT, score_range, weights=weights)[0]
        for weights in (None, scores, is_hit.astype(float))
    )
    if not (has_labels := counts >= _MIN_BIN_LABEL_COUNT).any():
        return None
    counts, score_sums, hit_counts = counts[has_labels], score_sums[has_labels], hit_counts[has_labels]
    shares = divide_or_nan(hit_counts, counts)
    lower_bounds, upper_bounds = (
        betaincinv(hit_counts + 0.5, counts - hit_counts + 0.5, probability)
        for probability in (_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY)
    )
    return Reliability(
        mean_scores=score_sums / counts,
        observed_shares=shares,
        lower_bounds=np.minimum(lower_bounds, shares),
        upper_bounds=np.maximum(upper_bounds, shares),
        label_counts=counts,
    )
