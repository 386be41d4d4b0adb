"""The detector interface. `trimtab.monitor.detectors` is the registry."""

from enum import Enum, auto
from typing import ClassVar, Self

import msgspec

from trimtab.calibration.context import ModelContext
from trimtab.detection.findings import Findings
from trimtab.streams.rows import Rows


class ReferenceChange(Enum):
    """Why the reference changed."""

    LOADED = auto()  # A reference file was loaded, and this detector's version made its predictions.
    UPDATED = auto()  # Live traffic extended it, or the file describes another version.
    ACCEPTED = auto()  # The latest traffic replaced it.


class Detector[Observation](msgspec.Struct):
    """Turns observations into findings.

    The fields are the detector's whole state. They are checkpointed, so each needs a default and a bounded size.
    A detector does no I/O, reads no clock and does not modify its observation.
    """

    observation_type: ClassVar[type]  # The class from `observations` that `evaluate_observation` takes.
    alert_kinds: ClassVar[tuple[str, ...]]

    def evaluate_observation(self, observation: Observation) -> Findings:
        """Update the state, and return a result for each of `alert_kinds` that was evaluated."""
        raise NotImplementedError

    def fit_reference(self, context: ModelContext, reference_rows: Rows, change: ReferenceChange) -> None:
        """Learn what is normal from the reference's predictions and features."""

    def fit_missing_statistics(self, context: ModelContext, reference_rows: Rows) -> None:
        """After a restore, learn from the reference what the checkpoint of an earlier release lacks."""

    def create_successor(self, is_degraded: bool) -> Self:
        """Return the detector for a new version. `is_degraded` describes the version that this detector monitors."""
        return type(self)()
