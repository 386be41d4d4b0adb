"""The code for each kind of conformal prediction set. `Task.prediction_set` selects one."""

from trimtab.estimators.tasks import TASKS, PredictionSetKind, TaskName
from trimtab.scoring.prediction_sets.base import SetPredictor
from trimtab.scoring.prediction_sets.class_set import ClassSetPredictor
from trimtab.scoring.prediction_sets.interval import IntervalPredictor

SET_PREDICTORS: frozendict[PredictionSetKind, SetPredictor] = frozendict(
    {PredictionSetKind.INTERVAL: IntervalPredictor(), PredictionSetKind.CLASS_SET: ClassSetPredictor()}
)


def get_set_predictor(task_name: TaskName) -> SetPredictor:
    return SET_PREDICTORS[TASKS[task_name].prediction_set]
