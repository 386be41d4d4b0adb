"""The registry of tasks. A new task is one file here, one entry in TASKS, and its name in TaskName and in
`cli.options.TASK_NAMES`.
"""

from trimtab.estimators.tasks.base import PredictionSetKind, Task, TaskName
from trimtab.estimators.tasks.classification import Classification
from trimtab.estimators.tasks.regression import Regression

__all__ = ["TASKS", "PredictionSetKind", "Task", "TaskName"]

TASKS: frozendict[str, Task] = frozendict({task.name: task for task in (Regression(), Classification())})
