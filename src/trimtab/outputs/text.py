"""Format statuses and risk curves for a terminal."""

import sys
from collections.abc import Iterable, Iterator
from shutil import get_terminal_size
from textwrap import fill

from trimtab.alerts.runbook import get_entry
from trimtab.detection.descriptions import format_duration
from trimtab.outputs.metrics_text import describe_estimates, describe_metrics
from trimtab.protocol.silences import Silence
from trimtab.protocol.verdict import Reason
from trimtab.status import BoundedCurvePoint, CertifiedCurve, FallbackValue, ModelStatus, RecentRates, VersionStatus
from trimtab.streams.clock import format_timestamp

type LabeledLine = tuple[str, str]  # The label in the left column, and the text.

_STALE_AFTER_SECONDS = 60
_CONDITIONS_BY_URGENCY = ("critical", "stale", "warning", "starting", "ok")
_SERVICE_SCORE_DESCRIPTIONS: frozendict[str, str] = frozendict(
    uncertainty="its own uncertainty", one_minus_probability="one minus the predicted class's probability"
)
_MIN_LINE_WIDTH = 40
_MAX_LINE_WIDTH = 120
_MIN_REJECT_ALL_SHARE = 0.9995  # This share is displayed as 100.0%.


def escape_control_characters(text: str) -> str:
    """Telemetry can contain control characters, which a terminal would interpret."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def format_optional_percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def format_labeled_lines(title: str, lines: Iterable[LabeledLine]) -> str:
    """Format `lines` as two columns under `title`. The text is wrapped only if stdout is a terminal."""
    width = sys.maxsize
    if sys.stdout.isatty():
        width = min(max(get_terminal_size().columns, _MIN_LINE_WIDTH), _MAX_LINE_WIDTH)
    body = [
        fill(
            escape_control_characters(text),
            width,
            initial_indent=f"  {label:<9} ",
            subsequent_indent=" " * 12,
            break_long_words=False,
            break_on_hyphens=False,
        )
        for label, text in lines
    ]
    return "\n".join([escape_control_characters(title), *body])


def format_statuses(statuses: list[ModelStatus], now: float) -> str:
    """Format the most urgent model first. If there are several models, each healthy one gets a single line."""
    ordered = sorted(statuses, key=lambda status: _CONDITIONS_BY_URGENCY.index(_get_condition(status, now)))
    healthy = [status for status in ordered if len(ordered) > 1 and _get_condition(status, now) == "ok"]
    paragraphs = [format_status(status, now) for status in ordered[: len(ordered) - len(healthy)]]
    if healthy:
        lines = [_summarize_healthy_model(status, now) for status in healthy]
        paragraphs += ["\n".join(map(escape_control_characters, lines)), "Run `trimtab status MODEL` for details."]
    return "\n\n".join(paragraphs)


def _summarize_healthy_model(status: ModelStatus, now: float) -> str:
    summary = f"{status.model}: OK. {status.state} {status.predictions:,} predictions."
    return " ".join([summary, *[describe_silence(silence, now) for silence in status.silences]])


def describe_silence(silence: Silence, now: float | None) -> str:
    subject = f"{silence.kind} is" if silence.kind else "All notifications are"
    end = f"{format_timestamp(silence.ends_at)[:19].replace('T', ' ')} UTC"
    remainder = f", for another {format_duration(silence.ends_at - now)}" if now and silence.ends_at > now else ""
    comment = f" Comment: {silence.comment}" if silence.comment else ""
    return f"{subject} silenced until {end}{remainder}.{comment}"


def format_status(status: ModelStatus, now: float | None = None) -> str:
    """Format one model in full. `now` is in Unix seconds. Without it, the status is never shown as stale."""
    condition = _get_condition(status, now)
    main_alert = status.alerts[0] if status.condition in ("warning", "critical") else None
    lines: list[LabeledLine] = []
    if condition == "stale" and now and status.reported_at:
        age = format_duration(now - status.reported_at)
        advice = "Check that `trimtab run` is running."
        lines.append(("stale", f"No worker has reported for {age}, so the values below are out of date. {advice}"))
    lines.append(("cause" if main_alert else "state", status.state))
    lines += [("silence", describe_silence(silence, now)) for silence in status.silences]
    if main_alert and status.reported_at:  # The steps apply to a live deployment, not to a replay.
        steps = get_entry(main_alert.kind).format_steps(status.model)
        lines += [("next" if number == 1 else "", f"{number}. {step}") for number, step in enumerate(steps, 1)]
    for name, version in status.versions.items():
        if version.serving:
            lines += _describe_version(status, name, version)
    overall_rates = RecentRates(rejection_rate=status.rejection_rate, coverage=status.coverage, risk=status.risk)
    if status.task and status.task_summary:
        lines += [("task", status.task_summary), ("features", status.feature_summary)]
    lines.append(("overall", _format_rates(overall_rates)))
    lines.append(("counts", _format_counts(status)))
    lines += [(alert.severity, f"{alert.kind}: {alert.summary}") for alert in status.alerts if alert is not main_alert]
    if len(status.problems) > 1:  # The alert's summary may omit some.
        lines += [("problem", problem.summary) for problem in status.problems]
    lines += [("note", note) for note in status.notes]
    title = f"{status.model} ({status.task or 'task not known yet'}): {condition.upper()}"
    if main_alert and condition != "stale":
        title += f", {main_alert.kind}"
    return format_labeled_lines(title, lines)


def _get_condition(status: ModelStatus, now: float | None) -> str:
    is_stale = now and status.reported_at and now - status.reported_at > _STALE_AFTER_SECONDS
    return "stale" if is_stale else status.condition


def _is_reason_in_state(status: ModelStatus, version: VersionStatus) -> bool:
    """Return whether `status.state` includes `version.reason`, as it does for a healthy model's primary version."""
    serving_versions = (candidate for candidate in status.versions.values() if candidate.serving)
    return status.condition == "ok" and version is max(serving_versions, key=lambda candidate: candidate.predictions)


def _format_rates(rates: RecentRates) -> str:
    rejection, risk, coverage = map(format_optional_percent, (rates.rejection_rate, rates.risk, rates.coverage))
    return f"rejection {rejection}, risk {risk}, coverage {coverage}"


def _format_rates_with_targets(status: ModelStatus, rates: RecentRates) -> str:
    comparisons = (
        ("rejection", rates.rejection_rate, "target", status.target_rejection),
        ("risk", rates.risk, "max_risk", status.max_risk),
        ("coverage", rates.coverage, "target", status.target_coverage),
    )
    return ", ".join(
        f"{name} {format_optional_percent(rate)} ({setting_name} {format_optional_percent(setting)})"
        for name, rate, setting_name, setting in comparisons
    )


def _describe_tolerance(status: ModelStatus) -> str:
    limits = [] if status.tolerance is None else [f"{status.tolerance:.4g}"]
    if status.relative_tolerance:
        limits = [*(limits if status.tolerance else []), f"{100 * status.relative_tolerance:.4g}% of the label"]
    return f" (error above {' and '.join(limits)})" if limits else ""


def _describe_version(status: ModelStatus, name: str, version: VersionStatus) -> Iterator[LabeledLine]:
    recent = version.recent
    if name:
        yield "version", name
    if version.verdicts.get(Reason.OBSERVED):
        yield "mode", "Observe: the guard reports rejections but does not apply them. Every prediction is served."
    elif status.reported_at and version.predictions and not (version.guarded or version.guard_policy_version):
        yield "mode", "Shadow: no guard applies the policy. Every prediction is served, unless the service rejects it."
    if version.reason:
        reason = "" if _is_reason_in_state(status, version) else f" {version.reason}"
        yield "policy", f"{version.policy_version}, with a threshold of {version.threshold:.4g}.{reason}"
    if version.service_threshold is not None:
        score = _SERVICE_SCORE_DESCRIPTIONS.get(version.service_score or "", version.service_score)
        threshold = f"trimtab.thresholds has {version.service_threshold:.4g}, for {score}"
        yield "", f"That threshold is for a guard's score. For a service without a guard, {threshold}."
    yield "recent", _format_rates_with_targets(status, recent)
    yield from (("", f"{segment}: {_format_rates(rates)}") for segment, rates in version.segments.items())
    if version.estimated_bad_share is not None and recent.bad_share is not None:
        definition = _describe_tolerance(status)
        estimate = f"an estimated {version.estimated_bad_share:.1%} of the latest predictions"
        yield "bad", f"{recent.bad_share:.1%} of labeled predictions{definition}, and {estimate}"
    if version.metrics:
        lines = describe_metrics(version.metrics, status.positive_class)
        yield from (("" if index else "metrics", line) for index, line in enumerate(lines))
    if version.estimated_metrics and version.estimated_metrics.values:
        yield (
            "estimated",
            describe_estimates(version.estimated_metrics, None if version.metrics else status.positive_class),
        )
    if version.fallback:
        yield "fallback", _format_fallback_value(version.fallback)
    if version.estimator:
        yield "estimator", version.estimator


def _format_fallback_value(value: FallbackValue) -> str:
    direction = "lowered" if value.total_gain >= 0 else "raised"
    text = (
        f"{direction} the loss by {abs(value.gain_per_rejection):.4g} per rejection, "
        f"over {value.rejections_judged:,} rejections"
    )
    if value.best_target is None:
        return text
    if value.best_target >= _MIN_REJECT_ALL_SHARE:
        return f"{text}; using only the fallback would give the lowest loss"
    return f"{text}; a target_rejection of {value.best_target:.1%} would give the lowest loss"


def _format_counts(status: ModelStatus) -> str:
    fault_counts = {
        "model failures": status.model_failures,
        "labels without a prediction": status.waiting_labels + status.labels_expired,
        "default labels": status.labels_defaulted,
        "late labels": status.labels_late,
        "unusable labels": status.labels_unusable,
        "requests without a response": status.requests_unmatched,
        "responses without a request": status.responses_unmatched,
        "duplicates": status.duplicate_predictions + status.duplicate_labels,
        "dead letters": status.dead_letters,
        "dropped by guards": status.guard_drops,
        "records lost": status.records_lost,
    }
    counts = {"predictions": status.predictions, "rejected": status.rejections, "labels joined": status.labels_joined}
    counts |= {name: count for name, count in fault_counts.items() if count}
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def format_curve(curve: CertifiedCurve) -> str:
    """Format a table with one row per threshold, followed by the certified threshold and its assumptions."""
    lines = [f"rejection  threshold    risk  {curve.confidence:.0%} bounds        labels"]
    lines += map(_format_curve_point, curve.points)
    claim = f"a risk under {curve.max_risk:.1%} with {curve.confidence:.0%} confidence"
    if point := curve.certified:
        lines.append(
            f"\nA threshold of {point.threshold:.4g}, which rejects {point.rejection:.1%}, is certified for {claim}."
        )
    else:
        lines.append(f"\nNo threshold can be certified for {claim}.")
    lines.append(
        "The bounds and the certificate assume that requests are independent, that future requests are like the\n"
        "labeled ones, and that the estimator does not change. They are not valid after drift. In that case, the\n"
        "max_risk setting limits the risk."
    )
    return "\n".join(lines)


def _format_curve_point(point: BoundedCurvePoint) -> str:
    return (
        f"{point.rejection:>9.1%}  {point.threshold:>9.4g}  {point.risk:>6.1%}  "
        f"{point.risk_low:>6.1%} to {point.risk_high:>6.1%}  {point.accepted:>6,}"
    )
