"""`labels.values`: translate outcomes from a topic's spelling to the model's."""

from collections.abc import Mapping

import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.values import to_class_name

type LabelValues = Mapping[str, str | int | float | bool]


def normalize_label_name(value: object) -> str:
    """Return the form in which names are compared: "1" equals 1.0, and letter case is ignored."""
    return (to_class_name(value) or "").casefold()


def translate_labels(labels: Column, label_values: LabelValues) -> Column:
    """Replace each label that is a key of `label_values`. Other labels are unchanged, and "" is no label."""
    if not label_values:
        return labels
    indices = {normalize_label_name(name): index for index, name in enumerate(label_values)}
    matches = labels.to_classes().map_categories(lambda name: indices.get(name.casefold(), -1), -1).astype(np.intp)
    candidates = Column.concat([labels, Column.from_outcomes(list(label_values.values()))])
    return candidates[np.where(matches < 0, np.arange(len(labels)), len(labels) + matches)]


def translate_reference_labels(labels: Column, label_values: LabelValues) -> Column:
    """A reference may use either spelling, so a label that is already one of the model's stays as it is."""
    model_names = set(map(normalize_label_name, label_values.values()))
    return translate_labels(
        labels, {name: value for name, value in label_values.items() if normalize_label_name(name) not in model_names}
    )
