"""The settings, schema and baseline that all versions of a model share."""

import msgspec
import numpy as np

from trimtab.calibration.baseline import QualityBaseline
from trimtab.columnar.table import Array
from trimtab.columnar.values import to_class_name
from trimtab.estimators.tasks import TASKS, Task, TaskName
from trimtab.settings import Settings
from trimtab.streams.rows import Rows
from trimtab.streams.schema import Schema

_MIN_CAPACITY_ROWS = 4_000
_MIN_CONFORMAL_ROWS, _MAX_CONFORMAL_ROWS = 500, 20_000
_EXPECTED_MISS_COUNT = 50  # 25 in each tail of an interval.


class ModelContext(msgspec.Struct, frozen=True):
    """The read-only input to calibration and to the detectors."""

    model: str
    settings: Settings
    task_name: TaskName
    schema: Schema
    baseline: QualityBaseline | None  # None until the reference has labels.

    @property
    def task(self) -> Task:
        return TASKS[self.task_name]

    def compute_residuals(self, rows: Rows) -> Array:
        return self.task.compute_residuals(rows.label, rows.prediction)

    def match_decisions(self, rows: Rows, patterns: list[str | int]) -> Array:
        """Return 1 where a row's decision is in `patterns`, and NaN where it has none. A pattern may end in `*`."""
        names = {to_class_name(name) or "" for name in patterns}
        prefixes = tuple(name.removesuffix("*") for name in names if name.endswith("*"))
        decisions = self.schema.decode_outcomes(rows.decision).to_classes()
        return decisions.map_categories(lambda decision: decision in names or decision.startswith(prefixes))

    def find_unobserved_rows(self, rows: Rows) -> Array:
        """Return a mask of the rows whose decision hides their outcome."""
        return np.asarray(self.match_decisions(rows, self.settings.unobserved_decisions) == 1)

    @property
    def miss_rate(self) -> float:
        """The target miscoverage of each tail of an interval, or of a class set."""
        return (1 - self.settings.coverage) / self.task.prediction_set.tail_count

    @property
    def conformal_row_count(self) -> int:
        """The number of recent labeled rows from which a conformal quantile is computed."""
        row_count = _EXPECTED_MISS_COUNT / (1 - self.settings.coverage) + 0.5
        return int(min(max(_MIN_CONFORMAL_ROWS, row_count), _MAX_CONFORMAL_ROWS))

    @property
    def capacity(self) -> int:
        """The row count of a full rolling calibration set."""
        return max(_MIN_CAPACITY_ROWS, self.conformal_row_count)

    @property
    def max_risk(self) -> float | None:
        """The tuner's limit on the risk. None without a baseline, or if only the rejection rate is tuned."""
        if self.settings.is_rate_only or self.baseline is None:
            return None
        return self.baseline.get_max_risk(self.settings.max_risk)
