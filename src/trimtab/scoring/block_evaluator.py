"""Verdicts for many rows at once, for workers, replay and `Guard.check_many`. They equal those of `row_evaluator`."""

from collections.abc import Mapping
from typing import Self, override

import msgspec
import numpy as np

from trimtab.columnar.column import Column
from trimtab.columnar.table import Array, Table
from trimtab.columnar.values import MAX_MAGNITUDE
from trimtab.estimators.class_probabilities import ClassProbabilities, build_class_probabilities
from trimtab.estimators.estimator import Estimates, Estimator
from trimtab.estimators.tasks import TASKS
from trimtab.protocol.blocks import Predictions
from trimtab.protocol.policy import Policy, PolicyBundle, Rule
from trimtab.protocol.verdict import REASON_CODES, Reason
from trimtab.scoring.prediction_sets import get_set_predictor
from trimtab.scoring.prediction_sets.base import PredictionSets
from trimtab.scoring.rate_controller import RateController
from trimtab.scoring.rejection import RejectionCounters, get_trusted_limits, resolve_reason
from trimtab.scoring.scores import convert_scores


class Requests(Table):
    """The columns of `Predictions` that a verdict depends on."""

    ids: Array
    time: Array
    prediction: Column
    features: dict[str, Column]
    reported_uncertainty: Array  # NaN where the service reported none.
    class_probabilities: ClassProbabilities

    def build_vectors(self, estimator: Estimator) -> Array:
        return estimator.build_vectors(
            self.features, self.prediction, self.class_probabilities.model_uncertainty, self.reported_uncertainty
        )

    def estimate_errors(self, estimator: Estimator) -> Estimates:
        return estimator.estimate_errors(self.build_vectors(estimator), self.time)


def build_requests(predictions: Predictions, classes: list[str]) -> Requests:
    """`classes` gives the column order of the class probabilities, and is empty for a model without classes."""
    row_count = len(predictions)
    reported = np.full(row_count, np.nan) if predictions.uncertainty is None else predictions.uncertainty.numbers
    if classes:
        class_probabilities = build_class_probabilities(predictions.prediction, predictions.probabilities, classes)
    else:
        class_probabilities = ClassProbabilities(
            np.full(row_count, -1, np.int32), np.full(row_count, np.nan), np.empty((row_count, 0))
        )
    return Requests(
        ids=predictions.ids,
        time=predictions.time,
        prediction=predictions.prediction,
        features=predictions.features,
        reported_uncertainty=reported,
        class_probabilities=class_probabilities,
    )


def build_policy_requests(predictions: Predictions, policy: Policy) -> Requests:
    """Return `predictions`, as the service gave them, in the form that `policy` scores."""
    return build_requests(convert_scores(predictions, policy.score_rule), policy.classes)


class Verdicts(Table):
    """The columnar form of `Verdict`."""

    reason: Array  # Values of REASON_CODES.
    uncertainty: Array  # NaN where the row is unscorable.
    # The next four fields, and `quantiles`, are those of PredictionSets.
    lower: Array
    upper: Array
    class_set: Array
    has_class_set: Array
    policy_version: Array
    quantiles: dict[float, Column] = msgspec.field(default_factory=dict)

    @classmethod
    @override
    def create_empty(cls, row_count: int) -> Self:
        return cls.from_sets(PredictionSets.create_empty(row_count), np.full(row_count, np.nan), policy_version=0)

    @classmethod
    def from_sets(cls, sets: PredictionSets, uncertainty: Array, policy_version: int) -> Self:
        """Return verdicts whose reason is NO_POLICY until the caller sets it."""
        return cls(
            reason=np.full(len(uncertainty), REASON_CODES[Reason.NO_POLICY], np.uint8),
            uncertainty=uncertainty,
            lower=sets.lower,
            upper=sets.upper,
            class_set=sets.class_set,
            has_class_set=sets.has_class_set,
            policy_version=np.full(len(uncertainty), policy_version, np.int64),
            quantiles=sets.quantiles,
        )


def get_segment_indices(
    segment_feature: str | None, segment_names: list[str], features: Mapping[str, Column], row_count: int
) -> Array:
    """Return each row's index in `segment_names`, counted from 1, or 0 if the row belongs to none of them."""
    if segment_feature is None or segment_feature not in features:
        return np.zeros(row_count, int)
    index_by_name = {name: index for index, name in enumerate(segment_names, 1)}
    return features[segment_feature].to_classes().map_categories(lambda name: index_by_name.get(name, 0), 0).astype(int)


def compute_uncertainties(
    bundle: PolicyBundle, requests: Requests, estimates: Estimates
) -> tuple[Verdicts, list[Rule], Array]:
    """Compute each row's uncertainty and prediction set, but not its reason.

    Returns the verdicts, the result of `Policy.resolve_rules`, and the index of each row's rule.
    """
    policy = bundle.policy
    rules = policy.resolve_rules()
    rule_indices = get_segment_indices(policy.segment_feature, list(policy.segments), requests.features, len(requests))
    sets = get_set_predictor(bundle.estimator.task).predict_block(
        bundle, requests.prediction, requests.class_probabilities, estimates, rules, rule_indices
    )
    uncertainty = _measure_uncertainty(bundle, requests, estimates, sets)
    if policy.is_non_negative:
        sets.lower, sets.upper = np.maximum(sets.lower, 0), np.maximum(sets.upper, 0)
    return Verdicts.from_sets(sets, uncertainty, policy.version), rules, rule_indices


def _measure_uncertainty(bundle: PolicyBundle, requests: Requests, estimates: Estimates, sets: PredictionSets) -> Array:
    """Return the policy's UncertaintyMeasure for each row, or NaN where the row is unscorable."""
    estimator, measure = bundle.estimator, bundle.policy.measure
    match measure:
        case "error":
            uncertainty = estimates.expected_error + estimator.typical_error * np.maximum(estimates.distance - 1, 0)
        case "distance":
            uncertainty = estimates.distance
        case "own":
            reported = requests.reported_uncertainty
            reported = 1 - reported if bundle.policy.invert_uncertainty else reported
            uncertainty = np.where(np.isnan(reported), requests.class_probabilities.model_uncertainty, reported)
        case "width" | "relative_width":
            # The width includes the prediction, since a narrow interval far from it means that it is wrong.
            predictions = requests.prediction.numbers
            uncertainty = np.maximum(sets.upper, predictions) - np.minimum(sets.lower, predictions)
            if measure == "relative_width":
                uncertainty /= np.maximum(np.abs(predictions), 1 / MAX_MAGNITUDE)
    is_scorable = TASKS[estimator.task].get_scorable_mask(requests.prediction)
    return np.where(is_scorable, np.minimum(uncertainty, MAX_MAGNITUDE), np.nan)


def compute_verdicts(
    bundle: PolicyBundle,
    requests: Requests,
    estimates: Estimates,
    counters: RejectionCounters,
    first_sequence_number: int,
) -> Verdicts:
    """Return the verdicts that a guard gives for `requests` in order, and update `counters`.

    `first_sequence_number` is that of the first row among all requests that `counters` has seen, counted from 1.
    """
    policy = bundle.policy
    verdicts, rules, rule_indices = compute_uncertainties(bundle, requests, estimates)
    is_unscorable = np.isnan(verdicts.uncertainty)
    is_uncovered = (estimates.distance > 1) & policy.reject_uncovered
    verdicts.reason[:] = REASON_CODES[Reason.TRUSTED]
    verdicts.reason[is_unscorable] = REASON_CODES[Reason.OBSERVED if policy.observe else Reason.UNSCORABLE]
    controllers = counters.get_rate_controllers(policy)
    segment_sequence_numbers = _assign_segment_sequence_numbers(controllers, rule_indices)
    class_indices = requests.class_probabilities.predicted_index
    class_limiters, class_sequence_numbers = _assign_class_limiters(policy, controllers, rule_indices, class_indices)

    # Each rejection changes the token bucket and the threshold level. The rows that any level could reject are
    # therefore resolved one at a time.
    trusted_limits = [get_trusted_limits(rule) for rule in rules]
    strictest_limits = np.array([min(limits) for limits in trusted_limits])[rule_indices]
    candidate_indices = np.flatnonzero((is_uncovered | (verdicts.uncertainty >= strictest_limits)) & ~is_unscorable)
    columns = (rule_indices, segment_sequence_numbers, verdicts.uncertainty, is_uncovered)
    candidates = zip(
        candidate_indices.tolist(), *[column[candidate_indices].tolist() for column in columns], strict=True
    )
    for row_index, rule_index, segment_sequence_number, uncertainty, is_row_uncovered in candidates:
        controller = controllers[rule_index]
        if (
            is_row_uncovered
            or segment_sequence_number >= controller.next_update_request
            or uncertainty >= trusted_limits[rule_index][controller.level_index]
        ):
            reason = resolve_reason(
                policy,
                rules[rule_index],
                counters.token_bucket,
                controller,
                first_sequence_number + row_index,
                segment_sequence_number,
                requests.ids[row_index],
                uncertainty,
                is_row_uncovered,
                class_limiters[row_index],
                int(class_sequence_numbers[row_index]),
            )
            verdicts.reason[row_index] = REASON_CODES[reason]
    return verdicts


def _assign_segment_sequence_numbers(controllers: list[RateController], rule_indices: Array) -> Array:
    """Return each row's sequence number within its segment, and advance each controller's `request_count`."""
    sequence_numbers = np.zeros(len(rule_indices), int)
    for rule_index, controller in enumerate(controllers):
        row_indices = np.flatnonzero(rule_indices == rule_index)
        sequence_numbers[row_indices] = controller.request_count + 1 + np.arange(len(row_indices))
        controller.request_count += len(row_indices)
    return sequence_numbers


def _assign_class_limiters(
    policy: Policy, controllers: list[RateController], rule_indices: Array, class_indices: Array
) -> tuple[Array, Array]:
    """Return each row's ClassLimiter or None, and its sequence number there. Advances each bucket's `request_count`."""
    limiters, sequence_numbers = np.full(len(rule_indices), None, object), np.zeros(len(rule_indices), int)
    for rule_index, (limits, controller) in enumerate(zip(policy.get_class_limits(), controllers, strict=True)):
        if limits is None:
            continue
        row_indices = np.flatnonzero((rule_indices == rule_index) & np.isin(class_indices, list(limits.by_class_index)))
        row_indices = row_indices[class_indices[row_indices].argsort(kind="stable")]
        groups = np.unique(class_indices[row_indices], return_index=True, return_counts=True)
        for class_index, start, count in zip(*[values.tolist() for values in groups], strict=True):
            limiter = controller.create_class_limiter(limits, class_index, policy.classes)
            class_rows = row_indices[start : start + count]
            limiters[class_rows] = limiter
            sequence_numbers[class_rows] = limiter.bucket.request_count + 1 + np.arange(count)
            limiter.bucket.request_count += count
    return limiters, sequence_numbers
