"""Traffic whose errors depend on the hour of the day, which no feature shows."""

from support.traffic import make_regression_log

NIGHT_HOUR_COUNT = 4
NIGHT_ERROR_FACTOR = 4
NIGHT_BIAS = 10


def is_night(frame):
    return frame.timestamp // 3_600 % 24 < NIGHT_HOUR_COUNT


def make_nightly_log(row_count, first_index=0):
    """There are 5 rows an hour. At night, the errors are larger and the predictions are too low."""
    frame = make_regression_log(row_count, first_index=first_index, rate=1 / 720)
    night_labels = frame.prediction + NIGHT_BIAS + NIGHT_ERROR_FACTOR * (frame.label - frame.prediction)
    return frame.assign(label=frame.label.mask(is_night(frame), night_labels))
