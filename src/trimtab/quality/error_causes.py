"""Name the parts of the traffic that hold a degradation's excess errors."""

from itertools import islice

import numpy as np

from trimtab.columnar.table import Array
from trimtab.detection.causes import Region, find_error_regions, remove_confounded_regions
from trimtab.detection.descriptions import MAX_CAUSE_COUNT, rank_causes
from trimtab.detection.observations import LabelBatch
from trimtab.quality.expectation.events import EventCounts
from trimtab.quality.expectation.reference_fit import ReferenceFit, SliceCounts
from trimtab.quality.metric_changes import measure_change
from trimtab.status import Cause
from trimtab.streams.rows import Rows

_MAX_SLICE_CANDIDATES = 20
_MIN_SLICE_CONCENTRATION = 2.0  # A slice's ratio of observed to expected errors, over that of all other rows.


def find_causes(
    batch: LabelBatch, fit: ReferenceFit, rows: Rows, weights: Array, slice_keys: list[str], *, searches_ranges: bool
) -> list[Cause]:
    """Return the causes among the slices with `slice_keys`, and with `searches_ranges` among all feature ranges.

    A range can have any width. A slice can be a category that is too rare to have its own histogram bin.
    """
    context = batch.context
    counts, slice_counts = fit.count_events(context, rows, weights)
    is_error, probabilities = counts.is_primary_event, counts.primary_probabilities
    regions = _find_concentrated_slices(batch, fit, weights, counts, slice_counts, slice_keys)
    if searches_ranges and batch.features:
        regions += find_error_regions(
            context.schema, batch.features, rows, batch.reference_rows, is_error, probabilities
        )
    if not context.task.has_classes:
        residuals = context.compute_residuals(rows)
        regions = [region for region in regions if not _is_explained_by_bias(residuals, region.row_mask)]
    causes = []
    for region in islice(remove_confounded_regions(regions, is_error, probabilities), 2 * MAX_CAUSE_COUNT):
        mask, reference_rows = region.row_mask, batch.reference_rows[region.reference_mask]
        change = measure_change(context, counts.events[0].metric, None, rows[mask], weights[mask], reference_rows)
        causes.append(Cause(region.feature, region.effect, f"{region.description}: {change.describe_change()}"))
    return rank_causes(causes)


def _is_explained_by_bias(residuals: Array, mask: Array) -> bool:
    """Whether the errors in `mask` are mostly a bias that the other rows have too.

    A uniform bias is most visible where the errors used to be smallest, but those inputs are not its cause.
    """
    bias, other_bias = residuals[mask].mean(), residuals[~mask].sum() / max((~mask).sum(), 1)
    return bool(2 * abs(bias) > np.abs(residuals[mask]).mean() and 2 * other_bias * np.sign(bias) > abs(bias))


def _find_concentrated_slices(
    batch: LabelBatch,
    fit: ReferenceFit,
    weights: Array,
    counts: EventCounts,
    slice_counts: SliceCounts,
    slice_keys: list[str],
) -> list[Region]:
    """Leave out each slice that is not much worse than the rest of the traffic: then the whole has degraded."""
    if not slice_keys:
        return []
    schema, slices = batch.context.schema, fit.slices
    observed, expected = weights * counts.is_primary_event, weights * counts.primary_probabilities
    excess_shares = slices.sum_by_slice(slice_counts.assignments, observed - expected) / max(
        (observed - expected).sum(), 1.0
    )
    effects = np.minimum(excess_shares, 1) - slices.sum_by_slice(slice_counts.assignments, weights) / weights.sum()
    reference_assignments = slices.assign_slices(schema, batch.reference_rows)
    indices = sorted(map(slices.indices_by_key.__getitem__, slice_keys), key=lambda index: -effects[index])
    regions = []
    for index in indices[:_MAX_SLICE_CANDIDATES]:
        in_slice = (slice_counts.assignments == index).any(axis=0)
        ratio, other_ratio = (observed[mask].sum() / max(expected[mask].sum(), 1.0) for mask in (in_slice, ~in_slice))
        if effects[index] > 0 and ratio >= max(_MIN_SLICE_CONCENTRATION * other_ratio, 1):
            region = Region(
                feature=schema.stored_columns[slices.members[index][0]].name,
                description=slices.describe_slice(schema, index),
                effect=float(effects[index]),
                row_mask=in_slice,
                reference_mask=(reference_assignments == index).any(axis=0),
            )
            regions.append(region)
    return regions
