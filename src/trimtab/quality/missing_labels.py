"""The alert `labels_missing`."""

from typing import ClassVar, override

from trimtab.calibration.reference import MIN_REFERENCE_ROWS
from trimtab.detection.descriptions import format_duration
from trimtab.detection.detector import Detector
from trimtab.detection.findings import Finding, Findings, StillFiring
from trimtab.detection.observations import StreamActivity
from trimtab.settings import parse_duration

_MIN_LABEL_COUNT = 20  # With fewer expected or unmatched labels, a run without a join may be random.
_MIN_LATE_SECONDS = 60.0  # A batch of labels may begin with some that are late.
_LATE_JOIN_RATIO = 1.1  # Predictions expire in steps, so a join slightly after `label_window` is normal.


class MissingLabelsDetector(Detector[StreamActivity]):
    """Fires when predictions continue but no label joins one. It uses event time, so an idle model does not fire."""

    observation_type: ClassVar[type] = StreamActivity
    alert_kinds: ClassVar[tuple[str, ...]] = ("labels_missing",)

    is_firing: bool = False

    @override
    def evaluate_observation(self, observation: StreamActivity) -> Findings:
        finding = (
            _check_first_label(observation)
            or _check_late_labels(observation, self.is_firing)
            or _check_joins(observation)
        )
        if self.is_firing and not finding and observation.totals.labels and not observation.totals.labels_joined:
            return {"labels_missing": StillFiring()}  # The first labels have arrived, but none has joined.
        self.is_firing = finding is not None
        return {"labels_missing": finding}


def describe_id_shape(request_id: bytes) -> str:
    """Return the id with each letter as `a` or `A` and each digit as `9`. An id may be personal data."""

    def mask_character(character: str) -> str:
        if character.isalpha():
            return "A" if character.isupper() else "a"
        return "9" if character.isnumeric() else character if character.isascii() else "?"

    return "".join(map(mask_character, request_id.decode(errors="replace")))


def _check_first_label(activity: StreamActivity) -> Finding | None:
    started_at, label_window = activity.first_prediction_time, activity.settings.label_window
    if activity.totals.labels or not activity.has_label_topic or started_at is None:
        return None
    if activity.now - started_at < parse_duration(label_window):
        return None
    summary = (
        f"No usable label has ever arrived, and label_window ({label_window}) has passed since the first of "
        f"{activity.totals.predictions:,} predictions. Check the job that supplies labels, and run `trimtab check`."
    )
    return Finding("warning", summary, started_at=started_at)


def _check_late_labels(activity: StreamActivity, is_firing: bool) -> Finding | None:
    """This needs no timeout, because labels have matched predictions that had expired."""
    totals, late_labels, label_window = activity.totals, activity.late_labels, activity.settings.label_window
    window_seconds, first_arrival_time = parse_duration(label_window), late_labels.first_arrival_time
    join_rate = (totals.labels_joined + 1) / (activity.labels_at_last_join + 1)
    expected_join_count = (totals.labels - activity.labels_at_last_join) * join_rate
    if first_arrival_time is not None and late_labels.delay_seconds > window_seconds:
        is_lasting = is_firing or activity.now - first_arrival_time >= _MIN_LATE_SECONDS
        if expected_join_count >= _MIN_LABEL_COUNT and is_lasting:
            return _build_late_finding(late_labels.delay_seconds, label_window, first_arrival_time)
    # Nothing expires before the first label, so the first late labels can still join. That is no recovery.
    if is_firing and (delay_seconds := activity.label_delay_seconds or 0) > _LATE_JOIN_RATIO * window_seconds:
        return _build_late_finding(delay_seconds, label_window, None)
    return None


def _build_late_finding(delay_seconds: float, label_window: str, started_at: float | None) -> Finding:
    summary = (
        f"Labels arrive about {format_duration(delay_seconds)} after their predictions, which expire after "
        f"label_window ({label_window}). Raise label_window above that delay."
    )
    return Finding("warning", summary, started_at=started_at)


def _check_joins(activity: StreamActivity) -> Finding | None:
    totals, last_join_time = activity.totals, activity.join_pauses.last_timestamp
    started_at = activity.first_prediction_time if last_join_time is None else last_join_time
    if not totals.labels or activity.prediction_time is None or started_at is None:
        return None
    # The stream's clock is already at the end of the block that is being processed.
    elapsed_seconds = min(activity.prediction_time, activity.now) - started_at
    pause_timeout_seconds = activity.join_pauses.get_timeout_seconds(includes_longest=False)
    timeout_seconds = max(pause_timeout_seconds, 2 * (activity.label_delay_seconds or 0))
    prediction_count = totals.predictions - activity.predictions_at_last_join
    if prediction_count < MIN_REFERENCE_ROWS or elapsed_seconds < timeout_seconds:
        return None
    expected_label_count = prediction_count * totals.labels_joined / max(activity.predictions_at_last_join, 1)
    if totals.labels_joined and expected_label_count < _MIN_LABEL_COUNT:
        return None
    if (unmatched_count := totals.labels - activity.labels_at_last_join) >= _MIN_LABEL_COUNT:
        prediction_shape, label_shape = map(describe_id_shape, (activity.last_prediction_id, activity.last_label_id))
        summary = (
            f"None of the last {unmatched_count:,} labels matched a prediction. With letters as a and digits as 9, a "
            f"prediction's id looks like {prediction_shape!r} and a label's like {label_shape!r}. Make the ids equal, "
            "or raise label_window."
        )
    elif last_join_time is None:
        return None
    else:
        summary = (
            f"No label has arrived for {format_duration(elapsed_seconds)}, during which there were "
            f"{prediction_count:,} predictions. The policy cannot be recalibrated: check the job that supplies labels."
        )
    return Finding("warning", summary, started_at=started_at)
