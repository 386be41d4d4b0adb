"""The content of the report's section on model quality."""

import msgspec
import numpy as np

from trimtab.calibration.context import ModelContext
from trimtab.report.class_diagnostics import (
    ConfusionMatrix,
    ScoreDiagnostics,
    compute_confusion_matrix,
    compute_score_diagnostics,
)
from trimtab.report.metric_summary import (
    ClassSummary,
    MetricSummary,
    compute_row_metrics,
    compute_row_series,
    summarize_classes,
    summarize_metrics,
)
from trimtab.report.recorder import ReportData
from trimtab.report.regression_diagnostics import (
    MIN_LABEL_COUNT,
    ErrorDistribution,
    PredictionDensity,
    compute_error_distribution,
    compute_prediction_density,
)
from trimtab.report.worst_slices import SliceErrors, find_worst_slices

_MIN_WINDOW_COUNT = 4  # With fewer, the metrics are charted over shorter runs of rows, which have no estimates.


class QualitySection(msgspec.Struct, kw_only=True):
    """A part that the task or the data does not define is empty or None."""

    metrics: list[MetricSummary]
    has_estimates: bool
    windows_per_point: int | None  # None if the points are runs of rows instead of the monitor's windows.
    slices: list[SliceErrors]
    classes: list[ClassSummary]
    class_count: int
    confusion_matrix: ConfusionMatrix | None = None
    scores: ScoreDiagnostics | None = None
    density: PredictionDensity | None = None
    errors: ErrorDistribution | None = None


def build_quality_section(context: ModelContext, data: ReportData, positive_class: str | None) -> QualitySection | None:
    """Return None if there is neither a metric nor a score to show."""
    if not len(rows := data.served_rows):
        return None
    labeled_rows, reference_rows = (
        table[~np.isnan(context.compute_residuals(table))] for table in (rows, data.reference_rows)
    )
    total = data.metric_history.compute_total_table() or compute_row_metrics(context, rows, positive_class)
    reference = compute_row_metrics(context, reference_rows, positive_class) if len(reference_rows) else None
    series = data.metric_history.build_series()
    if series and (len(series.timestamps) >= _MIN_WINDOW_COUNT or not len(labeled_rows)):
        windows_per_point = series.windows_per_point
    else:
        series, windows_per_point = compute_row_series(context, rows, positive_class), None
    section = QualitySection(
        metrics=summarize_metrics(context, series, total, reference),
        has_estimates=bool(np.isfinite(series.estimates).any()),
        windows_per_point=windows_per_point,
        slices=find_worst_slices(context, labeled_rows, reference_rows),
        classes=summarize_classes(context, total),
        class_count=total.class_count,
    )
    if context.task.has_classes:
        section.confusion_matrix = compute_confusion_matrix(context, labeled_rows)
        section.scores = compute_score_diagnostics(context, rows, positive_class)
    elif len(labeled_rows) >= MIN_LABEL_COUNT:
        section.density = compute_prediction_density(labeled_rows)
        section.errors = compute_error_distribution(labeled_rows, reference_rows)
    return section if section.metrics or section.scores else None
