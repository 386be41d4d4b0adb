"""A binary classifier that logs only its score."""

import numpy as np

from support.traffic import make_regression_log


def make_score_log(row_count, seed=0, first_index=0, classes=(0, 1), offset=0.0):
    """`prediction` is the calibrated probability of the second of `classes`. A negative `offset` makes that rare."""
    rng, frame = np.random.default_rng([seed, first_index, 2]), make_regression_log(row_count, seed, first_index)
    scores = (1 / (1 + np.exp(-2.5 * frame.idle - offset))).round(4)
    is_second_class = rng.random(row_count) < scores
    return frame.assign(prediction=scores, label=np.array(classes, object)[is_second_class.astype(int)])
