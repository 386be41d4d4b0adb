"""The alert `no_traffic`."""

from typing import ClassVar, override

from trimtab.detection.descriptions import format_duration
from trimtab.detection.detector import Detector
from trimtab.detection.findings import Finding, Findings
from trimtab.detection.observations import StreamActivity
from trimtab.settings import parse_duration

_LEARNING_SECONDS = 2 * 86_400  # Until then, a normal nightly pause may not have been seen twice.


class NoTrafficDetector(Detector[StreamActivity]):
    """Fires when no prediction arrives for `max_silence`, or else for a timeout learned from earlier pauses."""

    observation_type: ClassVar[type] = StreamActivity
    alert_kinds: ClassVar[tuple[str, ...]] = ("no_traffic",)

    @override
    def evaluate_observation(self, observation: StreamActivity) -> Findings:
        max_silence, pauses = observation.settings.max_silence, observation.prediction_pauses
        if pauses.last_timestamp is None:
            return {"no_traffic": None}
        age_seconds = observation.event_time - (observation.first_prediction_time or 0)
        is_learning = age_seconds < _LEARNING_SECONDS
        timeout_seconds = (
            parse_duration(max_silence) if max_silence else pauses.get_timeout_seconds(includes_longest=is_learning)
        )
        if observation.prediction_idle_seconds < timeout_seconds:
            return {"no_traffic": None}
        summary = (
            f"No prediction has arrived for {format_duration(observation.prediction_idle_seconds)}. Check the service "
            "and its connection to Kafka."
        )
        # A new model's first idle night is only info, unless it averaged over one prediction a second.
        is_warning = max_silence or not is_learning or observation.totals.predictions > age_seconds
        return {"no_traffic": Finding("warning" if is_warning else "info", summary, started_at=pauses.last_timestamp)}
