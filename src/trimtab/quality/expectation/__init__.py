"""How many errors of each kind the reference predicts for given inputs.

An expectation is fitted to the reference alone. One that followed live labels would learn a fault as normal.
"""

from trimtab.calibration.context import ModelContext
from trimtab.quality.expectation.class_errors import ClassErrorModel
from trimtab.quality.expectation.events import EventCounts
from trimtab.quality.expectation.residual_errors import ResidualErrorModel
from trimtab.streams.rows import Rows

type ErrorModel = ClassErrorModel | ResidualErrorModel


def fit_error_model(context: ModelContext, reference_rows: Rows) -> tuple[ErrorModel, EventCounts]:
    """Return the model for this task, and its counts on the labeled `reference_rows`."""
    return (ClassErrorModel if context.task.has_classes else ResidualErrorModel).fit_reference(context, reference_rows)
