"""Everything that the degradation test learns from one reference."""

from typing import Self
from zlib import crc32

import msgspec
import numpy as np
from msgspec.structs import replace

from trimtab.calibration.context import ModelContext
from trimtab.columnar.table import Array
from trimtab.quality.expectation import ErrorModel, fit_error_model
from trimtab.quality.expectation.events import EventCounts, compute_safety_factors
from trimtab.quality.expectation.slices import Slices
from trimtab.streams.rows import Rows

_SLICE_ALARM_RATIO = 4.0


class SliceCounts(msgspec.Struct, frozen=True):
    """Weighted counts of the primary event in each slice."""

    observed: Array
    expected: Array
    assignments: Array  # As `Slices.assign_slices` returns them.


class ReferenceFit(msgspec.Struct, frozen=True, kw_only=True):
    """Its expected counts include the allowance for the reference's sampling error."""

    reference_hash: int
    row_count: int
    error_model: ErrorModel
    event_factors: Array
    slices: Slices
    slice_factors: Array
    slice_alarm_ratios: Array

    @classmethod
    def from_reference(cls, context: ModelContext, rows: Rows, *, is_same_version: bool) -> Self:
        """Another version's probabilities and uncertainties have another calibration, so they are not used for it."""
        reference_hash = hash_reference(context, rows, is_same_version=is_same_version)
        if not is_same_version:
            blank = Rows.create_empty(len(rows))
            rows = replace(
                rows, model_uncertainty=blank.model_uncertainty, reported_uncertainty=blank.reported_uncertainty
            )
        error_model, counts = fit_error_model(context, rows)
        slices = Slices.from_reference(context, rows)
        assignments = slices.assign_slices(context.schema, rows)
        # A segment is a slice that the user named, so it is tested as strictly as the whole.
        is_segment = [
            context.schema.stored_columns[column].name == context.settings.segments for column, _ in slices.members
        ]
        slice_alarm_ratios = np.where(is_segment, counts.events[0].alarm_ratio, _SLICE_ALARM_RATIO)
        event_alarm_ratios = np.array([event.alarm_ratio for event in counts.events])
        return cls(
            reference_hash=reference_hash,
            row_count=len(rows),
            error_model=error_model,
            event_factors=compute_safety_factors(counts.observed, counts.expected, event_alarm_ratios),
            slices=slices,
            slice_factors=compute_safety_factors(
                slices.sum_by_slice(assignments, counts.is_primary_event),
                slices.sum_by_slice(assignments, counts.primary_probabilities),
                slice_alarm_ratios,
            ),
            slice_alarm_ratios=slice_alarm_ratios,
        )

    def count_events(self, context: ModelContext, rows: Rows, weights: Array) -> tuple[EventCounts, SliceCounts]:
        counts = self.error_model.count_events(context, rows, weights)
        # A reference cannot show that a bad event is rarer than one in its own number of rows.
        min_probability = 1 / self.row_count
        is_bad_event = np.array([event.alarm_ratio > 1 for event in counts.events])
        expected = np.maximum(counts.expected * self.event_factors, is_bad_event * min_probability * weights.sum())
        assignments = self.slices.assign_slices(context.schema, rows)
        probabilities = np.maximum(counts.primary_probabilities, min_probability)
        slice_counts = SliceCounts(
            self.slices.sum_by_slice(assignments, weights * counts.is_primary_event),
            self.slices.sum_by_slice(assignments, weights * probabilities) * self.slice_factors,
            assignments,
        )
        return replace(counts, expected=expected), slice_counts


def hash_reference(context: ModelContext, rows: Rows, *, is_same_version: bool) -> int:
    """Hash what a fit depends on, to tell when it is outdated."""
    options = repr((context.settings.segments, is_same_version)).encode()
    return crc32(b"".join([rows.label.tobytes(), rows.prediction.tobytes(), options]))
