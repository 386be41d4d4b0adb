"""Convert verdicts to the table in which a block reports them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.values import to_class_name
from trimtab.protocol.blocks import CLASS_SEPARATOR, ServedVerdicts
from trimtab.protocol.events import build_text_column
from trimtab.protocol.verdict import REASON_CODES, Verdict


def build_served_verdicts(verdicts: Sequence[Verdict]) -> ServedVerdicts:
    return ServedVerdicts(
        reason=np.array([REASON_CODES[verdict.reason] for verdict in verdicts], np.uint8),
        lower=np.array([verdict.lower for verdict in verdicts], float),
        upper=np.array([verdict.upper for verdict in verdicts], float),
        classes=build_class_set_column([verdict.classes for verdict in verdicts]),
        policy_version=np.array([verdict.policy_version for verdict in verdicts], np.int64),
    )


def build_class_set_column(class_sets: Sequence[tuple[Any, ...] | None]) -> Column:
    return build_text_column(class_sets, _encode_class_set) or Column.create_empty(len(class_sets))


def _encode_class_set(classes: tuple[Any, ...]) -> str:
    return CLASS_SEPARATOR + CLASS_SEPARATOR.join(to_class_name(name) or "" for name in classes)
