"""Labels that cannot be compared with the predictions. Without an alert, their errors would become the baseline."""

import numpy as np

from trimtab.calibration.context import ModelContext
from trimtab.calibration.reference import WINDOW_ROW_COUNT
from trimtab.monitor.state import MonitorState
from trimtab.protocol.problems import Fault, ProblemCause, Recovery

SCORE_ADVICE = "If the prediction is a score, log it as a probability from 0 to 1, and set decision_threshold."


def report_label_mismatch(state: MonitorState, context: ModelContext) -> None:
    summary, cause = _describe_mismatch(state, context), ProblemCause.LABEL_MISMATCH
    state.report_problem(Fault(cause=cause, summary=summary) if summary else Recovery(cause=cause))


def _describe_mismatch(state: MonitorState, context: ModelContext) -> str | None:
    totals, rows = state.totals, state.reference.labeled.rows
    if context.task.has_classes:
        is_always_wrong = state.baseline and state.baseline.bad_share == 1 and len(rows) >= WINDOW_ROW_COUNT
        if is_always_wrong and not np.isin(rows.label, rows.prediction).any():
            return (
                "No label of the reference is a predicted class. Set classes, labels.values or default_label, and then "
                "run `trimtab reference accept MODEL --errors`."
            )
    elif state.schema.outcome_vocabulary.codes and totals.labels_unusable > max(
        totals.labels_joined / 2, WINDOW_ROW_COUNT
    ):
        return f"Most labels are not numbers, but the task is regression. {SCORE_ADVICE}"
    return None
