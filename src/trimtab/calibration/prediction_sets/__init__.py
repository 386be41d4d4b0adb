"""The registry of prediction set kinds. Each kind's calibration is one file here and one entry in SET_METHODS."""

from trimtab.calibration.prediction_sets.base import PredictionSetMethod
from trimtab.calibration.prediction_sets.class_sets import ClassSetMethod
from trimtab.calibration.prediction_sets.intervals import IntervalMethod
from trimtab.estimators.tasks import PredictionSetKind, Task

SET_METHODS: frozendict[PredictionSetKind, PredictionSetMethod] = frozendict(
    {
        PredictionSetKind.INTERVAL: IntervalMethod(),
        PredictionSetKind.CLASS_SET: ClassSetMethod(),
    }
)


def get_set_method(task: Task) -> PredictionSetMethod:
    return SET_METHODS[task.prediction_set]
