"""The verdict for one request. It equals the verdict of `block_evaluator`.

This is a service's request path. Each `compile_` function precomputes what it can and returns a closure.
`value != value` tests for NaN without a call. Floats are combined with float literals, since the interpreter has a
fast path for two floats.
"""

from collections.abc import Callable
from functools import lru_cache
from itertools import count
from math import nan
from threading import Lock
from typing import Any

from trimtab.columnar.values import MAX_MAGNITUDE, encode_id, has_trailing_zero, to_class_name, to_number
from trimtab.estimators.component import RowPredictor
from trimtab.estimators.estimator import NOVEL_CATEGORY_DISTANCE, Component, Estimator
from trimtab.estimators.packed_features import Features
from trimtab.estimators.tasks import TASKS
from trimtab.protocol.policy import ClassLimits, PolicyBundle
from trimtab.protocol.verdict import IS_REJECTED, REASON_CODES, Reason, Verdict
from trimtab.scoring.class_limiter import ClassLimiter
from trimtab.scoring.prediction_sets import get_set_predictor
from trimtab.scoring.prediction_sets.base import RowEstimator
from trimtab.scoring.rate_controller import RateController
from trimtab.scoring.rejection import RejectionCounters, get_trusted_limits, resolve_reason
from trimtab.scoring.scores import compile_score_predictor

# (request id, features, prediction, probabilities, reported uncertainty, Unix time) -> the verdict.
type RowEvaluator = Callable[[Any, Features, Any, dict[Any, Any] | None, Any, float], Verdict]

_IS_ACCEPTED = frozendict({reason: not IS_REJECTED[code] for reason, code in REASON_CODES.items()})
_TRUSTED = Reason.TRUSTED  # A global is faster to load than an enum member.


class SharedCounters:
    """A guard's RejectionCounters, shared among threads. Hold `lock` while calling `resolve_reason`."""

    def __init__(self) -> None:
        self.counters = RejectionCounters()
        self.sequence_numbers = count(1)
        self.lock = Lock()


def compile_row_estimator(estimator: Estimator, exact_distance: bool) -> RowEstimator:
    """Return the one-row form of `Estimator.build_vectors` followed by `Estimator.estimate_errors`.

    Unless `exact_distance` is set or a component reads the distance, a distance below 1 may not be the minimum.
    """
    exact_distance |= any(component.reads_distance for _, component in estimator.components)
    encode_row = estimator.inputs.compile_row_encoder()
    compute_distance = estimator.centroids.compile_row_distance(early_stop_distance=0.0 if exact_distance else 1.0)
    predict_row = _compile_weighted_mean(estimator.components)
    weekly_profile, max_error = estimator.weekly_profile or None, TASKS[estimator.task].max_error

    def estimate_row(
        features: Features,
        encoded_prediction: float,
        model_uncertainty: float,
        reported_uncertainty: float,
        time: float,
    ) -> tuple[float, float, float, float]:
        vector, array, is_complete, is_novel = encode_row(features)
        distance = compute_distance(vector, array, is_complete)
        if is_novel and distance < NOVEL_CATEGORY_DISTANCE:
            distance = NOVEL_CATEGORY_DISTANCE
        if predict_row is None:
            return 0.0, 0.0, 0.0, distance
        vector += (encoded_prediction, model_uncertainty, reported_uncertainty, distance)
        error, low, high = predict_row(vector)
        if weekly_profile is None:
            return error, low, high, distance
        error_factor, shift, width_factor = weekly_profile.get_adjustment(time)
        error, width = error * error_factor, high - low
        low += width * (0.5 + shift - 0.5 * width_factor)
        return error if error < max_error else max_error, low, low + width * width_factor, distance

    return estimate_row


def _compile_weighted_mean(components: list[tuple[float, Component]]) -> RowPredictor | None:
    """Return None if there are no components."""
    predictors = [(weight, component.compile_row_predictor()) for weight, component in components]
    if not predictors:
        return None
    if len(predictors) == 1 and predictors[0][0] == 1:
        return predictors[0][1]

    def predict_mean(vector: list[float]) -> tuple[float, float, float]:
        error = low = high = 0.0
        for weight, predict_row in predictors:
            component_error, component_low, component_high = predict_row(vector)
            error += weight * component_error
            low += weight * component_low
            high += weight * component_high
        return error, low, high

    return predict_mean


def compile_row_evaluator(
    bundle: PolicyBundle, estimate_row: RowEstimator, shared_counters: SharedCounters
) -> RowEvaluator:
    """Return a function that computes one request's verdict and updates `shared_counters`."""
    policy, set_predictor = bundle.policy, get_set_predictor(bundle.estimator.task)
    version, measure, typical_error = policy.version, policy.measure, bundle.estimator.typical_error
    token_bucket, sequence_numbers = shared_counters.counters.token_bucket, shared_counters.sequence_numbers
    controllers = shared_counters.counters.get_rate_controllers(policy)
    default_segment, *named_segments = [
        (
            rule,
            get_trusted_limits(rule),
            _create_class_limiters(policy.classes, limits, controller),
            controller,
            compile_score_predictor(policy.score_rule, set_predictor.compile_row_predictor(bundle, rule, estimate_row)),
        )
        for rule, limits, controller in zip(policy.resolve_rules(), policy.get_class_limits(), controllers, strict=True)
    ]
    segments = dict(zip(policy.segments, named_segments, strict=True))
    unscorable_reason = Reason.OBSERVED if policy.observe else Reason.UNSCORABLE
    unscorable_verdict = Verdict(accepted=policy.observe, reason=unscorable_reason, policy_version=version)

    def evaluate_row(
        request_id: Any,
        features: Features,
        prediction: Any,
        probabilities: Any,
        reported_uncertainty: Any,
        time: float = nan,
    ) -> Verdict:
        sequence_number = next(sequence_numbers)
        segment = default_segment
        if segments:
            segment = segments.get(to_class_name(features.get(policy.segment_feature)) or "", segment)
        rule, trusted_limits, class_limiters, controller, predict_set = segment
        controller.request_count = segment_sequence_number = controller.request_count + 1

        reported_uncertainty = nan if reported_uncertainty is None else to_number(reported_uncertainty)
        result = predict_set(features, prediction, probabilities, reported_uncertainty, time)
        if result is None:
            return unscorable_verdict
        error, distance, model_uncertainty, number, lower, upper, predicted_class, classes, quantiles = result
        class_limiter, class_sequence_number = None, 0
        if class_limiters and (class_limiter := class_limiters.get(predicted_class)):
            bucket = class_limiter.bucket
            bucket.request_count = class_sequence_number = bucket.request_count + 1
        if classes and type(prediction) is not str:
            classes = convert_class_names(prediction, classes)

        if measure == "error":
            uncertainty = error + typical_error * (distance - 1.0) if distance > 1.0 else error
        elif measure == "distance":
            uncertainty = distance
        elif measure == "own":
            if policy.invert_uncertainty:
                reported_uncertainty = 1.0 - reported_uncertainty
            uncertainty = reported_uncertainty if reported_uncertainty == reported_uncertainty else model_uncertainty
        elif lower is None or upper is None:  # The remaining measures are widths.
            return unscorable_verdict
        else:
            uncertainty = max(upper, number) - min(lower, number)
            if measure == "relative_width":
                uncertainty /= max(abs(number), 1 / MAX_MAGNITUDE)
        if lower is not None and lower < 0.0 and policy.is_non_negative:
            lower, upper = 0.0, max(upper or 0.0, 0.0)

        is_uncovered = distance > 1.0 and policy.reject_uncovered
        if (  # The common case, which needs no lock.
            uncertainty < trusted_limits[controller.level_index]
            and segment_sequence_number < controller.next_update_request
            and not is_uncovered
        ):
            return Verdict(True, _TRUSTED, uncertainty, lower, upper, classes, version, quantiles)
        if uncertainty != uncertainty:
            return unscorable_verdict
        if uncertainty > MAX_MAGNITUDE:
            uncertainty = MAX_MAGNITUDE
        with shared_counters.lock:
            reason = resolve_reason(
                policy,
                rule,
                token_bucket,
                controller,
                sequence_number,
                segment_sequence_number,
                encode_id(request_id),
                uncertainty,
                is_uncovered,
                class_limiter,
                class_sequence_number,
            )
        return Verdict(_IS_ACCEPTED[reason], reason, uncertainty, lower, upper, classes, version, quantiles)

    return evaluate_row


def _create_class_limiters(
    classes: list[str], limits: ClassLimits | None, controller: RateController
) -> dict[str | None, ClassLimiter]:
    if limits is None:
        return {}
    return {classes[index]: controller.create_class_limiter(limits, index, classes) for index in limits.by_class_index}


def convert_class_names(prediction: Any, classes: tuple[str, ...]) -> tuple[Any, ...]:
    """Convert numeric names to numbers unless `prediction` is a string, so that `label in verdict.classes` works."""
    if isinstance(prediction, str):
        return classes
    return tuple(map(_parse_class_name, classes))


@lru_cache(maxsize=4_096)
def _parse_class_name(name: str) -> str | int | float:
    number = to_number(name)
    return name if number != number or has_trailing_zero(name) else int(number) if number.is_integer() else number
