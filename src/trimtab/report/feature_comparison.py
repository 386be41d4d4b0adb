"""Histograms of each feature that an alert names as a cause, in the reference and during the alert."""

from itertools import pairwise

import msgspec
import numpy as np

from trimtab.calibration.context import ModelContext
from trimtab.calibration.reference import MIN_REFERENCE_ROWS
from trimtab.columnar.column import Column
from trimtab.columnar.table import Array
from trimtab.drift.decisions import DecisionDriftDetector
from trimtab.report.alert_spans import AlertSpan
from trimtab.status import Alert, Cause
from trimtab.streams.rows import Rows

_MAX_COMPARISON_COUNT = 12
_MAX_NUMERIC_BIN_COUNT = 30
_MAX_CATEGORY_COUNT = 10
_MIN_ALERT_ROW_COUNT = 20
_MIN_CATEGORY_ROW_COUNT = 5  # A rarer category is not shown by name, since it could identify a person.
_MIN_BIN_LABEL_COUNT = 15  # For a bin's bad rate.
_MISSING_BIN_GAP = 3  # Empty bins between a numeric range and the bin of missing values.


class Histogram(msgspec.Struct, frozen=True):
    shares: Array
    bad_rates: Array  # NaN where a bin has too few labels.


class FeatureComparison(msgspec.Struct, frozen=True, kw_only=True):
    cause: Cause
    alert: Alert
    bin_labels: list[str]
    tick_labels: dict[float, str]  # By x coordinate. Bin i is centered at i.
    before: Histogram
    after: Histogram
    period: tuple[float, float]  # The first and last time of the rows in `after`, in epoch seconds.


class _Binning(msgspec.Struct):
    bin_indices: Array  # For each value.
    bin_labels: list[str]
    tick_labels: dict[float, str]


def compare_features(
    context: ModelContext, reference_rows: Rows, rows: Rows, spans: list[AlertSpan]
) -> list[FeatureComparison]:
    """Return one comparison for each feature, for the first of `spans` that names it as a cause."""
    comparisons: dict[str, FeatureComparison] = {}
    for span in spans:
        start, firing_index, end = rows.time.searchsorted([span.start_time, span.firing_time, span.end_time], "right")
        # The firing alert describes the rows up to its own time. Add later rows if those are too few for a histogram.
        firing_stop = min(max(firing_index, start + MIN_REFERENCE_ROWS), end)
        for alert, stop in ((span.firing_alert, firing_stop), (span.latest_alert, end)):
            if stop - start < _MIN_ALERT_ROW_COUNT:
                continue
            for cause in alert.causes:
                if cause.feature in comparisons or len(comparisons) >= _MAX_COMPARISON_COUNT:
                    continue
                if comparison := _build_comparison(context, cause, alert, reference_rows, rows[start:stop]):
                    comparisons[cause.feature] = comparison
    return list(comparisons.values())


def _get_cause_values(context: ModelContext, cause: Cause, alert: Alert, rows: Rows) -> Column | None:
    if context.schema.has_hidden_values(cause.feature):
        return None
    if alert.kind not in DecisionDriftDetector.alert_kinds:
        return context.schema.decode_features(rows, cause.feature).get(cause.feature)
    # These alerts name an output column in place of a feature.
    output_columns = {"prediction": rows.prediction, "decision": rows.decision}
    outcomes = output_columns.get(cause.feature)
    return None if outcomes is None else context.schema.decode_outcomes(outcomes)


def _build_comparison(
    context: ModelContext, cause: Cause, alert: Alert, before_rows: Rows, after_rows: Rows
) -> FeatureComparison | None:
    before_values = _get_cause_values(context, cause, alert, before_rows)
    after_values = _get_cause_values(context, cause, alert, after_rows)
    if not before_values or not after_values:
        return None
    values, before_count = Column.concat([before_values, after_values]), len(before_rows)
    if not (is_present := values.get_present_mask()).any():
        return None
    is_categorical = values.codes is not None or len(np.unique(values.numbers)) <= _MAX_CATEGORY_COUNT
    binning = _bin_categories(values, before_count) if is_categorical else _bin_numbers(values, before_count)
    if not is_present.all():
        binning.bin_labels += [""] * (0 if is_categorical else _MISSING_BIN_GAP) + ["missing"]
        missing_bin_index = len(binning.bin_labels) - 1
        binning.bin_indices = np.where(is_present, binning.bin_indices, missing_bin_index)
        binning.tick_labels[missing_bin_index] = "missing"
    bin_count = len(binning.bin_labels)
    return FeatureComparison(
        cause=cause,
        alert=alert,
        bin_labels=binning.bin_labels,
        tick_labels=binning.tick_labels,
        before=_compute_histogram(context, before_rows, binning.bin_indices[:before_count], bin_count),
        after=_compute_histogram(context, after_rows, binning.bin_indices[before_count:], bin_count),
        period=(float(after_rows.time[0]), float(after_rows.time[-1])),
    )


def _bin_categories(values: Column, before_count: int) -> _Binning:
    """Use one bin for each category that is frequent before or after index `before_count`, and one for all others."""
    classes = values.to_classes()
    assert classes.codes is not None
    before_counts, after_counts = (
        np.bincount(codes + 1, minlength=len(classes.categories) + 1)[1:]
        for codes in np.split(classes.codes, [before_count])
    )
    shares = np.maximum(before_counts / before_count, after_counts / (len(classes) - before_count))
    shares *= before_counts + after_counts >= _MIN_CATEGORY_ROW_COUNT
    shown_codes = np.argsort(-shares, kind="stable")[: min(_MAX_CATEGORY_COUNT, np.count_nonzero(shares))]
    if values.codes is None:  # Numbers are shown in numeric order.
        shown_codes = np.sort(shown_codes)
    labels = [classes.categories[code] for code in shown_codes]
    other_index = len(labels)
    bin_indices = classes.map_categories(
        lambda category: labels.index(category) if category in labels else other_index, 0
    ).astype(int)
    if (bin_indices == other_index).any():
        labels.append("(other)")
    return _Binning(bin_indices, labels, dict(enumerate(labels)))


def _bin_numbers(values: Column, before_count: int) -> _Binning:
    """Use equal bins whose width is 1, 2 or 5 times a power of 10. Outliers are clipped into the outermost bins."""
    samples = [numbers[~np.isnan(numbers)] for numbers in np.split(values.numbers, [before_count])]
    quantiles = np.array([np.quantile(sample, [0.005, 0.995]) for sample in samples if len(sample)])
    low, high = float(quantiles.min()), float(quantiles.max())
    min_width = max((high - low) / _MAX_NUMERIC_BIN_COUNT, abs(high) * 1e-5, 1e-30)
    if all((sample == np.round(sample)).all() for sample in samples):
        min_width = max(min_width, 1)
    magnitude = 10.0 ** np.floor(np.log10(min_width))
    width = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= min_width)
    first_multiple, bin_count = int(low // width), int(high // width - low // width) + 1
    bin_indices = (np.nan_to_num(values.numbers, nan=low) // width - first_multiple).clip(0, bin_count - 1).astype(int)
    edges = [f"{(first_multiple + index) * width:.7g}" for index in range(bin_count + 1)]
    tick_labels = {
        index - 0.5: edge for index, edge in enumerate(edges) if bin_count < 8 or (first_multiple + index) % 5 == 0
    }
    return _Binning(bin_indices, [f"{start} to {stop}" for start, stop in pairwise(edges)], tick_labels)


def _compute_histogram(context: ModelContext, rows: Rows, bin_indices: Array, bin_count: int) -> Histogram:
    shares = np.bincount(bin_indices, minlength=bin_count) / len(rows)
    if not context.baseline:
        return Histogram(shares, np.full(bin_count, np.nan))
    label_counts = np.bincount(bin_indices, ~np.isnan(context.compute_residuals(rows)), bin_count)
    bad_counts = np.bincount(bin_indices, context.baseline.find_bad_rows(rows), bin_count)
    bad_rates = np.where(label_counts >= _MIN_BIN_LABEL_COUNT, bad_counts / np.maximum(label_counts, 1), np.nan)
    return Histogram(shares, bad_rates)
