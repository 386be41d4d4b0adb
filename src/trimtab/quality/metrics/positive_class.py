"""Which of two classes the metrics of a classifier describe."""

import numpy as np

from trimtab.calibration.context import ModelContext
from trimtab.calibration.reference import Reference
from trimtab.columnar.values import to_class_name

_CONVENTIONAL_NAMES = ("1", "true", "yes")


def find_named_positive_class(context: ModelContext) -> str | None:
    """Return the known class that the setting `positive_class` names, or else the one with a conventional name."""
    classes, configured_name = context.schema.classes, to_class_name(context.settings.positive_class)
    if configured_name in classes:
        return configured_name
    classes_by_folded_name = {name.casefold(): name for name in classes}
    candidates = (*([configured_name.casefold()] if configured_name else []), *_CONVENTIONAL_NAMES)
    return next((classes_by_folded_name[name] for name in candidates if name in classes_by_folded_name), None)


def find_rarer_class(context: ModelContext, reference: Reference) -> str | None:
    """Return the rarer of two classes in the reference's labels, or else in its predictions. None if it has no rows."""
    outcomes = reference.labeled.rows.label if len(reference.labeled.rows) else reference.inputs.rows.prediction
    if not len(outcomes):
        return None
    classes = context.schema.classes
    counts = np.bincount(context.schema.get_class_indices(outcomes) + 1, minlength=len(classes) + 1)[1:].tolist()
    return min(sorted(classes, reverse=True), key=lambda name: counts[classes.index(name)])
