"""The detector registry. A new detector is one field of one of these two structs.

Detectors that take the same observation type run in the order of their fields.
"""

from collections.abc import Iterator
from typing import Any, Self

import msgspec
from msgspec import field
from msgspec.structs import astuple

from trimtab.detection.detector import Detector
from trimtab.drift.decisions import DecisionDriftDetector
from trimtab.drift.features import FeatureDriftDetector
from trimtab.drift.importance import ImportanceDriftDetector
from trimtab.drift.no_traffic import NoTrafficDetector
from trimtab.drift.target_conflict import TargetConflictDetector
from trimtab.quality.coverage import CoverageDetector
from trimtab.quality.degradation import DegradationDetector
from trimtab.quality.estimated_errors import EstimatedErrorDetector
from trimtab.quality.missing_labels import MissingLabelsDetector


class DetectorSet(msgspec.Struct):
    """A struct whose fields are all detectors."""

    def __iter__(self) -> Iterator[Detector[Any]]:
        return iter(astuple(self))

    def create_successor(self, is_degraded: bool) -> Self:
        return type(self)(*[detector.create_successor(is_degraded) for detector in self])

    def reset_detectors(self, *observation_types: type) -> None:
        """Discard the state of each detector that takes one of `observation_types`."""
        for name, detector in zip(self.__struct_fields__, self, strict=True):
            if detector.observation_type in observation_types:
                setattr(self, name, type(detector)())


class ModelDetectors(DetectorSet):
    """One set for each model. They take a TrafficWindow or a StreamActivity."""

    features: FeatureDriftDetector = field(default_factory=FeatureDriftDetector)
    no_traffic: NoTrafficDetector = field(default_factory=NoTrafficDetector)
    missing_labels: MissingLabelsDetector = field(default_factory=MissingLabelsDetector)


class VersionDetectors(DetectorSet):
    """One set for each model version. They take a VersionTrafficWindow, a LabelBatch or a LabelWindow."""

    decisions: DecisionDriftDetector = field(default_factory=DecisionDriftDetector)
    target_conflict: TargetConflictDetector = field(default_factory=TargetConflictDetector)
    estimated_errors: EstimatedErrorDetector = field(default_factory=EstimatedErrorDetector)
    importance: ImportanceDriftDetector = field(default_factory=ImportanceDriftDetector)
    degradation: DegradationDetector = field(default_factory=DegradationDetector)
    coverage: CoverageDetector = field(default_factory=CoverageDetector)
