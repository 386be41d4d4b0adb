"""Collect one request's data, its verdict and the policy that gave it. The structs are the output of `--json`."""

from typing import Literal

import msgspec
import numpy as np

from trimtab.broker.cluster import ClusterClient
from trimtab.broker.history import find_bundle, find_shadow_verdict
from trimtab.columnar.table import Array
from trimtab.estimators.tasks import TaskName
from trimtab.explain.influence import CellValue, FeatureInfluence, compute_influences, get_first_value
from trimtab.explain.lookup import find_request
from trimtab.protocol.blocks import NO_GUARD_POLICY_VERSION, NO_REASON_CODE, Predictions
from trimtab.protocol.events import encode_ids
from trimtab.protocol.policy import PolicyBundle, UncertaintyMeasure
from trimtab.protocol.topics import Topics
from trimtab.protocol.verdict import IS_REJECTED, Reason
from trimtab.scoring.block_evaluator import build_policy_requests, compute_uncertainties
from trimtab.streams.clock import format_timestamp


class ScoreDetails(msgspec.Struct, frozen=True, kw_only=True):
    """The result of scoring the request again, with the policy that gave its verdict."""

    policy_time: str | None  # None if the policy was created before any traffic.
    policy_reason: str
    estimator: str
    task: TaskName
    measure: UncertaintyMeasure
    threshold: float  # For the request's segment and predicted class.
    is_class_limited: bool = False  # Whether `max_class_rejection` raised `threshold` for the predicted class.
    steered_between: tuple[float, float] | None  # The lowest and highest threshold that rate control can select.
    uncertainty: float | None
    distance: float  # From the labeled inputs. Above 1, the input is not covered.
    lower: float | None
    upper: float | None
    quantiles: dict[float, float] = {}  # By level.
    classes: list[str] | None
    influences: list[FeatureInfluence]


class RequestNote(msgspec.Struct, frozen=True):
    time: str
    context: msgspec.Raw


class Explanation(msgspec.Struct, kw_only=True):
    model: str
    model_version: CellValue = None
    id: str
    time: str
    predicted: bool = True  # False if the request has only notes.
    judged_by: Literal["guard", "worker"] | None = None  # None if no verdict is recorded.
    accepted: bool | None = None
    reason: Reason | None = None
    service_accepted: bool | None = None  # The verdict that a service without a guard reported, if any.
    policy_version: int = 0
    scoring: ScoreDetails | None = None  # None if there was no policy, or if it has expired from the history topic.
    prediction: CellValue = None
    label: CellValue = None
    label_time: str | None = None
    fallback_answer: CellValue = None
    decision: CellValue = None
    features: dict[str, CellValue] = {}
    context: msgspec.Raw = msgspec.Raw(b"null")
    notes: list[RequestNote] = []


def explain_request(cluster: ClusterClient, topics: Topics, model: str, request_id: str) -> Explanation:
    """Read the request from the block and history topics. Raises InputError if it is not there."""
    encoded_id = bytes(encode_ids([request_id])[0])
    trace = find_request(cluster, topics, model, encoded_id)
    row, label = trace.prediction, trace.label
    notes = [RequestNote(format_timestamp(time), msgspec.Raw(text)) for time, text in trace.notes]
    if not row:
        return Explanation(model=model, id=request_id, time=notes[0].time, predicted=False, notes=notes)
    explanation = Explanation(
        model=model,
        model_version=get_first_value(row.version),
        id=request_id,
        time=format_timestamp(row.time[0]),
        prediction=get_first_value(row.prediction),
        label=get_first_value(label.label) if label else None,
        label_time=format_timestamp(label.time[0]) if label else None,
        fallback_answer=get_first_value(trace.fallback.answer) if trace.fallback else None,
        decision=get_first_value(row.decision),
        features={name: get_first_value(column) for name, column in row.features.items()},
        context=msgspec.Raw(str(get_first_value(row.context) or "null")),
        notes=notes,
    )
    served = row.served if row.served and row.served.reason[0] != NO_REASON_CODE else None
    verdict: tuple[int, int] | None
    if served and served.policy_version[0] != NO_GUARD_POLICY_VERSION:
        verdict = int(served.reason[0]), int(served.policy_version[0])
        explanation.judged_by = "guard"
    else:
        verdict = find_shadow_verdict(cluster, topics, model, encoded_id, trace.content_hash)
        explanation.judged_by = "worker" if verdict else None
        explanation.service_accepted = not IS_REJECTED[served.reason[0]] if served else None
    if verdict:
        reason_code, policy_version = verdict
        if reason_code < len(Reason):  # A worker of a later release may have recorded an unknown code.
            explanation.accepted, explanation.reason = not IS_REJECTED[reason_code], list(Reason)[reason_code]
        explanation.policy_version = policy_version
        if policy_version and (bundle := find_bundle(cluster, topics, model, policy_version)):
            explanation.scoring = rescore_request(bundle, row)
    return explanation


def rescore_request(bundle: PolicyBundle, row: Predictions) -> ScoreDetails:
    """`row` has exactly one row."""
    policy, requests = bundle.policy, build_policy_requests(row, bundle.policy)
    estimates = requests.estimate_errors(bundle.estimator)
    verdicts, rules, segment_indices = compute_uncertainties(bundle, requests, estimates)
    rule, uncertainty = rules[segment_indices[0]], _get_first_number(verdicts.uncertainty)
    class_limits = policy.get_class_limits()[segment_indices[0]]
    limits_by_class = class_limits.by_class_index if class_limits else {}
    min_threshold, _ = limits_by_class.get(int(requests.class_probabilities.predicted_index[0]), (-np.inf, 0.0))
    levels, classes = [max(threshold, min_threshold) for threshold, _ in rule.threshold_levels], None
    if verdicts.has_class_set[0]:
        classes = [policy.classes[class_index] for class_index in np.flatnonzero(verdicts.class_set[0])]
    return ScoreDetails(
        policy_time=format_timestamp(policy.time) if policy.time else None,
        policy_reason=policy.reason,
        estimator=bundle.estimator.description,
        task=bundle.estimator.task,
        measure=policy.measure,
        threshold=max(rule.threshold, min_threshold),
        is_class_limited=min_threshold > rule.threshold,
        steered_between=(levels[0], levels[-1]) if levels else None,
        uncertainty=uncertainty,
        distance=float(estimates.distance[0]),
        lower=_get_first_number(verdicts.lower),
        upper=_get_first_number(verdicts.upper),
        quantiles={
            level: value
            for level, column in verdicts.quantiles.items()
            if (value := _get_first_number(column.numbers)) is not None
        },
        classes=classes,
        influences=[] if uncertainty is None else compute_influences(bundle, row),
    )


def _get_first_number(values: Array) -> float | None:
    return None if np.isnan(values[0]) else float(values[0])
