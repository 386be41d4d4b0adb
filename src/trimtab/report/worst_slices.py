"""Find the feature slices in which the mean absolute residual is highest, or has risen most."""

from collections import Counter

import msgspec
import numpy as np
from scipy.special import ndtri

from trimtab.calibration.context import ModelContext
from trimtab.columnar.table import Array
from trimtab.detection.descriptions import get_source_feature
from trimtab.quality.expectation.slices import Slices
from trimtab.quality.metrics.statistics import divide_or_nan
from trimtab.streams.rows import Rows

MIN_SLICE_LABEL_COUNT = 30
_MAX_SLICE_COUNT, _MAX_SLICES_PER_FEATURE = 10, 3
_MIN_ERROR_RATIO = 1.1
_FAMILY_ERROR_RATE = 0.01  # The probability of listing any slice if the errors are independent of all features.
_CHUNK_CELL_COUNT = 1_000_000


class SliceErrors(msgspec.Struct, frozen=True, kw_only=True):
    """An error is a mean absolute residual, which for classes is the share of wrong predictions."""

    description: str
    label_count: int
    label_share: float
    error: float
    reference_error: float | None  # None if the reference has too few labels in the slice.


class _SliceMeans(msgspec.Struct, frozen=True):
    counts: Array
    means: Array  # NaN where a slice has fewer than MIN_SLICE_LABEL_COUNT rows.
    standard_errors: Array


def find_worst_slices(context: ModelContext, rows: Rows, reference_rows: Rows) -> list[SliceErrors]:
    """Return all traffic, then the slices whose error is significantly higher than that of all traffic.

    A slice also counts if its error has risen from the reference significantly more than that of all traffic.
    Both tables must have only rows with valid labels. The result is empty if there are too few, or no features.
    """
    if len(rows) < 2 * MIN_SLICE_LABEL_COUNT or not context.schema.stored_columns:
        return []
    slices = Slices.from_reference(context, rows)
    if not slices.members:
        return []
    errors, reference_errors = (np.abs(context.compute_residuals(table)) for table in (rows, reference_rows))
    current = _compute_slice_means(context, slices, rows, errors)
    reference = _compute_slice_means(context, slices, reference_rows, reference_errors)
    overall = float(errors.mean())
    reference_overall = float(reference_errors.mean()) if len(reference_rows) >= MIN_SLICE_LABEL_COUNT else None
    z_score = -ndtri(_FAMILY_ERROR_RATE / len(slices.members))
    expected_means = reference.means + z_score * reference.standard_errors
    if reference_overall and overall > reference_overall:  # A uniform change may add to the errors, or multiply them.
        expected_means = np.maximum(
            expected_means + overall - reference_overall, expected_means * overall / reference_overall
        )
    baselines = np.fmin(overall, expected_means)
    ratios = np.nan_to_num(divide_or_nan(current.means - z_score * current.standard_errors, baselines))
    results = [
        SliceErrors(
            description="All traffic",
            label_count=len(rows),
            label_share=1.0,
            error=overall,
            reference_error=reference_overall,
        )
    ]
    counts_by_feature: Counter[str] = Counter()
    for index in np.argsort(-ratios, kind="stable")[: (ratios > _MIN_ERROR_RATIO).sum()].tolist():
        feature = get_source_feature(context.schema.stored_columns[slices.members[index][0]].name)
        counts_by_feature[feature] += 1
        if counts_by_feature[feature] <= _MAX_SLICES_PER_FEATURE and len(results) <= _MAX_SLICE_COUNT:
            result = SliceErrors(
                description=slices.describe_slice(context.schema, index),
                label_count=int(current.counts[index]),
                label_share=float(current.counts[index] / len(rows)),
                error=float(current.means[index]),
                reference_error=None if np.isnan(reference.means[index]) else float(reference.means[index]),
            )
            results.append(result)
    return results


def _compute_slice_means(context: ModelContext, slices: Slices, rows: Rows, errors: Array) -> _SliceMeans:
    """A slice's variance counts as at least that of all rows, since a small slice may lack the rare errors."""
    sums, chunk_size = np.zeros((3, len(slices.members))), _CHUNK_CELL_COUNT // len(context.schema.stored_columns)
    for start in range(0, len(rows), chunk_size):
        assignments = slices.assign_slices(context.schema, rows[start : start + chunk_size])
        sums += [slices.sum_by_slice(assignments, errors[start : start + chunk_size] ** power) for power in range(3)]
    counts = np.where(sums[0] >= MIN_SLICE_LABEL_COUNT, sums[0], np.nan)
    means = sums[1] / counts
    variances = np.maximum(sums[2] / counts - means**2, errors.var() if len(errors) else 0)
    return _SliceMeans(sums[0], means, np.sqrt(variances / counts))
