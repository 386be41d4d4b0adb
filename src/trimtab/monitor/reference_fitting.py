"""Fit the baseline and the detectors to the reference."""

from trimtab.calibration.baseline import QualityBaseline
from trimtab.calibration.context import ModelContext
from trimtab.detection.detector import ReferenceChange
from trimtab.monitor.state import MonitorState
from trimtab.monitor.version import ModelVersion
from trimtab.streams.inference.feature_types import infer_feature_roles
from trimtab.streams.rows import Rows


def fit_baseline(state: MonitorState, context: ModelContext, labeled_rows: Rows) -> None:
    state.baseline = QualityBaseline.from_reference(context.task_name, labeled_rows, state.settings)


def refit_detectors(
    state: MonitorState, context: ModelContext, change: ReferenceChange, loaded_version: ModelVersion | None = None
) -> None:
    """Also infer which features to leave out. If that changes, each estimator is refitted."""
    rows, time_features = state.reference.inputs.rows, state.schema.time_features
    infer_feature_roles(state.schema, rows, state.settings, keeps_counters=change is ReferenceChange.ACCEPTED)
    for detector in state.detectors:
        detector.fit_reference(context, rows, change)
    for version in state.versions.values():
        version.calibrator.needs_refit |= time_features != state.schema.time_features
        for detector in version.detectors:
            detector.fit_reference(context, rows, ReferenceChange.LOADED if version is loaded_version else change)
