"""The definition of a bad prediction, and the limit on their share. All versions of a model share it."""

from typing import Self

import msgspec
import numpy as np
from msgspec.structs import replace

from trimtab.columnar.table import Array
from trimtab.estimators.tasks import TASKS, TaskName
from trimtab.settings import Settings
from trimtab.streams.rows import Rows

_MIN_ALARM_SHARE = 0.05  # Sampling noise alone would exceed twice a bad share that is near 0.


class QualityBaseline(msgspec.Struct, frozen=True):
    """A model's prediction quality on its reference."""

    task_name: TaskName
    tolerance: float  # A prediction with a larger absolute residual is bad.
    bad_share: float  # In the reference.
    relative_tolerance: float | None = None  # If set, a bad residual must also exceed this share of the label.

    @classmethod
    def from_reference(cls, task_name: TaskName, reference_rows: Rows, settings: Settings) -> Self:
        task = TASKS[task_name]
        errors = np.abs(task.compute_residuals(reference_rows.label, reference_rows.prediction))
        tolerance = task.resolve_tolerance(errors, (settings.tolerance or 0.0) if settings.has_tolerance else None)
        baseline = cls(task_name, tolerance, 0.0, None if task.has_classes else settings.relative_tolerance)
        return replace(baseline, bad_share=float(np.mean(baseline.find_bad_rows(reference_rows))))

    def find_bad_rows(self, rows: Rows) -> Array:
        """Return a boolean mask. A row without a valid label is not bad."""
        residuals = TASKS[self.task_name].compute_residuals(rows.label, rows.prediction)
        if self.relative_tolerance is None:
            return np.asarray(np.abs(residuals) > self.tolerance)
        return np.asarray(np.abs(residuals) > np.maximum(self.tolerance, self.relative_tolerance * np.abs(rows.label)))

    @property
    def alarm_share(self) -> float:
        """Twice `bad_share`, but at most halfway from it to 1, so that an inaccurate model can still reach it."""
        return min(max(2 * self.bad_share, _MIN_ALARM_SHARE), (1 + self.bad_share) / 2)

    def get_max_risk(self, configured_max_risk: float | None) -> float:
        return self.alarm_share if configured_max_risk is None else configured_max_risk
