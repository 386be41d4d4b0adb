"""Format an explanation for a terminal."""

from collections.abc import Iterator

from trimtab.estimators.tasks import TASKS
from trimtab.explain.explanation import Explanation, ScoreDetails
from trimtab.explain.influence import CellValue, FeatureInfluence
from trimtab.explain.json_outline import format_json_outline
from trimtab.outputs.text import LabeledLine, format_labeled_lines
from trimtab.protocol.verdict import Reason

_MAX_LISTED_FEATURE_COUNT = 30
_REASON_DESCRIPTIONS = frozendict(
    {
        Reason.NO_POLICY: "No policy existed yet.",
        Reason.TRUSTED: "Its uncertainty was within the threshold.",
        Reason.UNCERTAIN: "Its uncertainty was above the threshold.",
        Reason.UNCOVERED: "No labeled input was similar to this one, so the threshold was not used.",
        Reason.UNSCORABLE: "Its prediction was missing or invalid for the task, or its features could not be read.",
        Reason.CAPPED: "It would have been rejected, but max_rejection or max_class_rejection had been reached.",
        Reason.AUDIT: "It would have been rejected, but it was selected for the audit sample.",
        Reason.OBSERVED: "It would have been rejected, but the setting observe was on.",
        Reason.MODEL_ERROR: "The model raised an error.",
        Reason.MODEL_TIMEOUT: "The model timed out.",
    }
)
# The measure "error" is described by the task.
_MEASURE_DESCRIPTIONS = frozendict(
    distance="the distance from labeled inputs",
    own="the value that the model reported",
    width="the interval's width",
    relative_width="the interval's width divided by the prediction",
)


def format_explanation(explanation: Explanation) -> str:
    version = f", version {explanation.model_version}" if explanation.model_version else ""
    title = f"Request {explanation.id} of {explanation.model}{version}, at {_format_time(explanation.time)}"
    if explanation.predicted:
        lines = [*_describe_verdict(explanation), *_describe_request(explanation)]
    else:
        lines = [("verdict", "None. The service sent a note, but no prediction.")]
    sections = [format_labeled_lines(title, lines)]
    if (context := bytes(explanation.context)) != b"null":
        sections.append(_format_json_section("context", context))
    sections += [_format_json_section("note", bytes(note.context)) for note in explanation.notes]
    return "\n".join(sections)


def _format_json_section(label: str, document: bytes) -> str:
    """Indent like `format_labeled_lines`, but do not wrap, which would break the tables."""
    prefix = f"  {label:<9} "
    return prefix + ("\n" + " " * len(prefix)).join(format_json_outline(document))


def _format_time(iso_time: str) -> str:
    return f"{iso_time[:23].replace('T', ' ')} UTC"


def _format_value(value: CellValue) -> str:
    if value is None:
        return "missing"
    if isinstance(value, str):
        return value
    return f"{value:.15g}" if value.is_integer() else f"{value:.6g}"


def _describe_verdict(explanation: Explanation) -> Iterator[LabeledLine]:
    if explanation.service_accepted is not None:
        action = "accepted" if explanation.service_accepted else "rejected"
        yield "service", f"The service {action} this request by its own rule."
    if explanation.reason is None:
        if explanation.judged_by:
            yield "verdict", "A later release of trimtab recorded a reason that this release cannot read."
        else:
            yield "verdict", "None is recorded. No worker has processed this request yet, or its verdict has expired."
        return
    outcome = "ACCEPTED" if explanation.accepted else "REJECTED"
    origin = "by the guard" if explanation.judged_by == "guard" else "in shadow mode, with no effect on the service"
    yield "verdict", f"{outcome} ({explanation.reason}) {origin}. {_REASON_DESCRIPTIONS[explanation.reason]}"
    if scoring := explanation.scoring:
        yield from _describe_scoring(explanation, scoring)
    elif explanation.policy_version:
        yield "policy", f"{explanation.policy_version}, which is no longer on the history topic."


def _describe_scoring(explanation: Explanation, scoring: ScoreDetails) -> Iterator[LabeledLine]:
    if scoring.uncertainty is not None:
        measures = _MEASURE_DESCRIPTIONS | {"error": TASKS[scoring.task].error_description}
        yield "score", f"The uncertainty was {scoring.uncertainty:.4g} ({measures[scoring.measure]})."
    remark = _describe_threshold_mismatch(explanation, scoring)
    origin = ", raised for the predicted class by max_class_rejection" if scoring.is_class_limited else ""
    yield "threshold", f"{scoring.threshold:.4g}{origin}. {scoring.policy_reason}{remark}"
    created = f"at {_format_time(scoring.policy_time)}" if scoring.policy_time else "before any traffic"
    yield "policy", f"{explanation.policy_version}, created {created}. Estimator: {scoring.estimator}."
    if scoring.uncertainty is None:
        return
    coverage = "Not covered" if scoring.distance > 1 else "Covered"
    yield "input", f"{coverage}. Its distance from labeled inputs was {scoring.distance:.3g}, and the limit is 1."
    if not scoring.influences:
        yield "features", "No single feature is unusual or has a large effect on the uncertainty."
    for index, influence in enumerate(scoring.influences):
        yield "" if index else "features", _describe_influence(influence, scoring)


def _describe_threshold_mismatch(explanation: Explanation, scoring: ScoreDetails) -> str:
    """Return a remark if the uncertainty and the threshold alone do not explain the verdict, or an empty string."""
    if scoring.uncertainty is None or explanation.reason not in (Reason.TRUSTED, Reason.UNCERTAIN):
        return ""
    if scoring.uncertainty == scoring.threshold:
        return " The uncertainty equals the threshold, so a hash of the id decided the verdict."
    if scoring.is_class_limited and scoring.uncertainty < scoring.threshold and not explanation.accepted:
        return " The recent rejection rate of the class was below that limit, so the guard used the common threshold."
    if not scoring.steered_between or (scoring.uncertainty < scoring.threshold) == explanation.accepted:
        return ""
    lowest, highest = scoring.steered_between
    comparison, change = ("above", "raised") if explanation.accepted else ("below", "lowered")
    return (
        f" The recent rejection rate was {comparison} its target, so the guard had {change} the threshold."
        f" It can use thresholds from {lowest:.4g} to {highest:.4g}."
    )


def _describe_influence(influence: FeatureInfluence, scoring: ScoreDetails) -> str:
    if influence.typical is None:
        observation, replacement = f"The {influence.feature}", "a typical value"
    else:
        value = "is missing" if influence.value is None else f"= {_format_value(influence.value)}"
        observation = f"{influence.feature} {value}"
        replacement = f"the typical value {_format_value(influence.typical)}"
    if influence.new_category:
        observation += ", a new or rare category"
    elif influence.deviations is not None:
        direction = "above" if influence.deviations > 0 else "below"
        observation += f", {abs(influence.deviations):.3g} deviations {direction} typical"
    is_unchanged = influence.uncertainty_if_typical == scoring.uncertainty
    uncertainty = "the same" if is_unchanged else f"{influence.uncertainty_if_typical:.4g}"
    return f"{observation}. With {replacement}, the uncertainty would be {uncertainty}."


def _describe_request(explanation: Explanation) -> Iterator[LabeledLine]:
    prediction, scoring = _format_value(explanation.prediction), explanation.scoring
    if scoring and scoring.lower is not None:
        prediction += f", with an interval from {_format_value(scoring.lower)} to {_format_value(scoring.upper)}"
    elif scoring and scoring.classes is not None:
        prediction += f", with the class set {{{', '.join(scoring.classes)}}}"
    yield "predicted", prediction
    if scoring and scoring.quantiles:
        yield "quantiles", ", ".join(f"{level}: {_format_value(value)}" for level, value in scoring.quantiles.items())
    if explanation.decision is not None:
        yield "decision", _format_value(explanation.decision)
    if explanation.fallback_answer is not None:
        yield "fallback", _format_value(explanation.fallback_answer)
    if explanation.label_time:
        yield "label", f"{_format_value(explanation.label)}, known at {_format_time(explanation.label_time)}"
    else:
        yield "label", "None yet."
    values = [f"{name}={_format_value(value)}" for name, value in explanation.features.items()]
    if (unlisted_count := len(values) - _MAX_LISTED_FEATURE_COUNT) > 0:
        values[_MAX_LISTED_FEATURE_COUNT:] = [f"and {unlisted_count:,} more (see --json)"]
    yield "values", ", ".join(values) or "None."
